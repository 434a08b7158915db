"""A store-and-forward FIFO of frames, whose two sides may have different clocks."""

from typing import Any

from amaranth import Const, DomainRenamer, Module, Mux, ResetInserter, Signal, Value
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from rtl.board._crossing import Snapshot, shared_reset
from rtl.common._bus_checks import check_frames
from rtl.common._checks import Checks
from rtl.common.buses import Frames
from rtl.common.ram import _collides, plain_ram
from rtl.common.streams import SkidBuffer, Stage, chain, fires
from rtl.nic._conditions import within_frame

SPARE_BEATS = 4
"""The RAM has this many more than the capacity, as `full` is two cycles late."""
_LATE_BEATS = 2


class FrameFifo(wiring.Component):
    """Passes a frame on only when all of it is here, and then leaves no gap within it.

    A frame is dropped, with a pulse of `bad`, if `error` is high at its last beat. A `lossy` FIFO
    takes every beat, and drops a frame that does not fit, with a pulse of `overflow`. Any other
    makes its writer wait, so no frame may have more than `capacity` beats. Those outputs and
    `level` belong to the writer's domain.

    A reset of either side empties it. The rest of a frame that was entering is dropped, and one
    that was leaving is ended early, so that the side which goes on sees no two frames joined.
    """

    def __init__(
        self, width: int, *, capacity: int, lossy: bool, writer: str = "sync", reader: str = "sync"
    ) -> None:
        self._capacity, self._lossy = capacity, lossy
        self._writer, self._reader = writer, reader
        self._beat = data.StructLayout({"data": 8 * width, "keep": width, "last": 1})
        self._address_bits = (capacity + SPARE_BEATS - 1).bit_length()
        super().__init__(
            {
                "i": In(Frames(width, back_pressure=not lossy)),
                "error": In(1),
                "o": Out(Frames(width)),
                "level": Out(self._address_bits),
                "bad": Out(1),
                "overflow": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        writer, reader = self._writer, self._reader
        m.submodules.ring = ring = plain_ram(self._beat, 1 << self._address_bits)
        write, read = ring.write_port(domain=writer), ring.read_port(domain=reader)
        committed = Signal(self._address_bits)  # the end of the last good frame

        if writer == reader:
            held, readable, freed = [Signal(), Signal()], committed, read.addr
            resetting = Const(0)
            writing = reading = Checks(m, platform)
        else:
            held, resetting = shared_reset(m, (writer, reader))
            writing, reading = (Checks(m, platform, domain=side) for side in (writer, reader))
            hold = ResetInserter({writer: held[0], reader: held[1]})
            forward = Snapshot(self._address_bits, source=writer, sink=reader, resetting=resetting)
            back = Snapshot(self._address_bits, source=reader, sink=writer, resetting=resetting)
            m.submodules.forward, m.submodules.back = hold(forward), hold(back)
            m.d.comb += [forward.i.eq(committed), back.i.eq(read.addr)]
            readable, freed = forward.o, back.o
        self._store(m, write, committed, freed, held[0])
        passes_on = self._forward(m, read, readable, held[1])
        self._check_ring(writing, write, read, committed, resetting)
        self._check_arrivals(writing, committed, held[0])
        self._check_reads(reading, read, passes_on, committed, resetting)
        self._check_departures(reading, held[1])
        return m

    def _store(self, m: Module, write: Any, committed: Signal, freed: Value, held: Value) -> None:
        i, sync = self.i, m.d[self._writer]
        full, arrives, in_frame, spoilt, dropping = (Signal() for _ in range(5))
        sync += [
            self.level.eq(write.addr - freed),  # modulo the RAM's depth
            full.eq(self.level >= self._capacity),
            self.bad.eq(arrives & i.tlast & self.error),
            self.overflow.eq(arrives & i.tlast & ~self.error & dropping),
        ]
        if self._lossy:
            m.d.comb += [arrives.eq(i.tvalid), dropping.eq(spoilt | held | full)]
        else:
            m.d.comb += [i.tready.eq(~full), arrives.eq(i.tvalid & ~full)]
            m.d.comb += dropping.eq(spoilt | held)
        m.d.comb += [
            write.en.eq(arrives & ~dropping),
            write.data.data.eq(i.tdata),
            write.data.keep.eq(i.tkeep),
            write.data.last.eq(i.tlast),
        ]

        with m.If(arrives):
            sync += [in_frame.eq(~i.tlast), spoilt.eq(dropping & ~i.tlast)]
            with m.If(dropping | i.tlast & self.error):
                sync += write.addr.eq(committed)
            with m.Else():
                sync += write.addr.eq(write.addr + 1)
                with m.If(i.tlast):
                    sync += committed.eq(write.addr + 1)
        with m.Elif(held):
            sync += spoilt.eq(in_frame)
        with m.If(held):
            sync += [write.addr.eq(0), committed.eq(0), self.level.eq(0)]

    def _forward(self, m: Module, read: Any, readable: Value, held: Value) -> Value:
        """Gives whether the beat that was last read is passed on."""
        o, sync = self.o, m.d[self._reader]
        # The RAM's output is slow, so it goes straight into a register.
        fetched, out = Stage(self._beat), SkidBuffer(self._beat)
        m.submodules.fetched = DomainRenamer(self._reader)(fetched)
        m.submodules.out = DomainRenamer(self._reader)(out)
        chain(m, fetched.o, out.i)

        has_beat, in_frame, cut = Signal(), Signal(), Signal()
        advances = fetched.i.ready | ~has_beat
        is_empty = ~has_beat & ~fetched.o.valid
        m.d.comb += [
            read.en.eq(advances & (read.addr != readable) & ~held & ~cut),
            # The writer's reset can clear `readable` a cycle before `held` rises here, and the
            # beat that was read in that cycle may belong to no frame.
            fetched.i.valid.eq(has_beat & ~held),
            fetched.i.p.eq(read.data),
            o.tvalid.eq(out.o.valid),
            o.tdata.eq(out.o.p.data),
            o.tkeep.eq(out.o.p.keep),
            o.tlast.eq(out.o.p.last),
            out.o.ready.eq(o.tready),
        ]
        with m.If(advances):
            sync += has_beat.eq(read.en)
        with m.If(read.en):
            sync += read.addr.eq(read.addr + 1)
        with m.If(fires(out.i)):
            sync += in_frame.eq(~out.i.p.last)

        with m.If(cut & is_empty):
            m.d.comb += [out.i.valid.eq(in_frame), out.i.p.last.eq(1)]
            sync += cut.eq(in_frame)
        with m.If(held):
            sync += [read.addr.eq(0), has_beat.eq(0), cut.eq(1)]
        return fetched.i.valid

    def _check_ring(
        self, checks: Checks, write: Any, read: Any, committed: Signal, resetting: Value
    ) -> None:
        """These compare the true pointers of the two sides, which the logic sees only late."""
        stored, whole = (self._distance(read.addr, end) for end in (write.addr, committed))
        for text, condition in {
            "a frame FIFO stays within its capacity": stored <= self._capacity + _LATE_BEATS,
            "the reader never passes the end of the last good frame": whole <= stored,
            "a frame FIFO never reads the word that it writes": ~_collides(write, read),
        }.items():
            checks.guarantee(text, condition, when=~resetting)
        checks.cover("a frame wraps around the RAM", write.en & write.addr.all() & ~self.i.tlast)

    def _check_arrivals(self, checks: Checks, committed: Signal, held: Value) -> None:
        """Nothing is expected of a lossy FIFO's writer, which may be a MAC with a bad cable."""
        i, past = self.i, checks.past
        arrives = i.tvalid if self._lossy else i.tvalid & i.tready
        ends = arrives & i.tlast
        length = Signal(self._address_bits, init=1)  # of the frame, with the beat on offer
        with checks.m.If(arrives):
            checks.m.d.sync += length.eq(Mux(i.tlast, 1, length + 1))
        growth = self._distance(past(committed), committed)
        commits = (growth != 0) & ~past(held)
        checks.guarantee(
            "a frame is committed only if it is good and whole",
            past(ends & ~self.error) & (growth == past(length)),
            when=commits,
        )
        checks.guarantee(
            "each frame is committed, or else reported once",
            commits + self.bad + self.overflow == past(ends),
        )

        if self._lossy:
            checks.cover("a bad frame is dropped", self.bad)
            is_full, is_too_long = self.level >= self._capacity, length > self._capacity
            checks.cover("a frame finds no room behind others", arrives & is_full & ~is_too_long)
            checks.cover("a frame is longer than the FIFO", ends & is_too_long)
        else:
            check_frames(checks, "i", i, master=False)
            checks.expect("a frame fits the FIFO", length <= self._capacity, when=i.tvalid)
            checks.cover("the writer waits for room", i.tvalid & ~i.tready)
            checks.cover("one frame fills the FIFO", ends & (length == self._capacity))
        if self._writer != self._reader:
            checks.cover("a frame ends during a reset", held & ends)
            checks.cover("a frame outlasts a reset", past(held) & ~held & (length > 1))

    def _check_reads(
        self, checks: Checks, read: Any, passes_on: Value, committed: Signal, resetting: Value
    ) -> None:
        before_reset, is_past_end = Signal.like(committed), Signal()
        end = Mux(resetting, before_reset, committed)
        checks.m.d.sync += before_reset.eq(end)
        with checks.m.If(read.en):
            checks.m.d.sync += is_past_end.eq(read.addr == end)
        checks.guarantee("only beats of good frames leave", ~is_past_end, when=passes_on)
        if self._writer != self._reader:
            checks.cover("a reset makes the reader overrun the last frame", is_past_end)

    def _check_departures(self, checks: Checks, held: Value) -> None:
        o = self.o
        in_frame = within_frame(checks, o.tvalid & o.tready, o.tlast)
        checks.guarantee("a frame leaves with no gap, even in a reset", o.tvalid, when=in_frame)
        if not self._lossy:
            check_frames(checks, "o", o)
        if self._writer != self._reader:
            checks.cover("the writer's reset comes while a frame leaves", held & in_frame)

    def _distance(self, start: Value, end: Value) -> Value:
        return (end - start)[: self._address_bits]
