"""The control block's registers, with which the host runs work packets."""

from amaranth.lib import data, enum

from rtl.spec._identity import Identity
from rtl.spec.config import MAX_STREAMS, NicConfig
from rtl.spec.registers import Access, Register, RegisterMap
from rtl.spec.work import Status

__all__ = [
    "ABORT_WAIT_CYCLES",
    "STREAM_REGISTERS",
    "ControlRegisters",
    "FaultReport",
    "RunState",
    "StreamReport",
    "StreamState",
]

ABORT_WAIT_CYCLES = 1 << 15
"""How long a write to ABORT holds the bus while engines drain."""


def _fault_naming_cycles(config: NicConfig) -> int:
    """How long the interrupt waits, after a QP has failed, for an engine to name a WQE.

    It covers the firmware, and the NIC's scan of its QPs for requests to flush.
    """
    return 1024 + 8 * config.qps


class RunState(enum.IntEnum, shape=2):
    IDLE = 0  # after a reset or an abort
    RUNNING = 1
    DONE = 2
    FAULTED = 3


class FaultReport(data.Struct):
    """What went wrong, and where. Each `has_` bit says that the fields it names are valid."""

    status: Status  # the cause
    has_engine: 1  # `engine` is valid
    has_subgraph: 1  # `subgraph` is valid
    has_wqe: 1  # `wqe_or_pc` is a WQE
    has_qp: 1  # `nic` and `qp` are valid
    has_pc: 1  # `wqe_or_pc` is a program counter
    has_stream: 1  # `stream` is valid, which it is only in a run that has started a second one
    stream: 4  # the stream of the packet that faulted
    spare: 14
    engine: 8  # the engine that reported the fault
    nic: 8  # the NIC of the QP
    qp: 16  # the QP that failed
    subgraph: 32  # its place among the packet's subgraphs
    wqe_or_pc: 32  # the WQE's place in its subgraph, or the address of the core's instruction


class StreamState(enum.IntEnum, shape=8):
    NOT_STARTED = 0
    RUNNING = 1
    AWAITING = 2  # an AWAIT holds it
    COMPUTING = 3  # it has taken all of its packet's entries, and the packet's task has not ended
    ENDED = 4


class StreamReport(data.Struct):
    """How a stream stands. A fault freezes it, and a launch or an abort clears it."""

    state: StreamState  # what the stream is doing
    awaited: 8  # while AWAITING: the stream whose semaphore must reach `count`
    spare: 16
    count: 32  # while AWAITING: what that semaphore must reach
    semaphore: 32  # the packets that it has completed, and so the place of the one that it is in


def _stream(number: int) -> Register:
    return Register(0x80 + 16 * number, Access.READ, StreamReport, f"How stream {number} stands.")


class ControlRegisters(RegisterMap):
    RUN_ADDRESS = Register(0x00, Access.READ_WRITE, 64, "Where the first work packet lies.")
    RUN_BYTES = Register(0x08, Access.READ_WRITE, 32, "The length of all the packets together.")
    WATCHDOG = Register(
        0x0C, Access.READ_WRITE, 32, "Cycles without progress that end a run; 0 for no limit."
    )
    LAUNCH = Register(
        0x10,
        Access.COMMAND,
        1,
        "Starts the run. Ignored during one; after a fault it only raises the interrupt again.",
    )
    ACKNOWLEDGE = Register(0x14, Access.COMMAND, 1, "Lowers the interrupt.")
    ABORT = Register(
        0x18, Access.COMMAND, 1, "Ends the run, clears its fault, and restarts every engine."
    )
    STATE = Register(0x20, Access.READ, RunState, "How the last run stands.")
    DRAINING = Register(
        0x24, Access.READ, 1, "An abort still waits for outstanding work, and a launch for it."
    )
    CYCLES = Register(0x28, Access.READ, 48, "From the launch to the interrupt.")
    PACKET = Register(
        0x30,
        Access.READ,
        32,
        "Stream 0's packet, or the one that faulted, by its place in its stream.",
    )
    LAUNCH_NUMBER = Register(
        0x34, Access.READ, 32, "Of the last run, once its launch counter is read; 0 if it has none."
    )
    STREAMS = Register(0x38, Access.READ, 4, "How many streams the chip has.")
    HAS_GRID = Register(0x3C, Access.READ, 1, "Whether the chip has a grid port.")
    FAULT = Register(0x40, Access.READ, FaultReport, "The run's first fault.")
    IDENTITY = Register(0x60, Access.READ, Identity, "Which chip this is.")
    CLOCK_HZ = Register(0x68, Access.READ, 32, "The clock that the NICs' timers were built for.")
    SCRATCH = Register(0x6C, Access.READ_WRITE, 32, "Keeps a word for the host, until a reset.")
    ENGINES = Register(0x70, Access.READ, 8, "How many message engines the chip has.")
    NICS = Register(0x74, Access.READ, 8, "How many NICs the chip has.")
    STREAM0 = _stream(0)
    STREAM1 = _stream(1)
    STREAM2 = _stream(2)
    STREAM3 = _stream(3)
    STREAM4 = _stream(4)
    STREAM5 = _stream(5)
    STREAM6 = _stream(6)
    STREAM7 = _stream(7)


STREAM_REGISTERS: tuple[Register, ...] = tuple(
    getattr(ControlRegisters, f"STREAM{number}") for number in range(MAX_STREAMS)
)
"""Those of streams that the chip lacks read as zero."""
