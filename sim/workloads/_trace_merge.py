"""Joins the records of several ranks' traces into collectives."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from hccl_compiler.collective import REDUCING, Collective, Kind, agreed_splits
from hccl_compiler.errors import HcclError
from hccl_compiler.system import MAX_RANKS
from rtl.spec.wqe import DType
from sim.inputs.names import ROOTED
from sim.workloads._archives import documents
from sim.workloads._limits import MAX_STEPS, require_few_pairs
from sim.workloads._trace_records import Record, Trace, read_trace
from sim.workloads._workload import Skipped, Step, Workload, sentence

_KINDS = {kind.replace("_", ""): kind for kind in Kind if kind is not Kind.SEND_RECV}
_VARIANT = re.compile(r"(base|oop|intotensor|tensor|coalesced)+$")
_DTYPES = {
    "float": DType.FP32,
    "c10::BFloat16": DType.BF16,
    "c10::Half": DType.FP16,
    "int": DType.INT32,
}
_POINT_TO_POINT = "point-to-point messages are not replayed"
_REASONS = {
    "wait": "it waits for an earlier collective, and moves no data",
    "init": "it sets up a process group, and moves no data",
    "send": _POINT_TO_POINT,
    "recv": _POINT_TO_POINT,
}
_IN_BARRIER = "it is how NCCL performs a barrier, which is replayed"
_LOSSLESS = (_REASONS["wait"], _REASONS["init"], _IN_BARRIER)
"""Records that are skipped for these reasons take nothing from the times."""
_EXCHANGES = (Kind.ALL_TO_ALL, Kind.ALL_TO_ALL_V)

_Group = tuple[int, ...]
_Call = dict[int, Record]
"""One collective, as each traced rank recorded it."""


def load_traces(path: Path, ranks: int | None) -> Workload:
    found = {name: read_trace(name, text) for name, text in documents(path)}
    traces = [trace for trace in found.values() if trace]
    if not traces:
        raise HcclError(f"{path} holds no execution trace, as ExecutionTraceObserver writes them")
    notes = [f"the file {name} is no execution trace" for name, trace in found.items() if not trace]
    by_rank = _by_rank(traces)
    calls, skipped = _match(by_rank, _world_size(path, by_rank, ranks))
    _require_within_limits(path, calls)

    steps: list[Step] = []
    untraced: set[int] = set()
    estimated = False
    for group, call in calls:
        first = call[min(call)]
        try:
            collective = _collective(group, call)
            collective.validate()
        except HcclError as error:
            raise HcclError(f"{by_rank[min(call)].name}, node {first.node}: {error}") from None
        steps.append(Step(name=f"node {first.node}", collective=collective))
        untraced |= set(group) - call.keys()
        estimated |= collective.splits is not None and len(call) < len(group) - 1
    if not steps:
        why = "".join(f"\n  {each.count} x {each.name}: {each.reason}" for each in skipped)
        raise HcclError(f"{path} holds no collective that can be replayed{why}")
    if untraced:
        notes.append(f"no record from {len(untraced)} of the ranks; the others' records stand in")
    if estimated:
        notes.append("sizes between two untraced ranks are estimated from the traced ones")
    warnings = [sentence(note) for note in notes]
    warnings += [
        f"The times leave out {each.count} x {each.name}, because {each.reason}."
        for each in skipped
        if each.reason not in _LOSSLESS
    ]
    return Workload(
        name=path.name,
        steps=tuple(steps),
        skipped=tuple(skipped),
        notes=tuple(notes),
        warnings=tuple(warnings),
    )


def _require_within_limits(path: Path, calls: list[tuple[_Group, _Call]]) -> None:
    if len(calls) > MAX_STEPS:
        raise HcclError(f"{path} has more than the limit of {MAX_STEPS:,} collectives")
    try:
        require_few_pairs(sum(len(group) ** 2 for group, call in calls if _is_uneven(call)))
    except HcclError as error:
        raise HcclError(f"{path}: {error}") from None


def _is_uneven(call: _Call) -> bool:
    """Whether it is an exchange whose records give splits."""
    records = call.values()
    return any(_kind(r) in _EXCHANGES and (r.input_splits or r.output_splits) for r in records)


def _kind(record: Record) -> Kind | None:
    return _KINDS.get(_VARIANT.sub("", record.name.lower().replace("_", "")))


def _own(trace: Trace) -> list[Record]:
    """The records whose rank is surely the trace's own."""
    return [record for record in trace.records if _kind(record) not in (None, *ROOTED)]


