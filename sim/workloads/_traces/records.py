"""Makes calls of the records that both of PyTorch's profilers hold.

A call may leave three, each inside the last: the `c10d::` operator, with the tensors; NCCL's
`record_param_comms`, with the group; and a label such as `nccl:all_reduce`. Our own backend
leaves one, which has all the facts in its name.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace

from hccl_compiler.collective import Kind
from hccl_compiler.system import MAX_RANKS
from sim.inputs.names import ROOTED
from sim.workloads._traces.calls import (
    EXCHANGES,
    MESSAGES,
    RECEIVE,
    UNKNOWN,
    Call,
    Group,
    kind_of,
    type_name,
    whole,
)
from sim.workloads._traces.trace import Trace

OPERATOR = "c10d::"
RECORD = "record_param_comms"
OURS = "mtia:"
IDLE = {
    "wait": "it waits for an earlier collective, and moves no data",
    "init": "it sets up a process group, and moves no data",
    "split": "it sets up a process group, and moves no data",
    "c10d::check_for_nan": "it moves no data",
    "coalesced": "it ends a batch of calls, which are replayed",
    "batch_op_issue": "it ends a batch of calls, which are replayed",
}
"""Records that take nothing from the times, and why."""

_OPERATORS = ("SUM", "AVG", "PREMUL_SUM", "MIN", "MAX")
_IN_PLACE = (Kind.ALL_REDUCE, Kind.BROADCAST, Kind.REDUCE, *MESSAGES)
"""These operators have one list of tensors. The others have outputs, and then inputs."""
_PLACE_OF_ROOT = {Kind.BROADCAST: 2, Kind.REDUCE: 3, Kind.GATHER: 3, Kind.SCATTER: 3}


@dataclass(frozen=True)
class Argument:
    counts: tuple[int, ...] | None = None
    """The elements of each tensor."""
    dtype: str = ""
    value: object = None
    """A number, a flag or a list of numbers."""

    @property
    def total(self) -> int | None:
        return whole(sum(self.counts)) if self.counts else None


def from_operator(name: str, arguments: Sequence[Argument]) -> Call:
    """The arguments are those of torch/csrc/distributed/c10d/Ops.cpp."""
    kind = kind_of(name)
    given = [*arguments, *[Argument()] * 5]
    outputs, inputs = given[0], given[0 if kind in _IN_PLACE else 1]
    call = _with_tensors(name, inputs, outputs)
    flags = [each.value for each in given if isinstance(each.value, bool)]
    call.blocks = True if kind == Kind.BARRIER else not flags[0] if flags else None
    if kind in ROOTED:
        call.root = _number(given[_PLACE_OF_ROOT[Kind(kind)]], MAX_RANKS)
    elif "any_source" in name:
        call.tag = _number(given[2]) or 0
    elif kind in MESSAGES:
        call.peer, call.tag = _number(given[2], MAX_RANKS), _number(given[3]) or 0
    elif kind in EXCHANGES and "base" in name:
        call.output_splits, call.input_splits = (_numbers(each) for each in given[3:5])
    return call


def from_record(
    name: str, inputs: Argument, outputs: Argument, rank: int | None, size: int | None
) -> Call:
    """`rank` is the root of a rooted collective, the peer of a message, or else the caller."""
    call = _with_tensors(name, inputs, outputs)
    call.group_size = size or None
    if rank is not None and rank >= 0:
        whole(rank, MAX_RANKS)
        if call.kind in ROOTED:
            call.root = rank
        elif call.kind in MESSAGES:
            call.peer = rank
        elif call.kind:
            call.member = rank
    return call


def from_label(name: str, tensors: Argument) -> Call:
    """A label has the inputs alone. That of a message reads `nccl:recv 1<-0`."""
    call = Call(name=name.partition(" ")[0], kind=kind_of(name), dtype=tensors.dtype)
    call.input_count = tensors.total
    own, arrow, peer = name.partition(" ")[2].partition("<-" if call.kind == RECEIVE else "->")
    if arrow and call.kind in MESSAGES:
        call.member, call.peer = whole(int(own), MAX_RANKS), whole(int(peer), MAX_RANKS)
    return call


def facts_of(name: str) -> dict[str, str]:
    """Of an event of our backend, such as `mtia:wait id=7`."""
    return dict(word.split("=", 1) for word in name.split()[1:])


def from_facts(facts: dict[str, str], trace: Trace) -> Call:
    """docs/traces.md lists the facts."""

    def numbers(key: str, most: int = 1 << 44) -> tuple[int, ...]:
        return tuple(whole(int(each), most) for each in facts.get(key, "").split(",") if each)

    name, sparse = facts["collective"], "sparse" in facts
    call = Call(
        name=name,
        kind=Kind.ALL_GATHER if sparse else kind_of(name),
        group=numbers("ranks", MAX_RANKS - 1),
        group_name=facts["group"],
        root=int(facts["root"]) if "root" in facts else None,
        peer=peer if (peer := int(facts.get("peer", -1))) >= 0 else None,
        tag=int(facts.get("tag", 0)),
        dtype=facts["dtype"],
        input_count=whole(int(facts["in"])),
        output_count=None if sparse else whole(int(facts["out"])),
        input_splits=numbers("in_splits"),
        output_splits=numbers("out_splits"),
        blocks=facts.get("async") == "0",
    )
    if call.kind in (*ROOTED, *MESSAGES):  # some members lack one side
        call.input_count = call.output_count = whole(int(facts["count"]))
    if facts.get("op", "SUM") not in _OPERATORS:
        call.doubt(f"the hardware has no {facts['op'][:20]}, so a sum is timed")
    if "rank" in facts:
        trace.rank = whole(int(facts["rank"]), MAX_RANKS - 1)
    return call


def warn_of_gaps(trace: Trace, ids: Iterable[str]) -> None:
    """Our backend numbers each rank's calls."""
    numbers = set(map(int, ids))
    if numbers and len(numbers) <= max(numbers) - min(numbers):
        trace.warnings.append(
            "The times leave out calls (an unknown share of the bytes) that were made on threads "
            "which the profiler did not see, as in a future's callback."
        )


