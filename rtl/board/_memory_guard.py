"""Refuses the chip's accesses to memory that is not there, which a controller would wrap around."""

from typing import Any

from amaranth import Module, Mux, Signal, Value
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from rtl.common._bus_checks import check_axi_read, check_axi_write
from rtl.common._checks import Checks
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
        self._check(Checks(m, platform))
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

    def _check(self, checks: Checks) -> None:
        i, o = self.i, self.o
        for name, port, master in (("the chip", i, False), ("memory", o, True)):
            check_axi_read(checks, name, port.read, master=master)
            check_axi_write(checks, name, port.write, master=master)

        data = o.write.w
        checks.guarantee(
            "a write keeps its strobes, unless it is refused and has none",
            data.p.strb == Mux(self._is_refused(checks, i.write.aw, data), 0, i.write.w.p.strb),
            when=data.valid,
        )
        for name, asks, given, answer in (
            ("read", i.read.ar, o.read.r, i.read.r),
            ("write", i.write.aw, o.write.b, i.write.b),
        ):
            is_refused = self._is_refused(checks, asks, answer)
            checks.guarantee(
                f"a {name} gets memory's response, unless it is refused and gets DECERR",
                answer.p.resp.as_value() == Mux(is_refused, AxiResponse.DECERR, given.p.resp),
                when=answer.valid,
            )
            is_outside = asks.p.addr >= 1 << self._address_bits
            fails = answer.p.resp != AxiResponse.OKAY
            checks.cover(f"a {name} is past the end", fires(asks) & self.ready & is_outside)
            checks.cover(f"a {name} is too early", fires(asks) & ~self.ready & ~is_outside)
            checks.cover(f"memory itself fails a {name}", fires(answer) & ~is_refused & fails)
            checks.cover(f"a {name} waits for room", asks.valid & ~asks.ready)

    def _is_refused(self, checks: Checks, asks: Any, channel: Any) -> Value:
        """The checks' own record of whether the burst that `channel` has reached was refused."""
        bits = _BURSTS_IN_FLIGHT.bit_length()
        asked = checks.count("asked", bits, up=fires(asks))
        ended = checks.count("ended", bits, up=fires(channel) & getattr(channel.p, "last", 1))
        record = Signal(1 << bits)
        is_allowed = self.ready & (asks.p.addr < 1 << self._address_bits)
        with checks.m.If(fires(asks)):
            checks.m.d.sync += record.bit_select(asked, 1).eq(~is_allowed)
        return record.bit_select(ended, 1)
