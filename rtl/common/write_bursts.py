"""Turns aligned beats into the bursts of AXI's address and data channels."""

from typing import Any

from amaranth import C, Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common.aligner import lane_bits
from rtl.common.buses import AxiBurst
from rtl.common.streams import Fifo, SkidBuffer, chain, fires


class BurstCutter(wiring.Component):
    """Gives aligned beats their strobes, and ends a burst at every multiple of `burst_beats`.

    With a burst's last beat come its address and a receipt; an empty job has only a receipt. The
    three outputs move together, so they must go to buffers, whose `ready` ignores `valid`.
    """

    def __init__(self, width: int, *, burst_beats: int, user: Any) -> None:
        self._width = width
        lane, beat = lane_bits(width), burst_beats.bit_length() - 1
        address = data.StructLayout({"lane": lane, "beat": beat, "block": 64 - lane - beat})

        def channel(**fields: Any) -> stream.Signature:
            return stream.Signature(data.StructLayout(fields))

        super().__init__(
            {
                "job": In(channel(address=address, empty=1, user=user)),
                "i": In(channel(data=8 * width, last=1, last_lane=lane, user=1)),  # as from Aligner
                "o": Out(channel(data=8 * width, strb=width, last=1)),
                "burst": Out(stream.Signature(AxiBurst)),
                "receipt": Out(channel(final=1, empty=1, user=user)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        job = Signal.like(self.job.p, reset_less=True)  # its address is that of the next byte
        beats_before = Signal.like(job.address.beat)  # in this burst
        active = Signal()
        room = Signal()
        skipping = Signal()
        address, beat = job.address, self.i.p
        start = Signal.like(address)
        every_lane = C(-1, self._width).as_unsigned()
        m.d.comb += [
            room.eq(self.o.ready & self.burst.ready & self.receipt.ready),
            skipping.eq(active & job.empty & self.receipt.ready),
            self.i.ready.eq(active & ~job.empty & room),
            self.job.ready.eq(~active | skipping | self.o.valid & beat.last),
            self.o.valid.eq(fires(self.i)),
            self.o.p.data.eq(beat.data),
            self.o.p.strb.eq(  # lanes shifted past the top are dropped
                every_lane << address.lane & every_lane >> Mux(beat.last, ~beat.last_lane, 0)
            ),
            self.o.p.last.eq(beat.last | address.beat.all()),
            start.block.eq(address.block),
            start.beat.eq(address.beat - beats_before),
            self.burst.valid.eq(self.o.valid & self.o.p.last),
            self.burst.p.addr.eq(start),
            self.burst.p.len.eq(beats_before),
            self.receipt.valid.eq(self.burst.valid | skipping),
            self.receipt.p.final.eq(job.empty | beat.last),
            self.receipt.p.empty.eq(job.empty),
            self.receipt.p.user.eq(job.user),
        ]

        with m.If(self.o.valid):
            m.d.sync += [
                address.lane.eq(0),
                address.beat.eq(address.beat + 1),  # wraps at the end of a block
                beats_before.eq(Mux(self.o.p.last, 0, beats_before + 1)),
            ]
            with m.If(address.beat.all()):
                m.d.sync += address.block.eq(address.block + 1)
        with m.If(self.job.ready):
            m.d.sync += active.eq(self.job.valid)
        with m.If(fires(self.job)):
            m.d.sync += job.eq(self.job.p)
        return m


class BurstGate(wiring.Component):
    """Holds each burst's data back until all of it is there, which `burst` says."""

    def __init__(self, width: int, *, buffer_beats: int) -> None:
        self._buffer_beats = buffer_beats
        bursts = stream.Signature(AxiBurst)
        beats = stream.Signature(data.StructLayout({"data": 8 * width, "strb": width, "last": 1}))
        super().__init__({"burst": In(bursts), "i": In(beats), "aw": Out(bursts), "w": Out(beats)})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.addresses = addresses = SkidBuffer(AxiBurst)
        m.submodules.buffer = buffer = Fifo(self.w.p.shape(), depth=self._buffer_beats)
        chain(m, self.burst, addresses, self.aw)
        chain(m, self.i, buffer.i)

        whole_bursts = Signal(range(self._buffer_beats + 2))
        just_sent = Signal()  # counted a cycle late, as `last` comes out of a RAM
        released = Signal()
        m.d.sync += [
            just_sent.eq(fires(self.w) & self.w.p.last),
            whole_bursts.eq(whole_bursts + fires(self.burst) - just_sent),
        ]
        m.d.comb += [
            released.eq(whole_bursts != just_sent),
            self.w.valid.eq(buffer.o.valid & released),
            self.w.p.eq(buffer.o.p),
            buffer.o.ready.eq(self.w.ready & released),
        ]
        return m
