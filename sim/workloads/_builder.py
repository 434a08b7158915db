"""Builds a workload's graph a node at a time. Tables and the built-in examples go through it."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

from hccl_compiler._printable import quoted
from hccl_compiler.collective import Collective, Kind
from hccl_compiler.errors import HcclError
from rtl.spec.wqe import ELEMENT_BYTES, DType, ReduceOp
from sim.inputs.names import parse_algorithm, parse_dtype, parse_kind
from sim.inputs.sizes import count_for_size, parse_size
from sim.workloads._limits import MAX_REPEAT, require_few_pairs
from sim.workloads._mesh import ALL_RANKS, Grouping, Groups, Mesh, MeshLike, Ranks, Where, joined
from sim.workloads._order import After, Order
from sim.workloads._pairwise import zipf_splits
from sim.workloads._workload import (
    MAIN,
    Communication,
    Compute,
    Node,
    Receive,
    Send,
    Step,
    Workload,
)

MAX_TIME_US = 10**12
MAX_FLOPS = 10**21
MAX_MEMORY_BYTES = 10**18
MAX_SKEW = 100

Size = int | str
"""Bytes, or a text such as "64M"."""


class WorkloadBuilder:
    """Each method adds what a row of a table would, and its arguments are named as the columns.

    It gives the node, which a later `after` may name. Bad arguments raise `HcclError`.
    """

    def __init__(
        self,
        name: str = "workload",
        *,
        ranks: int | None = None,
        mesh: MeshLike | None = None,
        seed: int = 1,
    ) -> None:
        """Give `ranks` or `mesh`. `seed` draws the splits of an AllToAllv that has only a size."""
        self._name, self._mesh, self._seed = name, Mesh(mesh), seed
        if (count := self._mesh.count_ranks(ranks)) is None:
            raise HcclError("a workload needs ranks, or a mesh")
        self._everyone = ALL_RANKS[:count]
        self._order = Order()
        self._steps: list[Step] = []
        self._pairs = 0
        self._drawn = False
        # A long workload has few different groups and collectives, so each is made once.
        self._groups: dict[object, tuple[Groups, Ranks]] = {}
        self._collectives: dict[object, tuple[Collective, ...]] = {}

    def compute(
        self,
        name: str | None = None,
        *,
        time_us: float | None = None,
        flops: float | None = None,
        memory_bytes: float | str | None = None,
        dtype: DType | str = "bf16",
        unit: Literal["grid", "recorded", "host"] = "grid",
        where: Where | None = None,
        repeat: int = 1,
        stream: str = MAIN,
        after: After = None,
    ) -> Node:
        """A task that takes `time_us`, or what the system needs for `flops` and `memory_bytes`."""
        if (time_us is None) == (flops is None and memory_bytes is None):
            both = ", but not both" * (time_us is not None)
            raise HcclError(f"compute needs time_us, or else flops or memory_bytes{both}")
        if unit not in ("grid", "recorded", "host"):
            raise HcclError(f"unit must be grid, recorded or host, not {quoted(unit)}")
        traffic = parse_size(memory_bytes) if isinstance(memory_bytes, str) else memory_bytes
        node = Compute(
            name=self._named(name),
            ranks=self._place(None, where)[1],
            stream=stream,
            time_us=None if time_us is None else _real("time_us", time_us, MAX_TIME_US),
            flops=_real("flops", flops or 0, MAX_FLOPS),
            memory_bytes=_real("memory_bytes", traffic or 0, MAX_MEMORY_BYTES),
            dtype=parse_dtype(dtype),
            repeat=_whole("repeat", repeat, 1, MAX_REPEAT),
            unit=unit,
        )
        return self._order.add(node, after)

    def collective(
        self,
        kind: Kind | str,
        size: Size | None = None,
        *,
        name: str | None = None,
        count: int | None = None,
        splits: Sequence[Sequence[int]] | None = None,
        skew: float | None = None,
        dtype: DType | str = "fp32",
        op: ReduceOp | str = "sum",
        root: int = 0,
        group: Grouping | None = None,
        where: Where | None = None,
        algorithm: str = "auto",
        chunk_bytes: Size | None = None,
        repeat: int = 1,
        stream: str = MAIN,
        after: After = None,
        recorded_us: float | None = None,
    ) -> Node:
        """The same collective in each group. In place of `size`, it may have a `Collective`'s
        `count` or `splits`."""
        kind, dtype = parse_kind(kind), parse_dtype(dtype)
        groups, ranks = self._place(group, where)
        if len({len(each) for each in groups}) > 1:
            raise HcclError("the groups differ in size; give each size a row of its own")
        if len(groups[0]) == 1 and group is not None and self._is_several(group):
            self._order.warn(
                f"In {quoted(self._named(name))}, where leaves one rank in each group, so nothing "
                "crosses the network."
            )
        if sum(each is not None for each in (size, count, splits)) != 1 and kind != Kind.BARRIER:
            raise HcclError(f"{kind} needs one of size, count and splits")
        if skew is not None and (kind is not Kind.ALL_TO_ALL_V or size is None):
            raise HcclError("skew has a meaning only for an all_to_all_v that has a size")
        if kind is Kind.ALL_TO_ALL_V:
            self._pairs += len(groups) * len(groups[0]) ** 2
            require_few_pairs(self._pairs)

        fields: dict[str, Any] = {"kind": kind, "dtype": dtype, "op": op, "root": root}
        if splits is not None:
            fields["splits"] = tuple(map(tuple, splits))
        elif size is None:
            fields["count"] = count or 0
        else:
            fields |= self._sized(kind, len(groups[0]), _bytes(size), dtype, skew)
        if (key := (groups, *fields.items())) not in self._collectives:
            made = tuple(Collective(group=each, **fields) for each in groups)
            made[0].validate()
            self._collectives[key] = made
        collectives = self._collectives[key]
        step = self._step(name, collectives[0], repeat, algorithm, chunk_bytes)
        return self._add(Communication, step, collectives, ranks, stream, after, recorded_us)

    def send(
        self,
        size: Size,
        *,
        to: Where,
        where: Where | None = None,
        name: str | None = None,
        dtype: DType | str = "fp32",
        chunk_bytes: Size | None = None,
        repeat: int = 1,
        stream: str = MAIN,
        after: After = None,
        recorded_us: float | None = None,
    ) -> Node:
        """From each rank at `where` to its own rank at `to`, where `after` waits for the data."""
        (senders,), _ = self._place(None, where)
        pairs = list(zip(senders, self._mesh.receivers(senders, to), strict=True))
        if where is None:  # the receivers are among the ranks, and have nothing to send
            pairs = [(sender, receiver) for sender, receiver in pairs if sender != receiver]
        _require_one_way(pairs)
        groups, _ = self._place(tuple(pairs), None)
        dtype = parse_dtype(dtype)
        if not (count := _bytes(size) // ELEMENT_BYTES[dtype]):
            raise HcclError(f"a send needs at least one element, which {size} bytes do not hold")
        if (key := (groups, count, dtype)) not in self._collectives:
            one_way = ((0, count), (0, 0))
            self._collectives[key] = tuple(
                Collective(kind=Kind.ALL_TO_ALL_V, group=pair, dtype=dtype, splits=one_way)
                for pair in groups
            )
        collectives = self._collectives[key]
        step = self._step(name, collectives[0], repeat, "auto", chunk_bytes)
        ranks = tuple(sorted(sender for sender, _ in pairs))
        return self._add(Send, step, collectives, ranks, stream, after, recorded_us)

    def recv(self, name: str, *, where: Where, stream: str = MAIN, after: After = None) -> Node:
        """Holds back the send of this name, earlier or later, until its receivers get here."""
        ranks = self._place(None, where)[1]
        return self._order.add(Receive(name=name, ranks=ranks, stream=stream, send=-1), after)

    def build(self) -> Workload:
        if not self._order.nodes:
            raise HcclError("the workload is empty")
        return Workload(
            name=self._name,
            steps=tuple(self._steps),
            nodes=self._order.finished(),
            notes=(drawn_note(self._seed),) if self._drawn else (),
            warnings=tuple(self._order.warnings),
            min_ranks=len(self._everyone),
        )

    def _named(self, name: str | None) -> str:
        return f"step {len(self._order.nodes) + 1}" if name is None else name

    def _place(self, group: Grouping | None, where: Where | None) -> tuple[Groups, Ranks]:
        """The groups, and all their ranks."""
        key = (_frozen(group), _frozen(where))
        if (found := self._groups.get(key)) is None:
            groups = self._mesh.groups(group, where, self._everyone)
            if (ranks := joined(groups))[-1] >= len(self._everyone):
                last = len(self._everyone) - 1
                raise HcclError(f"there is no rank {ranks[-1]}, as the ranks go from 0 to {last}")
            found = self._groups[key] = (groups, ranks)
        return found

    def _is_several(self, group: Grouping) -> bool:
        """Whether the groups have more than one rank before any `where` cuts them down."""
        return len(self._mesh.groups(group, None, self._everyone)[0]) > 1

    def _sized(
        self, kind: Kind, members: int, size: int, dtype: DType, skew: float | None
    ) -> dict[str, Any]:
        """The fields of a `Collective` that say how much it moves."""
        if size and kind is Kind.BARRIER:
            raise HcclError("a barrier has no size; leave it empty, or write -")
        count = count_for_size(kind, members, size, ELEMENT_BYTES[dtype])
        if size and not count:
            raise HcclError(f"{size} bytes round down to nothing for {kind} on {members} ranks")
        if kind is not Kind.ALL_TO_ALL_V:
            return {"count": count}
        if skew is not None:
            return {"splits": zipf_splits(count * members, members, _real("skew", skew, MAX_SKEW))}
        self._drawn = True
        rng = generator(self._seed, len(self._steps))
        return {"splits": Collective.of_size(kind, members, size, dtype=dtype, seed=rng).splits}

    def _step(
        self, name: str | None, first: Collective, repeat: int, algorithm: str, chunk: Size | None
    ) -> Step:
        if chunk is not None and (chunk := _bytes(chunk)) < first.element_bytes:
            raise HcclError(f"a chunk of {chunk} bytes cannot hold an element")
        return Step(
            name=self._named(name),
            collective=first,
            repeat=_whole("repeat", repeat, 1, MAX_REPEAT),
            algorithm=parse_algorithm(algorithm),
            chunk_bytes=chunk,
        )

    def _add(
        self,
        kind: type[Communication],
        step: Step,
        collectives: tuple[Collective, ...],
        ranks: Ranks,
        stream: str,
        after: After,
        recorded_us: float | None,
    ) -> Node:
        node = kind(name=step.name, ranks=ranks, stream=stream, step=step, collectives=collectives)
        if recorded_us is not None:
            node = replace(node, recorded_us=_real("recorded_us", recorded_us, MAX_TIME_US))
        receivers = tuple(each.group[1] for each in collectives) if kind is Send else ()
        added = self._order.add(node, after, receivers)
        self._steps.append(step)
        return added


def generator(seed: int, earlier_steps: int) -> np.random.Generator:
    """Each step has random numbers of its own, so editing one leaves the others as they were."""
    return np.random.default_rng([seed, earlier_steps])


def drawn_note(seed: int) -> str:
    return f"pairwise sizes are drawn with seed {seed}"


def _require_one_way(pairs: list[tuple[int, int]]) -> None:
    if not pairs:
        raise HcclError("every rank is already there, so none sends")
    sender_to: dict[int, int] = {}
    for sender, receiver in pairs:
        if sender == receiver:
            raise HcclError(f"rank {sender} would send to itself")
        if (other := sender_to.setdefault(receiver, sender)) != sender:
            raise HcclError(
                f"ranks {other} and {sender} would both send to rank {receiver}; say who sends "
                "under where"
            )
    if both := sender_to.keys() & sender_to.values():
        raise HcclError(f"rank {min(both)} would both send and receive; use two sends")


def _frozen(value: Any) -> object:
    """`value`, or something hashable that stands for it."""
    try:
        hash(value)
    except TypeError:
        return repr(value.tolist() if hasattr(value, "tolist") else value), type(value)
    return value


def _bytes(size: Size) -> int:
    return (
        parse_size(size) if isinstance(size, str) else _whole("a size", size, 0, MAX_MEMORY_BYTES)
    )


def _real(what: str, value: object, most: int) -> float:
    if not isinstance(value, Real) or not 0 <= value <= most:  # pyright: ignore[reportOperatorIssue]
        raise HcclError(f"{what} must be a number from 0 to {most:,}, not {quoted(value)}")
    return float(value)


def _whole(what: str, value: object, least: int, most: int) -> int:
    if isinstance(value, float) and value.is_integer():  # such as 64e6
        value = int(value)
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        raise HcclError(
            f"{what} must be a whole number from {least} to {most:,}, not {quoted(value)}"
        )
    return int(value)
