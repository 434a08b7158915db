"""The schedule of a workload with no graph: a step starts once all its members are free."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sim.workloads._parts import NONE
from sim.workloads._schedule import SPAN_DTYPE, Stretch
from sim.workloads._workload import Step


class Turns:
    """Takes the steps one by one. They may be many, so it keeps no row for each member."""

    def __init__(self, ranks: int) -> None:
        self._free_at, self._last_step = np.zeros(ranks), np.full(ranks, NONE)
        self._taken: list[tuple[Step, int, int, float, float]] = []
        """Each step, its last member to arrive, that one's step before, its start and its end."""
        self.waiting_us = 0.0

    @property
    def total_us(self) -> float:
        return float(self._free_at.max(initial=0))

    @property
    def idle_us(self) -> float:
        """A rank goes from each of its steps to the next, so it is idle only after its last."""
        return self.total_us - float(self._free_at.mean()) if self._taken else 0.0

    def take(self, step: Step, time_us: float) -> float:
        """Gives its start."""
        group = list(step.collective.group)
        arrivals = self._free_at[group]
        last, start_us = group[arrivals.argmax()], float(arrivals.max())
        self.waiting_us += float((start_us - arrivals).sum()) / len(self._free_at)
        self._taken.append((step, last, int(self._last_step[last]), start_us, start_us + time_us))
        self._free_at[group], self._last_step[group] = start_us + time_us, len(self._taken) - 1
        return start_us

    def critical_path(self) -> tuple[Stretch, ...]:
        path: list[Stretch] = []
        index = int(self._last_step[self._free_at.argmax()]) if self._taken else NONE
        while index != NONE:
            step, rank, before, start_us, end_us = self._taken[index]
            path.append(
                Stretch(
                    node=index,
                    name=step.name,
                    kind="communication",
                    rank=rank,
                    start_us=start_us,
                    end_us=end_us,
                )
            )
            index = before
        return tuple(reversed(path))

    def spans(self) -> NDArray[np.void]:
        free_at, rows = np.zeros_like(self._free_at), [np.zeros(0, SPAN_DTYPE)]
        for index, (step, _, _, start_us, end_us) in enumerate(self._taken):
            group: Sequence[int] = sorted(step.collective.group)
            its = np.zeros(len(group), SPAN_DTYPE)
            its["node"], its["rank"], its["ready_us"] = index, group, free_at[group]
            its["start_us"], its["end_us"], free_at[group] = start_us, end_us, end_us
            rows.append(its)
        return np.concatenate(rows)