def _by_rank(traces: list[Trace]) -> dict[int, Trace]:
    by_rank: dict[int, Trace] = {}
    unknown: list[Trace] = []
    for trace in traces:
        # No rank within a group is above the global one, so the largest is the best witness.
        claims = [
            record.group_ranks[record.rank]
            if record.group_ranks and 0 <= record.rank < len(record.group_ranks)
            else record.rank
            for record in _own(trace)
        ]
        if not claims:
            unknown.append(trace)
        elif not 0 <= (rank := max(claims)) < MAX_RANKS:
            raise HcclError(f"{trace.name} is of rank {rank}; ranks go from 0 to {MAX_RANKS - 1}")
        elif (other := by_rank.setdefault(rank, trace)) is not trace:
            raise HcclError(
                f"{other.name} and {trace.name} are both of rank {rank}; give one trace a rank"
            )
    free = (rank for rank in range(len(traces)) if rank not in by_rank)
    return dict(sorted([*by_rank.items(), *zip(free, unknown, strict=False)]))


def _world_size(path: Path, by_rank: Mapping[int, Trace], ranks: int | None) -> int:
    records = [record for trace in by_rank.values() for record in trace.records if _kind(record)]
    stated = max((record.group_size or 0 for record in records), default=0)
    least = max(stated, max(by_rank) + 1, *(max(r.group_ranks or [0]) + 1 for r in records))
    if ranks is not None and (ranks < least or (stated and ranks != least)):
        raise HcclError(f"{path} was recorded on {least} ranks, not {ranks}")
    if ranks is None and records and not stated and len(by_rank) < max(least, 2):
        raise HcclError(f"{path} does not say how many ranks there were; give --ranks")
    return ranks or least


def _match(
    by_rank: Mapping[int, Trace], world: int
) -> tuple[list[tuple[_Group, _Call]], list[Skipped]]:
    """The calls in order, and the records that are part of none."""
    # A group whose members are not recorded is the whole world, unless something gainsays that.
    unplaced = {
        record.group_name
        for rank, trace in by_rank.items()
        for record in _own(trace)
        if not record.group_ranks
        and (record.rank != rank or record.group_size not in (None, world))
    }
    calls: defaultdict[tuple[_Group, str, str, int], _Call] = defaultdict(dict)
    places: dict[tuple[_Group, str, str, int], int] = {}
    skipped = Counter[tuple[str, str]]()
    everyone = tuple(range(world))
    for rank, trace in by_rank.items():
        unrecorded = "its backend recorded no sizes, as only NCCL and its like do"
        left = Counter({(name, unrecorded): count for name, count in trace.unrecorded.items()})
        seen = Counter[tuple[_Group, str, str]]()
        for record in trace.records:
            if reason := _reason_to_skip(record, unplaced):
                left[record.name, reason] += 1
                continue
            identity = record.group_ranks or everyone, record.group_name, record.sequence
            key = (*identity, seen[identity])
            calls[key][rank] = record
            places[key] = max(places.get(key, 0), seen.total())
            seen[identity] += 1
        skipped |= left
    return (
        [(key[0], calls[key]) for key in sorted(calls, key=lambda key: places[key])],
        [Skipped(name=name, count=count, reason=why) for (name, why), count in skipped.items()],
    )


def _reason_to_skip(record: Record, unplaced: set[str]) -> str | None:
    if (kind := _kind(record)) is None:
        return _REASONS.get(record.name, "HCCL has no such collective")
    if record.in_barrier:
        return _IN_BARRIER
    if not record.group_ranks and record.group_name in unplaced:
        return "the trace does not say which ranks its process group has"
    if kind in REDUCING and record.dtype not in _DTYPES:
        return f"the hardware cannot reduce {record.dtype or 'an unknown type'}"
    if kind is Kind.ALL_GATHER and record.output_count % max(record.input_count, 1):
        return "its shares are uneven"
    return None


