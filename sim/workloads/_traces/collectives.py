"""Makes a `Collective` of what the members of a meeting recorded."""

import re

import numpy as np

from hccl_compiler.collective import REDUCING, Collective, Kind
from hccl_compiler.errors import HcclError
from rtl.spec.wqe import DType
from sim.inputs.names import ROOTED
from sim.workloads._limits import require_few_pairs
from sim.workloads._traces.calls import DTYPES, EXCHANGES, Call
from sim.workloads._traces.meetings import Meeting
from sim.workloads._traces.splits import exchanged, shares_of
from sim.workloads._traces.trace import Job

_SHARED = (Kind.ALL_GATHER, Kind.REDUCE_SCATTER)
_NO_SIZE = (
    "the trace has no size, so one element stands in and the time is far too short; "
    "profile the CPU too, with record_shapes=True and without CUDA graphs"
)


def describe_meetings(job: Job, meetings: list[Meeting]) -> None:
    try:
        require_few_pairs(sum(len(each.group) ** 2 for each in meetings if _is_uneven(each)))
    except HcclError as error:
        raise HcclError(f"{job.name}: {error}") from None
    known: dict[Collective, Collective] = {}
    for meeting in meetings:
        try:
            if (collective := _collective(meeting)) not in known:
                collective.validate()
        except HcclError as error:
            rank, call = next(iter(meeting.calls.items()))
            raise HcclError(f"{job.traces[rank].name}, {call.label}: {error}") from None
        meeting.collective = known.setdefault(collective, collective)


def _is_uneven(meeting: Meeting) -> bool:
    calls = [call for call in meeting.calls.values() if call.is_sized]
    if calls and calls[0].kind in EXCHANGES:
        totals = {count for call in calls for count in (call.input_count, call.output_count)}
        return len(totals - {None}) > 1 or any(c.input_splits or c.output_splits for c in calls)
    if calls and calls[0].kind in _SHARED:
        shares = {share for call in calls for share in call.shares or [call.share]}
        return len(shares - {None}) > 1
    return False


def _collective(meeting: Meeting) -> Collective:
    group, calls = meeting.group, meeting.calls
    _require_agreement(meeting)
    first = max(calls.values(), key=lambda call: (call.is_sized, bool(call.dtype)))
    kind = Kind.ALL_TO_ALL_V if meeting.is_message else Kind(first.family or "")
    if kind is Kind.BARRIER:
        return Collective(kind=kind, group=group)
    doubts = [] if first.is_sized else [_NO_SIZE]
    if first.is_sized and not first.dtype:
        doubts.append("the trace has no type, so float32 stands in")
    elif first.is_sized and not re.search(r"\d|^bool$", first.dtype):
        doubts.append(f"the type {first.dtype[:40]} is unknown, so each element counts as a byte")
    # What is only moved may be of any type, and goes as bytes.
    dtype = DTYPES.get(first.dtype or "float32", DType.UINT8)
    scale = first.element_bytes if dtype is DType.UINT8 else 1
    count, splits, root = 0, None, 0
    if meeting.is_message:
        splits = [[0, scale * (first.block if first.block is not None else 1)], [0, 0]]
    elif _is_uneven(meeting):
        by_member = {group.index(rank): call for rank, call in calls.items() if call.is_sized}
        splits = (_splits(kind, len(group), by_member, doubts) * scale).tolist()
    else:
        count = scale * _count(first, len(group))
        if kind in EXCHANGES and first.is_sized and first.input_splits is None:
            doubts.append("the trace has no splits, so they are taken to be even")
        if kind in REDUCING and dtype is DType.UINT8:
            doubts.append(
                f"the hardware cannot reduce {first.dtype}, so as many bytes of int32 are timed"
            )
            dtype, count = DType.INT32, -(-count // 4)
    if kind in ROOTED:
        if len(roots := {call.root for call in calls.values()} - {None}) == 1:
            root = roots.pop() or 0
        else:
            doubts.append("the trace has no root, so the group's first rank stands in")
    for call in calls.values():
        for doubt in doubts:
            call.doubt(doubt)
    kind = kind if splits is None else Kind.ALL_TO_ALL_V
    return Collective(kind=kind, group=group, dtype=dtype, count=count, splits=splits, root=root)


def _require_agreement(meeting: Meeting) -> None:
    if meeting.is_message:  # a receive's buffer may be the larger
        return
    (lowest, first), *others = meeting.calls.items()
    for rank, call in others:
        facts = (first.family, call.family), (first.block, call.block), (first.dtype, call.dtype)
        if any(one != other and not {one, other} & {None, ""} for one, other in facts):
            raise HcclError(
                f"rank {lowest} has {_describe(first)} where rank {rank} has {_describe(call)}; "
                "are these traces of one run?"
            )


def _describe(call: Call) -> str:
    count = "" if call.block is None else f"{call.block:,} x "
    return f"{call.family} of {count}{call.dtype or 'an unknown type'}"


def _count(call: Call, members: int) -> int:
    if not call.is_sized:
        return 1
    if call.kind in _SHARED and call.share is not None:
        return call.share
    if call.kind in (*_SHARED, *EXCHANGES) or call.block is None:
        return max(call.input_count or 0, call.output_count or 0) // members
    return call.block


def _splits(kind: Kind, members: int, calls: dict[int, Call], doubts: list[str]) -> np.ndarray:
    if kind in EXCHANGES:
        return exchanged(members, calls, doubts)
    to_each = np.tile(shares_of(members, calls, doubts), (members, 1))
    if kind is Kind.ALL_GATHER:
        return to_each.T
    doubts.append("an uneven ReduceScatter is timed as an AllToAllv of its shares, with no sums")
    return to_each
