"""Runs outside programs, and tells the user about slow steps."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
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
    process = None
    try:
        with log.open("a") as output:
            process = subprocess.Popen(
                command,
                cwd=log.parent,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        status = process.wait()
    except OSError as error:
        raise ToolError(f"cannot run {program}: {error}") from error
    finally:
        # On Ctrl-C or SIGTERM, the compilers that it has started must stop too.
        if process and process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    if status:
        tail = "\n".join(log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:])
        raise ToolError(f"{program} failed; its whole output is in {log}\n{tail}")
