"""The driver's view of a chip's registers.

Set-up is plain data, a list of `RegisterWrite`s, so that it can be replayed by any host. Only
reading needs a live bus.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from rtl.spec.registers import Register, RegisterWrite
from sim.errors import SimulationError


class BusError(SimulationError):
    """The chip refused a register access."""


class Bus(Protocol):
    """32-bit register accesses, one at a time."""

    async def read(self, address: int) -> int: ...

    async def write(self, address: int, word: int) -> None: ...


@dataclass(frozen=True)
class Block:
    """The registers of the block at `base`: zero for a block that is simulated alone."""

    bus: Bus
    base: int = 0

    async def read(self, register: Register) -> int:
        value = 0
        for index, offset in enumerate(register.addresses):
            value |= await self.bus.read(self.base + offset) << 32 * index
        return value

    async def apply(self, writes: Iterable[RegisterWrite]) -> None:
        for offset, word in writes:
            await self.bus.write(self.base + offset, word)
