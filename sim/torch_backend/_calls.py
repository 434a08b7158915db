"""What each rank asks for, and whether the members of a group agree."""

from collections.abc import Sequence
from dataclasses import dataclass

from hccl_compiler.collective import REDUCING, Kind
from hccl_compiler.errors import HcclError
from rtl.spec.wqe import DType, ReduceOp
from sim.inputs.names import ROOTED

SEND, RECV = "send", "recv"

CHIP_DTYPES = {
    "float32": DType.FP32,
    "bfloat16": DType.BF16,
    "float16": DType.FP16,
    "int32": DType.INT32,
}
CHIP_OPS = {
    "SUM": ReduceOp.SUM,
    "AVG": ReduceOp.SUM,
    "PREMUL_SUM": ReduceOp.SUM,
    "MIN": ReduceOp.MIN,
    "MAX": ReduceOp.MAX,
}


@dataclass(frozen=True, kw_only=True)
class Call:
    """One member's side of an exchange, in torch's types and elements. It travels as JSON."""

    kind: str
    """A `Kind`, or `SEND` or `RECV`."""
    dtype: str = "uint8"
    element_bytes: int = 1
    count: int = 0
    op: str = "SUM"
    root: int = 0
    sends: Sequence[int] = ()
    """For each member, in an AllToAll or an uneven ReduceScatter."""
    receives: Sequence[int] = ()
    """From each member, in an AllToAll or an uneven AllGather."""
    sparse: str | None = None
    """The type and shape of a sparse tensor. `count` is then the bytes that it packs into."""
    refusal: str | None = None
    """What is wrong with this member's arguments. The others must hear of it too."""

    @property
    def host_reduces(self) -> bool:
        if self.kind not in REDUCING:
            return False
        on_chip = self.dtype in CHIP_DTYPES and self.op in CHIP_OPS
        return not on_chip or (self.dtype, self.op) == ("int32", "AVG")

    def describe(self) -> str:
        """Everything that must be the same on all members."""
        if self.kind == Kind.BARRIER:
            return self.kind
        if self.kind == Kind.ALL_TO_ALL:
            return f"all_to_all of {self.dtype}"
        op = f" ({self.op})" if self.kind in REDUCING else ""
        root = f" with root {self.root}" if self.kind in ROOTED else ""
        count = list(self.sends or self.receives) or f"{self.count:,}"
        return f"{self.kind}{op} of {self.sparse or f'{count} {self.dtype}'}{root}"


def require_agreement(calls: Sequence[Call], group: tuple[int, ...]) -> None:
    for rank, call in zip(group, calls, strict=True):
        if call.refusal:
            raise HcclError(f"{call.kind} on rank {rank}: {call.refusal}")
    first = calls[0]
    what = "send and recv" if first.kind == SEND else "collectives"
    for rank, call in zip(group, calls, strict=True):
        if call.describe().replace(RECV, SEND) != first.describe():
            raise HcclError(
                f"mismatched {what}: rank {group[0]} called {first.describe()}, "
                f"but rank {rank} called {call.describe()}"
            )
