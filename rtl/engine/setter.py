"""Carries out SETs."""

from amaranth import Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._bus_checks import check_axi_write
from rtl.common._checks import Checks
from rtl.common.buses import AxiResponse, AxiWrite
from rtl.common.streams import Fifo, SkidBuffer, chain, fires
from rtl.engine.reader import FlagAddress
from rtl.spec.config import CONTROL_WIDTH
from rtl.spec.firmware import Entry, Event, EventKind
from rtl.spec.work import Status
from rtl.spec.wqe import FLAG_BYTES

_WRITES_IN_FLIGHT = 16  # covers HBM's latency at the rate at which the firmware posts


class Set(data.Struct):
    entry: Entry
    address: FlagAddress
    value: 8 * FLAG_BYTES


class Setter(wiring.Component):
    """Writes each flag, and gives an event when memory has answered."""

    i: In(stream.Signature(Set))
    events: Out(stream.Signature(Event))
    memory: Out(AxiWrite(CONTROL_WIDTH))

    def elaborate(self, platform: object) -> Module:
        m = Module()
        aw, w = self.memory.aw, self.memory.w
        m.submodules.in_flight = in_flight = Fifo(Entry, depth=_WRITES_IN_FLIGHT)
        m.submodules.responses = responses = SkidBuffer(self.memory.b.payload.shape())
        chain(m, self.memory.b, responses.i)

        held = Signal(Set, reset_less=True)
        m.d.comb += [
            self.i.ready.eq(~aw.valid & ~w.valid & in_flight.i.ready),
            in_flight.i.valid.eq(fires(self.i)),
            in_flight.i.payload.eq(self.i.p.entry),
            data.View(FlagAddress, aw.p.addr).beat.eq(held.address.beat),
            w.p.data.eq(held.value.replicate(CONTROL_WIDTH // FLAG_BYTES)),
            w.p.strb.word_select(held.address.lane, FLAG_BYTES).eq(-1),
            w.p.last.eq(1),
        ]
        for channel in (aw, w):
            m.d.sync += channel.valid.eq(fires(self.i) | channel.valid & ~channel.ready)
        with m.If(fires(self.i)):
            m.d.sync += held.eq(self.i.payload)

        failed = responses.o.p.resp != AxiResponse.OKAY
        m.d.comb += [
            self.events.valid.eq(responses.o.valid & in_flight.o.valid),
            self.events.p.entry.eq(in_flight.o.payload),
            self.events.p.kind.eq(EventKind.COMPLETED),
            self.events.p.status.eq(Mux(failed, Status.MEMORY_ERROR, Status.SUCCESS)),
            responses.o.ready.eq(fires(self.events)),
            in_flight.o.ready.eq(fires(self.events)),
        ]
        self._check(Checks(m, platform))
        return m

    def _check(self, checks: Checks) -> None:
        aw, w, b = self.memory.aw, self.memory.w, self.memory.b
        bits = (_WRITES_IN_FLIGHT + 1).bit_length()
        sets = checks.count("sets", bits, up=fires(self.i), down=fires(self.events))
        addresses = checks.count("addresses", bits, up=fires(aw), down=fires(b))
        beats = checks.count("beats", bits, up=fires(w), down=fires(b))
        answers = checks.count("answers", bits, up=fires(b), down=fires(self.events))

        check_axi_write(checks, "the flag port", self.memory)
        checks.guarantee_stable("events", self.events)
        checks.guarantee(
            "each SET makes one address and one beat",
            (sets == aw.valid + addresses + answers) & (sets == w.valid + beats + answers),
        )
        checks.guarantee(
            "a SET completes only once memory has answered", answers.any(), when=self.events.valid
        )

        checks.cover("memory takes a SET's address before its data", w.valid & ~aw.valid)
        checks.cover("memory takes a SET's data before its address", aw.valid & ~w.valid)
        checks.cover("a SET waits for room", self.i.valid & (sets == _WRITES_IN_FLIGHT))
        checks.cover("a SET fails", fires(self.events) & (self.events.p.status != Status.SUCCESS))
