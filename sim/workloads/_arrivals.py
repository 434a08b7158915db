"""What a collective takes if its members arrive at different times.

Those that come early do some of the work before the last is there. How much depends on the
algorithm, so a few patterns of arrival are simulated, and any other is given the nearest of them.
"""

from dataclasses import dataclass

import numpy as np

from sim.workloads import _effort
from sim.workloads._packets import Floats
from sim.workloads._profile import Case, Compiled, Profile

_NEAR = 0.004  # of the time that a collective and the compute before it take
_MOST_PATTERNS = 32
_FEWEST_PATTERNS = 4  # that say how much arrivals matter
_EFFORT_FOR_EACH_S = 1


@dataclass
class Budget:
    """What a replay may still spend on simulating patterns, as `_effort` counts."""

    left_s: float


class Arrivals:
    def __init__(self, case: Case, profile: Profile, budget: Budget, compute_us: float) -> None:
        """`compute_us` is the usual time between two collectives."""
        self._case, self._profile, self._budget = case, profile, budget
        self._near_us = _NEAR * (profile.time_us + compute_us)
        self._compiling_s, self._run_s = _effort.of_alone(case.collective, case.system)
        self._most = np.clip(_EFFORT_FOR_EACH_S / self._run_s, _FEWEST_PATTERNS, _MOST_PATTERNS)
        self._compiled: Compiled | None = None
        self._patterns = np.zeros((1, len(profile.ends_us)))
        self._ends = profile.ends_us[None]

    def ends(self, early_us: Floats) -> tuple[Floats, float]:
        """Each member's end, counted from the last arrival, and by how much they may be off."""
        # A member that has had the time of the whole collective has done all that it can.
        pattern = np.minimum(early_us, self._profile.time_us)
        distances = np.abs(self._patterns - pattern).max(axis=1)
        nearest = int(distances.argmin())
        # To move an arrival moves no end by more than that.
        doubt_us = float(distances[nearest])
        if doubt_us > self._near_us and len(self._ends) <= self._most and self._pay():
            self._compiled = self._compiled or Compiled(self._case)
            self._patterns = np.vstack([self._patterns, pattern])
            self._ends = np.vstack([self._ends, self._compiled.run("model", pattern)[1]])
            return self._ends[-1], 0
        if len(self._ends) > _FEWEST_PATTERNS:
            doubt_us = min(doubt_us, float(np.ptp(self._ends.max(axis=1))))
        return self._ends[nearest], doubt_us

    def _pay(self) -> bool:
        """Takes the effort of one more pattern from the budget, if that has so much."""
        effort_s = self._run_s + (0 if self._compiled else self._compiling_s)
        if can_pay := effort_s <= self._budget.left_s:
            self._budget.left_s -= effort_s
        return can_pay
