"""The engine's reads of memory: WQE fetches, the polls of WAITs, and sized WQEs' counts."""

from collections.abc import Callable
from typing import Any

from amaranth import Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._bus_checks import check_axi_read
from rtl.common._checks import Checks
from rtl.common._handled import require_handled
from rtl.common.buses import AXI_PAGE_BYTES, AxiBurst, AxiRead, AxiResponse
from rtl.common.streams import Arbiter, Fifo, SkidBuffer, Stage, chain, fires
from rtl.engine.wqe_bank import BEATS_PER_WQE, bank_address, bank_fill
from rtl.spec.config import CONTROL_WIDTH, EngineConfig
from rtl.spec.firmware import FETCH_WQES, Entry, Event, EventKind, Fetch
from rtl.spec.work import Status
from rtl.spec.wqe import FLAG_BYTES, MAX_AWAITED_FLAGS, WQE_BYTES, Compare

_READS_PER_SLOT = 3
_BLOCK_BYTES = FETCH_WQES * WQE_BYTES


class FlagAddress(data.Struct):
    byte: range(FLAG_BYTES)
    lane: range(CONTROL_WIDTH // FLAG_BYTES)
    beat: 64 - (CONTROL_WIDTH - 1).bit_length()


class _Argument(data.Union):
    value: 8 * FLAG_BYTES  # of a WAIT
    fetch: Fetch


class Read(data.Struct):
    entry: Entry
    is_fetch: 1
    compare: range(max(Compare) + 1)
    more_flags: range(MAX_AWAITED_FLAGS)  # in the beats that follow; only for Compare.EQ
    argument: _Argument
    address: FlagAddress
    is_count: 1


class _Count(data.Struct):
    word: 8 * FLAG_BYTES
    failed: 1


class _Response(data.Struct):
    read: Read
    flag: 8 * FLAG_BYTES
    failed: 1
    last: 1


class _Comparison(data.Struct):
    read: Read
    equal: 1
    less: 1
    failed: 1


class Reader(wiring.Component):
    """Serves reads round-robin, all of them in flight at once, and gives an event for each.

    A WAIT reads all its flags in one burst. If any comparison fails, it goes to the back of the
    queue, unless `cancel` is high. There is room for three reads from every slot, so `i` is never
    held up by memory. The read of a count gives no event: its answer leaves on `counts`.
    """

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        super().__init__(
            {
                "i": In(stream.Signature(Read)),
                "events": Out(stream.Signature(Event)),
                "memory": Out(AxiRead(CONTROL_WIDTH)),
                "fill": Out(bank_fill(config)),
                "counts": Out(stream.Signature(_Count, always_ready=True)),
                "cancel": In(1),
                "polled": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        slots = self._config.subgraph_slots
        m.submodules.arbiter = arbiter = Arbiter(Read, inputs=2)
        m.submodules.waiting = waiting = Fifo(Read, depth=_READS_PER_SLOT * slots)
        m.submodules.in_flight = in_flight = Fifo(Read, depth=2 * slots)
        m.submodules.responses = responses = Stage(_Response)
        chain(m, self.i, arbiter.i[0])
        chain(m, arbiter.o, waiting.i)
        self._request(m, waiting.o, in_flight.i)
        self._receive(m, in_flight.o, responses.i)
        self._compare(m, responses.o, again=arbiter.i[1])
        self._check(Checks(m, platform), waiting.i, responses.o, again=arbiter.i[1])
        return m

    def _request(self, m: Module, waiting: Any, in_flight: Any) -> None:
        m.submodules.bursts = bursts = Stage(AxiBurst)
        chain(m, bursts.o, self.memory.ar)
        read = waiting.payload
        more_beats = read.argument.fetch.count * BEATS_PER_WQE - 1
        m.d.comb += [
            waiting.ready.eq(bursts.i.ready & in_flight.ready),
            bursts.i.valid.eq(waiting.valid & in_flight.ready),
            data.View(FlagAddress, bursts.i.p.addr).beat.eq(read.address.beat),
            bursts.i.p.len.eq(Mux(read.is_fetch, more_beats, read.more_flags)),
            in_flight.valid.eq(waiting.valid & bursts.i.ready),
            in_flight.payload.eq(read),
        ]

    def _receive(self, m: Module, in_flight: Any, responses: Any) -> None:
        m.submodules.beats = beats = SkidBuffer(self.memory.r.payload.shape())
        chain(m, self.memory.r, beats.i)
        read, beat = in_flight.payload, beats.o.payload
        offset = Signal(bank_address(self._config))  # within the burst
        failed = Signal()
        m.d.comb += [
            beats.o.ready.eq(in_flight.valid & responses.ready),
            responses.valid.eq(in_flight.valid & beats.o.valid & (beat.last | ~read.is_fetch)),
            in_flight.ready.eq(fires(beats.o) & beat.last),
            responses.p.last.eq(beat.last),
            responses.p.read.eq(read),
            responses.p.flag.eq(beat.data.word_select(read.address.lane, 8 * FLAG_BYTES)),
            responses.p.failed.eq(failed | (beat.resp != AxiResponse.OKAY)),
        ]

        fill = Signal.like(self.fill.payload, reset_less=True)
        m.d.comb += self.fill.payload.eq(fill)
        m.d.sync += [
            self.fill.valid.eq(fires(beats.o) & read.is_fetch),
            self.polled.eq(fires(beats.o) & ~read.is_fetch & ~read.is_count & beat.last),
        ]
        with m.If(fires(beats.o)):
            m.d.sync += [
                offset.eq(Mux(beat.last, 0, offset.as_value() + 1)),
                failed.eq(responses.p.failed & ~beat.last),
                fill.address.slot.eq(read.entry.slot),
                fill.address.position.eq(read.argument.fetch.index + offset.position),
                fill.address.beat.eq(offset.beat),
                fill.data.eq(beat.data),
            ]

    def _compare(self, m: Module, responses: Any, again: Any) -> None:
        m.submodules.comparisons = comparisons = Stage(_Comparison)
        response, comparison = responses.payload, comparisons.o.payload
        value = response.read.argument.value
        equal_so_far = Signal(init=1)
        with m.If(fires(responses)):
            m.d.sync += equal_so_far.eq(comparisons.i.p.equal | response.last)
        m.d.comb += [
            self.counts.valid.eq(fires(responses) & response.read.is_count),
            self.counts.p.word.eq(response.flag),
            self.counts.p.failed.eq(response.failed),
            comparisons.i.valid.eq(responses.valid & response.last & ~response.read.is_count),
            responses.ready.eq(comparisons.i.ready),
            comparisons.i.p.read.eq(response.read),
            comparisons.i.p.equal.eq((response.flag == value) & equal_so_far),
            comparisons.i.p.less.eq(response.flag < value),
            comparisons.i.p.failed.eq(response.failed),
        ]

        outcomes = {
            Compare.EQ: comparison.equal,
            Compare.NE: ~comparison.equal,
            Compare.GE: ~comparison.less,
            Compare.LT: comparison.less,
        }
        require_handled("the engine's reader", Compare, outcomes)
        holds = Signal()
        with m.Switch(comparison.read.compare):
            for compare, outcome in outcomes.items():
                with m.Case(compare.value):
                    m.d.comb += holds.eq(outcome)

        # Sampled only between comparisons, so that a valid payload keeps its destination.
        cancelled = Signal()
        with m.If(comparisons.i.ready):
            m.d.sync += cancelled.eq(self.cancel)

        event = self.events.payload
        m.d.comb += [
            again.payload.eq(comparison.read),
            event.entry.eq(comparison.read.entry),
            event.kind.eq(Mux(comparison.read.is_fetch, EventKind.FETCHED, EventKind.COMPLETED)),
            event.status.eq(Mux(comparison.failed, Status.MEMORY_ERROR, Status.SUCCESS)),
            comparisons.o.ready.eq(fires(self.events) | fires(again)),
        ]
        with m.If(comparison.read.is_fetch | comparison.failed | holds | cancelled):
            m.d.comb += self.events.valid.eq(comparisons.o.valid)
        with m.Else():
            m.d.comb += again.valid.eq(comparisons.o.valid)

    def _check(self, checks: Checks, waiting: Any, responses: Any, again: Any) -> None:
        read, event = self.i.payload, self.events.payload
        offset = read.address.as_value()[: (_BLOCK_BYTES - 1).bit_length()]
        wqes = read.argument.fetch.count
        room = _READS_PER_SLOT * self._config.subgraph_slots
        answered = fires(self.events) + self.counts.valid
        reads = checks.count(
            "reads_held", (4 * room + 8).bit_length(), up=fires(self.i), down=answered
        )

        check_axi_read(checks, "the read port", self.memory)
        checks.expect_stable("the next read", self.i)
        _check_read(checks.expect, self.i)
        checks.expect(
            "a fetch is of one or more whole WQEs, within an aligned block",
            wqes.any() & (offset % WQE_BYTES == 0) & (offset + wqes * WQE_BYTES <= _BLOCK_BYTES),
            when=self.i.valid & read.is_fetch,
        )
        checks.guarantee_stable("events", self.events)
        checks.guarantee("only a read leads to an event or a count", answered <= reads)
        checks.guarantee(
            "three reads from every slot find room",
            waiting.ready,
            when=waiting.valid & (reads <= room),
        )

        for kind in (EventKind.FETCHED, EventKind.COMPLETED):
            for status in (Status.SUCCESS, Status.MEMORY_ERROR):
                ends = fires(self.events) & (event.kind == kind) & (event.status == status)
                checks.cover(f"a read is {kind.name} with {status.name}", ends)
        for compare in Compare:
            polls = fires(again) & (again.p.compare == compare)
            checks.cover(f"a WAIT for {compare.name} polls again", polls)
        checks.cover("an abort finds a WAIT that polls", fires(again) & self.cancel)
        checks.cover(
            "a fetch takes a whole block", fires(self.i) & read.is_fetch & (wqes == FETCH_WQES)
        )
        checks.cover(
            "a WAIT has the most flags",
            fires(again) & (again.p.more_flags == MAX_AWAITED_FLAGS - 1),
        )
        checks.cover("an answer waits for the one before", responses.valid & ~responses.ready)


def _check_read(rule: Callable[..., None], reads: Any) -> None:
    """What the dispatcher guarantees of a read, and the reader expects."""
    read, page_beats = reads.payload, AXI_PAGE_BYTES // CONTROL_WIDTH
    first_flag = read.address.beat[: (page_beats - 1).bit_length()]
    rule(
        "the flags of a WAIT lie in one page",
        first_flag + read.more_flags < page_beats,
        when=reads.valid & ~read.is_fetch,
    )
    rule(
        "a count is one word",
        ~read.is_fetch & ~read.more_flags.any(),
        when=reads.valid & read.is_count,
    )
