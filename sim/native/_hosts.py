"""Lets each rank's host act at its own chip's exact cycle, and not at the cluster's next poll.

Within a span of the harness no chip hears from another. So one chip can stop in the middle of a
span while its host acts, and then catch up with the rest.
"""

import types
from collections.abc import Callable, Coroutine, Generator
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from sim.native.cluster import NativeCluster

_NEVER = (1 << 64) - 1


class _Wake(NamedTuple):
    """When a host goes on. In any case it first waits for its register accesses to end."""

    cycle: int = 0
    on_interrupt: bool = False


class Host:
    """The time as one rank's host sees it."""

    def __init__(self, cluster: NativeCluster, rank: int) -> None:
        self.rank = rank
        self.cycle = cluster.cycle
        self._cluster = cluster

    async def until(self, cycle: int) -> None:
        """Waits for the cycle in which a launch is due."""
        await _sleep(_Wake(cycle))
        self._cluster.take_probe_events(self.rank)  # a trace keeps only the last launch

    async def interrupt(self) -> int:
        """Waits for the chip's interrupt, and gives the cycle in which it rose."""
        await _sleep(_Wake(_NEVER, on_interrupt=True))
        return self._cluster._status[self.rank].interrupted_at


def run_hosts(
    cluster: NativeCluster, job_of: Callable[[Host], Coroutine[Any, Any, bool]], quiet_cycles: int
) -> bool:
    """Runs a job for each rank, and says whether all ended and returned true.

    It gives up once one returns false, or once `quiet_cycles` pass in which no chip writes to its
    memory or runs a task, and every host that is left waits for an interrupt.
    """
    with ExitStack() as stack:
        hosts = [Host(cluster, rank) for rank in range(cluster.ranks)]
        jobs = {host.rank: stack.enter_context(closing(job_of(host))) for host in hosts}
        stack.callback(_unattend, cluster)
        woken, last_due = dict.fromkeys(jobs, cluster.cycle), cluster.cycle
        while True:
            for rank, cycle in woken.items():
                hosts[rank].cycle = cycle
                try:
                    wake = jobs[rank].send(None) or _Wake()  # a register read yields nothing
                except StopIteration as ended:
                    if not ended.value:
                        return False
                    del jobs[rank]
                    wake = _Wake(_NEVER)
                cluster._call("wake_host", rank, *wake)
                last_due = max(last_due, cycle, 0 if wake.cycle == _NEVER else wake.cycle)
            if not jobs:
                return True
            woken = cluster._advance_to_hosts()
            if not woken and cluster._quiet_cycles(since=last_due) > quiet_cycles:
                return False


def _unattend(cluster: NativeCluster) -> None:
    """Chips that have stopped in a span catch up when the cluster next runs."""
    for rank in range(cluster.ranks):
        cluster._call("wake_host", rank, _NEVER, False)


@types.coroutine
def _sleep(wake: _Wake) -> Generator[_Wake, None, None]:
    yield wake
