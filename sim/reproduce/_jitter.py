"""How the iteration's ratio to H100 moves when ranks must wait for each other."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from hccl_compiler.system import MTIA300
from sim.baseline.system import H100
from sim.reproduce._report import Row, Settings
from sim.results.plots import _axes
from sim.timing import AnySystem
from sim.workloads import Replay, Workload, load_workload, replay
from sim.workloads._workload import Communication

_JITTERS = (0, 0.05, 0.1, 0.2, 0.35, 0.5)
_PUBLISHED = 3.9
_NOTE = (
    "These rows run the iteration with its compute, in an order that we assume. Each time is what "
    "the mean rank spends in collectives, waiting included, as a profiler would add it up. Jitter "
    "makes both systems wait, which pulls the ratio towards 1. The jitter of the published run is "
    "not known, and none is fitted."
)


class _Times(NamedTuple):
    """Means over the seeds."""

    collectives_ms: float
    iteration_ms: float
    warnings: tuple[str, ...]


def jitter(settings: Settings) -> Iterator[Row]:
    workload = load_workload("dlrm-iteration")
    ratios: list[tuple[float, float]] = []
    for share in _JITTERS:
        ours, theirs = (_times(workload, each, share, settings.seeds) for each in (MTIA300, H100))
        ratio = theirs.collectives_ms / ours.collectives_ms
        ratios.append((ratio, theirs.iteration_ms / ours.iteration_ms))
        yield Row(
            result=f"ratio with jitter of {share:.0%} "
            f"({theirs.collectives_ms:.1f} to {ours.collectives_ms:.1f} ms)",
            published=f"{_PUBLISHED} times",
            ours=ratio,
            unit="times",
            note=_NOTE,
            warnings=tuple(dict.fromkeys(ours.warnings + theirs.warnings)),
        )
    if settings.plots:
        _plot(settings.plots / "jitter.png", ratios)


def _times(workload: Workload, system: AnySystem, share: float, seeds: int) -> _Times:
    done = [  # as flows, each collective is simulated once for all these replays
        replay(workload, system, jitter=share, seed=1 + seed, method="flows")
        for seed in range(seeds if share else 1)
    ]
    return _Times(
        collectives_ms=fmean(map(_in_collectives_us, done)) / 1e3,
        iteration_ms=fmean(each.total_us for each in done) / 1e3,
        warnings=tuple(dict.fromkeys(warning for each in done for warning in each.warnings)),
    )


def _in_collectives_us(done: Replay) -> float:
    """The sum over all collectives of the mean rank's time from its own arrival to the end."""
    communicates = np.array([isinstance(node, Communication) for node in done.nodes])
    spans = done.spans[communicates[done.spans["node"]]]
    return float((spans["end_us"] - spans["ready_us"]).sum()) / done.workload.ranks


def _plot(path: Path, ratios: Sequence[tuple[float, float]]) -> None:
    title = "The recommendation model on 40 ranks, as its compute varies"
    names = ("time in collectives, with waiting", "time of the whole iteration")
    with _axes(path, title, height=4.5) as (axes, legend):
        for name, points, marker in zip(names, zip(*ratios, strict=True), "os", strict=True):
            (line,) = axes.plot([100 * each for each in _JITTERS], points, marker=marker)
            legend.append((line, name))
        published = axes.axhline(_PUBLISHED, color="0.3", linestyle="--", linewidth=1)
        legend.append((published, f"published for collectives, {_PUBLISHED}"))
        axes.set(xlabel="jitter of each task (%)", ylabel="time on h100 / time on mtia300")
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
