"""One WQE as the engine sees it, and the reasons for which the engine refuses it."""

from typing import NamedTuple

from rtl.spec.config import ChipConfig
from rtl.spec.wqe import (
    ALTERNATE_ALIGNMENT,
    ALTERNATES,
    ELEMENT_BYTES,
    FLAG_BYTES,
    FLAG_PAGE_BYTES,
    GRANULE_BYTES,
    LAUNCH_FLAG_BYTES,
    MAX_AWAITED_FLAGS,
    MAX_LENGTH,
    MODES,
    MOVE_ONLY_DTYPES,
    SLICES,
    Compare,
    DType,
    Flow,
    Mode,
    Opcode,
    ReduceOp,
)

_OPCODES, _OPS, _COMPARES = frozenset(Opcode), frozenset(ReduceOp), frozenset(Compare)
_ALL_FLOW = int(Flow.FENCE | Flow.SYNC | Flow.RX_SYNC)
_MODES: dict[int, int] = {opcode: int(modes) for opcode, modes in MODES.items()}
_ALTERNATES = {field: int(bit) for field, bit in ALTERNATES.items()}
_SIGNAL, _SIZED, _CAPPED = int(Mode.SIGNAL), int(Mode.SIZED), int(Mode.CAPPED)
_ALTERNATING = sum(_ALTERNATES.values())


