"""What each rank asks for, and the collective that the members of a group agree on."""

from collections.abc import Sequence
from dataclasses import dataclass

from hccl_compiler.collective import REDUCING, Collective, Kind, agreed_splits
from hccl_compiler.errors import HcclError
from rtl.spec.wqe import DType, ReduceOp
from sim.inputs.names import ROOTED

_DTYPES = {
    "float32": DType.FP32,
    "bfloat16": DType.BF16,
    "float16": DType.FP16,
    "int32": DType.INT32,
}
_OPS = {"SUM": ReduceOp.SUM, "AVG": ReduceOp.SUM, "MIN": ReduceOp.MIN, "MAX": ReduceOp.MAX}
_IN_PLACE = (Kind.ALL_REDUCE, Kind.BROADCAST, Kind.REDUCE)


@dataclass(frozen=True, kw_only=True)
class Call:
    """One member's side of a collective, in torch's types and elements. It travels as JSON."""

    kind: str
    dtype: str = "uint8"
    element_bytes: int = 1
    count: int = 0
    op: str = "SUM"
    root: int = 0
    sends: Sequence[int] = ()
    receives: Sequence[int] = ()
    refusal: str | None = None
    """What is wrong with this member's arguments. The others must hear of it too."""

    def describe(self) -> str:
        """Everything that must be the same on all members."""
        if self.kind == Kind.BARRIER:
            return self.kind
        if self.kind == Kind.ALL_TO_ALL_V:
            return f"all_to_all of {self.dtype}"
        op = f" ({self.op})" if self.kind in REDUCING else ""
        root = f" with root {self.root}" if self.kind in ROOTED else ""
        return f"{self.kind}{op} of {self.count:,} {self.dtype}{root}"


def agree(calls: Sequence[Call], group: tuple[int, ...]) -> Collective:
    """Raises `HcclError` unless the calls match and the hardware can perform them."""
    first = calls[0]
    for rank, call in zip(group, calls, strict=True):
        if call.refusal:
            raise HcclError(f"{call.kind} on rank {rank}: {call.refusal}")
        if call.kind in REDUCING:
            _require_reducible(call, rank)
    for rank, call in zip(group, calls, strict=True):
        if call.describe() != first.describe():
            raise HcclError(
                f"mismatched collectives: rank {group[0]} called {first.describe()}, "
                f"but rank {rank} called {call.describe()}"
            )

    kind, width = Kind(first.kind), first.element_bytes
    if kind is Kind.ALL_TO_ALL_V:
        splits = agreed_splits([call.sends for call in calls], [call.receives for call in calls])
        splits = tuple(tuple(count * width for count in row) for row in splits)
        if len({count for row in splits for count in row}) > 1:
            return Collective(kind=kind, group=group, dtype=DType.UINT8, splits=splits)
        return Collective(kind=Kind.ALL_TO_ALL, group=group, dtype=DType.UINT8, count=splits[0][0])
    reduces = kind in REDUCING
    return Collective(
        kind=kind,
        group=group,
        count=first.count if reduces else first.count * width,
        dtype=_DTYPES[first.dtype] if reduces else DType.UINT8,
        op=_OPS[first.op],
        root=first.root,
        in_place=kind in _IN_PLACE,
    )


def _require_reducible(call: Call, rank: int) -> None:
    problem = f"{call.kind} on rank {rank}: the hardware cannot reduce"
    if call.op not in _OPS:
        raise HcclError(f"{problem} by {call.op}; use {', '.join(_OPS)}")
    if call.dtype not in _DTYPES:
        raise HcclError(f"{problem} {call.dtype}; use {', '.join(_DTYPES)}")
    if (call.op, call.dtype) == ("AVG", "int32"):
        raise HcclError(f"{problem} int32 by AVG; use SUM")
