"""The work-queue entry (WQE): the message engine's instruction. docs/programs.md is its manual."""

from typing import Any

import numpy as np
from amaranth.lib import data, enum

from rtl.spec.layout import numpy_dtype, size_in_bytes

__all__ = [
    "CANONICAL_NAN",
    "ELEMENT_BYTES",
    "FLAG_BYTES",
    "LAUNCH_FLAG_BYTES",
    "MAX_LENGTH",
    "MOVE_ONLY_DTYPES",
    "TRAITS",
    "WQE_BYTES",
    "WQE_DTYPE",
    "Compare",
    "DType",
    "Flow",
    "Mode",
    "Opcode",
    "ReduceOp",
    "Trait",
    "Wqe",
    "opcodes_with",
]

MAX_LENGTH = 1 << 31
"""The most bytes that one WQE may move, which is the longest RDMA message."""

FLAG_BYTES = 4
"""SET and WAIT work on aligned, unsigned words of this size."""

LAUNCH_FLAG_BYTES = 2 * FLAG_BYTES
"""An aligned pair of words. Odd launches raise it by storing their number in the first, and even
launches in the second."""

MAX_AWAITED_FLAGS = 128
"""The most launch flags of one WAIT."""

FLAG_PAGE_BYTES = 4096
"""The launch flags of one WAIT lie within an aligned block of this size, so one burst reads all."""

ALTERNATE_ALIGNMENT = 64
"""`Wqe.alternate` is a multiple of this."""

GRANULE_BYTES = 4096
"""A sized WQE skips bytes, and cuts its range into slices, in units of this."""

SLICES = 256
"""A sized WQE takes a run of this many slices of its range."""


class Opcode(enum.IntEnum, shape=8):
    """Zero is no opcode, so that running into cleared memory is a fault."""

    SEND = 1  # source -> the buffer of the peer's next RECV
    RECV = 2  # target <- the peer's next SEND; or takes its next WRITE_IMM and leaves target alone
    WRITE = 3  # source -> target at the peer, under rkey
    WRITE_IMM = 4  # a WRITE that also completes the peer's next RECV, and carries value
    REDUCE = 5  # target = source (op) operand
    SET = 6  # the word at target = value
    WAIT = 7  # holds its subgraph until: the word at source (compare) value
    NOP = 8  # does nothing, to carry one more flow-control field


class Trait(enum.Flag):
    """What an opcode does. Code that treats several opcodes alike uses the tuples below."""

    NETWORK = enum.auto()  # a NIC carries it out, on the QP that `nic` and `qp` name
    SENDS = enum.auto()  # puts a message on the wire
    READS = enum.auto()  # reads memory at `source`
    WRITES = enum.auto()  # may write memory at `target`, which is the peer's if it also SENDS
    TAKES_RECV = enum.auto()  # its message completes the peer's next RECV


_SENDS_SOURCE = Trait.NETWORK | Trait.SENDS | Trait.READS

TRAITS: dict[Opcode, Trait] = {
    Opcode.SEND: _SENDS_SOURCE | Trait.TAKES_RECV,
    Opcode.RECV: Trait.NETWORK | Trait.WRITES,
    Opcode.WRITE: _SENDS_SOURCE | Trait.WRITES,
    Opcode.WRITE_IMM: _SENDS_SOURCE | Trait.WRITES | Trait.TAKES_RECV,
    Opcode.REDUCE: Trait.READS | Trait.WRITES,
    Opcode.SET: Trait.WRITES,
    Opcode.WAIT: Trait.READS,
    Opcode.NOP: Trait(0),
}


def opcodes_with(traits: Trait) -> tuple[Opcode, ...]:
    """The opcodes that have all of `traits`, as a tuple, which NumPy and Numba both accept."""
    return tuple(opcode for opcode in Opcode if traits in TRAITS[opcode])


OPCODES = tuple(Opcode)
NETWORK_OPCODES = opcodes_with(Trait.NETWORK)
SENDING_OPCODES = opcodes_with(Trait.SENDS)
READING_OPCODES = opcodes_with(Trait.READS)
WRITING_OPCODES = opcodes_with(Trait.WRITES)
REMOTE_WRITE_OPCODES = opcodes_with(Trait.SENDS | Trait.WRITES)
RECV_TAKING_OPCODES = opcodes_with(Trait.TAKES_RECV)


class Flow(enum.IntFlag, shape=8):
    FENCE = 1  # issue nothing later until this WQE has completed
    SYNC = 2  # issue only after all earlier WQEs have completed
    RX_SYNC = 4  # issue only after all earlier RECVs have completed


class Mode(enum.IntFlag, shape=8):
    """Ties a WQE to its launch. Only a run with a launch counter can use these."""

    SIGNAL = 1  # a WRITE or a SET raises a launch flag, and a WAIT waits for `count` of them
    ALTERNATE_SOURCE = 2  # in an even launch, `alternate` is added to this address
    ALTERNATE_OPERAND = 4
    ALTERNATE_TARGET = 8
    SIZED = 16  # a count in memory decides which bytes it moves; see `sized_part`
    CAPPED = 32  # with SIZED: a count that reaches beyond its range is a fault


