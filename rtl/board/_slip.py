"""Turns the UART's bytes into checked packets, and back. `rtl.spec._board` has the format."""

from typing import Any

from amaranth import Cat, Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.crc.catalog import CRC16_IBM_3740
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.common.buses import Frames
from rtl.common.streams import fires
from rtl.nic._conditions import stalls, within_frame
from rtl.spec._board import SLIP_END, SLIP_ESCAPE, SLIP_ESCAPED_END, SLIP_ESCAPED_ESCAPE

_CRC_BYTES = 2


def _crc() -> Any:
    return CRC16_IBM_3740(8).create()


class PacketByte(data.Struct):
    data: 8
    last: 1


class Deframer(wiring.Component):
    """Gives each packet without its CRC. `error` is high with the last byte if that was wrong.

    Bytes must be at least two cycles apart. Anything too short to have a CRC is ignored.
    """

    i: In(stream.Signature(8, always_ready=True))
    o: Out(Frames(1, back_pressure=False))
    error: Out(1)

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.crc = crc = _crc()
        # A byte is known not to be of the CRC, and whether it is the last, only three bytes later.
        recent = Signal(data.ArrayLayout(8, _CRC_BYTES + 1))
        filled = Signal(_CRC_BYTES + 1)
        escaped = Signal()
        byte = self.i.payload
        unescaped = Mux(byte == SLIP_ESCAPED_END, SLIP_END, SLIP_ESCAPE)
        m.d.comb += [crc.data.eq(Mux(escaped, unescaped, byte)), self.o.tkeep.eq(1)]
        m.d.sync += [
            self.o.tvalid.eq(self.i.valid & filled.all() & (byte != SLIP_ESCAPE)),
            self.o.tdata.eq(recent[-1]),
            self.o.tlast.eq(byte == SLIP_END),
            self.error.eq(~crc.match_detected),
        ]
        with m.If(self.i.valid):
            m.d.sync += escaped.eq(byte == SLIP_ESCAPE)
            with m.If(byte == SLIP_END):
                m.d.comb += crc.start.eq(1)
                m.d.sync += filled.eq(0)
            with m.Elif(byte != SLIP_ESCAPE):
                m.d.comb += crc.valid.eq(1)
                # The oldest of each falls off the top.
                m.d.sync += [recent.eq(Cat(crc.data, recent)), filled.eq(Cat(1, filled))]
        self._check(Checks(m, platform), escaped, filled)
        return m

    def _check(self, checks: Checks, escaped: Signal, filled: Signal) -> None:
        """Nothing is expected of the bytes' values, as a serial line may carry any noise."""
        valid, byte, o = self.i.valid, self.i.payload, self.o
        checks.expect("bytes are at least two cycles apart", ~checks.past(valid), when=valid)
        closes, ends = valid & (byte == SLIP_END), o.tvalid & o.tlast
        closed, in_packet = checks.past(closes), within_frame(checks, o.tvalid, o.tlast)
        checks.guarantee("only an END ends a packet", closed, when=ends)
        checks.guarantee("an END ends any packet that has begun", ends, when=closed & in_packet)

        follows_escape = valid & escaped
        is_escapable = byte.matches(SLIP_ESCAPED_END, SLIP_ESCAPED_ESCAPE)
        for text, condition in {
            "a packet has the right CRC": ends & ~self.error,
            "a packet has a wrong CRC": ends & self.error,
            "a packet is too short to have a CRC": closes & filled.any() & ~filled.all(),
            "an escaped END arrives": follows_escape & (byte == SLIP_ESCAPED_END),
            "an escaped ESC arrives": follows_escape & (byte == SLIP_ESCAPED_ESCAPE),
            "an ESC escapes nothing": follows_escape & ~is_escapable & ~closes,
            "a packet ends just after an ESC": follows_escape & closes,
        }.items():
            checks.cover(text, condition)


class Framer(wiring.Component):
    """Adds each packet's CRC, escapes both, and puts an END before and after them."""

    i: In(stream.Signature(PacketByte))
    o: Out(stream.Signature(8))

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.crc = crc = _crc()
        byte, is_data, is_busy = Signal(8), Signal(), Signal()
        m.d.comb += [crc.data.eq(self.i.p.data), crc.valid.eq(fires(self.i))]

        def send(value: Any, *, as_data: bool) -> None:
            m.d.sync += [byte.eq(value), is_data.eq(as_data), is_busy.eq(1)]

        with m.FSM():
            with m.State("open"), m.If(~is_busy & self.i.valid):
                m.d.comb += crc.start.eq(1)
                send(SLIP_END, as_data=False)
                m.next = "data"
            with m.State("data"), m.If(~is_busy & self.i.valid):
                m.d.comb += self.i.ready.eq(1)
                send(self.i.p.data, as_data=True)
                with m.If(self.i.p.last):
                    m.next = "crc high"
            with m.State("crc high"), m.If(~is_busy):
                send(crc.crc[8:], as_data=True)
                m.next = "crc low"
            with m.State("crc low"), m.If(~is_busy):
                send(crc.crc[:8], as_data=True)
                m.next = "close"
            with m.State("close"), m.If(~is_busy):
                send(SLIP_END, as_data=False)
                m.next = "open"

        escapes = Signal()
        m.d.comb += [
            escapes.eq(is_data & byte.matches(SLIP_END, SLIP_ESCAPE)),
            self.o.valid.eq(is_busy),
            self.o.payload.eq(Mux(escapes, SLIP_ESCAPE, byte)),
        ]
        with m.If(fires(self.o)):
            m.d.sync += [
                is_busy.eq(escapes),
                byte.eq(Mux(byte == SLIP_END, SLIP_ESCAPED_END, SLIP_ESCAPED_ESCAPE)),
            ]
        self._check(Checks(m, platform))
        return m

    def _check(self, checks: Checks) -> None:
        i, o = self.i, self.o
        checks.expect_stable("the packet", i)
        checks.guarantee_stable("the line", o)
        in_packet, escaped = within_frame(checks, fires(i), i.p.last), Signal()
        with checks.m.If(fires(o)):
            checks.m.d.sync += escaped.eq(o.payload == SLIP_ESCAPE)
        checks.guarantee(
            "no END is sent within a packet", o.payload != SLIP_END, when=o.valid & in_packet
        )
        checks.guarantee(
            "an ESC is followed at once by what it escapes",
            o.valid & o.payload.matches(SLIP_ESCAPED_END, SLIP_ESCAPED_ESCAPE),
            when=escaped,
        )

        checks.cover("an END is escaped", escaped & (o.payload == SLIP_ESCAPED_END))
        checks.cover("an ESC is escaped", escaped & (o.payload == SLIP_ESCAPED_ESCAPE))
        checks.cover("a byte of the CRC is escaped", escaped & ~in_packet)
        checks.cover("the line stalls after an ESC", escaped & stalls(o))
