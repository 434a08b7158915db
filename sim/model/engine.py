"""Runs a program on the model."""

import math
import time
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hccl_compiler._binding import Splits
from hccl_compiler._topology import Topology
from hccl_compiler.errors import HcclError
from hccl_compiler.program import NONE, Program
from rtl.spec.config import MAX_STREAMS
from sim.model._census import census_of
from sim.model._compile import prepare_loop
from sim.model._diagnosis import diagnose
from sim.model._events import MAX_CYCLES
from sim.model._folding import Fold, find_fold, unfolded
from sim.model._limits import require_few_events, require_few_steps
from sim.model._loop import run_events
from sim.model._network_setup import network_tables, network_use, require_cabled
from sim.model._pace import (
    Pace,
    choose_pace,
    must_drop_rounds,
    must_follow_packets,
    packets_in_train,
)
from sim.model._pointers import directory_of
from sim.model._setup import build_state
from sim.model._sizing import bind_for_timing
from sim.model._stream_setup import Streams, streams_of
from sim.model._tables import COMPLETION, HBM, ISSUE, SRAM, State
from sim.model._warnings import warnings_of
from sim.model.costs import Costs, measured_costs
from sim.model.grid import PES, Kernel
from sim.results.result import Result
from sim.results.trace import Timeline

__all__ = ["Simulation", "run_model", "simulate"]

_EVENTS_AT_ONCE = 1 << 18  # Python handles Ctrl-C only between calls of the loop


@dataclass(frozen=True, kw_only=True, eq=False)
class Simulation:
    """All that the model found. Arrays are by rank and NIC."""

    result: Result
    events: int
    train_packets: int
    sent_bytes: NDArray[np.int64]
    """Payload, as is `received_bytes`."""
    received_bytes: NDArray[np.int64]
    wire_bytes: NDArray[np.int64]
    """With headers and ACKs: towards the switch, and then from it."""
    step_cycles: float | None
    """The mean time of a step of the kernel, if there was one and it finished a step."""
    interrupts: NDArray[np.int64] = field(default_factory=lambda: np.zeros((0, 0), np.int64))
    """The cycle at which each launch ended, by launch and rank."""
    packet_cycles: NDArray[np.int64] = field(default_factory=lambda: np.zeros((0, 4), np.int64))
    """A row for each work packet of the last launch: its rank, its number, and the cycles in which
    it started and ended. It starts once its stream has reached it and its dependencies have ended.
    Cycles count as in `Result.task_cycles`, and rows are in the order of `Program.packets`."""
    round_packets: int = 0
    """If the NICs sent rounds, the most packets in one."""
    simulated_ranks: int = 0
    """Fewer than the program has, if racks behave alike and some stood in for the others."""


def run_model(
    program: Program,
    *,
    trace: bool = False,
    delays: ArrayLike | None = None,
    splits: Splits | None = None,
) -> Result:
    """Raises `DeviceFault`, as the RTL's driver does, if the program faults or deadlocks."""
    return simulate(program, trace=trace, delays=delays, splits=splits).result


