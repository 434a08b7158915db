"""A few chips in one cocotb simulation, with their memories, their grids and a switch."""

from collections.abc import Collection, Coroutine, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import cocotb
import numpy as np
from amaranth import Module, Value
from amaranth.lib import wiring
from amaranth.lib.wiring import Out
from numpy.typing import NDArray

from hccl_compiler._printable import printable
from hccl_compiler._topology import Topology
from hccl_compiler.program import Program
from hccl_compiler.system import System
from rtl.chip.chip import Chip, chip_ports, engine_ports
from rtl.chip.chiplet import nic_ports
from rtl.common.buses import AxiRead, _memory_ports
from rtl.common.replicate import replicated
from rtl.nmc.nmc import _operand_ports
from rtl.spec.config import ChipConfig
from sim.fabric import link_bytes_per_cycle, switch_ports
from sim.host._tasks import TaskLog
from sim.host.cluster import Bytes
from sim.testbench.bench import Bench
from sim.testbench.ethernet import FrameSink, FrameSource
from sim.testbench.grid import Grid
from sim.testbench.launcher import build_testbench
from sim.testbench.memory import Memory, tiers_of
from sim.testbench.registers import AxiLitePort
from sim.testbench.switch import Switch

__all__ = ["BenchCluster", "Chips", "build_cluster"]

T = TypeVar("T")

_CHIP_MODULE = "mtia_chip"


class Chips(wiring.Component):
    """Chips side by side, with nothing between them. Rank 0's ports are named `rank0_...`."""

    def __init__(self, config: ChipConfig, ranks: int, *, grid: bool = False) -> None:
        self._config, self._grid = config, grid
        super().__init__({"rank": Out(chip_ports(config, grid=grid)).array(ranks)})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        for index, ports in enumerate(self.rank):  # pyright: ignore[reportAttributeAccessIssue]
            chip = Chip(self._config, grid=self._grid)
            m.submodules[f"rank{index}"] = replicated(platform, _CHIP_MODULE, chip)
            # wiring.connect would need a flipped interface, and those cannot hold arrays.
            pins = zip(chip.signature.flatten(chip), chip.signature.flatten(ports), strict=True)
            for (_, member, inner), (_, _, outer) in pins:
                sink, source = (outer, inner) if member.flow == Out else (inner, outer)
                m.d.comb += Value.cast(sink).eq(source)
        return m


def build_cluster(system: System, ranks: int, *, waves: bool = False) -> Path:
    """The simulator to give to `run_testbench`, for tests that use a `BenchCluster`.

    The chips power up with zeros, or with random bits under the plusarg +verilator+rand+reset+2.
    """
    chips = Chips(system.chip, ranks, grid=True)
    return build_testbench(
        chips, "mtia_cluster", waves=waves, hierarchical=[_CHIP_MODULE], _initial_values=False
    )


def _warnings_of_one_hop(topology: Topology) -> list[str]:
    if not topology.spines:
        return []
    return [
        f"network.spines = {topology.spines} is ignored, and so are the routing and any failed "
        "uplinks, as cocotb joins all racks by one ideal switch. Use `mtia run` to time the fabric."
    ]


