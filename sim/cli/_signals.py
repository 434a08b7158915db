"""Stops a command promptly at Ctrl-C, SIGTERM or a hang-up, and leaves no draft behind."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

_STATUS_BASE = 128  # shells report death by signal N as the status 128 + N
_GRACE_SECONDS = 1

_reports: list[Callable[[], object]] = []


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """A signal raises an exception, so that every `finally` runs, and then the command exits.

    Python handles a signal only between two bytecodes, and it drops an exception that is raised
    in a callback from C. In both cases the process is ended without unwinding.
    """
    numbers = [
        number
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) != signal.SIG_IGN  # as under nohup
    ]
    received: list[int] = []
    unwinding = threading.Event()

    def unwind(number: int, _: object) -> NoReturn:
        received.append(number)
        unwinding.set()
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(_STATUS_BASE + number)

    def on_dropped_exception(details: Any) -> None:
        if received:
            _exit_at_once(received[0])
        report_dropped(details)

    report_dropped, sys.unraisablehook = sys.unraisablehook, on_dropped_exception
    handlers = {number: signal.signal(number, unwind) for number in numbers}
    try:
        with _watchdog(numbers, unwinding):
            yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        sys.unraisablehook = report_dropped
        if received:  # whatever a library has made of the exception on its way here
            _remove_drafts()
            sys.exit(_STATUS_BASE + received[0])


@contextmanager
def reporting_if_stopped(report: Callable[[], object]) -> Iterator[None]:
    """Calls `report` if a signal ends the block, even where the process cannot unwind."""
    _reports.append(report)
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        _report()
        raise
    finally:
        _reports.clear()


def _report() -> None:
    while _reports:
        _reports.pop()()
        sys.stdout.flush()


@contextmanager
def _watchdog(numbers: Container[int], unwinding: threading.Event) -> Iterator[None]:
    """Ends the process if native code keeps Python from handling one of these signals."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)

    def watch() -> None:
        with reader:
            while arrived := reader.recv(1):
                if arrived[0] in numbers and not unwinding.wait(_GRACE_SECONDS):
                    _exit_at_once(arrived[0])

    threading.Thread(target=watch, daemon=True).start()
    before = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        writer.close()


def _exit_at_once(number: int) -> NoReturn:
    try:
        _remove_drafts()
        _report()
    finally:
        os._exit(_STATUS_BASE + number)


def _remove_drafts() -> None:
    # Importing the writer here would be slow, and there are no drafts unless it is in use.
    files = sys.modules.get("hccl_compiler._files")
    if remove := getattr(files, "remove_drafts", None):
        remove()
