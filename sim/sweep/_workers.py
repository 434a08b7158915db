"""The two ways to spread points over workers. Each yields (index, row) as points finish."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from hccl_compiler.errors import HcclError
from sim.errors import SimulationError
from sim.sweep._point import Point, Row, measure

Finished = Generator[tuple[int, Row], None, None]

_CONNECT_SECONDS = 10
_DIED = {"error": "its process died, as when the machine runs out of memory"}


def in_processes(points: Mapping[int, Point], jobs: int) -> Finished:
    """Each process is a pool of its own, as a death would break a shared pool for every point."""
    context = multiprocessing.get_context("spawn")
    watched, held = context.Pipe(duplex=False)
    waiting = sorted(points, reverse=True)
    idle: list[ProcessPoolExecutor] = []
    running: dict[Future[Row], tuple[int, ProcessPoolExecutor]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                pool = idle.pop() if idle else ProcessPoolExecutor(1, context, _enlist, (watched,))
                with suppress(BrokenProcessPool):  # it died while idle, so the point waits on
                    future = pool.submit(measure, points[waiting[-1]])
                    running[future] = waiting.pop(), pool
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                index, pool = running.pop(future)
                if future.exception():
                    pool.shutdown()
                    yield index, _DIED
                else:
                    idle.append(pool)
                    yield index, future.result()
    finally:
        for pool in idle:
            pool.shutdown()
        held.close()
        for _, pool in running.values():
            pool.shutdown()
        watched.close()


def _enlist(watched: Connection) -> None:
    """Makes a worker end when the sweep closes the pipe, as it does even if it is killed."""

    def leave_with_sweep() -> None:
        watched.poll(None)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=leave_with_sweep, daemon=True).start()


def on_dask(points: Mapping[int, Point], scheduler: str) -> Finished:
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
