"""A block's cocotb tests as plain data, so that coverage can run them its own way."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sim.testbench.launcher import build_verilog_testbench, run_testbench
from sim.tools.process import ToolError

_RECORD_VARIABLE = "MTIA_RECORD_BLOCK_RUNS"


@dataclass(frozen=True)
class BlockRun:
    top: str
    files: Mapping[str, str]
    """The text of each Verilog file and of Verilator's control file, by name."""
    arguments: Sequence[str]
    """For Verilator."""
    module: str
    tests: str | None
    parameters: Mapping[str, Any]
    plusargs: Sequence[str]

    def build(self, *arguments: str) -> Path:
        return build_verilog_testbench(self.top, self.files, [*self.arguments, *arguments])

    def run(self, simulator: Path, *plusargs: str) -> int:
        return run_testbench(
            simulator,
            self.module,
            tests=self.tests,
            parameters=self.parameters,
            plusargs=[*self.plusargs, *plusargs],
        )

    def run_or_record(self) -> None:
        if record := os.environ.get(_RECORD_VARIABLE):
            with Path(record).open("a") as file:
                print(json.dumps(asdict(self)), file=file)
        else:
            self.run(self.build())


def collect_runs(*folders: str) -> list[BlockRun]:
    """What the tests marked `block` in these folders would run, found without running it."""
    with tempfile.NamedTemporaryFile("r", prefix="mtia-") as record:
        done = subprocess.run(
            [sys.executable, "-m", "pytest", "--quiet", "-m", "block", *folders],
            env=os.environ | {_RECORD_VARIABLE: record.name},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise ToolError(f"cannot collect the tests of {', '.join(folders)}:\n{done.stdout}")
        return [BlockRun(**json.loads(line)) for line in record]
