"""Lets streams share a channel, at no cost to stream 0 while it is alone."""

from typing import Any

from amaranth import Module
from amaranth.lib import stream, wiring
from amaranth.lib.fifo import SyncFIFO
from amaranth.lib.wiring import In, Out

from rtl.common.buses import AxiRead
from rtl.common.streams import chain, fires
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
        return m


class SharedReadPort(wiring.Component):
    """Passes on the reads of several readers, of which at most `bursts` are in flight in all.

    Each must have room for what it asks for, so that none holds up the answers of another.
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
            owners.r_en.eq(fires(r) & r.p.last),
        ]
        for index, reader in enumerate(self.i):
            chain(m, reader.ar, turns.i[index])
            m.d.comb += reader.r.p.eq(r.p)
            with m.If(owners.r_rdy & (owners.r_data == index)):
                m.d.comb += [reader.r.valid.eq(r.valid), r.ready.eq(reader.r.ready)]
        return m
