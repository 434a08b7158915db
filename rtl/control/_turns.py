"""Lets streams share a channel, at no cost to stream 0 while it is alone."""

from typing import Any

from amaranth import Cat, Module
from amaranth.lib import stream, wiring
from amaranth.lib.fifo import SyncFIFO
from amaranth.lib.wiring import In, Out

from rtl.common._bus_checks import check_axi_read
from rtl.common._checks import Checks
from rtl.common.buses import AxiRead
from rtl.common.streams import chain, fires
from rtl.control.run_reader import _HAS_ROOM
from rtl.spec.config import CONTROL_WIDTH


class Turns(wiring.Component):
    """Merges channels, taking turns. `source` is the input whose turn it is.

    The turn rests with input 0, which then has latency 0. Any other has latency 1.
    """

    def __init__(self, shape: Any, *, inputs: int) -> None:
        channel = stream.Signature(shape)
        super().__init__(
            {
                "i": In(channel).array(inputs),
                "o": Out(channel),
                "source": Out(range(max(inputs, 2))),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        chain(m, self.i[0], self.o)
        for index, channel in list(enumerate(self.i))[1:]:
            with m.If(self.source == index):
                m.d.comb += self.i[0].ready.eq(0)
                chain(m, channel, self.o)
        with m.If(~self.o.valid | self.o.ready):
            m.d.sync += self.source.eq(0)
            for index in reversed(range(1, len(self.i))):
                with m.If(self.i[index].valid & (self.source < index)):
                    m.d.sync += self.source.eq(index)
        self._check(Checks(m, platform))
        return m

    def _check(self, checks: Checks) -> None:
        for channel in self.i:
            checks.expect_stable("a stream that waits for its turn", channel)
        checks.guarantee_stable("the stream whose turn it is", self.o)
        served = Cat(fires(channel) for channel in self.i)
        checks.guarantee(
            "each transfer is taken from the one stream whose turn it is",
            served == fires(self.o) << self.source,
        )
        if len(self.i) > 1:
            checks.cover("all streams want one turn", Cat(i.valid for i in self.i).all())


class SharedReadPort(wiring.Component):
    """Passes on the reads of several readers, of which at most `bursts` are in flight in all.

    Each must have room for what it asks for, as `o.r.ready` is always high.
    """

    def __init__(self, readers: int, *, bursts: int) -> None:
        self._bursts = bursts
        bus = AxiRead(CONTROL_WIDTH)
        super().__init__({"i": In(bus).array(readers), "o": Out(bus)})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        ar, r = self.o.ar, self.o.r
        m.submodules.turns = turns = Turns(ar.p.shape(), inputs=len(self.i))
        # Not a `Fifo`, whose second cycle would delay the answers of a very quick memory.
        m.submodules.owners = owners = SyncFIFO(width=len(turns.source), depth=self._bursts)
        chain(m, turns.o, ar)
        m.d.comb += [
            owners.w_en.eq(fires(ar)),
            owners.w_data.eq(turns.source),
            owners.r_en.eq(r.valid & r.p.last),
            r.ready.eq(1),
        ]
        for index, reader in enumerate(self.i):
            chain(m, reader.ar, turns.i[index])
            m.d.comb += [reader.r.p.eq(r.p), reader.r.valid.eq(r.valid & (owners.r_data == index))]
        self._check(Checks(m, platform), owners)
        return m

    def _check(self, checks: Checks, owners: SyncFIFO) -> None:
        for reader in self.i:
            check_axi_read(checks, "a reader of the streams' port", reader, master=False)
            checks.expect(_HAS_ROOM, reader.r.ready, when=reader.r.valid)
        check_axi_read(checks, "the streams' port", self.o)
        checks.expect(
            "the streams' port has room to note each burst", owners.w_rdy, when=owners.w_en
        )
        checks.cover("a burst is asked for as another ends", owners.w_en & owners.r_en)
