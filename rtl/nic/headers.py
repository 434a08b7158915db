"""The formats of the wire: Ethernet, ARP, PFC, IPv4, UDP and InfiniBand's transport headers."""

from typing import Any

from amaranth import Cat, Module, Mux, Value
from amaranth.lib import data, enum

from rtl.spec.wire import ETHERNET_BYTES as ETHERNET_BYTES
from rtl.spec.wire import ICRC_BYTES as ICRC_BYTES
from rtl.spec.wire import IMMEDIATE_BYTES, RETH_BYTES
from rtl.spec.wire import IPV4_BYTES as IPV4_BYTES
from rtl.spec.wire import MAX_HEADER_BYTES as MAX_HEADER_BYTES
from rtl.spec.wire import MIN_FRAME_BYTES as MIN_FRAME_BYTES
from rtl.spec.wire import MIN_HEADER_BYTES as MIN_HEADER_BYTES
from rtl.spec.wire import RESPONSE_HEADER_BYTES as RESPONSE_HEADER_BYTES


def network_layout(**fields: Any) -> data.StructLayout:
    """Fields in the order that their standard draws them; Amaranth packs from bit 0 up."""
    return data.StructLayout(dict(reversed(fields.items())))


def swap_bytes(value: Any) -> Value:
    """Converts between a network layout and a bus, whose first byte is its lowest."""
    bits = Value.cast(value)
    return Cat(bits[at : at + 8] for at in reversed(range(0, len(bits), 8)))


def byte_range(layout: Any, *path: str) -> range:
    """Where a field of a network layout lies in the frame."""
    start = 0
    for name in path:
        field = layout[name]
        start += layout.size - field.offset - field.width
        layout = field.shape
    return range(start // 8, (start + field.width) // 8)  # pyright: ignore[reportPossiblyUnboundVariable]


BROADCAST_MAC = 0xFFFF_FFFF_FFFF
PFC_MAC = 0x0180_C200_0001
ETHERTYPE_IPV4 = 0x0800
ETHERTYPE_ARP = 0x0806
ETHERTYPE_MAC_CONTROL = 0x8808
PFC_OPCODE = 0x0101
ARP_FOR_IPV4_ON_ETHERNET = 0x0001_0800_06_04
ARP_REQUEST = 1
ARP_REPLY = 2
IPV4_WITHOUT_OPTIONS = 0x45
PROTOCOL_UDP = 17
ROCE_PORT = 4791
DEFAULT_PKEY = 0xFFFF
PSN_BITS = 24

ETHERNET = network_layout(destination=48, source=48, type=16)
IPV4 = network_layout(
    version=8,
    traffic_class=8,
    length=16,
    identification=16,
    reserved=1,
    dont_fragment=1,
    fragment=14,  # "more fragments" and the offset
    time_to_live=8,
    protocol=8,
    checksum=16,
    source=32,
    destination=32,
)
UDP = network_layout(source=16, destination=16, length=16, checksum=16)
BTH = network_layout(
    opcode=8,
    solicited=1,
    migration=1,
    pad=2,
    version=4,
    pkey=16,
    congestion=8,
    qpn=24,
    ack_request=1,
    reserved=7,
    psn=PSN_BITS,
)
RETH = network_layout(address=64, rkey=32, length=32)


class Response(enum.IntEnum, shape=3):
    """The top bits of an AETH's syndrome."""

    ACK = 0
    RNR_NAK = 1
    NAK = 3


class Nak(enum.IntEnum, shape=5):
    SEQUENCE = 0
    INVALID_REQUEST = 1
    ACCESS = 2
    OPERATIONAL = 3


NO_CREDITS = 0x1F
"""The code of an ACK from a responder that does not count credits."""

SYNDROME = network_layout(kind=Response, code=5)
EXTENSIONS = data.UnionLayout(
    {
        "write": network_layout(reth=RETH, immediate=32),
        "plain": network_layout(immediate=32, unused=128),
        "response": network_layout(syndrome=SYNDROME, msn=24, unused=128),
    }
)
"""What follows the BTH: of a WRITE's first packet, of any other request, and of an ACK or NAK."""

ROCE_FRAME = network_layout(ethernet=ETHERNET, ip=IPV4, udp=UDP, bth=BTH, extensions=EXTENSIONS)
ARP_FRAME = network_layout(
    ethernet=ETHERNET,
    format=48,
    operation=16,
    sender_mac=48,
    sender_ip=32,
    target_mac=48,
    target_ip=32,
)
PFC_FRAME = network_layout(
    ethernet=ETHERNET, opcode=16, reserved=8, enabled=8, times_from_last=data.ArrayLayout(16, 8)
)

WRITE_ONLY = 0x0A
ACKNOWLEDGE = 0x11


class Kind(data.Struct):
    """What a request's opcode says. An Only packet is both first and last."""

    write: 1
    first: 1
    last: 1
    immediate: 1


_POSITIONS = (
    {"first": 1},
    {},
    {"last": 1},
    {"last": 1, "immediate": 1},
    {"first": 1, "last": 1},
    {"first": 1, "last": 1, "immediate": 1},
)
_REQUEST_KINDS = [Kind.const({"write": w, **at}) for w in (0, 1) for at in _POSITIONS]
"""By opcode."""


def decode_opcode(m: Module, opcode: Value, kind: Any, is_request: Any) -> None:
    """Loads the registers `kind` and `is_request`, which are zero unless the NIC serves it."""
    m.d.sync += [kind.eq(0), is_request.eq(0)]
    with m.Switch(opcode):
        for code, meaning in enumerate(_REQUEST_KINDS):
            with m.Case(code):
                m.d.sync += [kind.eq(meaning), is_request.eq(1)]


def encode_opcode(m: Module, kind: Any, opcode: Any) -> None:
    """Loads the register `opcode`."""
    with m.Switch(kind.as_value()):
        for code, meaning in enumerate(_REQUEST_KINDS):
            with m.Case(meaning.as_bits()):
                m.d.sync += opcode.eq(code)


def header_bytes(kind: Any) -> Value:
    """The bytes of a request's frame that come before its payload."""
    with_reth = MIN_HEADER_BYTES + RETH_BYTES
    return Mux(
        kind.write & kind.first,
        Mux(kind.immediate, with_reth + IMMEDIATE_BYTES, with_reth),
        Mux(kind.immediate, MIN_HEADER_BYTES + IMMEDIATE_BYTES, MIN_HEADER_BYTES),
    )
