"""Gives a design the AXI signals that it has no use for, but that some tools insist on."""

import re
from typing import Any

from amaranth import Module
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from rtl.board._wrapping import forward
from rtl.export.ports import standard_ports

_ADDED = {
    "m_axi": {"lock": Out(1), "cache": Out(4), "prot": Out(3), "qos": Out(4), "region": Out(4)},
    "s_axil": {"prot": In(3)},
}


class WithFullAxi(wiring.Component):
    """The added inputs are ignored, and the added outputs are 0.

    A `cache` of 0 forbids buffering, so memory may answer a write only once it is stored.
    """

    def __init__(self, block: Any) -> None:
        self._block = block
        members = dict(block.signature.members)
        for port in standard_ports(block):
            if channel := re.fullmatch(r"((m_axi|s_axil)_.*_a[rw])addr", port.name):
                members |= {channel[1] + name: each for name, each in _ADDED[channel[2]].items()}
        super().__init__(members)

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.block = self._block
        forward(m, self._block, self)
        return m
