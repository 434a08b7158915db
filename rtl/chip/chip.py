"""The whole chip, but for its compute grid. docs/architecture.md describes it."""

from typing import Any

from amaranth import Cat, Module, Value
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from rtl.chip.chiplet import Chiplet, expose, nic_ports
from rtl.chip.host_port import HostPort, RegisterRouter
from rtl.chip.network import Network, chiplet_nics
from rtl.common._checks import Checks
from rtl.common.buses import AxiLite, AxiRead, _memory_ports
from rtl.common.replicate import replicated
from rtl.common.streams import chain
from rtl.control._grid import GridPort
from rtl.control.control import Control
from rtl.engine.engine import MessageEngine
from rtl.engine.sequencer import SHARED_MEMBERS
from rtl.nmc.nmc import _operand_ports
from rtl.spec.config import CONTROL_WIDTH, ChipConfig
from rtl.spec.registers import CONTROL_BASE, engine_base, nic_base

ENGINE_MODULE = "mtia_engine"


def engine_ports(config: ChipConfig) -> wiring.Signature:
    """What one message engine shows outside the chip."""
    members = SHARED_MEMBERS | _operand_ports(config.nmc)
    shown = [*_memory_ports(wiring.Signature(members)), "issued", "completed"]
    return wiring.Signature({name: members[name] for name in shown})


def chip_ports(
    config: ChipConfig, *, grid: bool = False, pause_input: bool = False
) -> wiring.Signature:
    return wiring.Signature(
        {
            "host": In(AxiLite()),
            "irq": Out(1),
            "control": Out(AxiRead(CONTROL_WIDTH)),
            "engine": Out(engine_ports(config)).array(config.engines),
            "nic": Out(nic_ports(config, pause_input=pause_input)).array(config.nics),
        }
        | ({"grid": Out(GridPort())} if grid else {})
    )


class Chip(wiring.Component):
    """With `grid`, it has a port of that name, through which it hands out compute tasks.

    With `pause_input`, each NIC has an input `rx_pause`, which makes it pause its link.
    """

    def __init__(
        self, config: ChipConfig, *, grid: bool = False, pause_input: bool = False
    ) -> None:
        self._config = config
        self._has_grid = grid
        self._pause_input = pause_input
        super().__init__(chip_ports(config, grid=grid, pause_input=pause_input))

    def elaborate(self, platform: object) -> Module:
        m = Module()
        config = self._config
        nics = [chiplet_nics(config, index) for index in range(config.chiplets)]
        m.submodules.host_port = host_port = HostPort()
        m.submodules.router = router = RegisterRouter(
            [
                [CONTROL_BASE],
                *([engine_base(index)] for index in range(config.engines)),
                *([nic_base(number) for number in numbers] for numbers in nics),
            ]
        )
        wiring.connect(m, wiring.flipped(self.host), host_port.host)
        wiring.connect(m, host_port.bus, router.i)
        buses = iter(router.o)

        m.submodules.network = network = Network(config)
        m.submodules.control = control = Control(config, extended=True, grid=self._has_grid)
        wiring.connect(m, next(buses), control.registers)
        wiring.connect(m, control.read, wiring.flipped(self.control))
        m.d.comb += self.irq.eq(control.interrupt)
        if self._has_grid:
            wiring.connect(m, control.grid, wiring.flipped(self.grid))

        for index in range(config.engines):
            engine = MessageEngine(config, extended=True)
            m.submodules[f"engine{index}"] = replicated(platform, ENGINE_MODULE, engine)
            wiring.connect(m, next(buses), engine.registers)
            wiring.connect(m, control.engines[index], engine.link)
            chain(m, engine.requests, network.from_engines[index])
            chain(m, network.to_engines[index], engine.completions)
            expose(m, engine, self.engine[index])

        for index, numbers in enumerate(nics):
            chiplet = Chiplet(config, index=index, pause_input=self._pause_input)
            m.submodules[f"chiplet{index}"] = chiplet
            wiring.connect(m, next(buses), chiplet.registers)
            _chain_unless(m, control.isolate, network.to_chiplets[index], chiplet.requests)
            chain(m, chiplet.completions, network.from_chiplets[index])
            for inside, health, number in zip(chiplet.nic, chiplet.health, numbers, strict=True):
                expose(m, inside, self.nic[number])
                wiring.connect(m, health, control.nics[number])
        self._cover(Checks(m, platform), router, network, control)
        return m

    def _cover(
        self, checks: Checks, router: RegisterRouter, network: Network, control: Control
    ) -> None:
        routed = Cat(output.request_valid for output in router.o).any()
        checks.cover("the host names no block", checks.past(router.i.request_valid) & ~routed)
        posting = Cat(requests.valid for requests in network.to_chiplets).any()
        checks.cover("a failed QP holds back a work request", control.isolate & posting)


def _chain_unless(m: Module, held: Value, source: Any, sink: Any) -> None:
    """`valid` may fall before a transfer, which a chiplet allows: it acts only on transfers."""
    chain(m, source, sink)
    with m.If(held):
        m.d.comb += [sink.valid.eq(0), source.ready.eq(0)]