class Fields(NamedTuple):
    """The fields of `Wqe`, as Python integers."""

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
    mode: int
    number: int
    """The field `count`, whose name a tuple has taken."""
    place: int
    alternate: int
    spare0: int
    spare1: int
    spare2: int

    @property
    def signals(self) -> bool:
        return bool(self.mode & _SIGNAL)

    @property
    def sized(self) -> bool:
        return bool(self.mode & _SIZED)

    def most_elements(self) -> int | None:
        """The largest count that is no fault in a sized WQE, if it is capped."""
        end = self.spare0 * GRANULE_BYTES + self.length
        return end // ELEMENT_BYTES[DType(self.dtype)] if self.mode & _CAPPED else None

    def for_count(self, elements: int) -> "Fields | None":
        """What a sized WQE acts as, or None if it completes at once."""
        reached = elements * ELEMENT_BYTES[DType(self.dtype)] - self.spare0 * GRANULE_BYTES
        starts = range(0, min(reached, self.length), GRANULE_BYTES)
        first, last = self.place, SLICES - self.number
        own = starts[len(starts) * first // SLICES : len(starts) * last // SLICES]
        if self.opcode == Opcode.SET:
            return None if own else self
        if not own:
            return None
        offset, end = own[0], min(own[-1] + GRANULE_BYTES, starts.stop)
        return self._replace(
            source=self.source + offset, target=self.target + offset, length=end - offset
        )

    def in_even_launch(self) -> "Fields":
        """With the addresses that alternate moved."""
        moved = [field for field, bit in _ALTERNATES.items() if self.mode & bit]
        return self._replace(**{field: getattr(self, field) + self.alternate for field in moved})

    def operands(self) -> list[int]:
        """The addresses that a REDUCE reads, in the order in which it combines them."""
        if self.op == ReduceOp.COPY:
            return [self.source]
        if not self.number:
            return [self.source, self.operand]
        addresses = [self.operand + n * self.value for n in range(self.number - 1)]
        addresses.insert(self.place, self.source)
        return addresses


COLUMNS = ["count" if field == "number" else field for field in Fields._fields]
"""The columns of `WQE_DTYPE` that make a `Fields`."""


def why_bad(wqe: Fields, index: int, chip: ChipConfig, *, counted: bool) -> str | None:
    """What is wrong with a WQE that is at `index` in its subgraph, if anything."""
    if wqe.opcode not in _OPCODES:
        return f"unknown opcode {wqe.opcode}"
    if wqe.flow & ~_ALL_FLOW:
        return f"unknown flow-control flags {wqe.flow:#x}"
    if wqe.spare1 or ((wqe.spare0 or wqe.spare2) and not wqe.sized):
        return "a spare field is not zero"
    if wqe.wqe_sync > index:
        return f"wqe_sync of {wqe.wqe_sync} reaches before the subgraph's first WQE"
    if wqe.mode and (reason := _why_bad_mode(wqe, counted)):
        return reason
    if wqe.opcode == Opcode.NOP:
        return None
    if wqe.opcode in (Opcode.SET, Opcode.WAIT):
        return None if wqe.signals else _why_bad_flag(wqe)
    if wqe.length > MAX_LENGTH:
        return f"a length of {wqe.length} is above the limit of {MAX_LENGTH}"
    if wqe.opcode == Opcode.REDUCE:
        return _why_bad_reduce(wqe, chip.nmc.operands)
    if wqe.nic >= chip.nics or wqe.qp >= chip.nic.qps:
        return f"the chip has no QP {wqe.qp} on NIC {wqe.nic}"
    return None


def _why_bad_mode(wqe: Fields, counted: bool) -> str | None:
    if wqe.mode & ~_MODES.get(wqe.opcode, 0):
        return f"its opcode cannot have the mode {wqe.mode:#x}"
    if not counted:
        return "it has a mode, but the program has no launch counter"
    if wqe.mode & _ALTERNATING and wqe.alternate % ALTERNATE_ALIGNMENT:
        return f"an alternate of {wqe.alternate} is not a multiple of {ALTERNATE_ALIGNMENT}"
    if wqe.mode & (_SIZED | _CAPPED) and (reason := _why_bad_sizing(wqe)):
        return reason
    if not wqe.signals:
        return None
    flag = {Opcode.WRITE: wqe.operand, Opcode.SET: wqe.target}.get(Opcode(wqe.opcode), wqe.source)
    if flag % LAUNCH_FLAG_BYTES:
        return f"the launch flag at {flag:#x} is misaligned"
    if wqe.opcode == Opcode.WAIT:
        if not 1 <= wqe.number <= MAX_AWAITED_FLAGS:
            return f"it waits for {wqe.number} launch flags, not from 1 to {MAX_AWAITED_FLAGS}"
        if flag % FLAG_PAGE_BYTES + wqe.number * LAUNCH_FLAG_BYTES > FLAG_PAGE_BYTES:
            return "its launch flags lie in two pages"
    return None


def _why_bad_sizing(wqe: Fields) -> str | None:
    if not wqe.sized:
        return "it is capped, but not sized"
    if wqe.opcode == Opcode.REDUCE and wqe.op != ReduceOp.COPY:
        return "a REDUCE can be sized only if it is a COPY"
    if wqe.spare2 % FLAG_BYTES:
        return f"the count at {wqe.spare2:#x} is misaligned"
    if wqe.dtype not in ELEMENT_BYTES:
        return f"unknown type {wqe.dtype}"
    if wqe.length > MAX_LENGTH:
        return f"a length of {wqe.length} is above the limit of {MAX_LENGTH}"
    if wqe.place + wqe.number >= SLICES:
        return f"it starts at slice {wqe.place} and omits the last {wqe.number}, so it has none"
    return None


def _why_bad_flag(wqe: Fields) -> str | None:
    address = wqe.target if wqe.opcode == Opcode.SET else wqe.source
    if address % FLAG_BYTES:
        return f"the flag address {address:#x} is misaligned"
    if wqe.opcode == Opcode.WAIT and wqe.compare not in _COMPARES:
        return f"unknown comparison {wqe.compare}"
    return None


def _why_bad_reduce(wqe: Fields, most_operands: int) -> str | None:
    if wqe.dtype not in ELEMENT_BYTES:
        return f"unknown type {wqe.dtype}"
    if wqe.op not in _OPS:
        return f"unknown op {wqe.op}"
    if wqe.op != ReduceOp.COPY and wqe.number:
        if not 2 <= wqe.number <= most_operands:
            return f"a count of {wqe.number} operands is not from 2 to {most_operands}"
        if wqe.place >= wqe.number:
            return f"{wqe.number} operands have no place {wqe.place}"
    if any(0 < abs(source - wqe.target) < wqe.length for source in wqe.operands()):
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
    if wqe.number and wqe.value % element:
        return f"a stride of {wqe.value} is not whole elements"
    return None
