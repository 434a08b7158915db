"""What the driver needs of one board, however the host reaches it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol, Self

from rtl.spec.registers import WORD_BYTES, Register, RegisterWrite
from sim.errors import SimulationError


class BoardError(SimulationError):
    """A board did not answer, was reset, or has a part that does not work."""


class Clock(Protocol):
    """The module `time`, or the clock of a simulation. Times are in seconds."""

    def monotonic(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


class Board(ABC):
    """A chip and its memory. Use it in a `with` block.

    For a new kind of link, implement the four abstract methods. The others that do nothing here
    are for a board whose host must look after its DRAM and its Ethernet.
    """

    def __init__(self, name: str, clock: Clock = time) -> None:
        self.name, self.clock = name, clock

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def read_words(self, addresses: Sequence[int]) -> list[int]:
        """Reads the chip's registers, after every write that has been posted."""

    @abstractmethod
    def post(self, writes: Sequence[RegisterWrite]) -> None:
        """Starts to write the chip's registers, in order. It need not wait for them."""

    @abstractmethod
    def store_aligned(self, address: int, data: bytes) -> None:
        """Writes whole words of device memory, and returns when the chip can see them."""

    @abstractmethod
    def load_aligned(self, address: int, length: int) -> bytes: ...

    def flush(self) -> None:  # noqa: B027
        """Waits for the posted writes. Raises `BusError` if one is known to have been refused."""

    def close(self) -> None:  # noqa: B027
        """Gives up the link, and leaves the board as it is."""

    def start_memory(self, *, afresh: bool = False) -> str | None:
        """Makes the memory work, if it does not yet or `afresh`. Says what that found."""
        return None

    def memory_bytes(self) -> int | None:
        """The size of device memory, which starts at 0, if the board tells it."""
        return None

    def ethernet_fault(self, *, patient: bool = False) -> str | None:
        """What is known to be wrong with the link. If `patient`, first waits for it to come up."""
        return None

    def read_counters(self) -> dict[str, int]:
        """Counters of 32 bits that the board keeps outside the chip."""
        return {}

    def read(self, base: int, *registers: Register) -> list[int]:
        """Registers of the block at `base`, in one exchange with the board."""
        words = iter(self.read_words([base + at for each in registers for at in each.addresses]))
        return [
            sum(next(words) << 32 * index for index in range(len(register.addresses)))
            for register in registers
        ]

    def write(self, writes: Sequence[RegisterWrite]) -> None:
        self.post(writes)
        self.flush()

    def store(self, address: int, data: bytes) -> None:
        """Writes device memory, at any alignment."""
        if not data:
            return
        end = address + len(data)
        before, after = address % WORD_BYTES, -end % WORD_BYTES
        head, tail = self.load(address - before, before), self.load(end, after)
        self.store_aligned(address - before, head + data + tail)

    def load(self, address: int, length: int) -> bytes:
        if not length:
            return b""
        before, after = address % WORD_BYTES, -(address + length) % WORD_BYTES
        return self.load_aligned(address - before, before + length + after)[before:][:length]
