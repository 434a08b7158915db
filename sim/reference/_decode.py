"""One WQE as the engine sees it, and the reasons for which the engine refuses it."""

from typing import NamedTuple

from rtl.spec.config import ChipConfig
from rtl.spec.wqe import (
    ELEMENT_BYTES,
    FLAG_BYTES,
    MAX_LENGTH,
    MOVE_ONLY_DTYPES,
    Compare,
    DType,
    Flow,
    Opcode,
    ReduceOp,
)

_OPCODES, _OPS, _COMPARES = frozenset(Opcode), frozenset(ReduceOp), frozenset(Compare)
_ALL_FLOW = int(Flow.FENCE | Flow.SYNC | Flow.RX_SYNC)


class Fields(NamedTuple):
    """The fields of `Wqe` that carry meaning, as Python integers."""

    opcode: int
    flow: int
    wqe_sync: int
    dtype: int
    op: int
    compare: int
    nic: int
    length: int
    qp: int
    source: int
    operand: int
    target: int
    value: int
    rkey: int
    spare0: int
    spare1: int
    spare2: int


def why_bad(wqe: Fields, index: int, chip: ChipConfig) -> str | None:
    """What is wrong with a WQE that is at `index` in its subgraph, if anything."""
    if wqe.opcode not in _OPCODES:
        return f"unknown opcode {wqe.opcode}"
    if wqe.flow & ~_ALL_FLOW:
        return f"unknown flow-control flags {wqe.flow:#x}"
    if wqe.spare0 or wqe.spare1 or wqe.spare2:
        return "a spare field is not zero"
    if wqe.wqe_sync > index:
        return f"wqe_sync of {wqe.wqe_sync} reaches before the subgraph's first WQE"
    if wqe.opcode == Opcode.NOP:
        return None
    if wqe.opcode in (Opcode.SET, Opcode.WAIT):
        return _why_bad_flag(wqe)
    if wqe.length > MAX_LENGTH:
        return f"a length of {wqe.length} is above the limit of {MAX_LENGTH}"
    if wqe.opcode == Opcode.REDUCE:
        return _why_bad_reduce(wqe)
    if wqe.nic >= chip.nics or wqe.qp >= chip.nic.qps:
        return f"the chip has no QP {wqe.qp} on NIC {wqe.nic}"
    return None


def _why_bad_flag(wqe: Fields) -> str | None:
    address = wqe.target if wqe.opcode == Opcode.SET else wqe.source
    if address % FLAG_BYTES:
        return f"the flag address {address:#x} is misaligned"
    if wqe.opcode == Opcode.WAIT and wqe.compare not in _COMPARES:
        return f"unknown comparison {wqe.compare}"
    return None


def _why_bad_reduce(wqe: Fields) -> str | None:
    if wqe.dtype not in ELEMENT_BYTES:
        return f"unknown type {wqe.dtype}"
    if wqe.op not in _OPS:
        return f"unknown op {wqe.op}"
    sources = (wqe.source,) if wqe.op == ReduceOp.COPY else (wqe.source, wqe.operand)
    if any(0 < abs(source - wqe.target) < wqe.length for source in sources):
        return "the target overlaps a source in part"
    if wqe.op == ReduceOp.COPY:
        return None
    if wqe.dtype in MOVE_ONLY_DTYPES:
        return f"{DType(wqe.dtype).name} cannot be reduced"
    element = ELEMENT_BYTES[DType(wqe.dtype)]
    if wqe.length % element:
        return f"a length of {wqe.length} is not whole elements"
    if (wqe.source | wqe.operand | wqe.target) % element:
        return "an address is misaligned"
    return None
