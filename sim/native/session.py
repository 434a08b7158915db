"""Runs programs on the RTL, and measures them."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import NamedTuple, Self

from numpy.typing import ArrayLike

from hccl_compiler.program import Buffer, Program
from hccl_compiler.system import System
from sim.fabric import Impairments
from sim.host._firmware.build import read_firmware
from sim.host._relaunch import Relaunch
from sim.host._tasks import task_cycles
from sim.host.driver import Driver
from sim.inputs._data import Inputs, RunData
from sim.inputs._launches import Launches
from sim.native._hosts import run_hosts
from sim.native.cluster import NativeCluster, Waves
from sim.native.timeline import take_timeline
from sim.reference._ledger import Ledger
from sim.reference._ports import output_ports
from sim.reference.dtypes import Tensors
from sim.results._finishing import with_last_checked, with_splits
from sim.results.result import Result

Progress = Callable[[int, int], object]
"""Takes the cycles simulated so far, and the bytes that all NICs have put on the wire."""

_PROGRESS_CYCLES = 500  # between two reports, each of which reads every link's counters

_Counters = dict[tuple[int, str, int], Counter[str]]


@dataclass(frozen=True, kw_only=True)
class RtlOptions:
    """`NativeCluster` says what most of these mean."""

    impairments: Impairments = Impairments()  # noqa: RUF009 - it is frozen
    threads: int | None = None
    memory_jitter: int = 0
    patience_cycles: int | None = None
    pcap: Path | None = None
    waves: Waves | None = None
    progress: Progress | None = None
    open_gates: bool = False
    firmware: Path | None = None
    """A C or ELF file, which every engine runs in place of the standard firmware."""


class _Launched(NamedTuple):
    result: Result
    elapsed_cycles: int
    """Over all launches, the warm-up included."""
    last_started: int
    """The cluster's cycle in which the first rank started the last launch."""


