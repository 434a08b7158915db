"""The chip with its engines and NICs left out, so that each kind of block is compiled once.

Verilator's own hierarchical mode does the same, but copies every wide port several times a cycle.
Here the harness serves a block's memory and Ethernet ports directly, since the chip only passes
them through, and copies just the narrow ports that join the block to the rest.
"""

from typing import Any

from amaranth import Module
from amaranth.hdl import Fragment
from amaranth.lib import wiring
from amaranth.lib.wiring import In

from rtl.chip.chip import ENGINE_MODULE, Chip, engine_ports
from rtl.chip.chiplet import NIC_MODULE, nic_ports
from rtl.common.replicate import mark_used
from rtl.spec.config import ChipConfig

BLOCK_MODULES = {"engine": ENGINE_MODULE, "nic": NIC_MODULE}


class Shell(wiring.Component):
    """Has the chip's own ports, and a socket for each block: `engine[i]` and `nic[i]`."""

    def __init__(self, config: ChipConfig) -> None:
        self.blocks: dict[str, list[wiring.Component]] = {kind: [] for kind in BLOCK_MODULES}
        self._chip = Chip(config, grid=True)
        self._fragment = Fragment.get(self._chip, self)
        members = dict(self._chip.signature.members)
        for kind, outer in (("engine", engine_ports(config)), ("nic", nic_ports(config))):
            ports = self.blocks[kind][0].signature.members
            inner = {name: port for name, port in ports.items() if name not in outer.members}
            members[kind] = In(wiring.Signature(inner)).array(len(self.blocks[kind]))
        super().__init__(members)

    def instance(self, name: str, block: wiring.Component) -> Any:
        """Called by `replicated`, while the chip is elaborated."""
        mark_used(block)
        kind = next(kind for kind, module in BLOCK_MODULES.items() if module == name)
        self.blocks[kind].append(block)
        return Module()

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.chip = self._fragment
        for name in self.signature.members:
            if name not in self.blocks:
                _join(m, getattr(self._chip, name), getattr(self, name))
        for kind, blocks in self.blocks.items():
            for block, socket in zip(blocks, getattr(self, kind), strict=True):
                for name in socket.signature.members:
                    # The block is not there to drive its outputs, so the socket does.
                    ends = getattr(block, name), getattr(socket, name)
                    wiring.connect(m, *map(wiring.flipped, ends))
        return m


def _join(m: Module, inside: Any, outside: Any) -> None:
    if hasattr(inside, "signature"):
        wiring.connect(m, inside, wiring.flipped(outside))
    else:
        m.d.comb += outside.eq(inside)
