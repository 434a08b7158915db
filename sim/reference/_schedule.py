"""Chooses which of the steps that may happen next does."""

import heapq
import itertools
import random
from collections.abc import Callable, Hashable
from typing import Any


class Schedule:
    """First come, first served; or, with a seed, after random delays.

    Races hide unless one party is far slower than the rest, so delays span orders of magnitude,
    and each actor has a pace of its own that lasts for the run.
    """

    def __init__(self, seed: int | None) -> None:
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
        heapq.heappush(self._steps, (time, next(self._order), step, subject))

    def run(self) -> None:
        """Take steps until none is left."""
        while self._steps:
            self._now, _, step, subject = heapq.heappop(self._steps)
            step(subject)
