"""What a user asks for: one collective on one group of ranks."""

import enum
from collections import Counter
from collections.abc import Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from hccl_compiler._kinds import (
    SHARE_ALIGNMENT,
    Kind,
    count_for_size,
    parse_dtype,
    parse_kind,
    parse_op,
    seeded_splits,
)
from hccl_compiler._names import suggestion
from hccl_compiler.errors import HcclError
from hccl_compiler.system import MAX_RANKS
from rtl.spec.wqe import ELEMENT_BYTES, MAX_LENGTH, MOVE_ONLY_DTYPES, DType, ReduceOp

__all__ = ["REDUCING", "Collective", "Kind", "agreed_splits"]

REDUCING = frozenset({Kind.ALL_REDUCE, Kind.REDUCE_SCATTER, Kind.REDUCE})

_MAX_COUNT = 1 << 48  # beyond any memory, and safe to add up in 64 bits


@dataclass(frozen=True, kw_only=True)
class Collective:
    """One collective on one group of ranks.

    A member is a position in `group`. `root`, `splits` and the order of blocks go by member.
    `kind`, `dtype` and `op` may be given by name, such as "all_reduce", "bf16" and "max".
    """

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
    capacity: int | None = None
    """Makes an AllToAllv dynamic: the device reads its splits from memory, and each may be up to
    this many elements. The input and the output then have a slot of that size for each member."""

    if TYPE_CHECKING:  # the constructor accepts more than the fields hold

        def __init__(
            self,
            *,
            kind: Kind | str,
            group: Sequence[int],
            count: int = ...,
            dtype: DType | str = ...,
            op: ReduceOp | str = ...,
            root: int = ...,
            splits: Sequence[Sequence[int]] | None = ...,
            in_place: bool = ...,
            capacity: int | None = ...,
        ) -> None: ...

    def __post_init__(self) -> None:
        for name, parse in (("kind", parse_kind), ("dtype", parse_dtype), ("op", parse_op)):
            if isinstance(value := getattr(self, name), str):
                with suppress(HcclError):  # every fault is left for `validate` to report
                    object.__setattr__(self, name, parse(value))
        # Lists and arrays would not compare or hash, and NumPy's integers would overflow.
        for name in ("group", "count", "root", "splits", "capacity"):
            object.__setattr__(self, name, _plain(getattr(self, name)))

    @classmethod
    def of_size(
        cls,
        kind: Kind | str,
        group: int | Sequence[int],
        size: int,
        *,
        dtype: DType | str = DType.FP32,
        op: ReduceOp | str = ReduceOp.SUM,
        root: int = 0,
        in_place: bool = False,
        seed: int | np.random.Generator = 1,
        alignment: int = SHARE_ALIGNMENT,
    ) -> Self:
        """The collective that nccl-tests runs for `size`, the bytes of its largest buffer.

        `group` lists the ranks, or is their number. Where a buffer is divided among the members,
        each share is rounded down to a multiple of `alignment` bytes. An AllToAllv draws its
        splits with `seed`.
        """
        kind, dtype = parse_kind(kind), parse_dtype(dtype)
        _require_member("dtype", dtype, DType)
        ranks = group if isinstance(group, Sized) else range(group)
        _require_group_size(len(ranks) if isinstance(group, Sized) else group)
        if size < 0:
            raise HcclError(f"a size cannot be negative, as {size} is")
        count = count_for_size(kind, len(ranks), size, ELEMENT_BYTES[dtype], alignment)
        uneven = kind is Kind.ALL_TO_ALL_V
        return cls(
            kind=kind,
            group=ranks,
            count=0 if uneven else count,
            dtype=dtype,
            op=op,
            root=root,
            splits=seeded_splits(len(ranks), count, seed) if uneven else None,
            in_place=in_place,
        )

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
            case Kind.ALL_TO_ALL_V if self.capacity is not None:
                return self.capacity * self.members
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
            case Kind.ALL_TO_ALL_V if self.capacity is not None:
                return self.capacity * self.members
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
        _require_group_size(self.members)
        for rank in self.group:
            _require_whole("a rank", rank, MAX_RANKS - 1)
        rank, times = Counter(self.group).most_common(1)[0]
        if times > 1:
            raise HcclError(f"rank {rank} is in the group {times} times")
        _require_whole("count", self.count, _MAX_COUNT)
        _require_whole("root", self.root, self.members - 1)
        if self.kind in REDUCING and self.op == ReduceOp.COPY:
            raise HcclError(f"{self.kind} needs sum, min or max, not copy")
        if self.kind in REDUCING and self.dtype in MOVE_ONLY_DTYPES:
            dtype = DType(self.dtype).name.lower()
            raise HcclError(f"{self.kind} cannot reduce {dtype}; use fp32, bf16, fp16 or int32")
        if self.capacity is not None:
            self._validate_dynamic()
        elif self.kind == Kind.ALL_TO_ALL_V:
            if self.splits is None:
                raise HcclError("all_to_all_v needs splits")
            _require_matrix("splits", self.splits, self.members)
        elif self.splits is not None:
            raise HcclError(f"only all_to_all_v takes splits, not {self.kind}")

    def _validate_dynamic(self) -> None:
        if self.kind != Kind.ALL_TO_ALL_V:
            raise HcclError(f"only all_to_all_v can be dynamic, not {self.kind}")
        if self.in_place:
            raise HcclError("a dynamic all_to_all_v cannot be in place")
        _require_whole("capacity", self.capacity, MAX_LENGTH // self.element_bytes)
        if self.splits is not None:  # as in a program that is bound to them
            _require_matrix("splits", self.splits, self.members)
            for sender, receiver in np.argwhere(np.array(self.splits) > (self.capacity or 0))[:1]:
                raise HcclError(
                    f"member {sender} sends {self.splits[sender][receiver]:,} elements to member "
                    f"{receiver}, but each pair has room for {self.capacity:,}"
                )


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
    if isinstance(value, range) and value[MAX_RANKS:]:
        return value  # too long to be valid, and perhaps to hold
    items = tuple(cast(Sequence[object], value))
    return items if set(map(type, items)) <= {int} else tuple(map(_plain, items))


def _require_member(name: str, value: object, choices: type[enum.Enum]) -> None:
    if value not in list(choices):
        names = [choice.name.lower() for choice in choices]
        hint = suggestion(value, names) if isinstance(value, str) else ""
        raise HcclError(
            f"{name} must be a {choices.__name__} ({', '.join(names)}), not {value!r}{hint}"
        )


def _require_group_size(members: int) -> None:
    if not 1 <= members <= MAX_RANKS:
        raise HcclError(f"a group has 1 to {MAX_RANKS} ranks, not {members}")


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
