"""Cuts a replay's spans into the bars of a timeline, which the plot and the trace both show."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sim.workloads._replay import Replay
from sim.workloads._workload import Compute, Receive, Send

Activity = Literal["compute", "host", "communication", "waiting"]

ARRIVALS = "incoming sends"
"""The lane of what a rank receives without a place in any of its streams."""


class Bar(NamedTuple):
    activity: Activity
    node: int
    start_us: float
    end_us: float


Lanes = dict[str, list[Bar]]
"""By stream, with those that compute first. The bars of each are in order of time."""


def spans_by_rank(replay: Replay) -> list[NDArray[np.void]]:
    spans = replay.spans[np.argsort(replay.spans["rank"], kind="stable")]
    return np.split(spans, np.searchsorted(spans["rank"], np.arange(1, replay.workload.ranks)))


def lanes_of(replay: Replay, spans: NDArray[np.void]) -> Lanes:
    """Of one rank's spans."""
    lanes, nodes = Lanes(), replay.nodes
    for index, rank, ready_us, start_us, end_us in spans.tolist():
        node = nodes[index]
        if isinstance(node, Compute):
            bars = [Bar("host" if node.unit == "host" else "compute", index, start_us, end_us)]
        else:
            start_us = min(start_us, end_us)  # a member may be done before the last one comes
            bars = [Bar("communication", index, start_us, end_us)]
        arrives = isinstance(node, Send) and rank not in node.ranks
        if not isinstance(node, Compute) and not arrives and start_us > ready_us:
            bars.insert(0, Bar("waiting", index, ready_us, start_us))
        lanes.setdefault(ARRIVALS if arrives else node.stream, []).extend(bars)
    received = {node.send for node in _receives(replay, spans)}
    if ARRIVALS in lanes:  # what has a recv is shown there
        lanes[ARRIVALS] = [bar for bar in lanes[ARRIVALS] if bar.node not in received]

    def place(name: str) -> tuple[bool, bool, str]:
        return name == ARRIVALS, not any(bar.activity == "compute" for bar in lanes[name]), name

    names = sorted(filter(lanes.get, lanes), key=place)
    return {name: sorted(lanes[name], key=lambda bar: bar[2:]) for name in names}


def critical_lane(replay: Replay) -> list[Bar]:
    return [Bar(part.kind, part.node, part.start_us, part.end_us) for part in replay.critical_path]


def _receives(replay: Replay, spans: NDArray[np.void]) -> Iterator[Receive]:
    nodes = (replay.nodes[index] for index in spans["node"].tolist())
    return (node for node in nodes if isinstance(node, Receive))
