"""Turns the beats of frames into the single bytes that a gigabit MAC moves, and back."""

from amaranth import Cat, Module, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from rtl.board._mac_ports import CheckedFrames
from rtl.board._slip import PacketByte
from rtl.common.buses import Frames
from rtl.common.streams import SkidBuffer


class ToBytes(wiring.Component):
    """A byte in every cycle, as long as the beats keep up. `o.tready` goes only to a register."""

    def __init__(self, width: int) -> None:
        super().__init__({"i": In(Frames(width)), "o": Out(Frames(1))})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        i, o = self.i, self.o
        m.submodules.out = out = SkidBuffer(PacketByte)
        rest, kept, is_last = Signal.like(i.tdata), Signal.like(i.tkeep), Signal()
        has_more = (kept >> 1)[0]
        m.d.comb += [
            i.tready.eq(out.i.ready & ~has_more),
            out.i.valid.eq(kept[0]),
            out.i.p.data.eq(rest[:8]),
            out.i.p.last.eq(is_last & ~has_more),
            o.tvalid.eq(out.o.valid),
            o.tdata.eq(out.o.p.data),
            o.tkeep.eq(1),
            o.tlast.eq(out.o.p.last),
            out.o.ready.eq(o.tready),
        ]
        with m.If(out.i.ready):
            m.d.sync += [rest.eq(rest >> 8), kept.eq(kept >> 1)]
            with m.If(~has_more):
                m.d.sync += [rest.eq(i.tdata), is_last.eq(i.tlast)]
                with m.If(i.tvalid):
                    m.d.sync += kept.eq(i.tkeep)
        return m


class ToBeats(wiring.Component):
    """Latency 1 from the last byte of a beat."""

    def __init__(self, width: int) -> None:
        super().__init__({"i": In(CheckedFrames(1)), "o": Out(CheckedFrames(width))})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        i, o = self.i, self.o
        lanes = Signal(len(o.tkeep), init=1)  # one-hot: where the next byte goes
        ends = i.tlast | lanes[-1]
        m.d.sync += [o.tvalid.eq(i.tvalid & ends), o.tlast.eq(i.tlast), o.tuser.eq(i.tuser)]
        with m.If(i.tvalid):
            m.d.sync += [
                o.tkeep.eq(Cat(lanes[lane:].any() for lane in range(len(lanes)))),
                lanes.eq(lanes.rotate_left(1)),
            ]
            with m.If(i.tlast):
                m.d.sync += lanes.eq(1)
            for lane, is_next in enumerate(lanes):
                with m.If(is_next):
                    m.d.sync += o.tdata.word_select(lane, 8).eq(i.tdata)
        return m
