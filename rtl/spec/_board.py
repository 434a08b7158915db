"""What a host must know to talk to a board: the link's packets, its addresses, and its registers.

The link is a UART with 8 data bits, no parity and one stop bit. Packets are framed by SLIP
(RFC 1055), and end with a CRC that is sent high byte first. All other numbers are little-endian.

    request   tag | operation | count: 2 | address: 4 | words to store | CRC: 2
    reply     tag | words that were read | status | CRC: 2

The board carries requests out in order. One whose CRC is wrong does nothing, and gets no reply.
"""

from amaranth.lib import data, enum

from rtl.spec.config import NicConfig
from rtl.spec.registers import Access, Register, RegisterMap
from rtl.spec.wire import MAX_PACKET_OVERHEAD_BYTES

BAUD = 3_000_000
SLIP_END, SLIP_ESCAPE, SLIP_ESCAPED_END, SLIP_ESCAPED_ESCAPE = 0xC0, 0xDB, 0xDC, 0xDD
CRC_INITIAL = 0xFFFF
"""The CRC is `binascii.crc_hqx(packet, CRC_INITIAL)`."""
WINDOW_BYTES = 4000
"""The board has room for this many bytes of unanswered requests, less their framing and CRCs."""

MEMORY_BASE = 0x0000_0000
"""DRAM has the same addresses on the link as it has for the chip."""
CHIP_BASE = 0x8000_0000
BOARD_BASE = 0x8010_0000
DRAM_BASE = 0x8010_1000

BOARD_IDENTITY = int.from_bytes(b"BRD1", "big")
"""Its digit changes when the link or these registers do."""

FIFO_SLACK_BEATS = 32
"""What a frame FIFO holds beyond whole frames, so that its crossing leaves no gap between them."""


def fifo_pause_bytes(nic: NicConfig) -> int:
    """How much more may reach a NIC after it asks for a pause, if both ends have frame FIFOs.

    The pause waits behind our transmit FIFO, the peer's then empties, and our receive FIFO may
    already be at the level at which it would pause the link itself.
    """
    return 3 * (nic.mtu + MAX_PACKET_OVERHEAD_BYTES) + 4 * FIFO_SLACK_BEATS * nic.width


class Operation(enum.IntEnum, shape=8):
    """Each takes `count` words at rising addresses, and stops at the first that is refused."""

    READ = 0
    WRITE = 1  # the request has `count` words
    FILL = 2  # the request has one word, which is stored `count` times


class Request(data.Struct):
    tag: 8  # any number; the reply repeats it
    operation: Operation
    count: 16  # from 1
    address: 32  # a multiple of 4


class LinkStatus(enum.IntEnum, shape=8):
    OKAY = 0
    REFUSED = 1  # nothing is at an address, or the block there refused the access
    MALFORMED = 2  # a wrong operation, count, alignment or length


class EthernetStatus(data.Struct):
    """As the PHY reports it between frames."""

    up: 1  # the PHY has a link
    speed: 2  # 0, 1 and 2 are 10, 100 and 1,000 Mb/s; only the last works
    full_duplex: 1  # half duplex does not work


class DramPhases(data.Struct):
    """The phase on which each kind of command must be issued."""

    read: 1  # the phase of a READ
    write: 1  # the phase of a WRITE


def _setting(offset: int, shape: object, doc: str, reset: int = 0) -> Register:
    return Register(offset, Access.READ_WRITE, shape, doc, reset)


def _reading(offset: int, shape: object, doc: str) -> Register:
    return Register(offset, Access.READ, shape, doc)


def _command(offset: int, doc: str) -> Register:
    return Register(offset, Access.COMMAND, 1, doc)


