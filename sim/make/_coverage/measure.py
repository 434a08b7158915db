"""Runs a block's tests on simulators that count what they execute."""

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from amaranth.lib import wiring

from rtl.export._assertions import COVER_MACRO
from sim.make._block_runs import Run
from sim.make._coverage.points import Point, read_points
from sim.testbench.launcher import BenchFailure, _sources, build_verilog_testbench, run_testbench
from sim.tools.cache import cached
from sim.tools.process import ToolError, announce

# With counters in it, Verilator cannot split a word in which one field feeds another.
_COUNTING = ("--coverage-line", "--coverage-user", f"-D{COVER_MACRO}", "-Wno-UNOPTFLAT")
_COUNTS = "coverage.dat"
_PRODUCT = ("hccl_compiler", "rtl/spec", "sim")
"""The rest of `rtl` is in the simulator."""

# The junk that a design powers up with takes branches that no test has reached.
_FORGET_POWER_UP = """\
module mtia_forget (input clk, input rst);
  int edges = 0;
  always @(posedge clk) if (rst && edges < 2) begin
    edges <= edges + 1;
    if (edges == 1) $c("Verilated::threadContextp()->coveragep()->zero();");
  end
endmodule
bind {top} mtia_forget mtia_forget (clk, rst);
"""


def counts_of(runs: Sequence[Run], jobs: int) -> Iterator[tuple[Point, int]]:
    """Each run's count for each point. A run is repeated only if its design or tests change."""
    builds = [_build(run.design, run.top) for run in runs]
    with ProcessPoolExecutor(jobs) as pool:
        counts = [
            pool.submit(_count, simulator, run.module, run.tests, run.parameters, run.plusargs)
            for (simulator, _), run in zip(builds, runs, strict=True)
        ]
        for (_, files), count in zip(builds, counts, strict=True):
            yield from read_points(count.result(), files)


@functools.cache
def _build(design: wiring.Component, top: str) -> tuple[Path, dict[str, str]]:
    files, arguments = _sources(design, top, initial_values=False)
    forget = {"forget.sv": _FORGET_POWER_UP.format(top=top)}
    return build_verilog_testbench(top, files | forget, [*arguments, *_COUNTING]), files


def _count(
    simulator: Path,
    module: str,
    tests: str | None,
    parameters: Mapping[str, Any],
    plusargs: Sequence[str],
) -> str:
    def simulate(folder: Path) -> None:
        announce(f"running {module} {dict(parameters) or ''}")
        os.environ.pop("COCOTB_TEST_FILTER", None)  # or a part would be cached as the whole
        log = folder / "cocotb.log"
        with log.open("w") as output:
            os.dup2(output.fileno(), 1)  # this process is a worker, and prints nothing else
        counted = [*plusargs, f"+verilator+coverage+file+{folder / _COUNTS}"]
        try:
            run_testbench(simulator, module, tests=tests, parameters=parameters, plusargs=counted)
        except BenchFailure:
            raise ToolError(f"{module} failed; its output is in {log}") from None

    key = [repr((simulator, module, tests, parameters, plusargs))]
    sources = map(Path.read_bytes, _python_of(module))
    return (cached("coverage", [*key, *sources], simulate) / _COUNTS).read_text()


def _python_of(modules: str) -> list[Path]:
    """What may decide a run: the product, the folder of its tests, and all helpers of tests."""
    own = {Path(*module.split(".")).parent for module in modules.split(",")}
    product = (path for part in _PRODUCT for path in Path(part).rglob("*.py"))
    tests = Path("tests").rglob("*.py")
    return sorted(
        [
            *(path for path in product if not path.is_relative_to("sim/make")),
            *(path for path in tests if path.parent in own or not path.name.startswith("test_")),
        ]
    )
