"""The chip with one memory port, for a board with one memory controller."""

from amaranth import Module
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from rtl.chip.chip import Chip
from rtl.chip.chiplet import expose
from rtl.chip.memory_port import MemoryPort
from rtl.common.buses import Axi, AxiLite, AxiRead, Frames, _memory_ports
from rtl.control._grid import GridPort
from rtl.spec.config import CONTROL_WIDTH, ChipConfig


class MergedChip(wiring.Component):
    """`memory` is as wide as the wider of the NMC and the NIC, and at least 16 bytes."""

    def __init__(
        self, config: ChipConfig, *, grid: bool = False, pause_input: bool = False
    ) -> None:
        self._config = config
        self._has_grid = grid
        self._pause_input = pause_input
        width = config.nic.width
        # The control ports do not reserve room before they read, so they must be widened.
        self._width = max(width, config.nmc.width, 2 * CONTROL_WIDTH)
        link = wiring.Signature(
            {"tx": Out(Frames(width)), "rx": In(Frames(width, back_pressure=False))}
            | ({"rx_pause": In(1)} if pause_input else {})
        )
        super().__init__(
            {
                "host": In(AxiLite()),
                "irq": Out(1),
                "memory": Out(Axi(self._width)),
                "nic": Out(link).array(config.nics),
            }
            | ({"grid": Out(GridPort())} if grid else {})
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        chip = Chip(self._config, grid=self._has_grid, pause_input=self._pause_input)
        m.submodules.chip = chip
        wiring.connect(m, wiring.flipped(self.host), chip.host)
        m.d.comb += self.irq.eq(chip.irq)
        if self._has_grid:
            wiring.connect(m, chip.grid, wiring.flipped(self.grid))
        for inside, outside in zip(chip.nic, self.nic, strict=True):
            expose(m, inside, outside)

        readers, writers = [], []
        for block in (chip, *chip.nic, *chip.engine):
            for name, bus in _memory_ports(block.signature).items():
                (readers if isinstance(bus, AxiRead) else writers).append(getattr(block, name))
        m.submodules.memory_port = port = MemoryPort(
            self._width,
            readers=[reader.signature.width for reader in readers],
            writers=[writer.signature.width for writer in writers],
        )
        for kind, masters in (("read", readers), ("write", writers)):
            for index, master in enumerate(masters):
                wiring.connect(m, master, getattr(port, f"{kind}{index}"))
        wiring.connect(m, port.memory, wiring.flipped(self.memory))
        return m
