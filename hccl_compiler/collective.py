"""What a user asks for: one collective on one group of ranks."""

import enum
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from hccl_compiler.errors import HcclError
from hccl_compiler.system import MAX_RANKS
from rtl.spec.wqe import ELEMENT_BYTES, DType, ReduceOp


class Kind(enum.StrEnum):
    ALL_REDUCE = "all_reduce"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_GATHER = "all_gather"
    ALL_TO_ALL = "all_to_all"
    ALL_TO_ALL_V = "all_to_all_v"
    BROADCAST = "broadcast"
    REDUCE = "reduce"
    GATHER = "gather"
    SCATTER = "scatter"
    SEND_RECV = "send_recv"
    BARRIER = "barrier"


REDUCING = frozenset({Kind.ALL_REDUCE, Kind.REDUCE_SCATTER, Kind.REDUCE})

_MAX_COUNT = 1 << 48  # beyond any memory, and safe to add up in 64 bits


@dataclass(frozen=True, kw_only=True)
class Collective:
    """A member is a position in `group`. `root`, `splits` and the order of blocks go by member."""

    kind: Kind
    group: tuple[int, ...]
    """The ranks that take part."""
    count: int = 0
    """Elements in a block, as in nccl-tests: the whole buffer for AllReduce, Broadcast, Reduce
    and SendRecv, and one member's share for the others. AllToAllv takes `splits` instead."""
    dtype: DType = DType.FP32
    op: ReduceOp = ReduceOp.SUM
    root: int = 0
    splits: tuple[tuple[int, ...], ...] | None = None
    """Elements that each member (the row) sends to each member (the column)."""
    in_place: bool = False

    def __post_init__(self) -> None:
        # Lists and arrays would not compare or hash, and NumPy's integers would overflow.
        for name in ("group", "count", "root", "splits"):
            object.__setattr__(self, name, _plain(getattr(self, name)))

    @property
    def members(self) -> int:
        return len(self.group)

    @property
    def element_bytes(self) -> int:
        return ELEMENT_BYTES[self.dtype]

    def input_count(self, member: int) -> int:
        """Elements that `member` puts in."""
        match self.kind:
            case Kind.BARRIER:
                return 0
            case Kind.ALL_TO_ALL_V:
                return sum((self.splits or ())[member])
            case Kind.BROADCAST | Kind.SCATTER if member != self.root:
                return 0
            case Kind.REDUCE_SCATTER | Kind.ALL_TO_ALL | Kind.SCATTER:
                return self.count * self.members
            case _:
                return self.count

    def output_count(self, member: int) -> int:
        """Elements that `member` gets out."""
        match self.kind:
            case Kind.BARRIER:
                return 0
            case Kind.ALL_TO_ALL_V:
                return sum(row[member] for row in self.splits or ())
            case Kind.REDUCE | Kind.GATHER if member != self.root:
                return 0
            case Kind.ALL_GATHER | Kind.ALL_TO_ALL | Kind.GATHER:
                return self.count * self.members
            case _:
                return self.count

    def validate(self) -> None:
        """Raises `HcclError` unless the fields make sense together."""
        _require_member("kind", self.kind, Kind)
        _require_member("dtype", self.dtype, DType)
        _require_member("op", self.op, ReduceOp)
        if not 1 <= self.members <= MAX_RANKS:
            raise HcclError(f"a group has 1 to {MAX_RANKS} ranks, not {self.members}")
        for rank in self.group:
            _require_whole("a rank", rank, MAX_RANKS - 1)
        rank, times = Counter(self.group).most_common(1)[0]
        if times > 1:
            raise HcclError(f"rank {rank} is in the group {times} times")
        _require_whole("count", self.count, _MAX_COUNT)
        _require_whole("root", self.root, self.members - 1)
        if self.kind in REDUCING and self.op == ReduceOp.COPY:
            raise HcclError(f"{self.kind} needs sum, min or max, not copy")
        if self.kind in REDUCING and self.dtype == DType.UINT8:
            raise HcclError(f"{self.kind} cannot reduce uint8; use fp32, bf16, fp16 or int32")
        if self.kind == Kind.ALL_TO_ALL_V:
            if self.splits is None:
                raise HcclError("all_to_all_v needs splits")
            _require_matrix("splits", self.splits, self.members)
        elif self.splits is not None:
            raise HcclError(f"only all_to_all_v takes splits, not {self.kind}")


def agreed_splits(
    sends: Sequence[Sequence[int]], receives: Sequence[Sequence[int]]
) -> tuple[tuple[int, ...], ...]:
    """The splits of an AllToAllv, from what each member says it sends to and receives from each.

    Raises `HcclError`, naming the pair, if a sender and a receiver disagree.
    """
    sends, receives = _plain(sends), _plain(receives)
    _require_matrix("send splits", sends, len(sends))
    _require_matrix("receive splits", receives, len(sends))
    for sender, receiver in np.argwhere(np.array(sends) != np.array(receives).T)[:1]:
        raise HcclError(
            f"the splits disagree: member {sender} sends {sends[sender][receiver]} elements to "
            f"member {receiver}, which expects {receives[receiver][sender]}"
        )
    return tuple(map(tuple, sends))


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list | tuple | range):
        return value
    items = tuple(cast(Sequence[object], value))
    return items if set(map(type, items)) <= {int} else tuple(map(_plain, items))


def _require_member(name: str, value: object, choices: type[enum.Enum]) -> None:
    if value not in list(choices):
        names = ", ".join(choice.name for choice in choices)
        raise HcclError(f"{name} must be a {choices.__name__} ({names}), not {value!r}")


def _require_whole(name: str, value: object, most: int) -> None:
    if not isinstance(value, int) or not 0 <= value <= most:
        raise HcclError(f"{name} must be a whole number from 0 to {most:,}, not {value!r}")


def _require_matrix(name: str, rows: Sequence[Sequence[int]], members: int) -> None:
    if len(rows) != members:
        raise HcclError(f"{name} need a row for each of {members} members, not {len(rows)} rows")
    for member, row in enumerate(rows):
        if len(row) != members:
            raise HcclError(f"row {member} of the {name} has {len(row)} counts, not {members}")
        if set(map(type, row)) != {int} or min(row) < 0 or max(row) > _MAX_COUNT:
            for column, count in enumerate(row):
                _require_whole(f"row {member}, column {column} of the {name}", count, _MAX_COUNT)
