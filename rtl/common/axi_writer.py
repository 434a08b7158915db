"""Writes any run of bytes to memory."""

from typing import Any

from amaranth import Module, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._bus_checks import check_axi_write
from rtl.common._checks import Checks
from rtl.common.aligner import Aligner, BeatCounter, lane_bits
from rtl.common.buses import AXI_MAX_BEATS, AXI_PAGE_BYTES, AxiResponse, AxiWrite
from rtl.common.streams import Fifo, SkidBuffer, Stage, chain, fires
from rtl.common.write_bursts import BurstCutter, BurstGate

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
        m.submodules.cutter = cutter = BurstCutter(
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
        m.submodules.gate = gate = BurstGate(self._width, buffer_beats=self._buffer_beats)
        chain(m, cutter.burst, gate.burst)
        chain(m, cutter.o, gate.i)
        chain(m, gate.aw, self.axi.aw)
        chain(m, gate.w, self.axi.w)
        responses = self._complete(m, cutter.receipt)
        self._check(Checks(m, platform), responses)
        return m

    def _check(self, checks: Checks, responses: Any) -> None:
        w = self.axi.w
        check_axi_write(checks, "a writer's memory", self.axi)
        checks.guarantee("every write response finds room", responses.ready, when=responses.valid)
        checks.guarantee(
            "a burst that has begun has no gap", w.valid, when=checks.past(w.valid & ~w.p.last)
        )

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

    def _complete(self, m: Module, receipts: Any) -> Any:
        """Pairs write responses with the bursts that they answer. Returns their queue's input."""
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
        return errors.i
