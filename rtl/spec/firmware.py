"""What an engine's firmware sees of the hardware, and what it shows to the host."""

from itertools import count

from amaranth.lib import data, enum

from rtl.spec.config import MAX_WINDOW, EngineConfig
from rtl.spec.registers import Access, Register, RegisterMap
from rtl.spec.work import Status
from rtl.spec.wqe import NETWORK_OPCODES

REGION_BYTES = 0x1_0000

SLOT_BYTES = 512
"""The stride of the slots, in the data region and in the command region."""

STATE_OFFSET = MAX_WINDOW
"""A slot's data starts with a mark for each WQE in flight, and its `SubgraphState` follows.

The mark of WQE i is byte i % MAX_WINDOW. It is the WQE's opcode, and zero once that completes.
"""

AWAITED = 0x80
"""Added to the mark of the WQE whose completion the subgraph waits for."""

LAST_PLAIN_OPCODE = next(code for code in count() if code + 1 not in NETWORK_OPCODES)
"""Every opcode up to this one goes to a NIC, so one comparison finds a WQE that needs no checks."""

FETCH_WQES = 16
"""One fetch stays within an aligned block of this many WQEs."""


class Region(enum.IntEnum, shape=3):
    """The core's address space, in units of REGION_BYTES."""

    CODE = 0  # for instruction fetch alone
    DATA = 1
    HEADERS = 2  # read-only: the first word of each prefetched WQE, a ring for each slot
    REGISTERS = 3  # CoreRegisters
    COMMANDS = 4  # SlotCommands, for each slot


def region_ram_bytes(config: EngineConfig) -> int:
    """The size of the code RAM, and of the data RAM."""
    return config.context_ram_bytes // 4


class EventKind(enum.IntEnum, shape=8):
    NONE = 0
    COMPLETED = 1
    FETCHED = 2
    OFFERED = 3  # a subgraph has been given room, and is in the OFFER registers


class Entry(data.Struct):
    """An engine's name for a WQE in flight, which is also the offset of its mark."""

    index: range(MAX_WINDOW)
    spare0: 1
    slot: 6
    spare1: 1


class Event(data.Struct):
    """An element of the completion queue."""

    entry: Entry  # the slot that it concerns, and the WQE if one has completed
    kind: EventKind  # what has happened
    status: Status  # how it ended


class Fetch(data.Struct):
    index: 16  # the index of the first WQE, of which the ring uses the low bits
    count: 8  # how many WQEs to fetch


class Failure(data.Struct):
    status: Status
    posted: 8  # whether the WQE was posted, so that the hardware knows its NIC and QP


class CoreRegisters(RegisterMap):
    NEXT_EVENT = Register(0x00, Access.READ, Event, "Takes an event, sleeping until there is one.")
    POLL_EVENT = Register(0x04, Access.READ, Event, "Takes an event, or gives zero.")
    OFFER_ADDRESS = Register(0x08, Access.READ, 64, "The offered subgraph's first WQE.")
    OFFER_COUNT = Register(0x10, Access.READ, 32, "Its number of WQEs.")
    OFFER_WINDOW = Register(0x14, Access.READ, 16, "Its window.")
    OFFER_NUMBER = Register(0x18, Access.READ, 32, "Its place in its packet, below its stream.")


class SlotCommands(RegisterMap):
    """Carried out in order, over all slots: a fetch never overwrites a WQE posted before it."""

    ARGUMENT = Register(0x00, Access.COMMAND, 64, "For the next FETCH or FAIL.")
    ACCEPT = Register(0x08, Access.COMMAND, 1, "Takes the offered subgraph into this slot.")
    FETCH = Register(0x0C, Access.COMMAND, Fetch, "Fills the ring from the address in ARGUMENT.")
    POST = Register(0x10, Access.COMMAND, 32, "Checks and issues the WQE of this index.")
    FINISH = Register(0x14, Access.COMMAND, 16, "Gives back the slot and this many credits.")
    FAIL = Register(0x18, Access.COMMAND, 32, "Reports the Failure in ARGUMENT, at this index.")


class Hold(enum.IntEnum, shape=32):
    """Why a subgraph issues nothing now."""

    NONE = 0  # it waits only for the core
    ADMISSION = 1  # for a slot or for credits
    FETCH = 2
    WINDOW = 3
    WQE_SYNC = 4
    SYNC = 5
    RX_SYNC = 6
    FENCE = 7
    WAIT = 8
    NMC_ROOM = 9
    FINISHING = 10  # all its WQEs have issued
    FAILED = 11


class SubgraphState(data.Struct):
    number: 32  # as OFFER_NUMBER gave it
    next: 32  # the first WQE that has not issued
    held: Hold
