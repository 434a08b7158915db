"""Checks that a node's ranks and tensors fit each other, and derives its collective from them."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from numbers import Integral
from typing import Any, cast

from hccl_compiler._kinds import DIVIDED_INPUT, Kind
from hccl_compiler._printable import quoted
from hccl_compiler.collective import Collective
from hccl_compiler.errors import HcclError
from hccl_compiler.graph._nodes import Value
from hccl_compiler.grid import Kernel
from hccl_compiler.program import MAX_TASK_CYCLES, MAX_TASK_STEPS
from rtl.spec.wqe import DType, ReduceOp

_MAX_NAME_CHARACTERS = 1000
_MAX_LISTED = 1 << 17  # more than a graph has ranks or nodes
_MAX_ELEMENTS = 1 << 48


def listed(items: Any) -> list[Any]:
    """One item or several, as a list."""
    if isinstance(items, str) or not isinstance(items, Iterable):
        return [items]
    found = list(islice(cast(Iterable[Any], items), _MAX_LISTED + 1))
    if len(found) > _MAX_LISTED:
        raise HcclError(f"a list of ranks, tensors or nodes has at most {_MAX_LISTED:,} items")
    return found


def check_name(what: str, name: object, taken: Container[str]) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= _MAX_NAME_CHARACTERS):
        raise HcclError(
            f"a {what}'s name must be a string of 1 to {_MAX_NAME_CHARACTERS:,} characters, "
            f"not {quoted(name)}"
        )
    if name in taken:
        raise HcclError(f"the graph already has a {what} called {quoted(name)}")


def checked_ranks(ranks: Any, in_graph: int) -> tuple[int, ...]:
    if isinstance(ranks, Integral) or not (found := listed(ranks)):
        raise HcclError(f"ranks must be a list of one rank or more, not {quoted(ranks)}")
    for rank in found:
        if not (isinstance(rank, Integral) and 0 <= int(rank) < in_graph):
            raise HcclError(f"the graph has ranks 0 to {in_graph - 1}, and no rank {quoted(rank)}")
    rank, times = Counter(found).most_common(1)[0]
    if times > 1:
        raise HcclError(f"rank {rank} is named {times} times")
    return tuple(map(int, found))


def for_each_rank(what: str, given: Any, ranks: Sequence[int]) -> list[Any]:
    """`given` is one thing for all the ranks, or a list with one for each."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        return [given] * len(ranks)
    if len(found := listed(given)) != len(ranks):
        raise HcclError(f"{what} needs a number for each of {len(ranks)} ranks, not {len(found)}")
    return found


def lengths(name: str, count: Any, ranks: Sequence[int]) -> dict[int, int]:
    counts = for_each_rank(f"the count of {quoted(name)}", count, ranks)
    for each in counts:
        if not (isinstance(each, Integral) and 0 <= int(each) <= _MAX_ELEMENTS):
            raise HcclError(
                f"the count of {quoted(name)} must be a whole number from 0 to {_MAX_ELEMENTS:,}, "
                f"not {quoted(each)}"
            )
    return dict(zip(ranks, map(int, counts), strict=True))


def check_task(
    name: str,
    ranks: Sequence[int],
    reads: Sequence[Value],
    writes: Sequence[Value],
    kernel: object,
    steps: object,
    function: object,
) -> None:
    task = f"task {quoted(name)}"
    if not isinstance(kernel, Kernel | None):
        raise HcclError(f"the kernel of {task} must be a Kernel, not {quoted(kernel)}")
    if not (isinstance(steps, Integral) and 1 <= int(steps) <= (MAX_TASK_STEPS if kernel else 1)):
        raise HcclError(
            f"{task} cannot make {quoted(steps)} steps: a kernel makes 1 to {MAX_TASK_STEPS:,}, "
            "and a task with no kernel makes one"
        )
    if kernel and int(steps) * max(kernel.compute_cycles, kernel.port_cycles) > MAX_TASK_CYCLES:
        raise HcclError(f"the kernel of {task} would take more than {MAX_TASK_CYCLES:,} cycles")
    if not (function is None or callable(function)):
        raise HcclError(f"the function of {task} must be callable, not {quoted(function)}")
    for value in reads:
        _require_on(value, ranks)
    for value in writes:
        if value.is_input or value.writer or writes.count(value) > 1:
            writer = value.writer.name if value.writer else name
            source = "the host" if value.is_input else quoted(writer)
            raise HcclError(
                f"{task} cannot write {quoted(value.name)}, which {source} writes already; "
                "a tensor gets its value once, so make another"
            )
        if set(value.ranks) != set(ranks):
            raise HcclError(f"{task} must run on exactly the ranks of {quoted(value.name)}")


