"""What the reports of a replay share: the names of its systems, and rows of times."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from sim.workloads._iteration import RECORDED
from sim.workloads._replay import Replay

Runs = Sequence[Sequence[Replay]]
"""For each seed, a replay on each system. One that was interrupted lacks its last `ops`."""

Times = Sequence[float | None]
"""One for each system, or None where it is not known."""

_LONGEST_NAME = 100


def label(replay: Replay) -> str:
    if replay.engine == RECORDED:  # no time is then the system's
        return "the recorded system"
    racks = f" in racks of {replay.rack_size}" if replay.workload.ranks > replay.rack_size else ""
    return f"{replay.system.name}{racks}"


def short_labels(replays: Sequence[Replay]) -> list[str]:
    names = [RECORDED if each.engine == RECORDED else each.system.name for each in replays]
    return [
        name if names.count(name) == 1 else label(each)
        for name, each in zip(names, replays, strict=True)
    ]


def time_titles(replays: Sequence[Replay]) -> list[str]:
    """The titles of the columns that `figures` fills."""
    return [*(f"{name} (us)" for name in short_labels(replays)), *["ratio"] * (len(replays) - 1)]


def shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}..."


def total(replay: Replay) -> float | None:
    return replay.total_us if replay.is_complete else None


def ratio(time: float | None, first: float | None) -> float | None:
    return time / first if first and time is not None else None


def figures(times: Times) -> list[str]:
    """The times, and then the ratio of each later one to the first."""
    return _formatted(_with_ratios(times), len(times))


def spread_of_totals(runs: Runs) -> Iterator[tuple[str, list[str]]]:
    """The least, mean and greatest figures over the seeds, if there are several."""
    if len(runs) > 1:
        by_seed = (_with_ratios(list(map(total, run))) for run in runs)
        columns = [[x for x in column if x is not None] for column in zip(*by_seed, strict=True)]
        for name, pick in (("least", min), ("mean", fmean), ("greatest", max)):
            picked = [pick(column) if column else None for column in columns]
            yield name, _formatted(picked, len(runs[0]))


def _with_ratios(times: Times) -> Times:
    return [*times, *(ratio(time, times[0]) for time in times[1:])]


def _formatted(values: Times, systems: int) -> list[str]:
    return [
        "-" if value is None else f"{value:,.{1 if index < systems else 2}f}"
        for index, value in enumerate(values)
    ]
