"""The invariant CRC of RoCEv2: Ethernet's CRC-32, over the fields that no router changes.

A CRC is linear, so each bit of a result is the parity of some bits of the input. Whole beats go
in, with zeros after the packet's end, and those zeros are accounted for once, afterwards.
"""

from collections.abc import Sequence
from typing import Any

from amaranth import C, Cat, Module, Mux, Signal, Value
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from rtl.nic.headers import ETHERNET_BYTES, ROCE_FRAME, byte_range

_POLYNOMIAL = 0xEDB88320
_RESIDUE = 0xDEBB20E3
"""The register after a packet and its right ICRC."""

_VARIANT_FIELDS = (
    ("ip", "traffic_class"),
    ("ip", "time_to_live"),
    ("ip", "checksum"),
    ("udp", "checksum"),
    ("bth", "congestion"),
)
# The ICRC starts from all ones and runs over eight bytes of ones. From a register of zero, four
# bytes of ones do the same, so they take the place of the Ethernet header.
_AS_ZEROS = range(ETHERNET_BYTES - 4)
_AS_ONES = (
    *range(ETHERNET_BYTES - 4, ETHERNET_BYTES),
    *(byte for field in _VARIANT_FIELDS for byte in byte_range(ROCE_FRAME, *field)),
)


def _after_zeros(register: int, bits: int) -> int:
    """The register after so many bits of zero; a negative count takes them back."""
    for _ in range(bits):
        register = register >> 1 ^ (_POLYNOMIAL if register & 1 else 0)
    for _ in range(-bits):
        register = (register ^ _POLYNOMIAL) << 1 | 1 if register >> 31 else register << 1
    return register


def _linear_map(value: Value, images: Sequence[int]) -> Value:
    """The XOR of `images[n]` for each bit n that is set in `value`."""
    masks = (sum((image >> bit & 1) << n for n, image in enumerate(images)) for bit in range(32))
    return Cat((value & C(mask, len(value))).xor() for mask in masks)


def shifted(register: Value, zero_bytes: int) -> Value:
    """The register after so many bytes of zero; a negative count takes them back."""
    return _linear_map(register, [_after_zeros(1 << n, 8 * zero_bytes) for n in range(32)])


def residue(zero_bytes: int) -> int:
    """The register after a packet, its right ICRC, and so many bytes of zero."""
    return _after_zeros(_RESIDUE, 8 * zero_bytes)


def lanes_to_bits(lanes: Any) -> Value:
    """Widens a mask of bytes to a mask of bits."""
    return Cat(Mux(lane, C(0xFF, 8), C(0, 8)) for lane in lanes)


class Icrc(wiring.Component):
    """The CRC register of each frame, a beat a cycle.

    `register` includes a beat from the second cycle after it, unless that beat was not `covered`.
    """

    LATENCY = 2

    def __init__(self, width: int) -> None:
        self._width = width
        super().__init__(
            {
                "valid": In(1),
                "data": In(8 * width),
                "covered": In(1),
                "last": In(1),
                "register": Out(32),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        width = self._width
        header_beats = max(_AS_ONES) // width + 1
        place = Signal(header_beats, init=1)  # one-hot, and zero after the header
        invariant = Signal.like(self.data)

        def bits_of(frame_bytes: Sequence[int], beat: int) -> Value:
            mask = sum(0xFF << 8 * (at % width) for at in frame_bytes if at // width == beat)
            return C(mask, 8 * width)

        m.d.comb += invariant.eq(self.data)
        for beat in range(header_beats):
            with m.If(place[beat]):
                kept = self.data & ~bits_of(_AS_ZEROS, beat)
                m.d.comb += invariant.eq(kept | bits_of(_AS_ONES, beat))

        images = [_after_zeros(1, 1)]  # of the beat's last bit, and then of each earlier one
        while len(images) < 8 * width:
            images.append(_after_zeros(images[-1], 1))
        term = Signal(32, reset_less=True)
        adding = Signal()
        restarting = Signal()
        m.d.sync += adding.eq(self.valid & self.covered)
        with m.If(self.valid):
            m.d.sync += [
                place.eq(Mux(self.last, 1, place << 1)),
                term.eq(_linear_map(invariant, images[::-1])),
                restarting.eq(place[0]),
            ]
        with m.If(adding):
            m.d.sync += self.register.eq(term ^ Mux(restarting, 0, shifted(self.register, width)))
        return m
