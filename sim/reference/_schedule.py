"""Chooses which of the steps that may happen next does."""

import heapq
import itertools
import random
from collections.abc import Callable, Hashable
from typing import Any

_STALL = 1e7  # longer than any other delay


class Schedule:
    """First come, first served; or, with a seed, after random delays.

    Races hide unless one party is far slower than the rest, so delays span orders of magnitude,
    and each actor has a pace of its own that lasts for the run. A share `stalls` of the steps is
    put off for so long that the other ranks go as far as they can without it.
    """

    def __init__(self, seed: int | None, stalls: float = 0.0) -> None:
        self._stalls = stalls
        self._paused = False
        self.shuffled = seed is not None
        self._random = random.Random(seed)
        self._pace: dict[Hashable, float] = {}
        self._steps: list[tuple[float, int, Callable[[Any], None], Any]] = []
        self._order = itertools.count()
        self._now = 0.0

    def later(self, actor: Hashable, step: Callable[[Any], None], subject: Any) -> None:
        """Have `step(subject)` happen at some time."""
        time = self._now
        if self.shuffled:
            if actor not in self._pace:
                self._pace[actor] = 1000 ** self._random.random()
            time += self._pace[actor] * 1000 ** (self._random.random() ** 3)
            if self._stalls and self._random.random() < self._stalls:
                time += _STALL * (1 + self._random.random())
        heapq.heappush(self._steps, (time, next(self._order), step, subject))

    def pause(self) -> None:
        """Have `run` return after the step that is under way."""
        self._paused = True

    def run(self) -> None:
        """Take steps until none is left, or until one pauses."""
        self._paused = False
        while self._steps and not self._paused:
            self._now, _, step, subject = heapq.heappop(self._steps)
            step(subject)
