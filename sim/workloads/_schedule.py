"""When each node of a workload ran on each rank. Every engine answers in this form."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

SPAN_DTYPE = np.dtype(
    [
        ("node", "<i4"),  # an index into `Workload.nodes`
        ("rank", "<i4"),
        ("ready_us", "<f8"),  # its stream had reached it, and its dependencies had ended
        ("start_us", "<f8"),  # the grid took it, or the last member of its group arrived
        ("end_us", "<f8"),
    ]
)
"""Sorted by node and then rank. A `Send` has rows for its receivers too."""

Method = Literal["alone", "whole", "flows"]
"""How a workload was timed: each step alone, the whole graph as one program, or as flows."""


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What an engine found out about a collective, apart from its time."""

    algorithm: str
    bottleneck: str | None = None
    wrong: int | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Schedule:
    spans: NDArray[np.void]
    method: Method
    outcomes: Mapping[int, Outcome] = field(default_factory=dict[int, Outcome])
    """By the number of the meeting, as `Parts` counts them."""
    wrong: int | None = None
    notes: tuple[str, ...] = ()
    """What had to be assumed."""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Stretch:
    """A part of the critical path. It starts where the one before it ends."""

    node: int
    """An index into `Replay.nodes`."""
    name: str
    kind: Literal["compute", "communication", "host"]
    rank: int
    start_us: float
    end_us: float

    @property
    def time_us(self) -> float:
        return self.end_us - self.start_us
