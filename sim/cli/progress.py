"""Shows how far a long run has come, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hccl_compiler.program import Program
from hccl_compiler.show import traffic
from rtl.spec.wire import PACKET_OVERHEAD_BYTES
from sim.native.session import Progress

_TERMINAL_SECONDS = 1
_LOG_SECONDS = 15


@contextmanager
def progress_of(program: Program) -> Iterator[Progress]:
    """One line that rewrites itself on a terminal, and a line now and then in a log."""
    terminal = sys.stderr.isatty()
    interval = _TERMINAL_SECONDS if terminal else _LOG_SECONDS
    framing = 1 + PACKET_OVERHEAD_BYTES / program.system.chip.nic.mtu
    total = max(sum(traffic(program).by_nic) * framing, 1)
    due: float | None = None

    def show(cycles: int, wire_bytes: int) -> None:
        nonlocal due
        now = time.monotonic()
        if due is not None and now >= due:
            line = f"mtia: {cycles:,} cycles, {min(wire_bytes / total, 1):.0%} of the bytes sent"
            print(line, end="\r" if terminal else "\n", file=sys.stderr, flush=True)
        if due is None or now >= due:
            due = now + interval

    try:
        yield show
    finally:
        if terminal:
            print("\x1b[K", end="", file=sys.stderr, flush=True)


@contextmanager
def progress_through(what: str) -> Iterator[Callable[[int, int], None]]:
    """The same, for work that is counted. It takes how much is done, and how much there is."""
    terminal = sys.stderr.isatty()
    interval = _TERMINAL_SECONDS if terminal else _LOG_SECONDS
    due = time.monotonic() + interval

    def show(done: int, total: int) -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + interval
            line = f"mtia: {done:,} of {total:,} {what}"
            print(line, end="\r" if terminal else "\n", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if terminal:
            print("\x1b[K", end="", file=sys.stderr, flush=True)
