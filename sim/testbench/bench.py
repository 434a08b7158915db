"""The clock of a testbench, and the models that it steps."""

import random
from collections.abc import Callable
from typing import Any

import cocotb
from cocotb.clock import Clock
from cocotb.triggers import ClockCycles, Event, RisingEdge

from rtl.spec.config import SLICE

__all__ = ["Bench", "Driven"]

_RESET_CYCLES = 4


class Bench:
    """Steps every model from one coroutine, which is far cheaper than a coroutine each.

    A model is a function that is called at each rising edge. It reads the values that the design
    had before the edge, and what it drives takes effect after it. Make the models, then
    `await bench.start()`.
    """

    def __init__(self, dut: Any, *, clock_hz: int = SLICE.clock_hz) -> None:
        self.dut = dut
        self.clock_hz = clock_hz
        self.cycle = 0
        self.random = random.Random(random.getrandbits(64))  # cocotb seeds the global generator
        self._models: list[Callable[[], object]] = []
        self._waiters: list[tuple[Callable[[], object], int, Event]] = []

    def each_cycle(self, step: Callable[[], object], *, first: bool = False) -> None:
        """Models are stepped in the order of these calls, unless one asks to be `first`."""
        self._models.insert(0 if first else len(self._models), step)

    def chance(self, probability: float) -> bool:
        return probability > 0 and self.random.random() < probability

    async def start(self) -> None:
        """Starts the clock, resets the design, and starts the models."""
        self.dut.rst.value = 1
        period_ps = 2 * round(1e12 / self.clock_hz / 2)
        Clock(self.dut.clk, period_ps, unit="ps", impl="gpi").start(start_high=False)
        await ClockCycles(self.dut.clk, _RESET_CYCLES)
        self.dut.rst.value = 0
        cocotb.start_soon(self._run())

    async def reset(self, cycles: int = _RESET_CYCLES) -> None:
        """Resets a running design, and forgets the models, as if they were reset with it.

        Make new ones before the next `await`, since the inputs stay as the old ones left them.
        """
        self._models.clear()
        self._waiters.clear()
        self.dut.rst.value = 1
        await self.cycles(cycles)
        self.dut.rst.value = 0

    async def until(self, condition: Callable[[], object], *, timeout: int = 100_000) -> None:
        """Waits until `condition()` is true, for at most `timeout` cycles."""
        if not condition():
            waiter = (condition, self.cycle + timeout, Event())
            self._waiters.append(waiter)
            await waiter[2].wait()
            if self.cycle > waiter[1]:
                raise TimeoutError(f"still waiting after {timeout} cycles")

    async def cycles(self, count: int) -> None:
        end = self.cycle + count
        await self.until(lambda: self.cycle >= end, timeout=count)

    async def _run(self) -> None:
        edge = RisingEdge(self.dut.clk)
        while True:
            await edge
            self.cycle += 1
            for step in self._models:
                step()
            for waiter in [w for w in self._waiters if self.cycle > w[1] or w[0]()]:
                self._waiters.remove(waiter)
                waiter[2].set()


class _Sampled:
    """An output of the design. Reads it without the LogicArray, which is what costs time."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._bits = handle._handle.get_signal_val_binstr

    def get(self) -> int:
        try:
            return int(self._bits(), 2)
        except ValueError:  # cocotb knows what its user wants of an X
            return int(self._handle.value)


class Driven:
    """An input of the design. Skips writes that change nothing, as they are what costs time."""

    def __init__(self, handle: Any, value: int = 0) -> None:
        self._handle = handle
        self.value = handle.value = value

    def set(self, value: int) -> None:
        if value != self.value:
            self.value = self._handle.value = value
