"""A message engine's registers, as the host sees them. A run needs none of them to be set."""

from amaranth.lib import data, enum

from rtl.spec.config import MAX_STREAMS
from rtl.spec.registers import Access, Register, RegisterMap

__all__ = ["COUNTERS", "CoreCommand", "EngineRegisters", "QueuedSubgraph", "RamWrite"]


class CoreCommand(enum.IntEnum, shape=2):
    RESUME = 0
    HALT = 1
    RESTART = 2  # from address 0; only for an engine that holds no subgraph


class RamWrite(data.Struct):
    address: 32  # in the core's address space
    word: 32  # what to store there


class QueuedSubgraph(data.Struct):
    number: 32  # its place in its packet, with its stream in the top four bits
    valid: 1  # a subgraph is waiting


def _counter(index: int, doc: str) -> Register:
    return Register(0x100 + 8 * index, Access.READ, 48, doc)


class EngineRegisters(RegisterMap):
    CORE = Register(0x00, Access.COMMAND, CoreCommand, "Halts, resumes or restarts the core.")
    PC = Register(0x04, Access.READ, 32, "The next instruction of a halted or faulted core.")
    RAM_READ = Register(
        0x08, Access.COMMAND, 32, "Copies the word of code or data at this address to RAM_DATA."
    )
    RAM_DATA = Register(0x0C, Access.READ, 32, "What RAM_READ found.")
    RAM_WRITE = Register(0x10, Access.COMMAND, RamWrite, "Stores a word of code or data.")
    LIVE_SLOTS = Register(0x18, Access.READ, 64, "A bit for each slot that holds a subgraph.")
    PACKET = Register(0x20, Access.READ, 32, "The newest subgraph's packet; its stream is on top.")
    QUEUED = Register(0x24, Access.READ, QueuedSubgraph, "The subgraph that waits for a slot.")
    STREAM_PACKETS = Register(
        0x40,
        Access.READ,
        data.ArrayLayout(32, MAX_STREAMS),
        "The packet of each stream's newest subgraph. All zeros on a chip with one stream.",
    )

    WQES = _counter(0, "WQEs issued.")
    REDUCED_BYTES = _counter(1, "Of the REDUCEs issued: each length, times its operands less one.")
    POLLS = _counter(2, "Reads of a WAIT's flag, or of all its launch flags.")
    ACTIVE_CYCLES = _counter(3, "Cycles in which the engine held a subgraph.")
    CORE_BUSY_CYCLES = _counter(4, "Active cycles in which the core was awake.")
    DOORBELL_STALLED_CYCLES = _counter(5, "Cycles in which a work request waited for the network.")
    NMC_BUSY_CYCLES = _counter(6, "Cycles in which the NMC was busy.")
    NMC_STARVED_CYCLES = _counter(7, "Cycles in which the NMC waited for operands.")
    NMC_BLOCKED_CYCLES = _counter(8, "Cycles in which the NMC waited to write.")


COUNTERS = tuple(
    register
    for register in EngineRegisters.registers()
    if register.offset >= EngineRegisters.WQES.offset
)
"""They count from reset, over all runs."""
