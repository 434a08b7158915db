"""The engine's one completion queue, and the credits that keep it from overflowing."""

from amaranth import Module, Mux, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.common.streams import Fifo, chain, fires
from rtl.spec.config import MAX_WINDOW
from rtl.spec.firmware import Event

_WINDOW = range(MAX_WINDOW + 1)


class CompletionQueue(wiring.Component):
    """A subgraph must `reserve` its window before it starts, and `release` it when it ends.

    That entitles it to window + 1 places in the queue: one for each WQE in flight, and one for its
    offer or a fetch. As long as every subgraph keeps to that, `i.ready` is high for every event.
    """

    reserve: In(stream.Signature(_WINDOW))
    release: In(stream.Signature(_WINDOW, always_ready=True))
    i: In(stream.Signature(Event))
    o: Out(stream.Signature(Event))

    def __init__(self, *, credits: int, slots: int) -> None:
        self._credits = credits
        self._slots = slots
        self._free_credits = Signal(range(credits + 1), init=credits, name="credits")
        self._free_slots = Signal(range(slots + 1), init=slots, name="slots")
        super().__init__()

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.events = events = Fifo(Event, depth=self._credits + self._slots)
        chain(m, self.i, events, self.o)

        credits, slots = self._free_credits, self._free_slots
        fits = Signal()
        m.d.sync += fits.eq(self.reserve.valid & slots.any() & (self.reserve.payload <= credits))
        m.d.comb += self.reserve.ready.eq(fits & ~self.release.valid)
        with m.If(self.release.valid):
            m.d.sync += [credits.eq(credits + self.release.payload), slots.eq(slots + 1)]
        with m.Elif(fires(self.reserve)):
            m.d.sync += [credits.eq(credits - self.reserve.payload), slots.eq(slots - 1)]
            m.d.sync += fits.eq(0)
        self._check(Checks(m, platform))
        return m

    def _check(self, checks: Checks) -> None:
        reserve, release = self.reserve, self.release
        places = self._credits + self._slots
        bits = (places + 1).bit_length()
        taken = Mux(fires(reserve), reserve.payload, 0)
        returned = Mux(release.valid, release.payload, 0)
        lent = checks.count("lent", bits, up=taken, down=returned)
        running = checks.count("running", bits, up=fires(reserve), down=release.valid)
        queued = checks.count("queued", bits, up=fires(self.i), down=fires(self.o))

        checks.expect_stable("a reservation", reserve)
        checks.expect(
            "a subgraph gives back only a slot and credits that were reserved",
            running.any() & (returned <= lent),
            when=release.valid,
        )
        checks.expect(
            "the last subgraph to end gives back all the credits that are still out",
            returned == lent,
            when=release.valid & (running == 1),
        )
        checks.expect(
            "subgraphs have no more events than their credits and slots allow",
            queued < lent + running,
            when=self.i.valid,
        )
        checks.guarantee(
            "no more credits or slots are taken than exist",
            (lent <= self._credits) & (running <= self._slots),
        )
        checks.guarantee(
            "every credit and every slot is either free or taken",
            (self._free_credits + lent == self._credits)
            & (self._free_slots + running == self._slots),
        )
        checks.guarantee("every event finds room", self.i.ready, when=self.i.valid)

        has_slot = self._free_slots.any()
        checks.cover("a subgraph waits for a slot", reserve.valid & ~has_slot)
        checks.cover(
            "a subgraph waits for credits",
            reserve.valid & has_slot & (reserve.payload > self._free_credits),
        )
        checks.cover("every credit is taken", lent == self._credits)
        window = min(self._credits, MAX_WINDOW)
        checks.cover("the events of over half the widest window are queued", queued > window // 2)
