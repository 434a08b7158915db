"""Times the model, compile included, and checks its short cuts: `make model-bench`."""

import argparse
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

from hccl_compiler._tabulate import render_table
from hccl_compiler.collective import Collective, Kind
from hccl_compiler.compiler import compile_program
from hccl_compiler.system import MTIA300
from sim.make._short_cuts import CASES, Case
from sim.model.engine import Simulation, simulate
from sim.tools.process import announce

_LIMIT_SECONDS = {128: 5, 4096: 15}
_LIMIT_GB = 8
_LIMIT_CHANGE = 0.02
_ALL_REDUCE = "run all_reduce --system mtia300 --engine model"
_LIMIT_SHARES = {f"{_ALL_REDUCE} --ranks 4096 --size 1G": 1 / 5, "replay dlrm": 1 / 2}
"""For a command of `mtia`, its CPU time over that of release fb85160."""
_MISSED = "MISSED"

_Row = list[str]
"""Its last cell says whether the limits were met."""


def _verdict(is_met: bool) -> str:
    return "met" if is_met else _MISSED


def _all_reduce(ranks: int, size: int) -> Collective:
    return Collective.of_size(Kind.ALL_REDUCE, ranks, size)


def _short_cut(run: Simulation) -> str:
    if not run.round_packets:
        return f"trains of {run.train_packets}" if run.train_packets > 1 else "none"
    is_folded = run.simulated_ranks < run.result.ranks
    return f"rounds of {run.round_packets}" + f", {run.simulated_ranks} ranks" * is_folded


def _speed(ranks: int) -> _Row:
    announce(f"timing {ranks:,} ranks")
    began = time.process_time()
    program = compile_program(_all_reduce(ranks, 1 << 30), MTIA300)
    compiled = time.process_time()
    run = simulate(program)
    ended = time.process_time()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    is_met = ended - began <= _LIMIT_SECONDS.get(ranks, float("inf")) and peak <= _LIMIT_GB
    figures = (run.result.time_us or 0, compiled - began, ended - compiled, peak)
    return [
        *(f"{count:,}" for count in (ranks, len(program.wqes), run.events)),
        *(f"{figure:,.1f}" for figure in figures),
        *(_short_cut(run), _verdict(is_met)),
    ]


def _change(case: Case) -> _Row:
    announce(str(case))
    full, quick = case.run()
    change = (quick.result.cycles or 1) / (full.result.cycles or 1) - 1
    return [
        *(str(case), _short_cut(quick), f"{full.result.time_us:,.1f}", f"{change:+.2%}"),
        *(f"{full.events / quick.events:,.1f}", _verdict(abs(change) <= _LIMIT_CHANGE)),
    ]


def _cpu_seconds(checkout: Path, command: str) -> float:
    before = os.times()
    subprocess.run(
        [Path(sys.executable).with_name("mtia"), *command.split()],
        env=os.environ | {"PYTHONPATH": str(checkout.resolve())},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        check=True,
    )
    after = os.times()
    return (
        after.children_user + after.children_system - before.children_user - before.children_system
    )


def _share(release: Path, command: str) -> _Row:
    announce(f"timing mtia {command}")
    _cpu_seconds(release, f"{_ALL_REDUCE} --ranks 2 --size 1K")  # compiles the release's loop
    then, now = (_cpu_seconds(each, command) for each in (release, Path(__file__).parents[2]))
    verdict = _verdict(now / then <= _LIMIT_SHARES[command])
    return [f"mtia {command}", f"{then:.1f}", f"{now:.1f}", f"{now / then:.2f}", verdict]


def _show(header: tuple[str, ...], rows: list[_Row], right: range) -> list[_Row]:
    print(render_table((*header, "limits"), rows, right=right), end="\n\n", flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "ranks", type=int, nargs="*", help="time only these, and check nothing else"
    )
    parser.add_argument("--beside", type=Path, help="a checkout of release fb85160, to time too")
    options = parser.parse_args()
    if options.beside and not (options.beside / "sim" / "model").is_dir():
        parser.error(f"{options.beside} is not a checkout of this project")
    simulate(compile_program(_all_reduce(2, 1024), MTIA300))  # compiles or loads the loop

    header = ("ranks", "WQEs", "events", "time (us)", "compile (s)", "model (s)", "GB", "short cut")
    counts = sorted(options.ranks or _LIMIT_SECONDS)  # memory is the peak so far
    rows = _show(header, [_speed(ranks) for ranks in counts], range(7))
    if not options.ranks:
        header = ("run", "short cut", "in full (us)", "change", "times fewer events")
        rows += _show(header, [_change(case) for case in CASES], range(2, 5))
    if options.beside:
        header = ("command", "release (s)", "now (s)", "share")
        rows += _show(header, [_share(options.beside, each) for each in _LIMIT_SHARES], range(1, 4))
    sys.exit(any(row[-1] == _MISSED for row in rows))


if __name__ == "__main__":
    main()
