"""The collectives that the chips run for a call on which the members agree."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from hccl_compiler.collective import REDUCING, Collective, Kind, agreed_splits
from rtl.spec.wqe import DType
from sim.torch_backend._calls import CHIP_DTYPES, CHIP_OPS, SEND, Call

_IN_PLACE = (Kind.ALL_REDUCE, Kind.BROADCAST, Kind.REDUCE)
_FOR_THE_HOST = {Kind.ALL_REDUCE: Kind.ALL_GATHER, Kind.REDUCE: Kind.GATHER}

_Group = tuple[int, ...]


class Launch(NamedTuple):
    collective: Collective
    inputs: Sequence[bytes]


def plan(calls: Sequence[Call], data: Sequence[bytes], group: _Group) -> list[Launch]:
    """A member's result is what it gets out of these launches, one after another."""
    call, members = calls[0], len(group)
    width = call.element_bytes
    if call.kind == SEND:
        return [Launch(_exchange(group, [[0, call.count], [0, 0]], width), data)]
    if call.kind == Kind.ALL_TO_ALL:
        splits = agreed_splits([each.sends for each in calls], [each.receives for each in calls])
        return [Launch(_exchange(group, splits, width), data)]
    if call.sparse or call.receives:  # an uneven AllGather: each sends its share to all
        splits = [[each.count] * members for each in calls]
        return [Launch(_exchange(group, splits, width), [share * members for share in data])]
    if call.kind == Kind.REDUCE_SCATTER and call.host_reduces:
        shares = call.sends or [call.count] * members
        return [Launch(_exchange(group, [shares] * members, width), data)]
    if call.sends:
        return _reduce_each_share(call, data, group)

    kind = _FOR_THE_HOST[Kind(call.kind)] if call.host_reduces else Kind(call.kind)
    reduces = kind in REDUCING
    collective = Collective(
        kind=kind,
        group=group,
        count=call.count if reduces else call.count * width,
        dtype=CHIP_DTYPES[call.dtype] if reduces else DType.UINT8,
        op=CHIP_OPS[call.op if reduces else "SUM"],
        root=call.root,
        in_place=kind in _IN_PLACE,
    )
    return [Launch(collective, data)]


def _exchange(group: _Group, counts: Sequence[Sequence[int]], width: int) -> Collective:
    splits = [[count * width for count in row] for row in counts]
    if len({size for row in splits for size in row}) > 1:
        return Collective(kind=Kind.ALL_TO_ALL_V, group=group, dtype=DType.UINT8, splits=splits)
    return Collective(kind=Kind.ALL_TO_ALL, group=group, dtype=DType.UINT8, count=splits[0][0])


def _reduce_each_share(call: Call, data: Sequence[bytes], group: _Group) -> list[Launch]:
    """An uneven ReduceScatter, as a Reduce to each member that has a share."""
    edges = accumulate((count * call.element_bytes for count in call.sends), initial=0)
    return [
        Launch(
            Collective(
                kind=Kind.REDUCE,
                group=group,
                count=call.sends[member],
                dtype=CHIP_DTYPES[call.dtype],
                op=CHIP_OPS[call.op],
                root=member,
                in_place=True,
            ),
            [whole[start:end] for whole in data],
        )
        for member, (start, end) in enumerate(pairwise(edges))
        if end > start
    ]
