"""Loads a program onto a cluster, launches it, and recovers from its faults."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn
from weakref import WeakKeyDictionary

import numpy as np

from hccl_compiler._chip_streams import as_released, with_site_of, with_streams_of
from hccl_compiler.errors import HcclError
from hccl_compiler.image import image
from hccl_compiler.program import Program
from rtl.spec.control_registers import ControlRegisters, RunState
from rtl.spec.registers import CONTROL_BASE, RegisterWrite, engine_base, nic_base, relocate
from rtl.spec.work import Status
from sim.errors import SimulationError
from sim.host import control, engine, nic, setup
from sim.host._firmware.engines import firmware_writes
from sim.host._firmware.executable import Executable
from sim.host._memory import DeviceMemory, MemoryDamage
from sim.host._tasks import HasGrids, TaskLog
from sim.host.bus import Block, BusError
from sim.host.cluster import Cluster
from sim.host.diagnosis import _other_ends, diagnose
from sim.reference._ports import read_outputs
from sim.reference._tasks import require_functions
from sim.reference.dtypes import Tensors

__all__ = ["Driver", "Launch", "MemoryDamage", "Tensors"]

_BOOT_CYCLES_A_SLOT = 110


@dataclass(frozen=True)
class Launch:
    """Cycles on the cluster's clock."""

    started: int
    interrupts: Mapping[int, int]

    @property
    def cycles(self) -> int:
        return max(self.interrupts.values()) - self.started


@dataclass
class _Chips:
    """What the hosts have done to a cluster's chips since their reset."""

    program: Program | None = None
    connected: bool = False
    """The QPs are those of `program`, and none has failed."""
    generation: int = 0
    """The next one to connect with."""
    launches: Counter[int] = field(default_factory=Counter[int])
    """By rank, how many it has started since the program was loaded."""
    raised: set[int] = field(default_factory=set[int])
    """The ranks whose flags are as a launch left them."""
    running: set[int] = field(default_factory=set[int])
    """The ranks of a run that has neither ended on all ranks nor been aborted."""
    firmware: Executable | None = None
    """What has replaced the firmware that the engines were built with."""

    def end_run(self) -> None:
        self.raised |= self.running
        self.running.clear()


# A second driver on a cluster must not reuse a generation, or mistake an old run for its own.
_CHIPS_OF = WeakKeyDictionary[Cluster, _Chips]()