class RtlSession:
    """A cluster of chips that runs one program after another, with no reset between.

    Use it in a `with` block. `cluster` and `driver` are there for finer control.
    """

    def __init__(
        self, system: System, ranks: int, *, seed: int = 1, options: RtlOptions | None = None
    ) -> None:
        options = options or RtlOptions()
        firmware = read_firmware(system.chip, Path(options.firmware)) if options.firmware else None
        self.cluster = cluster = NativeCluster(
            system,
            ranks,
            seed=seed,
            threads=options.threads,
            memory_jitter=options.memory_jitter,
            pcap=options.pcap,
            waves=options.waves,
            open_gates=options.open_gates,
        )
        self.driver = Driver(cluster, patience_cycles=options.patience_cycles)
        self._seed, self._has_own_firmware = seed, firmware is not None
        self._counters: _Counters | None = {}
        cluster.impair(options.impairments)
        self._progress, self._progress_due = options.progress, 0
        cluster.on_progress = self._report_progress
        if firmware:
            cluster.run(self.driver._load_firmware(firmware))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cluster.close()

    def run(
        self,
        program: Program,
        inputs: Inputs | None = None,
        *,
        check: bool = True,
        trace: bool = False,
        repeat: int = 1,
        warmup: int = 0,
        skew_us: float = 0,
        splits: ArrayLike | None = None,
    ) -> Result:
        """Runs on `inputs`, or on seeded data. Without `check`, `Result.wrong` is None.

        The other arguments are those of `run_program`.
        """
        began, launches = time.monotonic(), Launches(repeat, warmup, skew_us)
        launches.require_fit(program)
        self._seed += 1
        data = RunData(program, inputs, self._seed, splits)
        result = self._run(
            program, data, launches, self._seed, check=check, trace=trace, is_last=False
        )
        if check:
            result = with_last_checked(result, data)
        return replace(with_splits(result, data), wall_s=time.monotonic() - began)

    def _run(
        self,
        program: Program,
        inputs_of: Callable[[int], Tensors],
        launches: Launches,
        seed: int,
        *,
        check: bool,
        trace: bool,
        is_last: bool,
    ) -> Result:
        """Leaves the last launch's outputs unchecked.

        The session's last run may free device memory that holds no output.
        """
        cluster, driver = self.cluster, self.driver
        cluster.run(driver._abort_any_run())  # one that Ctrl-C has left under way
        # After a fault, what the counters gained in that run must not count in this one.
        before = cluster.run(driver.read_counters()) if self._counters is None else self._counters
        self._counters = None
        memory = self._memory_bytes()
        cluster._take_network_use(1)  # forgets what came before this run
        computed = [log.busy_cycles for log in cluster._task_logs]
        if trace:
            cluster.record_probes()
        if launches.is_single:
            result, elapsed, started = self._launch_once(program, inputs_of(0), is_last=is_last)
        else:
            ledger = Ledger(program, inputs_of, launches.count, check=check)
            result, elapsed, started = self._launch_apart(program, ledger, launches, seed)
        if is_last and not self._has_own_firmware:
            # Each read takes simulated cycles, and a block with no work has counted nothing.
            used = (program.subgraphs["engine"], program.connections["nic"])
            after = cluster.run(driver._read_counters(*(sorted({0, *x.tolist()}) for x in used)))
        else:
            self._counters = after = cluster.run(driver.read_counters())

        gained = {block: _gain(before.get(block, Counter()), after[block]) for block in after}
        totals: Counter[str] = Counter()
        for (_, kind, _), counters in gained.items():
            totals.update({f"{kind}.{name}": value for name, value in counters.items()})
        busy = self._busy_cycles(gained, self._memory_bytes() - memory)
        if program.tasks:
            logs = zip(cluster._task_logs, computed, strict=True)
            busy["grid"] = max(log.busy_cycles - earlier for log, earlier in logs)
        network = cluster._take_network_use(elapsed)
        return replace(
            result,
            wrong=result.wrong if check else None,
            counters=dict(sorted(totals.items())),
            utilisation=network.utilisation | {name: its / elapsed for name, its in busy.items()},
            network=network,
            warnings=network.topology.warnings,
            timeline=take_timeline(cluster, program, started) if trace else None,
            task_cycles=task_cycles(cluster._task_logs, started),
        )

    def _launch_once(self, program: Program, inputs: Tensors, *, is_last: bool) -> _Launched:
        cluster, driver = self.cluster, self.driver
        cluster.run(driver.load(program))
        driver.write_inputs(inputs)
        launch = cluster.run(driver.launch())
        driver.check_memory(inputs)
        if is_last:
            for buffer in _buffers_without_outputs(program):
                cluster._discard(buffer.address, buffer.bytes)
        outputs, cycles = driver.read_outputs(), launch.cycles
        result = Result(
            program=program, engine="rtl", wall_s=0, outputs=outputs, wrong=0, cycles=cycles
        )
        return _Launched(result, cycles, launch.started)

    def _launch_apart(
        self, program: Program, ledger: Ledger, launches: Launches, seed: int
    ) -> _Launched:
        cluster, driver, delays = self.cluster, self.driver, launches.delays(program, seed)
        cluster.run(driver.load(program, launches=len(delays), skew_cycles=int(delays.max())))
        run = Relaunch(driver, delays, ledger)
        if not run_hosts(cluster, run.serve, driver.patience_cycles):
            cluster.run(driver._give_up())
        outputs, wrong = ledger.last_outputs, ledger.wrong
        result = Result(program=program, engine="rtl", wall_s=0, outputs=outputs, wrong=wrong)
        return _Launched(
            result._of_launches(launches, run.interrupts),
            int(run.interrupts.max()),
            run.origin + int(run.starts[-1].min()),
        )

    def _report_progress(self) -> None:
        cycle = self.cluster.cycle
        if self._progress and cycle >= self._progress_due:
            self._progress_due = cycle + _PROGRESS_CYCLES
            links = product(range(self.cluster.ranks), range(self.cluster.system.cabled_nics))
            sent = sum(self.cluster.link_counters(*link)["wire_bytes"] for link in links)
            self._progress(cycle, sent)

    def _memory_bytes(self) -> Counter[tuple[int, str, int]]:
        """By rank, tier and direction."""
        return Counter(
            {
                (rank, tier, direction): count
                for rank in range(self.cluster.ranks)
                for tier, counts in self.cluster.memory_traffic(rank).items()
                for direction, count in enumerate(counts)
            }
        )

    def _busy_cycles(
        self, gained: _Counters, memory: Counter[tuple[int, str, int]]
    ) -> dict[str, float]:
        """For each kind of resource on the chips, the cycles of work that its busiest one did."""
        system, ranks, busy = self.cluster.system, range(self.cluster.ranks), dict[str, float]()
        for name, counter in (("NMC", "nmc_busy_cycles"), ("firmware", "core_busy_cycles")):
            busy[name] = max(counters[counter] for counters in gained.values())
        for name, tier in (("sram", system.memory.sram), ("hbm", system.memory.hbm)):
            combine = max if tier.duplex else sum
            most = max(combine((memory[r, name, 0], memory[r, name, 1])) for r in ranks)
            busy[name.upper()] = most * system.chip.clock_hz / (tier.gb_per_s * 1e9)
        return busy


def _buffers_without_outputs(program: Program) -> list[Buffer]:
    outputs = {
        (address, address + port.size(member))
        for port in output_ports(program)
        for member, address in enumerate(port.addresses)
    }
    return [
        buffer
        for buffer in program.buffers
        if not any(
            start < buffer.address + buffer.bytes and buffer.address < end for start, end in outputs
        )
    ]


def _gain(before: Counter[str], after: Counter[str]) -> Counter[str]:
    return Counter({name: value - before[name] for name, value in after.items()})
