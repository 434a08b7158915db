"""Runs outside programs, and tells the user about slow steps."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from sim.errors import SimulationError

_LOG_LINES_SHOWN = 30


class ToolError(SimulationError):
    """An outside tool is missing or has failed."""


def announce(message: str) -> None:
    print(f"mtia: {message}", file=sys.stderr, flush=True)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_logged(
    command: Sequence[str | Path], *, log: Path, env: Mapping[str, str] | None = None
) -> None:
    """Runs `command` in the folder of `log`, which takes its output."""
    program = Path(command[0]).name
    try:
        with log.open("a") as output:
            result = subprocess.run(
                command,
                cwd=log.parent,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
    except OSError as error:
        raise ToolError(f"cannot run {program}: {error}") from error
    if result.returncode:
        tail = "\n".join(log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:])
        raise ToolError(f"{program} failed; its whole output is in {log}\n{tail}")
