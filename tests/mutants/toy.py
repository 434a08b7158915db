"""A design small enough that the fate of each fault in it can be worked out by hand."""

from amaranth import Module, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks


class Toy(wiring.Component):
    step: In(1)
    clear: In(1)
    count: Out(4)
    odd: Out(1)

    def elaborate(self, platform):
        m = Module()
        with m.If(self.clear):
            m.d.sync += self.count.eq(0)
        with m.Elif(self.step):
            m.d.sync += self.count.eq(self.count + 1)
        m.d.comb += self.odd.eq(self.count & 1)
        unread = Signal(4)
        m.d.sync += unread.eq(~self.count)

        checks = Checks(m, platform)
        checks.guarantee("the count stays below 8", self.count < 8)
        return m