class Driver:
    """One host for each chip. `run` does it all; or `load`, `write_inputs`, `launch`, and read.

    A loaded program can be launched again and again. If it has a launch counter, only its trigger
    and signal words are lowered in between; if not, its buffers' initial contents are stored again.
    Programs may follow one another, and a fault, with no reset. A run that writes no memory and
    runs no task for `patience_cycles` is stuck; by default that is longer than the NICs retry.
    """

    def __init__(self, cluster: Cluster, *, patience_cycles: int | None = None) -> None:
        self.cluster = cluster
        self.patience_cycles = patience_cycles or setup.patience_cycles(
            cluster.system, cluster.ranks
        )
        self._ranks: Sequence[int] = range(cluster.ranks)
        self._chips = _CHIPS_OF.setdefault(cluster, _Chips())
        self._task_logs: Sequence[TaskLog] = (
            cluster._task_logs if isinstance(cluster, HasGrids) else ()
        )

    async def run(self, program: Program, inputs: Tensors = ()) -> tuple[Tensors, Launch]:
        """Raises `DeviceFault` or `MemoryDamage` if the run goes wrong.

        If a task's function is at fault, it raises `HcclError`.
        """
        await self.load(program)
        self.write_inputs(inputs)
        launch = await self.launch()
        self.check_memory(inputs)
        return self.read_outputs(), launch

    async def load(self, program: Program, *, launches: int = 1, skew_cycles: int = 0) -> None:
        """Stores the program and its buffers' initial contents, and sets up QPs and regions.

        A run that is still under way is aborted first. The watchdog will allow for `launches` with
        no barrier between them, each of which a rank may start up to `skew_cycles` late.
        """
        cluster, chips, old = self.cluster, self._chips, self._chips.program
        program = self._fitted(program)
        if isinstance(cluster, HasGrids):
            require_functions(program)
        await self._abort_any_run()
        reconnect = not (
            chips.connected and old and np.array_equal(old.connections, program.connections)
        )
        watchdog = self._watchdog_cycles(program, launches, skew_cycles)
        memory, plans = DeviceMemory(cluster, program), dict[int, list[RegisterWrite]]()
        for rank in self._ranks:
            code = image(program, rank)
            cluster.store(rank, code.address, code.data)
            memory.store_guards(rank)

            writes = setup.region_writes(old, withdraw=True) if old else []
            writes += [] if old else setup.port_writes(cluster.system, rank)
            writes += setup.region_writes(program)
            if reconnect:
                writes += setup.disconnection_writes(old, rank) if old and chips.connected else []
                writes += self._connection_writes(program, rank)
            prepare = control.prepare(code.address, code.packet_bytes, watchdog)
            plans[rank] = writes + relocate(CONTROL_BASE, prepare)
        # Should this be interrupted, the next load must set everything up again.
        chips.generation += reconnect
        chips.connected = False
        # A peer that has been launched already may raise a flag as soon as its QP is connected.
        memory.store_initial(self._ranks)
        await self._apply(plans)
        # A launch that came sooner than any real host's would share the cores with their start-up.
        booted = _BOOT_CYCLES_A_SLOT * cluster.system.chip.engine.subgraph_slots
        if cluster.cycle < booted:
            await cluster.idle(booted - cluster.cycle)
        chips.program, chips.connected = program, True
        chips.launches.clear()
        chips.raised.clear()
        if isinstance(cluster, HasGrids):
            cluster._load_tasks(program)

    def write_inputs(self, inputs: Tensors, *, trigger: bool = True) -> None:
        """With `trigger`, also sets the word that a triggered operation waits for."""
        self._write_inputs(self._ranks, inputs, trigger=trigger)

    async def launch(self) -> Launch:
        """Starts every rank in the same cycle, and waits for all."""
        started = self.cluster.cycle
        await self.start(self._ranks)
        return Launch(started, await self.wait())

    async def start(self, ranks: Sequence[int]) -> None:
        """One register write to each of `ranks`."""
        if not self._chips.connected:
            raise HcclError("load a program first, and again after a fault")
        if self._chips.running.intersection(ranks):
            await self._require_run_done()
        self._note_start(ranks)
        await self._apply(dict.fromkeys(ranks, relocate(CONTROL_BASE, control.launch())))

    async def wait(self) -> dict[int, int]:
        """The cycle of each rank's interrupt. No rank is touched before its own."""
        cluster = self.cluster
        ended: dict[int, int] = {}
        while running := set(self._ranks) - set(ended):
            raised = await cluster.interrupts(running, self.patience_cycles)
            faults = await self._collect_faults(raised)
            if faults or not raised:
                await self._fail(faults, running - set(raised))
            ended |= raised
        self._chips.end_run()
        return ended

    def read_outputs(self) -> Tensors:
        """For each operation, or for each tensor if the program has any, an array a member."""
        return read_outputs(self._loaded, self.cluster.load)

    def check_memory(self, inputs: Tensors) -> None:
        """Checks the guard bytes round every buffer, out-of-place inputs, and signal words."""
        self._memory.check(self._ranks, inputs)

    async def read_counters(self) -> dict[tuple[int, str, int], Counter[str]]:
        """Totals since reset, by rank, kind of block ("engine" or "nic") and its number."""
        system = self.cluster.system
        return await self._read_counters(range(system.chip.engines), range(system.cabled_nics))

    async def _read_counters(
        self, engines: Sequence[int], nics: Sequence[int]
    ) -> dict[tuple[int, str, int], Counter[str]]:
        found: dict[tuple[int, str, int], Counter[str]] = {}

        async def read(rank: int) -> None:
            bus = self.cluster.bus(rank)
            for n in engines:
                found[rank, "engine", n] = Counter(
                    await engine.read_counters(Block(bus, engine_base(n)))
                )
            for n in nics:
                found[rank, "nic", n] = Counter(await nic.read_counters(Block(bus, nic_base(n))))

        await self.cluster.together(read(rank) for rank in self._ranks)
        return found

    @property
    def _loaded(self) -> Program:
        if self._chips.program is None:
            raise ValueError("no program is loaded")
        return self._chips.program

    @property
    def _memory(self) -> DeviceMemory:
        return DeviceMemory(self.cluster, self._loaded)

    async def _load_firmware(self, firmware: Executable) -> None:
        """Onto every engine, which must be idle. Returns when it has had time to start."""
        chip = self.cluster.system.chip
        await self._apply(dict.fromkeys(self._ranks, firmware_writes(chip, firmware)))
        self._chips.firmware = firmware
        await self.cluster.idle(_BOOT_CYCLES_A_SLOT * chip.engine.subgraph_slots)

    def _fitted(self, program: Program) -> Program:
        """With this cluster's addresses and timers. Raises if it was built for another system."""
        system, ranks = self.cluster.system, self.cluster.ranks
        fitted = with_site_of(with_streams_of(program, system), system)
        if (fitted.system, program.ranks) != (as_released(system, program), ranks):
            raise HcclError(
                f"the program is for {program.ranks} ranks of {program.system.name}, "
                f"which is not this cluster: {ranks} ranks of {system.name}"
            )
        self._require_cabling()
        return fitted

    def _require_cabling(self) -> None:
        setup._require_cabling(self.cluster.system, self.cluster.ranks)

    def _connection_writes(self, program: Program, rank: int) -> list[RegisterWrite]:
        """A simulated network has only switches."""
        return setup.connection_writes(program, rank, self._chips.generation, gateways=False)

    def _watchdog_cycles(self, program: Program, launches: int, skew_cycles: int) -> int:
        return setup.watchdog_cycles(
            program, self.patience_cycles, launches=launches, skew_cycles=skew_cycles
        )

    async def _start_rank(self, rank: int, inputs: Tensors) -> None:
        """With `_end_rank`, for a host that acts alone, whatever the other ranks are doing."""
        self._write_inputs([rank], inputs, trigger=True)
        self._note_start([rank])
        await Block(self.cluster.bus(rank), CONTROL_BASE).apply(control.launch())

    async def _end_rank(self, rank: int, inputs: Tensors) -> bool:
        """Answers an interrupt. If the launch failed, gives false and leaves it for `_give_up`."""
        block = Block(self.cluster.bus(rank), CONTROL_BASE)
        if await block.read(ControlRegisters.STATE) != RunState.DONE:
            return False
        self._memory.check([rank], inputs)
        await block.apply(control.acknowledge())
        self._chips.running.remove(rank)
        self._chips.raised.add(rank)
        return True

    async def _give_up(self) -> NoReturn:
        """Raises the fault of a rank, or else says what those that are running wait for."""
        running = set(self._chips.running)
        raised = await self.cluster.interrupts(running, 0)
        await self._fail(await self._collect_faults(raised), running - set(raised))

    def _note_start(self, ranks: Collection[int]) -> None:
        self._lower_flags(ranks)
        self._chips.running.update(ranks)
        self._chips.launches.update(set(ranks))
        for log in self._task_logs:
            if log.rank in ranks:
                log.clear()

    def _write_inputs(self, ranks: Collection[int], inputs: Tensors, *, trigger: bool) -> None:
        self._lower_flags(ranks)
        self._memory.store_inputs(ranks, inputs, trigger=trigger)

    def _lower_flags(self, ranks: Collection[int]) -> None:
        """Readies `ranks` for their next launch; no sooner, so that the words can be read first."""
        program, chips = self._loaded, self._chips
        due = chips.raised.intersection(ranks)
        if due and program.launch_counter is None:
            # On all ranks: a peer may write to one before it starts.
            self._memory.store_initial(self._ranks)
            chips.raised.clear()
        else:
            self._memory.lower_triggers_and_signals(due)
            chips.raised -= due

    async def _require_run_done(self) -> None:
        """A running chip ignores a launch, and its old run would then pass for the new one."""
        for rank in sorted(self._chips.running):
            state = await Block(self.cluster.bus(rank), CONTROL_BASE).read(ControlRegisters.STATE)
            if state != RunState.DONE:
                raise HcclError(
                    f"the last run is {RunState(state).name} on rank {rank}; "
                    "wait for it, or load a program, which aborts it"
                )
        self._chips.end_run()

    async def _collect(self, rank: int) -> control.Result:
        block = Block(self.cluster.bus(rank), CONTROL_BASE)
        result = await control.read_result(block)
        await block.apply(control.acknowledge())
        return result

    async def _collect_faults(self, ranks: Collection[int]) -> dict[int, control.Fault]:
        results = await self.cluster.together(self._collect(rank) for rank in ranks)
        return {r: result.fault for r, result in zip(ranks, results, strict=True) if result.fault}

    async def _fail(self, faults: dict[int, control.Fault], unfinished: set[int]) -> NoReturn:
        """When a QP fails at both ends, the one that reports later may know the cause."""
        if peers := _other_ends(self._loaded, faults) & unfinished & self._chips.running:
            raised = await self.cluster.interrupts(peers, self.patience_cycles)
            faults = faults | await self._collect_faults(raised)
        error = await diagnose(
            self.cluster,
            self._loaded,
            faults,
            unfinished,
            self._chips.launches,
            self._chips.firmware,
        )
        error = self._error_of_task(faults) or error
        try:
            await self._recover()
        except SimulationError as obstacle:
            error.add_note(f"The chips could not be made ready again: {obstacle}")
        raise error

    def _error_of_task(self, faults: Mapping[int, control.Fault]) -> HcclError | None:
        """A chip knows only that a task failed, but its grid knows what the function did wrong."""
        failed = {rank for rank, fault in faults.items() if fault.status is Status.TASK_FAILED}
        return next((log.error for log in self._task_logs if log.rank in failed), None)

    async def _abort_any_run(self) -> None:
        if self._chips.running:
            await self._recover()

    async def _recover(self) -> None:
        """Returns only when nothing of the old run can still write to memory."""
        cluster, chips = self.cluster, self._chips
        chips.connected = False
        for log in self._task_logs:
            log.program = None  # a task that ends before the abort must not call its function
        plans = {rank: setup.disconnection_writes(self._loaded, rank) for rank in self._ranks}
        deadline = cluster.cycle + setup._drain_cycles(self._loaded, self.patience_cycles)
        while not await self._try_to_drain(plans):
            if cluster.cycle > deadline:
                raise SimulationError("work of the aborted run is still outstanding")
        chips.running.clear()

    async def _try_to_drain(self, plans: Mapping[int, list[RegisterWrite]]) -> bool:
        """Slow memory can outlast both a QP command's time limit and an abort's."""
        blocks = [Block(self.cluster.bus(rank), CONTROL_BASE) for rank in self._ranks]
        try:
            await self._apply(plans)
            # Only once no QP command was refused, as an abort releases the requests that it held.
            await self._apply(dict.fromkeys(self._ranks, relocate(CONTROL_BASE, control.abort())))
            reads = (block.read(ControlRegisters.DRAINING) for block in blocks)
            return not any(await self.cluster.together(reads))
        except BusError:
            return False

    async def _apply(self, plans: Mapping[int, list[RegisterWrite]]) -> None:
        cluster = self.cluster
        await cluster.together(Block(cluster.bus(rank)).apply(plans[rank]) for rank in plans)
