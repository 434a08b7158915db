"""The test that stands between the network and memory."""

from amaranth import Module, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from rtl.nic.headers import RETH
from rtl.nic.records import Region


class RegionCheck(wiring.Component):
    """Admits an access if it has the region's whole key, and all its bytes lie in the region.

    `admitted` answers for the inputs of two cycles before. Sums have a carry bit, so an access
    that wraps round the address space is outside every region.
    """

    access: In(RETH)
    region: In(Region)
    admitted: Out(1)

    def elaborate(self, platform: object) -> Module:
        m = Module()
        access_end = Signal(len(self.access.address) + 1, reset_less=True)
        region_end = Signal.like(self.region.end, reset_less=True)
        key_matches = Signal()
        starts_inside = Signal()
        m.d.sync += [
            access_end.eq(self.access.address + self.access.length),
            region_end.eq(self.region.end),
            key_matches.eq(self.access.rkey == self.region.key),
            starts_inside.eq(self.access.address >= self.region.start),
            self.admitted.eq(key_matches & starts_inside & (access_end <= region_end)),
        ]
        return m
