"""The signatures of the chip's buses, each seen from the side that starts a transfer.

Memory ports use one AXI ID, full-width INCR bursts and 64-bit addresses. The Verilog export gives
them their standard port names, and adds the signals that are constant.
"""

from amaranth.lib import data, enum, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.spec.registers import ADDRESS_BITS

AXI_PAGE_BYTES = 4096  # no burst may cross a multiple of this
AXI_MAX_BEATS = 256


class AxiResponse(enum.Enum, shape=2):
    OKAY = 0
    EXOKAY = 1
    SLVERR = 2
    DECERR = 3


class AxiBurst(data.Struct):
    addr: 64  # a multiple of the bus width
    len: 8  # beats, less one


class AxiRead(wiring.Signature):
    """The read half of an AXI4 master that moves `width` bytes a beat."""

    def __init__(self, width: int) -> None:
        self.width = width
        beat = data.StructLayout({"data": 8 * width, "resp": AxiResponse, "last": 1})
        super().__init__({"ar": Out(stream.Signature(AxiBurst)), "r": In(stream.Signature(beat))})


class AxiWrite(wiring.Signature):
    """The write half of an AXI4 master. Memory must apply one port's writes in order."""

    def __init__(self, width: int) -> None:
        self.width = width
        beat = data.StructLayout({"data": 8 * width, "strb": width, "last": 1})
        super().__init__(
            {
                "aw": Out(stream.Signature(AxiBurst)),
                "w": Out(stream.Signature(beat)),
                "b": In(stream.Signature(data.StructLayout({"resp": AxiResponse}))),
            }
        )


class Axi(wiring.Signature):
    """A whole AXI4 master."""

    def __init__(self, width: int) -> None:
        super().__init__({"read": Out(AxiRead(width)), "write": Out(AxiWrite(width))})


def _memory_ports(signature: wiring.Signature) -> dict[str, AxiRead | AxiWrite]:
    """The memory ports that are direct members of `signature`, by name and in order.

    Whatever serves or merges a block's ports finds them here, and so keeps no list of its own.
    """
    buses = {name: each.signature for name, each in signature.members.items() if each.is_signature}
    return {name: bus for name, bus in buses.items() if isinstance(bus, AxiRead | AxiWrite)}


class AxiLite(wiring.Signature):
    """A 32-bit AXI4-Lite master."""

    def __init__(self, address_bits: int = ADDRESS_BITS) -> None:
        def channel(**fields: object) -> stream.Signature:
            return stream.Signature(data.StructLayout(fields))  # pyright: ignore[reportArgumentType]

        super().__init__(
            {
                "aw": Out(channel(addr=address_bits)),
                "w": Out(channel(data=32, strb=4)),
                "b": In(channel(resp=AxiResponse)),
                "ar": Out(channel(addr=address_bits)),
                "r": In(channel(data=32, resp=AxiResponse)),
            }
        )


class Frames(wiring.Signature):
    """Ethernet frames without FCS, as AXI4-Stream. The first byte is in the lowest lane.

    Only a frame's last beat may be partial, and its bytes are the low ones. With
    `back_pressure=False` there is no `tready`: the receiver takes every beat.
    """

    def __init__(self, width: int, *, back_pressure: bool = True) -> None:
        self.width = width
        members = {"tdata": Out(8 * width), "tkeep": Out(width), "tlast": Out(1), "tvalid": Out(1)}
        super().__init__(members | ({"tready": In(1)} if back_pressure else {}))


class RegisterRequest(data.Struct):
    address: ADDRESS_BITS  # in bytes; a block looks only at the offset within its own space
    write: 1
    data: 32


class RegisterResponse(data.Struct):
    data: 32
    error: 1  # no such register, or a write to one that is read-only


class RegisterBus(wiring.Signature):
    """The host's accesses on their way to a block.

    One is under way at a time, so neither side needs `ready`: each `valid` is a one-cycle pulse,
    and every request gets one response, any number of cycles later.
    """

    def __init__(self) -> None:
        super().__init__(
            {
                "request_valid": Out(1),
                "request": Out(RegisterRequest),
                "response_valid": In(1),
                "response": In(RegisterResponse),
            }
        )