def simulate(
    program: Program,
    *,
    trace: bool = False,
    kernel: Kernel | None = None,
    kernel_cycles: float = 0,
    train_packets: int | None = None,
    costs: Costs | None = None,
    delays: ArrayLike | None = None,
    splits: Splits | None = None,
    round_packets: int | None = None,
    fold_racks: bool = True,
) -> Simulation:
    """`run_model`, with more control and more detail.

    Every rank's grid runs `kernel` until the program ends, and for at least `kernel_cycles`.

    A large run takes short cuts, unless `train_packets` or `round_packets` chooses one. So
    `train_packets=1` follows every packet. Racks that behave alike are simulated once if the NICs
    send rounds, unless `fold_racks` is false.

    `delays` has a row for each launch, with the cycles for which each rank idles before it: from
    its own last interrupt, or from 0. By default there is one launch, with no delay. The result's
    `cycles` run from 0 to the last interrupt, and its `timeline` is that of the last launch.

    A program with a dynamic AllToAllv needs `splits`, as `hccl_compiler.bind` takes them. They hold
    for every launch.
    """
    began = time.monotonic()
    if kernel and program.tasks:
        raise HcclError(f"the grid cannot run {kernel.name}, as it runs this program's own tasks")
    streams = streams_of(program)
    bound = bind_for_timing(program, splits)
    given, program = program, bound.program
    census, topology = census_of(program.wqes), Topology(program.system, program.ranks)
    require_cabled(program, topology)
    pace = choose_pace(
        program,
        topology,
        census,
        train=train_packets,
        rounds=round_packets,
        has_kernel=bool(kernel),
    )
    if not 0 <= kernel_cycles < math.inf:
        raise HcclError(f"kernel_cycles must be finite, and zero or more, not {kernel_cycles}")
    delays = _checked_delays(program, delays)
    require_few_steps(program, census, pace.step, kernel_cycles if kernel else 0, len(delays))

    def run(fold: Fold, pace: Pace) -> tuple[State, Streams]:
        part = fold.kept_part(program)
        kept = streams if part is program else streams_of(part)
        m = build_state(
            bound if part is program else bind_for_timing(part, None),
            kept,
            network_tables(program, fold, pace),
            costs or measured_costs(),
            delays=delays[:, : fold.ranks].copy(),
            pace=pace,
            trace=trace,
            kernel=kernel,
            until=kernel_cycles,
        )
        return _run(program, m), kept

    may_fold = pace.round and fold_racks and not len(bound.sizings)
    fold = find_fold(program, topology, delays) if may_fold else unfolded(topology)
    m, kept = run(fold, pace)
    if round_packets is None and must_drop_rounds(program, census, m):
        fold, pace = unfolded(topology), Pace(packets_in_train(program, census))
        m, kept = run(fold, pace)
    if train_packets is None and not round_packets and must_follow_packets(program, census, m):
        fold, pace = unfolded(topology), Pace(1)
        m, kept = run(fold, pace)
    if _has_failed(m):  # the error must name the ranks that are at fault
        raise diagnose(
            given, m if fold.ranks == program.ranks else run(unfolded(topology), pace)[0]
        )
    interrupts = np.ceil(m.interrupts[:, fold.stand_ins]).astype(np.int64)
    cycles = int(interrupts.max(initial=1))
    nics, network = m.nics.reshape(fold.ranks, -1)[fold.stand_ins], network_use(m, fold, cycles)
    steps = int(m.pes["steps"].sum()) if kernel else 0
    last_start = ((interrupts[-2] if len(delays) > 1 else 0) + delays[-1]).min()
    listed = streams.listed
    packets = kept.packets[kept.of_listed][fold.rows_for(listed["rank"])]
    packet_cycles, task_cycles = _spans(listed, packets, int(last_start))
    busy = _busy_cycles(m)
    if program.tasks:  # the last launch stands for all, as each has the same tasks
        rank, _, start, end = task_cycles.T
        busy["grid"] = min(cycles, len(delays) * np.bincount(rank, end - start, 1).max().item())
    result = Result(
        program=program,
        engine="model",
        cycles=cycles,
        utilisation=network.utilisation | {name: each / cycles for name, each in busy.items()},
        network=network,
        timeline=_timeline(program, m, fold) if trace else None,
        warnings=(*topology.warnings, *warnings_of(program, m, cycles)),
        task_cycles=task_cycles if program.tasks else None,
        wall_s=time.monotonic() - began,
    )
    return Simulation(
        result=result,
        events=int(m.run[0]["handled"]),
        train_packets=pace.train,
        round_packets=pace.round,
        simulated_ranks=fold.ranks,
        sent_bytes=nics["sent_bytes"].copy(),
        received_bytes=nics["received_bytes"].copy(),
        wire_bytes=network.nic_links["bytes"].astype(np.int64),
        step_cycles=float(m.pes["computed_at"].sum()) / steps if steps else None,
        interrupts=interrupts,
        packet_cycles=packet_cycles,
    )


