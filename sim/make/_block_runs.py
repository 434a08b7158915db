"""Finds the blocks' cocotb tests, so that coverage and mutants can run them their own way."""

import io
import warnings
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
from amaranth.hdl import UnusedElaboratable
from amaranth.lib import wiring

from sim.tools.process import ToolError

REPOSITORY = Path(__file__).parents[2]


@dataclass(frozen=True)
class Run:
    """One call of `run_block`."""

    design: wiring.Component
    top: str
    module: str
    tests: str | None
    parameters: Mapping[str, Any]
    plusargs: Sequence[str]


def collect_runs(folder: str) -> list[Run]:
    """What the tests marked `block` in `folder` would run, with the designs not yet exported."""
    warnings.filterwarnings("ignore", category=UnusedElaboratable)  # a caller may use only some
    runs: list[Run] = []

    def note(design: wiring.Component, *settings: Any) -> None:
        runs.append(Run(design, *settings))

    with mock.patch("tests.blocks.start", note), redirect_stdout(io.StringIO()) as log:
        status = pytest.main(["--quiet", "--capture=sys", "-m", "block", str(REPOSITORY / folder)])
    if status:
        raise ToolError(f"cannot collect the tests of {folder}:\n{log.getvalue()}")
    return runs
