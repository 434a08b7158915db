"""Lets each rank's host act in its own time, as sim/native/_hosts.py does."""

from collections.abc import Callable, Coroutine
from typing import Any

import cocotb

from sim.testbench.cluster import BenchCluster

_FOREVER = 1 << 62


class _Dismissed(Exception):
    """Ends a host where it waits, and so never in the middle of a register access."""


class Host:
    """The time as one rank's host sees it."""

    def __init__(self, cluster: BenchCluster, rank: int) -> None:
        self.rank = rank
        self.due = cluster.cycle
        """When its latest launch was, or will be."""
        self.dismissed = False
        self._cluster = cluster

    @property
    def cycle(self) -> int:
        return self._cluster.cycle

    async def until(self, cycle: int) -> None:
        self.due = cycle
        await self._wait(lambda: self.cycle >= cycle)

    async def interrupt(self) -> int:
        await self._wait(lambda: self.rank in self._cluster.interrupted)
        return self._cluster.interrupted[self.rank]

    async def _wait(self, condition: Callable[[], bool]) -> None:
        await self._cluster.bench.until(lambda: self.dismissed or condition(), timeout=_FOREVER)
        if self.dismissed:
            raise _Dismissed


async def run_hosts(
    cluster: BenchCluster, job_of: Callable[[Host], Coroutine[Any, Any, bool]], quiet_cycles: int
) -> bool:
    """Runs a job for each rank, and says whether all ended and returned true.

    It gives up once one returns false, or once `quiet_cycles` pass in which no chip writes to its
    memory or runs a task, and no launch is due.
    """
    hosts = [Host(cluster, rank) for rank in range(cluster.ranks)]
    results: list[bool] = []

    async def attend(host: Host) -> None:
        try:
            results.append(await job_of(host))
        except _Dismissed:
            results.append(False)

    def is_over() -> bool:
        quiet = cluster._quiet_cycles(since=max(host.due for host in hosts))
        return len(results) == len(hosts) or not all(results) or quiet > quiet_cycles

    jobs = [cocotb.start_soon(attend(host)) for host in hosts]
    await cluster.bench.until(is_over, timeout=_FOREVER)
    for host in hosts:
        host.dismissed = True
    for job in jobs:
        await job
    return all(results)
