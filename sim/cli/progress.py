"""Shows how far a long run has come, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import rich.progress
from rich.console import Console

from hccl_compiler._binding import dynamic_operations
from hccl_compiler._printable import printable
from hccl_compiler.program import Program
from hccl_compiler.show import traffic
from hccl_compiler.system import PACKET_OVERHEAD_BYTES
from sim.native.session import Progress
from sim.tools.process import announce

_TERMINAL_SECONDS = 1
_LOG_SECONDS = 15


@contextmanager
def progress_of(program: Program, launches: int = 1) -> Iterator[Progress]:
    """A bar on a terminal, and a line now and then in a log."""

    @cache  # it reads every WQE, and only the RTL ever asks
    def expected_bytes() -> float | None:
        if dynamic_operations(program):
            return None  # only the device knows what it will send
        framing = 1 + PACKET_OVERHEAD_BYTES / program.system.mtu
        return max(sum(traffic(program).by_nic) * framing * launches, 1)

    with _display() as update:

        def show(cycles: int, wire_bytes: int) -> None:
            total = expected_bytes()
            share = min(wire_bytes / total, 1) if total else 0
            sent = f"{share:.0%} of the" if total else f"{wire_bytes:,}"
            update(f"{cycles:,} cycles, {sent} bytes sent", share)

        yield show


@contextmanager
def progress_through(what: str) -> Iterator[Callable[[int, int], None]]:
    """The same, for work that is counted. It takes how much is done, and how much there is."""
    name = printable(what)
    with _display() as update:
        yield lambda done, total: update(f"{done:,} of {total:,} {name}", done / max(total, 1))


@contextmanager
def _display() -> Iterator[Callable[[str, float], None]]:
    """Takes a text and the share that is done. Work that ends quickly shows nothing."""
    terminal = sys.stderr.isatty()
    interval = _TERMINAL_SECONDS if terminal else _LOG_SECONDS
    bar = rich.progress.Progress(
        rich.progress.BarColumn(),
        rich.progress.TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task("", total=1)
    due: float | None = None

    def update(text: str, share: float) -> None:
        nonlocal due
        now = time.monotonic()
        if due is None:  # count from the first report, as a build may come before it
            due = now + interval
        elif now >= due:
            due = now + interval
            if terminal:
                bar.update(task, description=text, completed=share, refresh=True)
                bar.start()
                bar.console.show_cursor()  # or a killed process would leave it hidden
            else:
                announce(text)

    try:
        yield update
    finally:
        if bar.live.is_started:
            bar.stop()