class BenchCluster:
    """A `sim.host.cluster.Cluster` on cocotb. Make it, then `await cluster.bench.start()`.

    `links[rank, nic]` has every frame that a NIC has sent. `stall` and `memory_jitter` apply to
    every memory port, and `stall` also to the host's and the grid's. `grids` has each rank's
    `Grid`, unless the chips were built without task ports. Each plane is one switch, and `warnings`
    says so if the system has spines.
    """

    def __init__(
        self, dut: Any, system: System, ranks: int, *, stall: float = 0, memory_jitter: int = 0
    ) -> None:
        self.system = system
        self.ranks = ranks
        self.bench = bench = Bench(dut, clock_hz=system.chip.clock_hz)
        self.hosts = [AxiLitePort(bench, f"rank{rank}_host", stall=stall) for rank in range(ranks)]
        self.memories = [
            Memory(bench, tiers_of(system), stall=stall, jitter=memory_jitter) for _ in range(ranks)
        ]
        for rank, memory in enumerate(self.memories):
            _attach_memory(memory, f"rank{rank}", system.chip)
        self.grids = [
            Grid(memory, f"rank{rank}_grid", stall=stall)
            for rank, memory in enumerate(self.memories)
            if hasattr(dut, f"rank{rank}_grid_cancel")
        ]

        topology = Topology(system, ranks)
        self.switch = Switch(bench, bytes_per_cycle=link_bytes_per_cycle(system))
        self.links: dict[tuple[int, int], FrameSink] = {}
        for port in switch_ports(system, ranks):
            nic = f"rank{port.rank}_nic{port.nic}"
            sink = FrameSink(bench, f"{nic}_tx", gbit_per_s=system.network.link_gbit_per_s)
            self.links[port.rank, port.nic] = sink
            source = FrameSource(bench, f"{nic}_rx")
            if topology.nic_works[port.rank, port.nic]:
                self.switch.attach(port, sink, source)
        self.warnings = (*topology.warnings, *_warnings_of_one_hop(topology))
        for warning in self.warnings:
            cocotb.log.warning(printable(warning))

        self._interrupt_pins = [dut[f"rank{rank}_irq"] for rank in range(ranks)]
        self._interrupted: dict[int, int] = {}
        bench.each_cycle(self._watch_interrupts)

    @property
    def cycle(self) -> int:
        return self.bench.cycle

    @property
    def interrupted(self) -> Mapping[int, int]:
        """For each rank whose interrupt is high, the cycle in which it rose."""
        return self._interrupted

    def bus(self, rank: int) -> AxiLitePort:
        return self.hosts[rank]

    def store(self, rank: int, address: int, data: Bytes) -> None:
        self.memories[rank].write(address, bytes(data))

    def load(self, rank: int, address: int, length: int) -> NDArray[np.uint8]:
        return np.frombuffer(self.memories[rank].read(address, length), np.uint8)

    async def together(self, jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
        return [await task for task in [cocotb.start_soon(job) for job in jobs]]

    async def idle(self, cycles: int) -> None:
        await self.bench.cycles(cycles)

    async def interrupts(self, ranks: Collection[int], quiet_cycles: int) -> dict[int, int]:
        start = self.cycle

        def ended() -> bool:
            quiet = self._quiet_cycles(since=start) > quiet_cycles
            return quiet or any(rank in ranks for rank in self._interrupted)

        await self.bench.until(ended, timeout=1 << 62)
        return {rank: cycle for rank, cycle in self._interrupted.items() if rank in ranks}

    def _quiet_cycles(self, since: int) -> int:
        return self.cycle - max(since, *(memory.last_write for memory in self.memories))

    @property
    def _task_logs(self) -> list[TaskLog]:
        return [grid._log for grid in self.grids]

    def _load_tasks(self, program: Program) -> None:
        for rank, grid in enumerate(self.grids):
            grid.load(program, rank)

    def _watch_interrupts(self) -> None:
        for rank, pin in enumerate(self._interrupt_pins):
            if pin.value:
                self._interrupted.setdefault(rank, self.cycle)
            else:
                self._interrupted.pop(rank, None)


def _attach_memory(memory: Memory, chip: str, config: ChipConfig) -> None:
    blocks = {chip: chip_ports(config)}
    blocks |= {f"{chip}_engine{index}": engine_ports(config) for index in range(config.engines)}
    blocks |= {f"{chip}_nic{index}": nic_ports(config) for index in range(config.nics)}
    ports = [(block, *port) for block in blocks for port in _memory_ports(blocks[block]).items()]
    # When bandwidth is short, earlier ports win. The NMCs go last, as they can use all of it.
    for block, name, bus in sorted(ports, key=lambda port: port[1] in _operand_ports(config.nmc)):
        attach = memory.attach_read if isinstance(bus, AxiRead) else memory.attach_write
        attach(f"{block}_{name}")
