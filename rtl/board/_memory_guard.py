"""Refuses the chip's accesses to memory that is not there, which a controller would wrap around."""

from typing import Any

from amaranth import Module, Mux, Signal, Value
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from rtl.common.buses import Axi, AxiBurst, AxiResponse
from rtl.common.streams import Fifo, SkidBuffer, chain, fires

_BURSTS_IN_FLIGHT = 8


class MemoryGuard(wiring.Component):
    """A burst that starts at or past `size`, or while `ready` is low, is answered with DECERR.

    It still goes to memory, so that answers stay in order, but a write has no strobes.
    """

    def __init__(self, width: int, *, size: int) -> None:
        if size < 4096 or size & (size - 1):
            raise ValueError(f"size must be a power of two from 4096, not {size}")
        self._address_bits = size.bit_length() - 1
        super().__init__({"i": In(Axi(width)), "o": Out(Axi(width)), "ready": In(1)})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        i, o = self.i, self.o
        (reads,) = self._judge(m, i.read.ar, o.read.ar, ["reads"])
        writes, responses = self._judge(m, i.write.aw, o.write.aw, ["writes", "responses"])
        for verdicts, source, sink in (
            (reads, o.read.r, i.read.r),
            (writes, i.write.w, o.write.w),
            (responses, o.write.b, i.write.b),
        ):
            m.d.comb += [
                sink.payload.eq(source.payload),
                sink.valid.eq(source.valid & verdicts.valid),
                source.ready.eq(sink.ready & verdicts.valid),
                verdicts.ready.eq(fires(sink) & getattr(source.p, "last", 1)),
            ]
        m.d.comb += o.write.w.p.strb.eq(Mux(writes.payload, 0, i.write.w.p.strb))
        for verdicts, sink in ((reads, i.read.r), (responses, i.write.b)):
            with m.If(verdicts.payload):
                m.d.comb += sink.p.resp.eq(AxiResponse.DECERR)
        return m

    def _judge(self, m: Module, source: Any, sink: Any, names: list[str]) -> list[Any]:
        """Passes addresses on. Gives a queue for each name, which says if a burst is refused."""
        m.submodules[f"addresses_of_{names[0]}"] = addresses = SkidBuffer(AxiBurst)
        chain(m, addresses.o, sink)
        refused = Signal()
        m.d.comb += [
            refused.eq(source.p.addr[self._address_bits :].any() | ~self.ready),
            addresses.i.valid.eq(fires(source)),
            addresses.i.p.eq(source.p),
        ]
        room: Value = addresses.i.ready
        heads = []
        for name in names:
            m.submodules[name] = queue = Fifo(1, depth=_BURSTS_IN_FLIGHT)
            m.d.comb += [queue.i.valid.eq(fires(source)), queue.i.payload.eq(refused)]
            room &= queue.i.ready
            heads.append(queue.o)
        m.d.comb += source.ready.eq(room)
        return heads
