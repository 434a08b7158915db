"""What a user asks for: one collective on one group of ranks."""

import enum
from dataclasses import dataclass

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
