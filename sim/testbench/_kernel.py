"""A kernel's load on a cocotb memory, with the behaviour of sim/native/src/grid.h."""

from collections.abc import Sequence
from dataclasses import dataclass

from hccl_compiler.grid import PES
from sim.host._tasks import Load
from sim.testbench.memory import Tier

_CHIP = PES
"""The turn of the chip's own ports, which comes after that of the last processing element."""


@dataclass
class _Element:
    """A processing element. It has two buffers, so it moves a tile while it computes on another."""

    beats: int = 0
    steps: int = 0
    free_at: float = 0
    computed_at: float = 0


class RunningKernel:
    """The processing elements and the chip take turns at the bandwidth of `tiers`, SRAM and HBM."""

    def __init__(self, load: Load, tiers: Sequence[Tier]) -> None:
        self._load = load
        self._draws = [
            (budget, size)
            for tier, read, written in zip(tiers, load.read, load.written, strict=True)
            for budget, size in ((tier.reads, read), (tier.writes, written))
            if size
        ]
        self._elements = [_Element() for _ in range(PES)]
        self._moving = PES if load.steps else 0
        self._first = 0  # whose turn it is
        self._passed = False  # whether the last cycle's turns got as far as the chip

    def has_ended(self, cycle: int) -> bool:
        return not self._moving and all(cycle >= each.computed_at for each in self._elements)

    def move(self, cycle: int) -> None:
        """To be called before the chip's ports are served in `cycle`.

        It first serves the elements whose turn in the cycle before came after the chip's.
        """
        if self._passed:
            refused = any(budget._refused_at == cycle - 1 for budget, _ in self._draws)
            if refused and self._first != _CHIP:
                self._first = _CHIP
            else:
                self._serve(cycle - 1, range(self._first))
        self._passed = self._serve(cycle, range(self._first, PES))
        if self._passed and self._is_spent(cycle):
            self._first, self._passed = _CHIP, False

    def _is_spent(self, cycle: int) -> bool:
        return any(budget._is_spent(cycle) for budget, _ in self._draws)

    def _serve(self, cycle: int, indices: range) -> bool:
        """False if an element went without bandwidth. It is then the first in the next cycle."""
        load = self._load
        for index in indices:
            element = self._elements[index]
            if element.steps == load.steps or cycle < element.free_at:
                continue
            if self._is_spent(cycle):
                self._first = index
                return False
            for budget, size in self._draws:
                budget._spend(cycle, size)
            element.beats += 1
            if element.beats == load.beats:
                # The next tile goes where the one before this lies, so that must have been used.
                element.free_at = element.computed_at
                loaded = cycle + 1 + load.latency
                element.computed_at = max(loaded, element.computed_at) + load.compute_cycles
                element.beats, element.steps = 0, element.steps + 1
                self._moving -= element.steps == load.steps
        return True
