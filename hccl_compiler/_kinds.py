"""The kinds of collective, the names that users give them, and what a size means for each."""

import enum

import numpy as np

from hccl_compiler._names import choose
from rtl.spec.wqe import DType, ReduceOp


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


ROOTED = (Kind.BROADCAST, Kind.REDUCE, Kind.GATHER, Kind.SCATTER)
UNDIVIDED = frozenset({Kind.ALL_REDUCE, Kind.BROADCAST, Kind.REDUCE, Kind.SEND_RECV})
"""The kinds whose buffer is one block. The others have a block for each member."""
DIVIDED_INPUT = (Kind.REDUCE_SCATTER, Kind.ALL_TO_ALL, Kind.SCATTER)
"""The kinds whose input is an equal block for each member."""

SHARE_ALIGNMENT = 16  # nccl-tests rounds a member's share down to a multiple of these bytes

_KINDS = {kind.value: kind for kind in Kind}
_DTYPES = {dtype.name.lower(): dtype for dtype in DType}
_DTYPE_ALIASES = {
    "float": DType.FP32,
    "float32": DType.FP32,
    "bfloat16": DType.BF16,
    "half": DType.FP16,
    "float16": DType.FP16,
    "int": DType.INT32,
    "f8e4m3": DType.FP8_E4M3,
    "f8e5m2": DType.FP8_E5M2,
    "float8_e4m3fn": DType.FP8_E4M3,
    "float8_e5m2": DType.FP8_E5M2,
}
_OPS = {op.name.lower(): op for op in (ReduceOp.SUM, ReduceOp.MIN, ReduceOp.MAX)}


def parse_kind(text: Kind | str) -> Kind:
    return text if isinstance(text, Kind) else choose("collective", text, _KINDS)


def parse_dtype(text: DType | str) -> DType:
    return choose("type", text, _DTYPES, _DTYPE_ALIASES) if isinstance(text, str) else text


def parse_op(text: ReduceOp | str) -> ReduceOp:
    return choose("reduction", text, _OPS) if isinstance(text, str) else text


def count_for_size(
    kind: Kind, members: int, size: int, element_bytes: int, alignment: int = SHARE_ALIGNMENT
) -> int:
    """The `Collective.count` for a size. For an AllToAllv, it is the nominal count of a pair."""
    if kind is Kind.BARRIER:
        return 0
    if kind in UNDIVIDED:
        return size // element_bytes
    return size // members // alignment * alignment // element_bytes


def seeded_splits(
    members: int, share: int, seed: int | np.random.Generator
) -> tuple[tuple[int, ...], ...]:
    """For an AllToAllv that has only a size: from none to twice the nominal share for each pair."""
    limit = min(2 * share, 1 << 62)
    counts = np.random.default_rng(seed).integers(0, limit, (members, members), endpoint=True)
    return tuple(tuple(row.tolist()) for row in counts)
