"""Compares the model with the RTL on programs that calibration never sees: `make accuracy`."""

import argparse
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TypeVar

from rich.console import Console
from rich.progress import track

from hccl_compiler import compile_graph
from hccl_compiler._tabulate import render_table
from hccl_compiler._topology import Topology
from hccl_compiler.collective import Collective
from hccl_compiler.compiler import compile_program
from hccl_compiler.errors import HcclError
from hccl_compiler.program import Program
from hccl_compiler.system import PRESETS, SLICE, System
from hccl_compiler.system_file import load_system, override_system
from rtl.spec.wqe import DType
from sim.host.setup import port_writes
from sim.inputs.sizes import format_size
from sim.jobs.request import Request
from sim.make._fabric_cases import Case, congested_cases, long_cases, rack_cases
from sim.make._graphs import random_graph
from sim.make._rtl_cycles import cached_file, rtl_cycles
from sim.make._variants import Trial, edge_trials, random_trials
from sim.model.engine import Simulation, run_model, simulate
from sim.run import run_program
from sim.tools.files import replacing

MEAN_LIMIT, WORST_LIMIT = 0.04, 0.10
_PARTS = ("presets", "edges", "random", "graphs", "congested", "racks", "long")
_RANDOM_SYSTEMS = _RANDOM_GRAPHS = 30
_GRAPH_MEAN_LIMIT, _FABRIC_MEAN_LIMIT = 0.05, 0.03
_TRAIN_PACKETS, _ROUND_PACKETS = 8, 32
_FILES = Path("build/accuracy")

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Point:
    system: str
    ranks: int
    collective: str
    size: str
    algorithm: str = "auto"
    memory: str = "hbm"
    racks: int = 1
    dtype: DType = DType.FP32

    def __str__(self) -> str:
        return (
            f"{self.system:<9}{self.ranks:>5}{self.racks:>6}  {self.collective:<15}{self.size:>5}  "
            f"{self.memory:<7}"
        )

    def compile(self) -> Program:
        request = Request(collective=self.collective, ranks=self.ranks, size=self.size)
        return compile_program(
            request.make_collective(None, self.dtype, seed=1),
            self._system(),
            algorithm=self.algorithm,
            memory="sram" if self.memory == "sram" else "hbm",
        )

    def _system(self) -> System:
        system = PRESETS.get(self.system, SLICE)
        if self.racks == 1:
            return system
        changes = {"network.rack_size": -(-self.ranks // self.racks)}
        if system is SLICE:  # its one NIC must then be a scale-out one, on a link that it can pause
            changes |= {"network.scale_up_nics": 0, "network.scale_out_nics": 1}
            changes |= {"network.scale_out_latency_ns": 1400}
        return override_system(system, changes)


POINTS = (
    Point("slice", 2, "all_reduce", "4K"),
    Point("slice", 2, "all_reduce", "8M", dtype=DType.BF16),
    Point("slice", 2, "all_gather", "64K"),
    Point("slice", 2, "reduce_scatter", "512K", memory="sram"),
    Point("slice", 2, "send_recv", "1M"),
    Point("slice", 2, "broadcast", "16K"),
    Point("slice", 3, "all_reduce", "96K", "ring"),
    Point("slice", 3, "all_to_all_v", "768K"),
    Point("slice", 3, "reduce", "1M", dtype=DType.BF16),
    Point("slice", 3, "scatter", "48K"),
    Point("slice", 4, "all_reduce", "32K"),
    Point("slice", 4, "all_reduce", "2M", dtype=DType.BF16),
    Point("slice", 4, "all_gather", "1M", "ring"),
    Point("slice", 4, "reduce_scatter", "256K", "halving_doubling"),
    Point("slice", 4, "all_to_all", "4M"),
    Point("slice", 4, "gather", "4M"),
    Point("slice", 4, "broadcast", "512K", "tree"),
    Point("slice", 4, "all_reduce", "512K", "hierarchical", racks=2),
    Point("slice", 4, "all_to_all", "64K", racks=2),
    Point("slice", 7, "barrier", "0"),
    Point("slice", 7, "all_reduce", "128K", "tree", "sram"),
    Point("slice", 7, "reduce", "8K"),
    Point("slice", 8, "all_reduce", "4K", dtype=DType.BF16),
    Point("slice", 8, "all_reduce", "512K"),
    Point("slice", 8, "all_gather", "256K"),
    Point("slice", 8, "all_to_all_v", "128K"),
    Point("slice", 8, "scatter", "1M"),
    Point("slice", 16, "all_reduce", "64K"),
    Point("slice", 16, "reduce_scatter", "256K", dtype=DType.BF16),
    Point("slice", 16, "all_to_all", "16K"),
    Point("mtia300", 2, "all_reduce", "8M"),
    Point("mtia300", 2, "all_reduce", "16K"),
    Point("mtia300", 2, "all_gather", "8M"),
    Point("mtia300", 2, "reduce_scatter", "2M", memory="sram"),
    Point("mtia300", 2, "send_recv", "1M"),
    Point("mtia300", 2, "reduce", "4M"),
    Point("mtia300", 4, "all_to_all", "4M"),
    Point("mtia300", 4, "all_reduce", "1M", dtype=DType.BF16),
    Point("mtia300", 4, "gather", "512K"),
    Point("mtia300", 4, "all_reduce", "1M", racks=2),
    Point("mtia300", 4, "all_gather", "2M", racks=2),
    Point("mtia300", 4, "broadcast", "64K", racks=2),
    Point("mtia300", 16, "all_reduce", "4K", dtype=DType.BF16),
    Point("fpga", 2, "reduce_scatter", "128K"),
    Point("fpga", 2, "all_reduce", "32K", memory="sram"),
    Point("fpga", 3, "all_reduce", "6K"),
    Point("fpga", 3, "all_reduce", "96K", dtype=DType.BF16),
    Point("fpga", 3, "broadcast", "64K"),
    Point("fpga", 4, "gather", "128K"),
    Point("fpga", 4, "all_to_all", "64K"),
    Point("fpga", 5, "barrier", "0"),
    Point("fpga", 8, "all_reduce", "32K"),
)


def compare(points: Sequence[Point], kept: Path | None = None) -> list[float]:
    """Prints a row for each point, and gives the model's relative errors."""
    programs, errors, rows = [point.compile() for point in points], list[float](), []
    runs = zip(_in_progress(points, "presets"), programs, rtl_cycles(programs, kept), strict=True)
    for point, program, theirs in runs:
        ours, algorithm = run_model(program).cycles or 0, program.operations[0].algorithm
        errors.append(ours / theirs - 1)
        run = (point.system, point.ranks, point.racks, point.collective, point.size, point.memory)
        rows.append((*run, algorithm, theirs, ours, f"{errors[-1]:+.1%}"))
    header = ("system", "ranks", "racks", "collective", "size", "memory", "algorithm")
    print(render_table((*header, "RTL", "model", "error"), rows, right=(1, 2, 4, 7, 8, 9)))
    return errors


def _in_progress(items: Sequence[_Item], name: str) -> Iterable[_Item]:
    console = Console(stderr=True)
    return track(items, name, console=console, transient=True, disable=not console.is_terminal)


def _judge(errors: Sequence[float], what: str, mean_limit: float) -> bool:
    sizes = [abs(error) for error in errors]
    mean = sum(sizes) / len(sizes)
    print(
        f"\n{len(sizes)} {what}: mean error {mean:.2%} (limit {mean_limit:.0%}), "
        f"worst {max(sizes):.2%} (limit {WORST_LIMIT:.0%})\n"
    )
    return mean <= mean_limit and max(sizes) <= WORST_LIMIT


def _check_cases(name: str, cases: Iterable[Case], kept: Path, *, short_cuts: bool = False) -> bool:
    rows, errors = [], list[float]()
    for case in _in_progress(list(cases), name):
        program = case.compile()
        (theirs,) = rtl_cycles([program], kept)
        for model in _with_each_short_cut(program) if short_cuts else [simulate(program)]:
            ours = model.result.cycles or 0
            errors.append(ours / theirs - 1)
            run = (*_cluster_of(program), case.traffic, case.network, _short_cut_of(model))
            rows.append((*run, theirs, ours, f"{errors[-1]:+.1%}"))
    header = ("system", "ranks", "racks", "spines", "routing", "traffic", "network", "short cut")
    print(render_table((*header, "RTL", "model", "error"), rows, right=(1, 2, 3, 8, 9, 10)))
    return _judge(errors, f"{name} runs", _FABRIC_MEAN_LIMIT)


def _with_each_short_cut(program: Program) -> Iterator[Simulation]:
    """As the model chooses for this run, and then as it would for a far larger one."""
    yield simulate(program)
    yield simulate(program, train_packets=_TRAIN_PACKETS)
    if program.system.network.routing == "spray":
        yield simulate(program, round_packets=_ROUND_PACKETS)


def _short_cut_of(model: Simulation) -> str:
    if model.round_packets:
        return f"rounds of {model.round_packets}"
    return f"trains of {model.train_packets}" if model.train_packets > 1 else ""


def _cluster_of(program: Program) -> tuple[object, ...]:
    system, topology = program.system, Topology(program.system, program.ranks)
    fabric = (topology.spines, system.network.routing) if topology.spines else ("", "")
    return system.name, program.ranks, topology.racks, *fabric


def _compile(name: str, trial: Trial) -> Program:
    """Goes through a system file, which stays, so that `mtia run` can repeat the trial."""
    path = _FILES / f"{name}.toml"
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.write_text(trial.system_file())
    collective = Collective.of_size(trial.collective, trial.ranks, trial.size)
    return compile_program(collective, load_system(path), memory=trial.memory)


def _has_rtl_time(trial: Trial) -> bool:
    """The RTL's driver refuses a link whose round trip the NIC's receive buffer cannot hold."""
    try:
        port_writes(override_system(SLICE, trial.changes), 0)
    except HcclError:
        return False
    return True


def _check_variants(name: str, trials: Sequence[Trial], kept: Path | None, may_warn: int) -> bool:
    """Each trial must be within the limit or have a warning, and at most `may_warn` have one."""
    rows, silent_errors = [], list[float]()
    for number, trial in enumerate(_in_progress(trials, name), 1):
        program = _compile(f"{name}-{number}", trial)
        model, (theirs,) = run_model(program), rtl_cycles([program], kept)
        error = (model.cycles or 0) / theirs - 1
        if not model.warnings:
            silent_errors.append(abs(error))
        run = (trial.ranks, trial.collective, format_size(trial.size), trial.memory)
        about = ", ".join(warning.split()[0] for warning in model.warnings)
        rows.append((program.system.name, *run, theirs, model.cycles, f"{error:+.1%}", about))
    header = ("system", "ranks", "collective", "size", "memory", "RTL", "model", "error", "warning")
    print(render_table(header, rows, right=(1, 3, 5, 6, 7)))
    warned, worst = len(trials) - len(silent_errors), max(silent_errors, default=0)
    print(
        f"\n{len(trials)} system files in {_FILES}: {warned} warn (limit {may_warn}); "
        f"the worst error of the others is {worst:.2%} (limit {WORST_LIMIT:.0%})\n"
    )
    return warned <= may_warn and worst <= WORST_LIMIT


def _check_graphs(seeds: Sequence[int]) -> bool:
    """A graph's seed also draws its data, and so the counts of its dynamic operations."""
    rows, errors = [], list[float]()
    for seed in _in_progress(seeds, "graphs"):
        program = compile_graph(random_graph(SLICE, seed))
        theirs, ours = (
            run_program(program, engine=engine, seed=seed).cycles or 1
            for engine in ("rtl", "model")
        )
        errors.append(error := ours / theirs - 1)
        parts = (len(program.streams), len(program.operations), len(program.tasks))
        rows.append((seed, program.ranks, *parts, theirs, ours, f"{error:+.1%}"))
    header = ("seed", "ranks", "streams", "operations", "tasks", "RTL", "model", "error")
    print(render_table(header, rows, right=range(len(header))))
    return _judge(errors, "graphs", _GRAPH_MEAN_LIMIT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--system", choices=tuple(PRESETS), help="only this one's points")
    parser.add_argument("--only", choices=_PARTS, help="only this part")
    parser.add_argument("--seed", type=int, default=1, help="of the random systems and graphs")
    parser.add_argument(
        "--keep", type=Path, help="a file of RTL results, to reuse even if the RTL has changed"
    )
    options = parser.parse_args()
    parts = [options.only] if options.only else _PARTS[:1] if options.system else _PARTS
    passed, kept = [], options.keep or cached_file()
    if "presets" in parts:
        points = [point for point in POINTS if options.system in (None, point.system)]
        passed.append(_judge(compare(points, kept), "points", MEAN_LIMIT))
    if "edges" in parts:
        passed.append(_check_variants("edge", list(edge_trials()), kept, may_warn=0))
    if "random" in parts:
        trials = list(islice(filter(_has_rtl_time, random_trials(options.seed)), _RANDOM_SYSTEMS))
        passed.append(_check_variants("random", trials, kept, _RANDOM_SYSTEMS // 3))
    if "graphs" in parts:
        first = abs(options.seed - 1) * _RANDOM_GRAPHS
        passed.append(_check_graphs(range(first, first + _RANDOM_GRAPHS)))
    if "congested" in parts:
        passed.append(_check_cases("congested", congested_cases(), kept))
    if "racks" in parts:
        passed.append(_check_cases("rack", rack_cases(), kept))
    if "long" in parts:
        passed.append(_check_cases("long", long_cases(), kept, short_cuts=True))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
