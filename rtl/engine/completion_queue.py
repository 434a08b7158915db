"""The engine's one completion queue, and the credits that keep it from overflowing."""

from amaranth import Module, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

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
        super().__init__()

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.events = events = Fifo(Event, depth=self._credits + self._slots)
        chain(m, self.i, events, self.o)

        credits = Signal(range(self._credits + 1), init=self._credits)
        slots = Signal(range(self._slots + 1), init=self._slots)
        fits = Signal()
        m.d.sync += fits.eq(self.reserve.valid & slots.any() & (self.reserve.payload <= credits))
        m.d.comb += self.reserve.ready.eq(fits & ~self.release.valid)
        with m.If(self.release.valid):
            m.d.sync += [credits.eq(credits + self.release.payload), slots.eq(slots + 1)]
        with m.Elif(fires(self.reserve)):
            m.d.sync += [credits.eq(credits - self.reserve.payload), slots.eq(slots - 1)]
            m.d.sync += fits.eq(0)
        return m
