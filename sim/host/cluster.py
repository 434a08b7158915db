"""What the driver needs of a harness."""

from collections.abc import Collection, Coroutine, Iterable
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.system import System
from sim.host.bus import Bus

T = TypeVar("T")
Bytes = bytes | NDArray[np.uint8]


class Cluster(Protocol):
    """Chips on a network, each with its memory and its host's register bus."""

    system: System
    ranks: int

    @property
    def cycle(self) -> int: ...

    def bus(self, rank: int) -> Bus: ...

    def store(self, rank: int, address: int, data: Bytes) -> None:
        """Writes device memory directly, in no simulated time."""
        ...

    def load(self, rank: int, address: int, length: int) -> NDArray[np.uint8]: ...

    async def together(self, jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
        """Runs jobs side by side, at most one on each rank's bus."""
        ...

    async def idle(self, cycles: int) -> None:
        """Lets the chips run."""
        ...

    async def interrupts(self, ranks: Collection[int], quiet_cycles: int) -> dict[int, int]:
        """Waits until one of `ranks` interrupts, and gives the cycle in which each such rank did.

        Gives nothing if `quiet_cycles` pass in which no chip writes to its memory or runs a task.
        """
        ...