def _has_failed(m: State) -> bool:
    return bool(m.run[0]["fault"] or m.ranks["running"].any())


def _timeline(program: Program, m: State, fold: Fold) -> Timeline:
    rows = fold.rows_for(np.repeat(program.subgraphs["rank"], program.subgraphs["count"]))
    return m.timeline[ISSUE, rows], m.timeline[COMPLETION, rows]


def _spans(
    listed: NDArray[np.void], packets: NDArray[np.void], origin: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """`Simulation.packet_cycles` and `Result.task_cycles`. `packets` has a row for each listed."""

    def rows(names: NDArray[np.integer], *times: str) -> NDArray[np.int64]:
        cycles = (np.floor(packets[name]).astype(np.int64) - origin for name in times)
        return np.stack([listed["rank"], names, *cycles], axis=1, dtype=np.int64)

    tasks = rows(listed["task"], "task_started_at", "task_ended_at")[listed["task"] != NONE]
    by_start = np.lexsort((tasks[:, 3], tasks[:, 2], tasks[:, 0]))
    return rows(listed["packet"], "started_at", "ended_at"), tasks[by_start]


def _checked_delays(program: Program, delays: ArrayLike | None) -> NDArray[np.float64]:
    wanted = f"delays must have a row for each launch, with cycles for {program.ranks:,} ranks"
    try:
        cycles = np.array(
            np.zeros((1, program.ranks)) if delays is None else delays, float, order="C"
        )
    except (TypeError, ValueError, OverflowError) as error:
        raise HcclError(f"{wanted}: {error}") from None
    if cycles.shape[1:] != (program.ranks,) or not len(cycles):
        raise HcclError(f"{wanted}, not the shape {cycles.shape}")
    if not (cycles >= 0).all() or cycles.sum(axis=0).max() >= MAX_CYCLES:
        raise HcclError(
            f"delays must be zero or more, and under {MAX_CYCLES:.2g} cycles in all for each rank"
        )
    if len(cycles) > 1 and program.launch_counter is None:
        raise HcclError(
            f"this program has no launch counter, so it cannot be launched {len(cycles):,} times"
        )
    return cycles


def _run(program: Program, m: State) -> State:
    """Gives the tables again, as those of events may have grown."""
    chip, run = program.system.chip, m.run[0]
    # One event can wake every subgraph of a chip, or complete both ends of all of a QP's messages.
    margin = 2 * chip.engines * (2 * chip.engine.subgraph_slots + chip.engine_credits)
    margin += PES + MAX_STREAMS
    prepare_loop(m)
    while True:
        if run["pending"] + 2 * margin > len(m.events):
            require_few_events(run["pending"])
            rows = 2 * (len(m.events) + margin)
            events = _grown(m.events[: run["rows_used"]], rows)
            m = m._replace(events=events, distant=_grown(m.distant[: run["distant"]], rows))
        run_events(m, directory_of(m), _EVENTS_AT_ONCE, margin)
        if run["is_too_long"]:
            raise HcclError(
                f"this run would last more than {MAX_CYCLES:.2g} cycles, the most that the model "
                f"can count; check the latencies and rates of system {program.system.name}"
            )
        if run["fault"] or not run["pending"]:
            return m


def _grown(used: NDArray[np.void], rows: int) -> NDArray[np.void]:
    grown = np.zeros(rows, used.dtype)
    grown[: len(used)] = used
    return grown


def _busy_cycles(m: State) -> dict[str, float]:
    """For each kind of resource on a chip, the cycles of work that its busiest one did."""
    busy: dict[str, float] = {}
    busy["NMC"] = float(m.engines["nmc_busy"].max())
    busy["firmware"] = float(m.engines["core_busy"].max())
    for name, tier in (("SRAM", SRAM), ("HBM", HBM)):
        busy[name] = float(m.channels["bytes"][:, tier].max() / m.tiers[tier]["rate"])
    return busy