class BoardRegisters(RegisterMap):
    IDENTITY = _reading(0x00, 32, "0x42524431, which spells BRD1")
    CLOCK_HZ = _reading(0x04, 32, "The chip's clock")
    MEMORY_BYTES = _reading(0x08, 32, "The size of the DRAM")
    CYCLES = _reading(0x0C, 32, "Cycles since the board's reset; it wraps")
    RESET_CHIP = _command(0x10, "Resets the chip and its FIFOs, but not the DRAM or the PHY")
    DRAM_READY = _setting(0x14, 1, "Set once the DRAM works; until then the chip is refused memory")
    ETHERNET = _reading(0x18, EthernetStatus, "Whether the link is up, its speed and its duplex")

    BAD_FRAMES = _reading(0x20, 32, "Frames dropped for their FCS")
    OVERFLOWS = _reading(0x24, 32, "Good frames dropped because the receive FIFO had no room")
    LOST_REQUESTS = _reading(0x28, 32, "Requests of the host dropped for their CRC, or for room")

    DRAM_MR0 = _reading(0x30, 16, "The word to load into the DRAM's mode register 0")
    DRAM_MR1 = _reading(0x34, 16, "The word for mode register 1")
    DRAM_MR2 = _reading(0x38, 16, "The word for mode register 2")
    DRAM_MR3 = _reading(0x3C, 16, "The word for mode register 3")
    DRAM_PHASES = _reading(0x40, DramPhases, "The phases that READ and WRITE commands must use")


READ_DELAYS = 8
BITSLIPS = 4
DRAM_LANES = 2
"""A burst is 8 beats of 2 bytes, so byte n of a phase's data belongs to lane n mod 2."""


class DfiControl(data.Struct):
    hardware: 1  # the controller has the DRAM; if 0, these registers have
    cke: 1  # clock enable
    odt: 1  # on-die termination
    reset_n: 1  # 0 resets the DRAM, if the board wires that pin


class DfiCommand(data.Struct):
    """The DRAM's command pins, all active high, and whether data goes with the command."""

    cs: 1  # chip select
    we: 1  # write enable
    cas: 1  # column address strobe
    ras: 1  # row address strobe
    write_data: 1  # send both phases' WRITE_DATA
    read_data: 1  # capture a burst in both phases' READ_DATA


class DramRegisters(RegisterMap):
    """LiteDRAM's own. They refuse nothing: a write to one that is read-only is ignored."""

    CONTROL = _setting(0x00, DfiControl, "Who commands the DRAM, and its static pins", 1)

    P0_COMMAND = _setting(0x04, DfiCommand, "The command for phase 0")
    P0_ISSUE = _command(0x08, "Issues it")
    P0_ADDRESS = _setting(0x0C, 15, "Its row, column or mode word")
    P0_BANK = _setting(0x10, 3, "Its bank, or mode register")
    P0_WRITE_DATA = _setting(0x14, 64, "The first half of a burst to write")
    P0_READ_DATA = _reading(0x1C, 64, "The first half of the last burst read")

    P1_COMMAND = _setting(0x24, DfiCommand, "The command for phase 1")
    P1_ISSUE = _command(0x28, "Issues it")
    P1_ADDRESS = _setting(0x2C, 15, "Its row, column or mode word")
    P1_BANK = _setting(0x30, 3, "Its bank, or mode register")
    P1_WRITE_DATA = _setting(0x34, 64, "The second half of a burst to write")
    P1_READ_DATA = _reading(0x3C, 64, "The second half of the last burst read")

    LANES = _setting(0x44, DRAM_LANES, "The lanes that the next four act on; clear it to read")
    DELAY_RESET = _command(0x48, "Sets their read delay to 0")
    DELAY_STEP = _command(0x4C, "Adds 1 to their read delay, modulo 8")
    BITSLIP_RESET = _command(0x50, "Sets their bit slip to 0")
    BITSLIP_STEP = _command(0x54, "Adds 1 to their bit slip, modulo 4")
    BURSTS_CLEAR = _command(0x58, "Clears BURSTS_SEEN")
    BURSTS_SEEN = _reading(0x5C, DRAM_LANES, "The lanes that have seen the strobes of a whole read")
