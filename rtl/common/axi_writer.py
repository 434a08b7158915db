"""Writes any run of bytes to memory."""

from typing import Any

from amaranth import C, Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common.aligner import Aligner, BeatCounter, lane_bits
from rtl.common.buses import AXI_MAX_BEATS, AXI_PAGE_BYTES, AxiBurst, AxiResponse, AxiWrite
from rtl.common.streams import Fifo, SkidBuffer, Stage, chain, fires

_JOB_DEPTH = 8  # covers the commands that fit in the aligner's pipeline


class AxiWriter(wiring.Component):
    """Writes `length` bytes at `address` for each command, and reports each on `done`, in order.

    A command takes from `data` the beats that hold its bytes, the first of which is at byte lane
    `lane`. One of length 0 takes none. `done` follows the command's last write response; `error`
    says that one of its responses was an error. With `realign=False` there is no aligner and
    `lane` is ignored: the bytes must come in the lanes of their addresses.

    A burst, at most half of `buffer_beats`, starts only once all its data is in the buffer, and
    `axi.b.ready` is always high, so a slow user never holds up a shared port. Full rate needs
    `burst_depth` to cover the bursts written during the memory latency. A command loses at most
    one cycle. No output is combinational from an input.
    """

    def __init__(
        self,
        width: int,
        *,
        buffer_beats: int = 64,
        burst_depth: int = 64,
        length_bits: int = 32,
        user: Any = 1,
        realign: bool = True,
    ) -> None:
        self._width = width
        self._lane_bits = lane = lane_bits(width)
        if buffer_beats < 16 or buffer_beats & (buffer_beats - 1):
            raise ValueError(f"buffer_beats must be a power of two from 16 up, not {buffer_beats}")
        if burst_depth < 4:
            raise ValueError(f"burst_depth must be at least 4, not {burst_depth}")
        if length_bits < lane:
            raise ValueError(f"length_bits must be at least {lane}, not {length_bits}")
        self._buffer_beats = buffer_beats
        self._burst_depth = burst_depth
        self._length_bits = length_bits
        self._user = user
        self._realign = realign
        command = {"address": 64, "length": length_bits, "lane": lane, "user": user}
        super().__init__(
            {
                "command": In(stream.Signature(data.StructLayout(command))),
                "data": In(stream.Signature(data.StructLayout({"data": 8 * width}))),
                "done": Out(stream.Signature(data.StructLayout({"error": 1, "user": user}))),
                "axi": Out(AxiWrite(width)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        lane = self._lane_bits
        m.submodules.intake = intake = Stage(self.command.p.shape())
        m.submodules.counter = counter = BeatCounter(
            self._width,
            extent_bits=self._length_bits + 1,
            user=data.StructLayout({"from_lane": lane, "to_lane": lane}),
        )
        m.submodules.packets = packets = SkidBuffer(counter.i.p.shape())
        m.submodules.cutter = cutter = _BurstCutter(
            self._width,
            burst_beats=min(AXI_MAX_BEATS, AXI_PAGE_BYTES // self._width, self._buffer_beats // 2),
            user=self._user,
        )
        m.submodules.jobs = jobs = Fifo(cutter.job.p.shape(), depth=_JOB_DEPTH)
        chain(m, self.command, intake.i)
        chain(m, packets.o, counter.i)
        chain(m, jobs.o, cutter.job)

        command = intake.o.p
        from_lane = command.lane if self._realign else command.address[:lane]
        m.d.comb += [
            intake.o.ready.eq(jobs.i.ready & packets.i.ready),
            jobs.i.valid.eq(intake.o.valid & packets.i.ready),
            jobs.i.p.address.eq(command.address),
            jobs.i.p.empty.eq(command.length == 0),
            jobs.i.p.user.eq(command.user),
            packets.i.valid.eq(intake.o.valid & jobs.i.ready & ~jobs.i.p.empty),
            packets.i.p.extent.eq(from_lane + command.length - 1),
            packets.i.p.user.from_lane.eq(from_lane),
            packets.i.p.user.to_lane.eq(command.address[:lane]),
        ]
        self._align(m, counter.o, cutter.i)
        self._send(m, cutter)
        self._complete(m, cutter.receipt)
        return m

    def _align(self, m: Module, tokens: Any, aligned: Any) -> None:
        """Marks the end of each command's beats, and moves them to the lanes of its address."""
        sink = aligned
        if self._realign:
            m.submodules.aligner = aligner = Aligner(self._width)
            chain(m, aligner.o, aligned)
            sink = aligner.i
            m.d.comb += [
                sink.p.from_lane.eq(tokens.p.user.from_lane),
                sink.p.to_lane.eq(tokens.p.user.to_lane),
            ]
        m.d.comb += [
            sink.valid.eq(tokens.valid & self.data.valid),
            tokens.ready.eq(sink.ready & self.data.valid),
            self.data.ready.eq(sink.ready & tokens.valid),
            sink.p.data.eq(self.data.p.data),
            sink.p.last.eq(tokens.p.last),
            sink.p.last_lane.eq(tokens.p.last_lane),
        ]

    def _send(self, m: Module, cutter: "_BurstCutter") -> None:
        """Holds each burst's data back until all of it is there."""
        m.submodules.addresses = addresses = SkidBuffer(AxiBurst)
        m.submodules.buffer = buffer = Fifo(self.axi.w.p.shape(), depth=self._buffer_beats)
        chain(m, cutter.burst, addresses, self.axi.aw)
        chain(m, cutter.o, buffer.i)

        whole_bursts = Signal(range(self._buffer_beats + 2))
        just_sent = Signal()  # counted a cycle late, as `last` comes out of a RAM
        released = Signal()
        m.d.sync += [
            just_sent.eq(fires(self.axi.w) & self.axi.w.p.last),
            whole_bursts.eq(whole_bursts + fires(cutter.burst) - just_sent),
        ]
        m.d.comb += [
            released.eq(whole_bursts != just_sent),
            self.axi.w.valid.eq(buffer.o.valid & released),
            self.axi.w.p.eq(buffer.o.p),
            buffer.o.ready.eq(self.axi.w.ready & released),
        ]

    def _complete(self, m: Module, receipts: Any) -> None:
        """Pairs write responses with the bursts that they answer."""
        m.submodules.awaited = awaited = Fifo(receipts.p.shape(), depth=self._burst_depth)
        m.submodules.errors = errors = Fifo(1, depth=self._burst_depth)
        m.submodules.report = report = SkidBuffer(self.done.p.shape())
        chain(m, receipts, awaited.i)
        chain(m, report.o, self.done)

        failed = Signal()
        receipt = awaited.o.p
        m.d.comb += [
            self.axi.b.ready.eq(1),  # `errors` has a place for each entry of `awaited`
            errors.i.valid.eq(self.axi.b.valid),
            errors.i.p.eq(self.axi.b.p.resp != AxiResponse.OKAY),
            awaited.o.ready.eq(report.i.ready & (receipt.empty | errors.o.valid)),
            errors.o.ready.eq(report.i.ready & awaited.o.valid & ~receipt.empty),
            report.i.valid.eq(awaited.o.valid & receipt.final & (receipt.empty | errors.o.valid)),
            report.i.p.error.eq(~receipt.empty & (failed | errors.o.p)),
            report.i.p.user.eq(receipt.user),
        ]
        with m.If(fires(awaited.o)):
            m.d.sync += failed.eq(report.i.p.error & ~receipt.final)


class _BurstCutter(wiring.Component):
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
