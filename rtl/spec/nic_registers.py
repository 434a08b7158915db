"""The registers of a NIC. docs/nic.md is their manual."""

from amaranth.lib import data, enum

from rtl.spec.registers import Access, Register, RegisterMap
from rtl.spec.work import Status

__all__ = [
    "COUNTERS",
    "ENDLESS_RNR_RETRIES",
    "MIN_MTU",
    "QUANTUM_FRACTION_BITS",
    "NicRegisters",
    "PfcControl",
    "QpCommand",
    "QpPolicy",
    "QpState",
    "QpStatus",
]

QUANTUM_FRACTION_BITS = 8
ENDLESS_RNR_RETRIES = 7
MIN_MTU = 256


class QpState(enum.IntEnum, shape=2):
    RESET = 0
    READY = 1
    ERROR = 2


class QpCommand(enum.IntEnum, shape=2):
    """Each first flushes the QP's work requests, and waits for its writes to reach memory."""

    RESET = 0
    CONNECT = 1  # to READY, with the settings of the QP_ registers
    FAIL = 2  # to ERROR


class QpPolicy(data.Struct):
    """The codes are those of the verbs API."""

    mtu: 3  # the MTU is 128 << `mtu` bytes, from 1 to 5; 0 chooses the NIC's largest
    timeout: 5  # the ACK timeout is 4.096 us << `timeout`; 0 turns it off
    retries: 3  # retries after timeouts and sequence NAKs
    rnr_retries: 3  # retries after RNR NAKs; 7 sets no limit
    rnr_timer: 5  # the verbs API's code for the wait that this QP's RNR NAKs ask for
    report_write_imm: 1  # a RECV that a WRITE with immediate takes completes as RECV_WRITE_IMM


class QpStatus(data.Struct):
    state: QpState  # the QP's state
    spare: 6
    cause: Status  # why it is in ERROR; FLUSHED if the host put it there


class PfcControl(data.Struct):
    priority: 3  # the lossless priority
    obey: 1  # obey the link's pauses
    send: 1  # pause the link when the receive buffer fills


def _setting(offset: int, shape: object, doc: str, reset: int = 0) -> Register:
    return Register(offset, Access.READ_WRITE, shape, doc, reset)


def _reading(offset: int, shape: object, doc: str) -> Register:
    return Register(offset, Access.READ, shape, doc)


