"""Reads any run of bytes from memory."""

from typing import Any

from amaranth import Module, Mux, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._bus_checks import check_axi_read
from rtl.common._checks import Checks
from rtl.common.aligner import Aligner, BeatCounter, lane_bits
from rtl.common.buses import AXI_MAX_BEATS, AXI_PAGE_BYTES, AxiBurst, AxiRead, AxiResponse
from rtl.common.streams import Fifo, Stage, chain, fires


class AxiReader(wiring.Component):
    """Answers each command, in order, with the `length` bytes at `address`.

    `length` must be at least 1. The first byte comes at byte lane `lane` of the first beat; bytes
    outside the run are undefined. Every beat has its command's `user`. `error` is high from the
    first beat that memory failed to read up to the command's last, and the count of beats is as
    usual.

    A burst is asked for only once the buffer has room for it, so `axi.r.ready` is always high.
    Full rate needs `buffer_beats` to exceed the memory latency by a burst, which is at most a
    quarter of the buffer, and `command_depth` to cover the commands given during that latency.
    A command loses at most one cycle. No output is combinational from an input.
    """

    def __init__(
        self,
        width: int,
        *,
        buffer_beats: int = 512,
        command_depth: int = 32,
        length_bits: int = 32,
        user: Any = 1,
    ) -> None:
        self._width = width
        self._lane_bits = lane = lane_bits(width)
        if buffer_beats < 8 or buffer_beats & (buffer_beats - 1):
            raise ValueError(f"buffer_beats must be a power of two from 8 up, not {buffer_beats}")
        if command_depth < 2:
            raise ValueError(f"command_depth must be at least 2, not {command_depth}")
        if length_bits < lane:
            raise ValueError(f"length_bits must be at least {lane}, not {length_bits}")
        self._buffer_beats = buffer_beats
        self._command_depth = command_depth
        self._length_bits = length_bits
        self._user = user
        command = {"address": 64, "length": length_bits, "lane": lane, "user": user}
        beat = {"data": 8 * width, "last": 1, "error": 1, "user": user}
        super().__init__(
            {
                "command": In(stream.Signature(data.StructLayout(command))),
                "data": Out(stream.Signature(data.StructLayout(beat))),
                "axi": Out(AxiRead(width)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        lane = self._lane_bits
        route = data.StructLayout({"from_lane": lane, "to_lane": lane, "user": self._user})
        m.submodules.intake = intake = Stage(self.command.p.shape())
        m.submodules.splitter = splitter = _BurstSplitter(
            self._width,
            burst_beats=min(AXI_MAX_BEATS, AXI_PAGE_BYTES // self._width, self._buffer_beats // 4),
            length_bits=self._length_bits,
        )
        m.submodules.counter = counter = BeatCounter(
            self._width, extent_bits=self._length_bits + 1, user=route
        )
        # One more place than asked for is the queue's output register, and costs no RAM.
        m.submodules.pending = pending = Fifo(counter.i.p.shape(), depth=self._command_depth + 1)
        m.submodules.buffer = buffer = Fifo(
            data.StructLayout({"data": 8 * self._width, "error": 1}), depth=self._buffer_beats + 1
        )
        chain(m, self.command, intake.i)
        chain(m, pending.o, counter.i)

        command = intake.o.p
        m.d.comb += [
            intake.o.ready.eq(splitter.i.ready & pending.i.ready),
            splitter.i.valid.eq(intake.o.valid & pending.i.ready),
            splitter.i.p.address.eq(command.address),
            splitter.i.p.length.eq(command.length),
            pending.i.valid.eq(intake.o.valid & splitter.i.ready),
            pending.i.p.extent.eq(command.address[:lane] + command.length - 1),
            pending.i.p.user.from_lane.eq(command.address[:lane]),
            pending.i.p.user.to_lane.eq(command.lane),
            pending.i.p.user.user.eq(command.user),
        ]

        beat = self.axi.r.p
        m.d.comb += [
            self.axi.r.ready.eq(1),
            buffer.i.valid.eq(self.axi.r.valid),
            buffer.i.p.data.eq(beat.data),
            buffer.i.p.error.eq(beat.resp != AxiResponse.OKAY),
        ]
        room = self._request(m, splitter.o, buffer.o)
        self._deliver(m, counter.o, buffer.o)
        self._check(Checks(m, platform), buffer, room)
        return m

    def _check(self, checks: Checks, buffer: Fifo, room: Value) -> None:
        command, ar, r = self.command, self.axi.ar, self.axi.r
        check_axi_read(checks, "a reader's memory", self.axi)
        checks.expect("a read has at least one byte", command.p.length != 0, when=command.valid)
        checks.guarantee("every beat that is read finds room", buffer.i.ready, when=r.valid)

        beats = ar.p.len + 1
        freed = checks.past(fires(buffer.o))
        reserved = checks.count("reserved", len(room), up=Mux(fires(ar), beats, 0), down=freed)
        checks.guarantee(
            "each place in a reader's buffer is either free or reserved for a burst",
            room + reserved + Mux(ar.valid, beats, 0) == self._buffer_beats,
        )

    def _request(self, m: Module, bursts: Any, buffered: Any) -> Value:
        """Passes bursts on to memory as the buffer gains room for them. Returns that room."""
        room = Signal(range(self._buffer_beats + 1), init=self._buffer_beats)
        freed = Signal()
        request = Signal(AxiBurst, reset_less=True)
        m.d.comb += [
            bursts.ready.eq((self.axi.ar.ready | ~self.axi.ar.valid) & (room > bursts.p.len)),
            self.axi.ar.p.eq(request),
        ]
        m.d.sync += [freed.eq(fires(buffered)), room.eq(room + freed)]
        with m.If(self.axi.ar.ready):
            m.d.sync += self.axi.ar.valid.eq(0)
        with m.If(fires(bursts)):
            m.d.sync += [
                self.axi.ar.valid.eq(1),
                request.eq(bursts.p),
                room.eq(room + freed - bursts.p.len - 1),
            ]
        return room

    def _deliver(self, m: Module, tokens: Any, buffered: Any) -> None:
        """Tells each buffered beat which command it belongs to, and aligns it."""
        m.submodules.aligner = aligner = Aligner(
            self._width, user=data.StructLayout({"error": 1, "user": self._user})
        )
        failed = Signal()
        beat, aligned = aligner.i.p, aligner.o.p
        m.d.comb += [
            aligner.i.valid.eq(tokens.valid & buffered.valid),
            tokens.ready.eq(aligner.i.ready & buffered.valid),
            buffered.ready.eq(aligner.i.ready & tokens.valid),
            beat.data.eq(buffered.p.data),
            beat.last.eq(tokens.p.last),
            beat.last_lane.eq(tokens.p.last_lane),
            beat.from_lane.eq(tokens.p.user.from_lane),
            beat.to_lane.eq(tokens.p.user.to_lane),
            beat.user.user.eq(tokens.p.user.user),
            beat.user.error.eq(failed | buffered.p.error),
            self.data.valid.eq(aligner.o.valid),
            aligner.o.ready.eq(self.data.ready),
            self.data.p.data.eq(aligned.data),
            self.data.p.last.eq(aligned.last),
            self.data.p.error.eq(aligned.user.error),
            self.data.p.user.eq(aligned.user.user),
        ]
        with m.If(fires(aligner.i)):
            m.d.sync += failed.eq(beat.user.error & ~beat.last)


class _BurstSplitter(wiring.Component):
    """Cuts runs of bytes at every multiple of `burst_beats` beats, a burst a cycle."""

    def __init__(self, width: int, *, burst_beats: int, length_bits: int) -> None:
        self._place = {"lane": lane_bits(width), "beat": burst_beats.bit_length() - 1}
        self._length_bits = length_bits
        run = data.StructLayout({"address": 64, "length": length_bits})
        super().__init__({"i": In(stream.Signature(run)), "o": Out(stream.Signature(AxiBurst))})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        offset_bits = sum(self._place.values())
        count_bits = max(self._length_bits - offset_bits, 0) + 1
        start = Signal(
            data.StructLayout(self._place | {"block": 64 - offset_bits}), reset_less=True
        )
        # The place of the last byte. Its block counts from that of `start`.
        end = Signal(data.StructLayout(self._place | {"block": count_bits}), reset_less=True)
        burst = Signal(AxiBurst, reset_less=True)
        busy = Signal()
        final = Signal()
        m.d.comb += [self.i.ready.eq(~busy), self.o.p.eq(burst), final.eq(end.block == 0)]

        with m.If(self.o.ready):
            m.d.sync += self.o.valid.eq(0)
        with m.If(fires(self.i)):
            m.d.sync += [
                busy.eq(1),
                start.eq(self.i.p.address),
                start.lane.eq(0),
                end.eq(self.i.p.address[:offset_bits] + self.i.p.length - 1),
            ]
        with m.If(busy & (self.o.ready | ~self.o.valid)):
            m.d.sync += [
                self.o.valid.eq(1),
                burst.addr.eq(start),
                burst.len.eq(Mux(final, end.beat - start.beat, ~start.beat)[: len(start.beat)]),
                start.beat.eq(0),
                start.block.eq(start.block + 1),
                end.block.eq(end.block - 1),
                busy.eq(~final),
            ]
        return m
