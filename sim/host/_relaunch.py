"""Launches a loaded program again and again, each rank in its own time."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from sim.host.driver import Driver
from sim.reference._ledger import Ledger


class Host(Protocol):
    """The time as one rank's host sees it."""

    @property
    def rank(self) -> int: ...

    @property
    def cycle(self) -> int: ...

    async def until(self, cycle: int) -> None:
        """Waits for the cycle in which a launch is due."""
        ...

    async def interrupt(self) -> int:
        """Waits for the chip's interrupt, and gives the cycle in which it rose."""
        ...


class Relaunch:
    """`delays` is by launch and rank. `ledger` gives the inputs and takes the outputs.

    `starts` and `interrupts` get a cycle for each launch and rank, counted from `origin`.
    """

    def __init__(self, driver: Driver, delays: NDArray[np.int64], ledger: Ledger) -> None:
        self.origin = driver.cluster.cycle
        self.starts, self.interrupts = np.zeros_like(delays), np.zeros_like(delays)
        self._driver, self._delays, self._ledger = driver, delays, ledger

    async def serve(self, host: Host) -> bool:
        """One host's work. If a launch fails, gives false and leaves it for `Driver._give_up`."""
        driver, rank, ended = self._driver, host.rank, self.origin
        for launch in range(len(self._delays)):
            inputs = self._ledger.inputs_of(launch)
            await host.until(ended + int(self._delays[launch, rank]))
            self.starts[launch, rank] = host.cycle - self.origin
            await driver._start_rank(rank, inputs)

            ended = await host.interrupt()
            self.interrupts[launch, rank] = ended - self.origin
            outputs = driver._memory.outputs_of(rank)
            if not await driver._end_rank(rank, inputs):
                return False
            self._ledger.add(launch, outputs)
        return True
