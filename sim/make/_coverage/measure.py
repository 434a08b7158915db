"""Runs a block's tests on simulators that count what they execute."""

import os
from collections.abc import Sequence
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
        os.environ.pop("COCOTB_TEST_FILTER", None)  # or a part would be cached as the whole
        log = folder / "cocotb.log"
        with log.open("w") as output:
            os.dup2(output.fileno(), 1)  # this process is a worker, and prints nothing else
        try:
            run.run(simulator, f"+verilator+coverage+file+{folder / _COUNTS}")
        except BenchFailure:
            raise ToolError(f"{run.module} failed; its output is in {log}") from None

    key = [str(simulator), repr(replace(run, files={})), *map(Path.read_bytes, _python_of(run))]
    return (cached("coverage", key, simulate) / _COUNTS).read_text()


def _python_of(run: BlockRun) -> list[Path]:
    """What may decide the run: the product, the folder of its tests, and all helpers of tests."""
    own = {Path(*module.split(".")).parent for module in run.module.split(",")}
    product = (path for part in _PRODUCT for path in Path(part).rglob("*.py"))
    tests = Path("tests").rglob("*.py")
    return sorted(
        [
            *(path for path in product if not path.is_relative_to("sim/make")),
            *(path for path in tests if path.parent in own or not path.name.startswith("test_")),
        ]
    )