def combine(operator: Call | None, records: Sequence[Call], label: Call | None) -> list[Call]:
    """The calls that an operator made, from it and from all that is inside it."""
    is_recorded, records = bool(records), [each for each in records if each.name not in IDLE]
    if operator and operator.kind and records:
        if all(record.name.endswith("_oop") for record in records):
            # NCCL's uneven AllGather is a Broadcast for each member, and likewise ReduceScatter.
            shares = tuple(record.input_count or 0 for record in records)
            side = "output_splits" if operator.kind == Kind.ALL_GATHER else "input_splits"
            whole_call = {"name": operator.name, "kind": operator.kind, side: shares}
            records = [replace(records[0], root=None, input_count=None, output_count=None)]
            return [fill(replace(records[0], **whole_call), operator)]
        return [fill(records[0], operator, label)]
    if records:  # NCCL performs a barrier as an AllReduce
        return records[:1] if records[0].kind == Kind.BARRIER else list(records)
    if operator and (operator.kind or not (is_recorded or operator.name in IDLE)):
        return [fill(operator, label)]
    return [label] if label and label.kind else []


def regular_group(start: object, stride: object, size: int | None) -> Group | None:
    if not (isinstance(start, int) and isinstance(stride, int) and size and start >= 0):
        return None
    if size == 1:
        return (whole(start, MAX_RANKS - 1),)
    if stride <= 0:
        return None
    return tuple(range(start, whole(start + (size - 1) * stride, MAX_RANKS - 1) + 1, stride))


def _with_tensors(name: str, inputs: Argument, outputs: Argument) -> Call:
    call = Call(name=name, kind=kind_of(name), dtype=type_name(inputs.dtype or outputs.dtype))
    call.input_count, call.output_count = inputs.total, outputs.total
    if "coalesced" not in name:  # then a list has a tensor for each member
        if call.kind in (Kind.REDUCE_SCATTER, *EXCHANGES) and len(inputs.counts or ()) > 1:
            call.input_splits = inputs.counts
        if call.kind in (Kind.ALL_GATHER, *EXCHANGES) and len(outputs.counts or ()) > 1:
            call.output_splits = outputs.counts
    return call


def fill(call: Call, *others: Call | None) -> Call:
    """`call`, with what it lacks taken from the others."""
    for other in filter(None, others):
        if call.kind in EXCHANGES and _has_all_splits(other) and not _has_all_splits(call):
            # A record may cut its splits short, or have none for a list and a wrong total.
            call.input_splits, call.output_splits = other.input_splits, other.output_splits
            call.output_count = other.output_count or call.output_count
        for name in (each.name for each in fields(Call)):
            if getattr(call, name) in (None, "") or (name == "tag" and not call.tag):
                setattr(call, name, getattr(other, name))
    return call


def _has_all_splits(call: Call) -> bool:
    return all(each and UNKNOWN not in each for each in (call.input_splits, call.output_splits))


def _number(argument: Argument, most: int = 1 << 44) -> int | None:
    return None if argument.value is None else whole(argument.value, most)


def _numbers(argument: Argument) -> tuple[int, ...] | None:
    return tuple(map(whole, argument.value)) if isinstance(argument.value, list) else None
