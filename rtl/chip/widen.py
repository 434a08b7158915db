"""Lets a narrow AXI master use a wider shared port, in full beats and without holding it up."""

from typing import Any

from amaranth import Module, Mux, Signal, Value
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._bus_checks import check_axi_read, check_axi_write
from rtl.common._checks import Checks
from rtl.common.buses import AxiBurst, AxiRead, AxiWrite
from rtl.common.streams import Fifo, SkidBuffer, Stage, chain, fires

_BUFFER_BEATS = 512  # more than any burst, and as deep as a block RAM
_READS_IN_FLIGHT = 32


def _address_layout(narrow: int, wide: int) -> data.StructLayout:
    if wide <= narrow:
        raise ValueError(f"cannot widen a port of {narrow} bytes to {wide}")
    byte, both = narrow.bit_length() - 1, wide.bit_length() - 1
    return data.StructLayout({"byte": byte, "lane": both - byte, "beat": 64 - both})


def _widen(m: Module, layout: data.StructLayout, burst: Any) -> tuple[Any, Any, Any]:
    """The wide burst that covers a narrow one, and the lanes of its first and last beats."""
    address = data.View(layout, burst.addr)
    end = Signal(data.StructLayout({"lane": len(address.lane), "beat": len(burst.len)}))
    wide = Signal(AxiBurst)
    m.d.comb += [
        end.eq(address.lane + burst.len),
        data.View(layout, wide.addr).beat.eq(address.beat),
        wide.len.eq(end.beat),
    ]
    return wide, address.lane, end.lane


class ReadWidener(wiring.Component):
    """Asks for a burst only once it has room for all of it, so `o.r.ready` is always high."""

    def __init__(self, narrow: int, wide: int) -> None:
        self._address = _address_layout(narrow, wide)
        super().__init__({"i": In(AxiRead(narrow)), "o": Out(AxiRead(wide))})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        burst, first, last = _widen(m, self._address, self.i.ar.p)
        span = data.StructLayout({"first": len(first), "last": len(last)})
        m.submodules.spans = spans = Fifo(span, depth=_READS_IN_FLIGHT)
        m.submodules.buffer = buffer = Fifo(self.o.r.p.shape(), depth=_BUFFER_BEATS)
        m.submodules.beats = beats = Stage(self.o.r.p.shape())
        chain(m, buffer.o, beats.i)

        room = Signal(range(_BUFFER_BEATS + 1), init=_BUFFER_BEATS)
        request = Signal(AxiBurst, reset_less=True)
        holding = Signal()
        freed = Signal()
        m.d.comb += [
            self.i.ar.ready.eq(~holding & spans.i.ready),
            spans.i.valid.eq(fires(self.i.ar)),
            spans.i.p.first.eq(first),
            spans.i.p.last.eq(last),
            self.o.ar.p.eq(request),
            self.o.r.ready.eq(1),
            buffer.i.valid.eq(self.o.r.valid),
            buffer.i.p.eq(self.o.r.p),
        ]
        m.d.sync += [freed.eq(fires(buffer.o)), room.eq(room + freed)]
        with m.If(fires(self.i.ar)):
            m.d.sync += [holding.eq(1), request.eq(burst)]
        with m.If(holding & (room > request.len)):
            m.d.sync += self.o.ar.valid.eq(1)
        with m.If(fires(self.o.ar)):
            m.d.sync += [
                holding.eq(0),
                self.o.ar.valid.eq(0),
                room.eq(room + freed - request.len - 1),
            ]
        self._unpack(m, beats.o, spans.o)
        self._check(Checks(m, platform), buffer, spans, room=room + freed, waits=holding)
        return m

    def _unpack(self, m: Module, beats: Any, spans: Any) -> None:
        m.submodules.pieces = pieces = SkidBuffer(self.i.r.p.shape())
        chain(m, pieces.o, self.i.r)
        piece = pieces.i.p
        lane = Signal.like(spans.p.first)
        last_lane = Signal.like(lane)
        active = Signal()
        m.d.comb += [
            pieces.i.valid.eq(active & beats.valid),
            piece.data.eq(beats.p.data.word_select(lane, len(piece.data))),
            piece.resp.eq(beats.p.resp),
            piece.last.eq(beats.p.last & (lane == last_lane)),
            beats.ready.eq(active & pieces.i.ready & (lane.all() | piece.last)),
            spans.ready.eq(~active | fires(pieces.i) & piece.last),
        ]
        with m.If(spans.ready):
            m.d.sync += [active.eq(spans.valid), lane.eq(spans.p.first), last_lane.eq(spans.p.last)]
        with m.Elif(fires(pieces.i)):
            m.d.sync += lane.eq(lane + 1)

    def _check(self, checks: Checks, buffer: Fifo, spans: Fifo, room: Value, waits: Value) -> None:
        ar, r = self.o.ar, self.o.r
        check_axi_read(checks, "a read widener's narrow port", self.i, master=False)
        check_axi_read(checks, "a read widener's wide port", self.o)
        asked = Mux(fires(ar), ar.p.len + 1, 0)
        owed = checks.count("owed", len(buffer.level), up=asked, down=fires(r))
        checks.guarantee("a read widener has room for every beat", buffer.i.ready, when=r.valid)
        checks.guarantee(
            "each place in a read widener is free, full or promised to a beat",
            room + owed + buffer.level == _BUFFER_BEATS,
        )
        checks.cover("a widened read waits for room", waits & (room <= ar.p.len))
        checks.cover("a read widener has all the bursts that it can", ~spans.i.ready)
        checks.cover(
            "a widened read starts and ends within a wide beat",
            spans.i.valid & spans.i.p.first.any() & ~spans.i.p.last.all(),
        )


