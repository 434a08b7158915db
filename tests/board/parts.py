"""The units of rtl/board side by side, so that one simulator serves all their tests."""

import functools
from dataclasses import replace
from unittest import mock

from amaranth import ClockDomain, Module
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out, connect, flipped

from rtl.board._core import BoardCore
from rtl.board._frame_fifo import FrameFifo
from rtl.board._mac_ports import WithMacPorts
from rtl.chip.merged import MergedChip
from rtl.common.buses import Frames
from rtl.common.replicate import mark_used
from rtl.export.ports import standard_ports
from rtl.spec._board import BoardRegisters
from rtl.spec.config import FPGA
from sim.testbench.bench import Bench
from tests.blocks import run_block

MEMORY_BYTES = 1 << 16
NIC = replace(FPGA.nic, mtu=256)
ROUND_TRIP_BEATS = 40
FIFO_WIDTH, FIFO_BEATS = 4, 28


class Hollow(wiring.Component):
    """Only the ports of a chip or a NIC. A test plays its part."""

    def elaborate(self, platform):
        return Module()


class Parts(wiring.Component):
    """Each unit's ports have its name, and so have those of the hollow block within it.

    `core` is a board's, around `chip`. `crossing` and `checked` are what `--frame-fifos` and
    `--mac-error` put around a NIC. `fifo` is a FIFO that both waits and drops bad frames, which
    none of those has. Its reader shares the transmit clock of `crossing`.
    """

    def __init__(self):
        link = {"tx": Out(Frames(NIC.width)), "rx": In(Frames(NIC.width, back_pressure=False))}
        mark_used(real_chip := MergedChip(FPGA, pause_input=True))
        self._chip = chip = Hollow(real_chip.signature)
        self._blocks = blocks = {
            "chip_host": chip.host,
            "chip_memory": chip.memory,
            "chip_nic0": chip.nic[0],
            "crossing_nic": Hollow(link | {"rx_pause": In(1)}),
            "checked_nic": Hollow(link),
        }
        with mock.patch("rtl.board._core.MergedChip", return_value=chip):
            core = BoardCore(FPGA, {BoardRegisters.MEMORY_BYTES: MEMORY_BYTES}, round_trip_bytes=0)
        round_trip_bytes = ROUND_TRIP_BEATS * NIC.width
        self._units = units = {
            "core": core,
            "crossing": WithMacPorts(
                blocks["crossing_nic"], NIC, round_trip_bytes=round_trip_bytes
            ),
            "checked": WithMacPorts(blocks["checked_nic"], NIC),
            "fifo": FrameFifo(FIFO_WIDTH, capacity=FIFO_BEATS, lossy=False, reader="mac"),
        }
        super().__init__(
            {name: Out(unit.signature) for name, unit in units.items()}
            | {name: In(block.signature) for name, block in blocks.items()}
            | {"chip_irq": In(1)}
        )

    def elaborate(self, platform):
        m = Module()
        m.domains.mac = mac = ClockDomain()
        m.d.comb += [mac.clk.eq(self.crossing.mac.tx_clk), mac.rst.eq(self.crossing.mac.tx_rst)]
        for name, unit in self._units.items():
            m.submodules[name] = unit
            connect(m, flipped(getattr(self, name)), unit)
        for name, block in self._blocks.items():
            connect(m, flipped(getattr(self, name)), flipped(block))
        m.d.comb += self._chip.irq.eq(self.chip_irq)
        return m


design = functools.cache(Parts)


def run(test_module, **options):
    run_block(design(), "board", test_module, **options)


def rest(dut):
    """Idles every input, and holds every other clock's domain in reset until its bench starts."""
    for port in standard_ports(design()):
        if port.is_input:
            dut[port.name].value = int(port.name.endswith("_rst"))


class _OnClock:
    def __init__(self, dut, prefix):
        self._dut, self.clk, self.rst = dut, dut[f"{prefix}_clk"], dut[f"{prefix}_rst"]

    def __getitem__(self, name):
        return self._dut[name]


def bench_on(dut, prefix, clock_hz):
    """A bench for the ports that `{prefix}_clk` clocks."""
    return Bench(_OnClock(dut, prefix), clock_hz=clock_hz)