class NicRegisters(RegisterMap):
    QPS = _reading(0x000, 32, "QPs that the NIC has")
    WORK_REQUESTS = _reading(0x004, 32, "Work requests that may be outstanding")
    REGIONS = _reading(0x008, 32, "Memory regions that the NIC has")
    MAX_MTU = _reading(0x00C, 32, "The largest MTU, in bytes")
    ARP_SENDER_MAC = _reading(0x010, 48, "The MAC address in the last ARP request that it answered")
    ARP_SENDER_IPV4 = _reading(0x018, 32, "The IPv4 address in that request; 0 if there was none")

    MAC = _setting(0x020, 48, "The port's MAC address")
    IPV4 = _setting(0x028, 32, "The port's IPv4 address")
    QPN_BASE = _setting(0x02C, 24, "The number that QP 0 has on the wire")
    TRAFFIC_CLASS = _setting(0x030, 8, "The DSCP and ECN byte of every packet sent")
    LOOPBACK = _setting(0x034, 1, "The port receives its own frames, and leaves the link alone")
    RETRY_FOREVER = _setting(0x038, 1, "No QP runs out of retries after timeouts and sequence NAKs")

    PFC_XOFF = _setting(0x040, 23, "Pause the link when the receive buffer holds this many bytes")
    PFC_XON = _setting(0x044, 23, "Release the link when the buffer holds no more than this")
    PFC_QUANTUM = _setting(
        0x048, 24, "Cycles in a quantum (512 bit times), times 256; at least 256", 256
    )
    PFC_PAUSE_TIME = _setting(0x04C, 16, "The quanta that each pause asks for", 0xFFFF)
    PFC_CONTROL = _setting(0x050, PfcControl, "The lossless priority; whether to obey and send PFC")

    REGION_START = _setting(0x060, 64, "The first address of a region")
    REGION_END = _setting(0x068, 64, "The address after that region's last byte")
    REGION_KEY = Register(
        0x070, Access.COMMAND, 32, "Stores that region with this key, in slot key mod REGIONS"
    )

    QP_INDEX = _setting(0x080, 16, "The QP that the other QP_ registers command and show")
    QP_PEER_MAC = _setting(0x084, 48, "For CONNECT: the MAC address of the peer or its gateway")
    QP_PEER_IPV4 = _setting(0x08C, 32, "For CONNECT: the peer's IPv4 address")
    QP_PEER_QPN = _setting(0x090, 24, "For CONNECT: the peer's QP number")
    QP_SEND_PSN = _setting(0x094, 24, "For CONNECT: the first PSN to send")
    QP_RECEIVE_PSN = _setting(0x098, 24, "For CONNECT: the first PSN to expect")
    QP_POLICY = _setting(0x09C, QpPolicy, "For CONNECT: MTU, timers, retry limits and options")
    QP_COMMAND = Register(0x0A0, Access.COMMAND, QpCommand, "0 RESET, 1 CONNECT or 2 FAIL")

    QP_STATUS = _reading(0x0C0, QpStatus, "That QP's state, and the cause of its error")
    QP_UNACKED_PSN = _reading(0x0C4, 24, "The oldest PSN that the peer has not acknowledged")
    QP_NEXT_PSN = _reading(0x0C8, 24, "The first PSN that has never been sent")
    QP_EXPECTED_PSN = _reading(0x0CC, 24, "The PSN that it expects from the peer")
    QP_SENDS = _reading(0x0D0, 17, "Outstanding SENDs and WRITEs")
    QP_RECEIVES = _reading(0x0D4, 17, "Outstanding RECVs")

    REQUESTS_POSTED = _reading(0x100, 48, "Work requests taken from the doorbell")
    TX_PACKETS = _reading(0x108, 48, "SEND and WRITE packets sent, retransmissions included")
    TX_PAYLOAD_BYTES = _reading(0x110, 48, "Bytes of payload sent for the first time")
    TX_BUSY_CYCLES = _reading(0x118, 48, "Cycles with a beat on offer to the link")
    TX_PAUSED_CYCLES = _reading(0x120, 48, "Cycles under a pause from the link")
    TX_MEMORY_CYCLES = _reading(0x128, 48, "Cycles with the link idle and payload being read")
    RX_PACKETS = _reading(0x130, 48, "RoCE packets stored with a good ICRC, ACKs included")
    RX_PAYLOAD_BYTES = _reading(0x138, 48, "Bytes of payload accepted for memory")
    RX_PAUSING_CYCLES = _reading(0x140, 48, "Cycles in which the NIC held the link paused")
    ACKS_SENT = _reading(0x148, 48, "ACKs sent")

    RETRANSMITS = _reading(0x180, 32, "Packets sent again")
    TIMEOUTS = _reading(0x184, 32, "ACK timeouts")
    SEQUENCE_NAKS_SENT = _reading(0x188, 32, "Sequence NAKs sent")
    RNR_NAKS_SENT = _reading(0x18C, 32, "RNR NAKs sent")
    FATAL_NAKS_SENT = _reading(0x190, 32, "Invalid-request, access and operational NAKs sent")
    PAUSES_SENT = _reading(0x194, 32, "PFC frames sent, releases included")
    ARP_REPLIES_SENT = _reading(0x198, 32, "ARP replies sent")
    RX_OVERFLOWS = _reading(0x19C, 32, "Good packets dropped because the receive buffer was full")
    RX_BAD_ICRC = _reading(0x1A0, 32, "Packets dropped for their ICRC")
    RX_BAD_LENGTH = _reading(0x1A4, 32, "Frames dropped as runts, cut short or oversize")
    RX_OTHER_FRAMES = _reading(0x1A8, 32, "Frames dropped as meant for another host or protocol")
    RX_UNSUPPORTED = _reading(0x1AC, 32, "Packets refused for opcode, P_Key, QP number or layout")
    RX_STRAY_REQUESTS = _reading(0x1B0, 32, "Requests from the wrong peer, or to a QP not READY")
    RX_STRAY_RESPONSES = _reading(
        0x1B4, 32, "ACKs and NAKs from the wrong peer, to a QP not READY, or outside the window"
    )
    RX_DUPLICATES = _reading(0x1B8, 32, "Requests that had been received before")
    RX_OUT_OF_SEQUENCE = _reading(0x1BC, 32, "Requests dropped because an earlier one was missing")
    REFUSED_COMMANDS = _reading(0x1C0, 32, "QP commands refused for their QP, code or MTU")


COUNTERS = tuple(
    register
    for register in NicRegisters.registers()
    if register.offset >= NicRegisters.REQUESTS_POSTED.offset
)
"""They count from reset, and wrap."""