class WriteWidener(wiring.Component):
    """Gives a burst's address only once it has all its data."""

    def __init__(self, narrow: int, wide: int) -> None:
        self._address = _address_layout(narrow, wide)
        super().__init__({"i": In(AxiWrite(narrow)), "o": Out(AxiWrite(wide))})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.addresses = addresses = SkidBuffer(AxiBurst)
        m.submodules.pieces = pieces = SkidBuffer(self.i.w.p.shape())
        m.submodules.buffer = buffer = Fifo(self.o.w.p.shape(), depth=_BUFFER_BEATS)
        chain(m, self.i.w, pieces.i)
        chain(m, addresses.o, self.o.aw)
        chain(m, buffer.o, self.o.w)
        chain(m, self.o.b, self.i.b)

        burst, first, _ = _widen(m, self._address, self.i.aw.p)
        request = Signal(AxiBurst, reset_less=True)
        beat = Signal.like(buffer.i.p, reset_less=True)
        lane = Signal.like(first)
        active = Signal()
        piece = pieces.o.p
        m.d.comb += [
            pieces.o.ready.eq(active & buffer.i.ready & addresses.i.ready),
            addresses.i.valid.eq(fires(pieces.o) & piece.last),
            addresses.i.p.eq(request),
            self.i.aw.ready.eq(~active),
            buffer.i.p.eq(beat),
        ]
        with m.If(buffer.i.ready):
            m.d.sync += buffer.i.valid.eq(0)
        with m.If(fires(self.i.aw)):
            m.d.sync += [active.eq(1), lane.eq(first), request.eq(burst)]

        starts_beat = Signal(init=1)
        ends_beat = Signal()
        m.d.comb += ends_beat.eq(lane.all() | piece.last)
        with m.If(fires(pieces.o)):
            m.d.sync += [
                beat.strb.eq(Mux(starts_beat, 0, beat.strb)),
                beat.strb.word_select(lane, len(piece.strb)).eq(piece.strb),
                beat.data.word_select(lane, len(piece.data)).eq(piece.data),
                beat.last.eq(piece.last),
                buffer.i.valid.eq(ends_beat),
                starts_beat.eq(ends_beat),
                lane.eq(lane + 1),
                active.eq(~piece.last),
            ]
        self._check(Checks(m, platform), buffer)
        return m

    def _check(self, checks: Checks, buffer: Fifo) -> None:
        w, aw = self.i.w, self.o.aw
        check_axi_write(checks, "a write widener's narrow port", self.i, master=False)
        check_axi_write(checks, "a write widener's wide port", self.o)
        whole = checks.count("whole_bursts", 3, up=fires(w) & w.p.last, down=fires(aw))
        checks.guarantee(
            "a write widener has all of a burst's data before it gives the address",
            whole != 0,
            when=aw.valid,
        )
        if 2 * len(w.p.strb) == len(self.o.w.p.strb):
            # The merged port takes too few addresses ahead for a narrower master to fill it.
            checks.cover("a write widener's buffer is full", buffer.i.valid & ~buffer.i.ready)
        checks.cover("a widened write has a partial beat", fires(self.o.w) & ~self.o.w.p.strb.all())
