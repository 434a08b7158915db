"""The two ways to spread points over workers. Each yields (index, row) as points finish."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Mapping
from contextlib import suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from typing import Any

from hccl_compiler.errors import HcclError
from sim.errors import SimulationError
from sim.sweep._point import AnyPoint, Row, measure

Finished = Generator[tuple[int, Row], None, None]

_CONNECT_SECONDS = 10
_DIED = {"error": "its process died, as when the machine runs out of memory"}


def in_processes(points: Mapping[int, AnyPoint], jobs: int) -> Finished:
    """No pool is used, as it could neither outlive a worker's death nor end a busy worker."""
    waiting = sorted(points, reverse=True)
    workers: list[_Worker] = []
    busy: dict[Any, tuple[int, _Worker]] = {}  # by the worker's pipe
    idle: list[_Worker] = []
    try:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                if not idle or not idle[-1].is_alive():
                    workers.append(_Worker())
                    idle.append(workers[-1])
                worker, index = idle.pop(), waiting.pop()
                worker.give(points[index])
                busy[worker.pipe] = index, worker
            for pipe in wait(list(busy)):
                index, worker = busy.pop(pipe)
                if (row := worker.take()) is None:
                    workers.remove(worker)
                    worker.end()
                else:
                    idle.append(worker)
                yield index, row or _DIED
    finally:
        for worker in workers:
            worker.end()


class _Worker:
    """A process that measures one point at a time."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self._process = context.Process(target=_work, args=(far_end,))
        # Ctrl-C goes to the whole process group, but only the sweep may act on it. A process
        # inherits blocked signals, so this holds from its first instruction.
        resource_tracker.ensure_running()  # first, as starting it unblocks signals
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            self._process.start()
        finally:
            far_end.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def give(self, point: AnyPoint) -> None:
        with suppress(OSError):  # it has died, which `take` will find
            self.pipe.send(point)

    def take(self) -> Row | None:
        """The result of its point, or None if it has died."""
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            return None

    def end(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()


def _work(pipe: Connection) -> None:
    def leave_with_sweep() -> None:
        """A sweep that is killed cannot end its workers."""
        if sweep := multiprocessing.parent_process():
            sweep.join()
            os._exit(1)

    threading.Thread(target=leave_with_sweep, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while True:
            pipe.send(measure(pipe.recv()))


def on_dask(points: Mapping[int, AnyPoint], scheduler: str) -> Finished:
    try:
        from distributed import Client, KilledWorker, as_completed
    except ImportError:
        raise HcclError("--scheduler needs Dask: pip install 'open-mtia[dask]'") from None
    try:
        client = Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise HcclError(f"cannot reach a Dask scheduler at {scheduler}: {error}") from None
    try:
        if not client.nthreads():
            logging.getLogger(__name__).warning("waiting for a worker to join %s", scheduler)
        futures: Any = client.map(measure, list(points.values()), pure=False)
        indices = dict(zip(futures, points, strict=True))
        for future in as_completed(futures, loop=client.loop):
            if future.status in ("cancelled", "lost"):
                raise SimulationError(
                    f"the Dask scheduler at {scheduler} dropped the sweep; run it again to resume"
                )
            try:
                row = future.result()
            except KilledWorker:
                row = _DIED
            except Exception as error:  # such as a worker without this package
                row = {"error": f"{type(error).__name__}: {error}"}
            yield indices[future], row
    finally:
        client.close()
