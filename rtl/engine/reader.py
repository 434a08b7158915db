"""The engine's reads of memory: WQE fetches, and the polls of WAITs."""

from typing import Any

from amaranth import Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common.buses import AxiBurst, AxiRead, AxiResponse
from rtl.common.streams import Arbiter, Fifo, SkidBuffer, Stage, chain, fires
from rtl.engine.wqe_bank import BEATS_PER_WQE, bank_address, bank_fill
from rtl.spec.config import CONTROL_WIDTH, EngineConfig
from rtl.spec.firmware import Entry, Event, EventKind, Fetch
from rtl.spec.work import Status
from rtl.spec.wqe import FLAG_BYTES, Compare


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
    compare: range(len(Compare))
    argument: _Argument
    address: FlagAddress


class _Answer(data.Struct):
    read: Read
    flag: 8 * FLAG_BYTES
    failed: 1


class _Verdict(data.Struct):
    read: Read
    equal: 1
    less: 1
    failed: 1


class Reader(wiring.Component):
    """Serves reads in turn, all of them in flight at once, and gives an event for each.

    A WAIT whose comparison fails goes to the back of the queue, unless `cancel` is high. There is
    room for a fetch and a WAIT from every slot, so `i` is never held up by memory.
    """

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        super().__init__(
            {
                "i": In(stream.Signature(Read)),
                "events": Out(stream.Signature(Event)),
                "memory": Out(AxiRead(CONTROL_WIDTH)),
                "fill": Out(bank_fill(config)),
                "cancel": In(1),
                "polled": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        depth = 2 * self._config.subgraph_slots
        m.submodules.turns = turns = Arbiter(Read, inputs=2)
        m.submodules.waiting = waiting = Fifo(Read, depth=depth)
        m.submodules.in_flight = in_flight = Fifo(Read, depth=depth)
        m.submodules.answers = answers = Stage(_Answer)
        chain(m, self.i, turns.i[0])
        chain(m, turns.o, waiting.i)
        self._ask(m, waiting.o, in_flight.i)
        self._receive(m, in_flight.o, answers.i)
        self._judge(m, answers.o, again=turns.i[1])
        return m

    def _ask(self, m: Module, waiting: Any, in_flight: Any) -> None:
        m.submodules.bursts = bursts = Stage(AxiBurst)
        chain(m, bursts.o, self.memory.ar)
        read = waiting.payload
        m.d.comb += [
            waiting.ready.eq(bursts.i.ready & in_flight.ready),
            bursts.i.valid.eq(waiting.valid & in_flight.ready),
            data.View(FlagAddress, bursts.i.p.addr).beat.eq(read.address.beat),
            bursts.i.p.len.eq(Mux(read.is_fetch, read.argument.fetch.count * BEATS_PER_WQE - 1, 0)),
            in_flight.valid.eq(waiting.valid & bursts.i.ready),
            in_flight.payload.eq(read),
        ]

    def _receive(self, m: Module, in_flight: Any, answers: Any) -> None:
        m.submodules.beats = beats = SkidBuffer(self.memory.r.payload.shape())
        chain(m, self.memory.r, beats.i)
        read, beat = in_flight.payload, beats.o.payload
        offset = Signal(bank_address(self._config))  # within the burst
        failed = Signal()
        m.d.comb += [
            beats.o.ready.eq(in_flight.valid & answers.ready),
            answers.valid.eq(in_flight.valid & beats.o.valid & beat.last),
            in_flight.ready.eq(fires(answers)),
            answers.p.read.eq(read),
            answers.p.flag.eq(beat.data.word_select(read.address.lane, 8 * FLAG_BYTES)),
            answers.p.failed.eq(failed | (beat.resp != AxiResponse.OKAY)),
        ]

        fill = Signal.like(self.fill.payload, reset_less=True)
        m.d.comb += self.fill.payload.eq(fill)
        m.d.sync += [
            self.fill.valid.eq(fires(beats.o) & read.is_fetch),
            self.polled.eq(fires(beats.o) & ~read.is_fetch),
        ]
        with m.If(fires(beats.o)):
            m.d.sync += [
                offset.eq(Mux(beat.last, 0, offset.as_value() + 1)),
                failed.eq(answers.p.failed & ~beat.last),
                fill.address.slot.eq(read.entry.slot),
                fill.address.position.eq(read.argument.fetch.index + offset.position),
                fill.address.beat.eq(offset.beat),
                fill.data.eq(beat.data),
            ]

    def _judge(self, m: Module, answers: Any, again: Any) -> None:
        m.submodules.verdicts = verdicts = Stage(_Verdict)
        answer, verdict = answers.payload, verdicts.o.payload
        m.d.comb += [
            verdicts.i.valid.eq(answers.valid),
            answers.ready.eq(verdicts.i.ready),
            verdicts.i.p.read.eq(answer.read),
            verdicts.i.p.equal.eq(answer.flag == answer.read.argument.value),
            verdicts.i.p.less.eq(answer.flag < answer.read.argument.value),
            verdicts.i.p.failed.eq(answer.failed),
        ]

        holds = Signal()
        with m.Switch(verdict.read.compare):
            for compare, outcome in (
                (Compare.EQ, verdict.equal),
                (Compare.NE, ~verdict.equal),
                (Compare.GE, ~verdict.less),
                (Compare.LT, verdict.less),
            ):
                with m.Case(compare.value):
                    m.d.comb += holds.eq(outcome)

        # Sampled only between verdicts, so that none changes its way while on offer.
        cancelled = Signal()
        with m.If(verdicts.i.ready):
            m.d.sync += cancelled.eq(self.cancel)

        event = self.events.payload
        m.d.comb += [
            again.payload.eq(verdict.read),
            event.entry.eq(verdict.read.entry),
            event.kind.eq(Mux(verdict.read.is_fetch, EventKind.FETCHED, EventKind.COMPLETED)),
            event.status.eq(Mux(verdict.failed, Status.MEMORY_ERROR, Status.SUCCESS)),
            verdicts.o.ready.eq(fires(self.events) | fires(again)),
        ]
        with m.If(verdict.read.is_fetch | verdict.failed | holds | cancelled):
            m.d.comb += self.events.valid.eq(verdicts.o.valid)
        with m.Else():
            m.d.comb += again.valid.eq(verdicts.o.valid)
