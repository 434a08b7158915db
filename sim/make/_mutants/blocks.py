"""The builds that are mutated, and the tests that run on them."""

import io
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
from amaranth.hdl import UnusedElaboratable
from amaranth.lib import wiring

from rtl.export.ports import standard_ports
from sim.tools.process import ToolError

REPOSITORY = Path(__file__).parents[3]


@dataclass(frozen=True)
class Run:
    """One call of `run_block`."""

    design: wiring.Component
    top: str
    module: str
    tests: str | None
    parameters: Mapping[str, Any]
    plusargs: Sequence[str]


@dataclass(frozen=True)
class Build:
    top: str
    parameters: Mapping[str, Any] = field(default_factory=dict)
    """Those that tell its runs from the runs of other configurations."""
    scope: str = ""
    """The path from `top` to the logic under test, if there is other logic around that."""
    place: str = ""
    """The path from the block to that logic, if it is only a part of the block."""

    def select(self, runs: Sequence[Run]) -> list[Run]:
        """If the runs of this configuration differ in their ports, those of the commonest kind."""
        ours = [
            run
            for run in runs
            if run.top == self.top and self.parameters.items() <= run.parameters.items()
        ]
        if not ours:
            raise ToolError(f"no test runs on {self.top} with {dict(self.parameters)}")
        ((commonest, _),) = Counter(_ports(run.design) for run in ours).most_common(1)
        return [run for run in ours if _ports(run.design) == commonest]


BLOCKS = {
    "control": [Build("control")],
    "nmc": [Build("nmc", {"width": 8}), Build("nmc", {"width": 16})],
    "engine": [
        Build("engine", {"config": "fpga"}, scope="engine.sequencer"),
        Build("engine", {"config": "slice"}, scope="engine.sequencer"),
        Build("processor", place="processor"),
    ],
    "nic": [Build("nic", {"build": "fpga"})],
}
"""A block's mutants are drawn from its first build, and put in each build that has their logic.

The others have what the first is too small to use, such as deeper queues and a second NIC.
"""


def collect_runs(folder: Path) -> list[Run]:
    """What the tests marked `block` in `folder` would run, with the designs not yet exported."""
    warnings.filterwarnings("ignore", category=UnusedElaboratable)  # those of the other builds
    runs: list[Run] = []

    def note(design: wiring.Component, *settings: Any) -> None:
        runs.append(Run(design, *settings))

    with mock.patch("tests.blocks.start", note), redirect_stdout(io.StringIO()) as log:
        status = pytest.main(["--quiet", "--capture=sys", "-m", "block", str(folder)])
    if status:
        raise ToolError(f"cannot collect the tests of {folder}:\n{log.getvalue()}")
    return runs


def _ports(design: wiring.Component) -> tuple[tuple[str, int], ...]:
    return tuple((p.name, 1 if p.value is None else len(p.value)) for p in standard_ports(design))