ALTERNATES = {
    "source": Mode.ALTERNATE_SOURCE,
    "operand": Mode.ALTERNATE_OPERAND,
    "target": Mode.ALTERNATE_TARGET,
}
"""By the field that each moves."""

_SIZING = Mode.SIZED | Mode.CAPPED
_MOVING = Mode.ALTERNATE_SOURCE | Mode.ALTERNATE_TARGET | _SIZING

MODES: dict[Opcode, Mode] = {
    Opcode.WRITE: Mode.SIGNAL | _MOVING,
    Opcode.REDUCE: Mode.ALTERNATE_OPERAND | _MOVING,  # only a COPY may be sized
    Opcode.SET: Mode.SIGNAL | _SIZING,
    Opcode.WAIT: Mode.SIGNAL,
}
"""The modes that each opcode may have. Any other makes a WQE bad."""


class DType(enum.IntEnum, shape=8):
    FP32 = 0
    BF16 = 1
    FP16 = 2
    INT32 = 3
    UINT8 = 4
    FP8_E4M3 = 5  # the two formats of the OCP's 8-bit floating point
    FP8_E5M2 = 6


ELEMENT_BYTES: dict[DType, int] = {
    DType.FP32: 4,
    DType.BF16: 2,
    DType.FP16: 2,
    DType.INT32: 4,
    DType.UINT8: 1,
    DType.FP8_E4M3: 1,
    DType.FP8_E5M2: 1,
}

MOVE_ONLY_DTYPES = (DType.UINT8, DType.FP8_E4M3, DType.FP8_E5M2)
"""The types that sum, min and max refuse. The NMC must handle all the others."""

CANONICAL_NAN: dict[DType, int] = {DType.FP32: 0x7FC0_0000, DType.BF16: 0x7FC0, DType.FP16: 0x7E00}
"""The only NaN that sum, min and max produce."""


class ReduceOp(enum.IntEnum, shape=8):
    SUM = 0
    MIN = 1  # a NaN wins, and -0 is less than +0
    MAX = 2
    COPY = 3  # target = source, bit for bit, at any byte alignment; operand is not read


class Compare(enum.IntEnum, shape=8):
    EQ = 0
    NE = 1
    GE = 2
    LT = 3


class Wqe(data.Struct):
    """Little-endian. An opcode ignores the fields it does not use; spare fields must be zero."""

    opcode: Opcode
    flow: Flow
    wqe_sync: 16  # issue only after the WQE this many places back has completed; 0 for none
    dtype: DType
    op: ReduceOp
    compare: Compare
    nic: 8
    length: 32  # bytes
    qp: 16
    spare0: 16  # in a sized WQE, the granules that precede its range
    source: 64
    operand: 64  # in a WRITE that signals, the launch flag at the peer
    target: 64
    value: 32  # in a WRITE that signals, the flag's key; in a REDUCE, the operands' stride
    rkey: 32
    spare1: 8
    mode: Mode
    count: 8  # a WAIT's launch flags, or a REDUCE's operands, of which 0 means two
    place: 8  # where `source` stands among those operands; both are slices in a sized WQE
    alternate: 32  # bytes
    spare2: 64  # in a sized WQE, the address of its count


WQE_BYTES = size_in_bytes(Wqe)
WQE_DTYPE = numpy_dtype(Wqe)

SIZING_FIELDS = {
    "count_address": "spare2",
    "skipped_granules": "spare0",
    "first_slice": "place",
    "omitted_slices": "count",  # those after its last
}
"""The field of a sized WQE that holds each of its settings. Zeros take the whole range."""


def sized_part(wqe: Any, elements: Any, element_bytes: Any) -> tuple[Any, Any, Any]:
    """The offset and the length of what a sized WQE moves, and the bytes beyond its range.

    `elements` is the word at its `count_address`. The WQE's range is the `length` bytes that follow
    its skipped granules. What the count fills of that is cut into slices, between granules.
    `wqe` and the numbers may be NumPy arrays.
    """
    skipped, first, omitted, length = (
        np.asarray(wqe[SIZING_FIELDS.get(name, name)], np.int64)
        for name in ("skipped_granules", "first_slice", "omitted_slices", "length")
    )
    rest = np.maximum(np.asarray(elements, np.int64) * element_bytes - skipped * GRANULE_BYTES, 0)
    filled = np.minimum(rest, length)
    granules = -(-filled // GRANULE_BYTES)
    start = granules * first // SLICES * GRANULE_BYTES
    end = np.minimum(granules * (SLICES - omitted) // SLICES * GRANULE_BYTES, filled)
    return start, end - start, rest - filled
