"""Turns the beats of frames into the single bytes that a gigabit MAC moves, and back."""

from typing import Any

from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from rtl.board._mac_ports import CheckedFrames
from rtl.board._slip import PacketByte
from rtl.common._bus_checks import check_frames
from rtl.common._checks import Checks
from rtl.common.buses import Frames
from rtl.common.streams import SkidBuffer
from rtl.nic._conditions import within_frame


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
        self._check(Checks(m, platform), held=_ones(kept) + out.o.valid + ~out.i.ready)
        return m

    def _check(self, checks: Checks, *, held: Value) -> None:
        i, o = self.i, self.o
        takes, gives = i.tvalid & i.tready, o.tvalid & o.tready
        check_frames(checks, "beats", i, master=False)
        checks.expect("a frame has no gap", i.tvalid, when=within_frame(checks, takes, i.tlast))
        in_frame = within_frame(checks, gives, o.tlast)
        checks.guarantee("the MAC never runs dry within a frame", o.tvalid, when=in_frame)
        owed = checks.count("owed", len(held), up=Mux(takes, _ones(i.tkeep), 0), down=gives)
        checks.guarantee("every byte that came and has not left is held", owed == held)

        checks.cover("the MAC stalls within a frame", in_frame & ~o.tready)
        checks.cover("a frame ends with a full beat", takes & i.tlast & i.tkeep.all())
        checks.cover("a frame ends with a beat of one byte", takes & i.tlast & (i.tkeep == 1))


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
        self._check(Checks(m, platform))
        return m

    def _check(self, checks: Checks) -> None:
        i, o = self.i, self.o
        check_frames(checks, "beats", o)
        given = Mux(o.tvalid, _ones(o.tkeep), 0)
        owed = checks.count("owed", len(o.tkeep).bit_length(), up=i.tvalid, down=given)
        checks.guarantee("a beat has all the bytes since the last", given == owed, when=o.tvalid)
        ends = o.tvalid & o.tlast
        checks.guarantee(
            "a frame ends a cycle after its last byte, with the MAC's verdict",
            Cat(ends, ends & o.tuser) == checks.past(Mux(i.tvalid & i.tlast, Cat(1, i.tuser), 0)),
        )

        checks.cover("a frame ends with a full beat", ends & o.tkeep.all())
        checks.cover("a frame ends with a beat of one byte", ends & (o.tkeep == 1))
        checks.cover("a frame is bad", ends & o.tuser)
        checks.cover("a frame follows another at once", ends & i.tvalid)


def _ones(keep: Any) -> Value:
    return Value.cast(sum(keep))
