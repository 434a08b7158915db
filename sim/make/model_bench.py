"""Times the model on a 1 GiB AllReduce, compile included: `make model-bench`."""

import argparse
import resource
import sys
import time

from hccl_compiler._tabulate import render_table
from hccl_compiler.collective import Collective, Kind
from hccl_compiler.compiler import compile_program
from hccl_compiler.system import MTIA300
from sim.model.engine import simulate
from sim.tools.process import announce

_LIMIT_SECONDS = {128: 5, 4096: 120}
_LIMIT_GB = 8
_COLUMNS = ("ranks", "WQEs", "events", "time (us)", "compile (s)", "model (s)", "CPU (s)", "GB")
_MISSED = "MISSED"


def _all_reduce(ranks: int, size: int) -> Collective:
    return Collective.of_size(Kind.ALL_REDUCE, ranks, size)


def _measure(ranks: int) -> list[str]:
    """A row of the table, whose last cell says whether the limits were met."""
    announce(f"timing {ranks:,} ranks")
    began, cpu = time.monotonic(), time.process_time()
    program = compile_program(_all_reduce(ranks, 1 << 30), MTIA300)
    compiled = time.monotonic()
    run = simulate(program)
    ended, cpu = time.monotonic(), time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    met = ended - began <= _LIMIT_SECONDS.get(ranks, float("inf")) and peak <= _LIMIT_GB
    figures = (run.result.time_us or 0, compiled - began, ended - compiled, cpu, peak)
    counts = (f"{count:,}" for count in (ranks, len(program.wqes), run.events))
    return [*counts, *(f"{figure:,.1f}" for figure in figures), "met" if met else _MISSED]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int, nargs="*", default=list(_LIMIT_SECONDS))
    counts = sorted(parser.parse_args().ranks)  # memory is the peak so far
    simulate(compile_program(_all_reduce(2, 1024), MTIA300))  # compiles or loads the loop
    rows = [_measure(ranks) for ranks in counts]
    print(render_table((*_COLUMNS, "limits"), rows, right=range(len(_COLUMNS))))
    sys.exit(any(row[-1] == _MISSED for row in rows))


if __name__ == "__main__":
    main()