def require_whole_on(value: Value, ranks: Sequence[int]) -> None:
    """For what reads every element of `value`."""
    _require_on(value, ranks)
    if value.counts:
        raise HcclError(
            f"the slots of {quoted(value.name)} are only partly filled, so only a task, or a "
            f"dynamic all_to_all_v with the counts {quoted(value.counts.name)}, can read it"
        )


def collective_of(
    source: Value,
    kind: Kind,
    group: tuple[int, ...],
    *,
    op: ReduceOp | str,
    root: int,
    splits: Sequence[Sequence[int]] | None,
) -> Collective:
    """The collective whose whole input is `source`."""
    if kind == Kind.BARRIER:
        raise HcclError("a barrier has no input; use Graph.barrier")
    found = Collective(kind=kind, group=group, dtype=source.dtype, op=op, root=root, splits=splits)
    found.validate()
    members = [found.root] if kind in (Kind.BROADCAST, Kind.SCATTER) else range(len(group))
    require_whole_on(source, [group[member] for member in members])
    if kind != Kind.ALL_TO_ALL_V:
        blocks = len(group) if kind in DIVIDED_INPUT else 1
        found = replace(found, count=_block(source, group[members[0]], blocks))
    _require_lengths(source, {group[member]: found.input_count(member) for member in members}, kind)
    return found


def dynamic_collective_of(source: Value, counts: Value, group: tuple[int, ...]) -> Collective:
    require_whole_on(counts, group)
    (_require_on if source.counts is counts else require_whole_on)(source, group)
    if counts.dtype != DType.INT32:
        raise HcclError(f"counts must be int32, and {quoted(counts.name)} is not")
    kind, capacity = Kind.ALL_TO_ALL_V, _block(source, group[0], len(group))
    _require_lengths(counts, dict.fromkeys(group, len(group)), kind)
    _require_lengths(source, dict.fromkeys(group, capacity * len(group)), kind)
    found = Collective(kind=kind, group=group, dtype=source.dtype, capacity=capacity)
    found.validate()
    return found


def output_lengths(collectives: Sequence[Collective]) -> dict[int, int]:
    return {
        rank: each.output_count(member)
        for each in collectives
        for member, rank in enumerate(each.group)
        if member == each.root or each.kind not in (Kind.REDUCE, Kind.GATHER)
    }


def _require_on(value: Value, ranks: Iterable[int]) -> None:
    for rank in ranks:
        if rank not in value.lengths:
            raise HcclError(f"rank {rank} needs {quoted(value.name)}, but does not have it")


def _block(value: Value, rank: int, blocks: int) -> int:
    if value.lengths[rank] % blocks:
        raise HcclError(
            f"the {value.lengths[rank]:,} elements of {quoted(value.name)} cannot be divided "
            f"evenly among {blocks} ranks"
        )
    return value.lengths[rank] // blocks


def _require_lengths(value: Value, needed: dict[int, int], kind: Kind) -> None:
    for rank, length in needed.items():
        if value.lengths[rank] != length:
            raise HcclError(
                f"{quoted(value.name)} has {value.lengths[rank]:,} elements on rank {rank}, "
                f"where this {kind} needs {length:,}"
            )