def _collective(group: _Group, call: _Call) -> Collective:
    if strangers := call.keys() - set(group):
        raise HcclError(f"rank {min(strangers)} is not in the process group that it uses")
    descriptions = {rank: _description(record, len(group)) for rank, record in call.items()}
    first = call[lowest := min(call)]
    for rank, description in descriptions.items():
        if description != descriptions[lowest]:
            raise HcclError(
                f"rank {lowest} has {descriptions[lowest]} where rank {rank} has {description}; "
                "are these traces of one run?"
            )
    kind = _kind(first) or Kind.BARRIER
    # What is only moved may be of any type, and goes as bytes.
    dtype = _DTYPES.get(first.dtype, DType.UINT8)
    scale = 1 if first.dtype in _DTYPES else first.element_bytes
    if _is_uneven(call):
        splits = _splits(group, call, scale)
        return Collective(kind=Kind.ALL_TO_ALL_V, group=group, dtype=dtype, splits=splits)
    counts = {count for r in call.values() for count in (r.input_count, r.output_count)}
    if kind in _EXCHANGES and len({count // len(group) for count in counts}) > 1:
        _splits(group, call, scale)  # for its error, which names two ranks that disagree
    roots = {record.rank for record in call.values()}
    return Collective(
        kind=Kind.ALL_TO_ALL if kind in _EXCHANGES else kind,
        group=group,
        dtype=dtype,
        count=_count(first, len(group)) * scale,
        root=first.rank if kind in ROOTED and len(roots) == 1 else 0,
    )


def _description(record: Record, members: int) -> str:
    if _kind(record) in _EXCHANGES:
        return f"all_to_all of {record.dtype}"
    return f"{_kind(record)} of {_count(record, members):,} x {record.dtype}"


def _count(record: Record, members: int) -> int:
    match _kind(record):
        case Kind.BARRIER:
            return 0
        case Kind.SCATTER:
            return record.output_count
        case Kind.REDUCE_SCATTER | Kind.ALL_TO_ALL | Kind.ALL_TO_ALL_V:
            return record.input_count // members
        case _:
            return record.input_count


def _splits(group: _Group, call: _Call, scale: int) -> tuple[tuple[int, ...], ...]:
    members = len(group)
    sends, receives = np.zeros((2, members, members), np.int64)
    traced = np.isin(group, list(call))
    for member in np.flatnonzero(traced):
        record = call[group[member]]
        sends[member] = _in_elements(record.input_splits, record.input_count, members)
        receives[member] = _in_elements(record.output_splits, record.output_count, members)
    sends[np.ix_(~traced, traced)] = receives[np.ix_(traced, ~traced)].T

    # Between untraced ranks: in proportion to what each sends to, and gets from, the traced ones.
    sent, got = sends[:, traced].sum(axis=1)[~traced], sends[traced].sum(axis=0)[~traced]
    among = sends[np.ix_(traced, traced)].sum()
    guess = np.outer(sent / among, got) if among else np.add.outer(sent, got) / (2 * len(call))
    sends[np.ix_(~traced, ~traced)] = np.minimum(np.rint(guess), sends.max())
    receives[~traced] = sends.T[~traced]
    return agreed_splits((sends * scale).tolist(), (receives * scale).tolist())


def _in_elements(splits: tuple[int, ...], count: int, members: int) -> list[int]:
    """PyTorch splits a tensor's first dimension, and evenly if it is given no splits."""
    if not splits:
        return [count // members] * members
    if len(splits) != members:
        raise HcclError(f"there are {len(splits)} splits for a group of {members} ranks")
    row, rest = divmod(count, sum(splits) or 1)
    if rest:
        raise HcclError(f"splits that add up to {sum(splits):,} do not divide {count:,} elements")
    return [split * row for split in splits]
