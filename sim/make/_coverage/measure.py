"""Runs a block's tests on simulators that count what they execute."""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from rtl.export._assertions import COVER_MACRO
from sim.testbench._blocks import BlockRun
from sim.testbench.launcher import BenchFailure
from sim.tools.cache import cached
from sim.tools.process import ToolError, announce

# With counters in it, Verilator cannot split a word in which one field feeds another.
_COUNTING = ("--coverage-line", "--coverage-user", f"-D{COVER_MACRO}", "-Wno-UNOPTFLAT")
_COUNTS = "coverage.dat"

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


def counts_of(runs: Sequence[BlockRun], jobs: int) -> list[str]:
    """Verilator's counts for each run. A run is repeated only if its design or its tests change."""
    simulators = [_build(run) for run in runs]
    with ProcessPoolExecutor(jobs) as pool:
        return list(pool.map(_count, runs, simulators))


def _build(run: BlockRun) -> Path:
    files = {**run.files, "forget.sv": _FORGET_POWER_UP.format(top=run.top)}
    return replace(run, files=files).build(*_COUNTING)


def _count(run: BlockRun, simulator: Path) -> str:
    def simulate(folder: Path) -> None:
        announce(f"running {run.module} {dict(run.parameters) or ''}")
        log = folder / "cocotb.log"
        with log.open("w") as output:
            os.dup2(output.fileno(), 1)  # this process is a worker, and prints nothing else
        try:
            run.run(simulator, f"+verilator+coverage+file+{folder / _COUNTS}")
        except BenchFailure:
            raise ToolError(f"{run.module} failed; its output is in {log}") from None

    key = [str(simulator), repr(replace(run, files={})), *map(Path.read_bytes, _python_of(run))]
    return (cached("coverage", key, simulate) / _COUNTS).read_text()


def _python_of(run: BlockRun) -> Iterator[Path]:
    """The files that may decide what the run does: the product, and the tests that it imports."""
    for package in ("hccl_compiler", "rtl/spec", "sim"):
        paths = sorted(Path(package).rglob("*.py"))
        yield from (path for path in paths if not path.is_relative_to("sim/make"))
    modules = run.module.split(",")
    for module in modules:
        path = Path(*module.split(".")).with_suffix(".py")
        if path.exists():
            yield path
            for package, names in re.findall(r"from (tests\S*) import (.*)", path.read_text()):
                imported = [package, *(f"{package}.{name}" for name in names.split(", "))]
                modules += [name for name in imported if name not in modules]
