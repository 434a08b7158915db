"""Readies a block for use outside the chip."""

from amaranth import Module
from amaranth.lib import wiring
from amaranth.lib.wiring import In

from rtl.chip.host_port import HostPort
from rtl.common.buses import AxiLite
from rtl.common.replicate import replicated
from rtl.spec.registers import BLOCK_BYTES

_ADDRESS_BITS = (BLOCK_BYTES - 1).bit_length()
_INTERNAL = ("registers", "health")
"""The members of a block that the top module does not show."""


class Standalone(wiring.Component):
    """`block`, as the Verilog module `name`, with AXI4-Lite in place of its `registers`."""

    def __init__(self, block: wiring.Component, name: str) -> None:
        self._block, self._name = block, name
        self._kept = {k: v for k, v in block.signature.members.items() if k not in _INTERNAL}
        super().__init__({"host": In(AxiLite(_ADDRESS_BITS))} | self._kept)

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.block = replicated(platform, self._name, self._block)
        m.submodules.host_port = host_port = HostPort(_ADDRESS_BITS)
        wiring.connect(m, wiring.flipped(self.host), host_port.host)
        wiring.connect(m, host_port.bus, self._block.registers)
        for name, member in self._kept.items():
            inside, outside = getattr(self._block, name), getattr(self, name)
            if member.is_signature:
                wiring.connect(m, inside, wiring.flipped(outside))
            else:
                m.d.comb += outside.eq(inside)
        return m
