"""Replays of one workload side by side, for people and as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import zip_longest
from statistics import fmean
from typing import Any

from hccl_compiler._printable import printable
from hccl_compiler._tabulate import render_table
from hccl_compiler.system import MTIA300
from sim.baseline.system import H100
from sim.inputs.sizes import size_of
from sim.results._warnings import warning_lines
from sim.workloads._replay import Replay
from sim.workloads._workload import sentence

DLRM_PUBLISHED_US = {MTIA300.name: 58_300, H100.name: 225_700}
"""Sums of the bars of the figure that dlrm.csv cites. They are shown, and never used."""
_DLRM_PUBLISHED_RANKS = 40
_LONGEST_NAME = 100

Runs = Sequence[Sequence[Replay]]
"""For each seed, a replay on each system. One that was interrupted lacks its last `ops`."""

_Times = Sequence[float | None]


def label(replay: Replay) -> str:
    racks = f" in racks of {replay.rack_size}" if replay.workload.ranks > replay.rack_size else ""
    return f"{replay.system.name}{racks}"


def as_json(runs: Runs) -> dict[str, Any]:
    """The first system and seed, with the other systems under `compared`."""
    workload = runs[0][0].workload
    first, *others = (
        seeds[0].as_json()
        | {"total_us": _total(seeds[0]), "total_us_by_seed": list(map(_total, seeds))}
        for seeds in zip(*runs, strict=True)
    )
    return {
        "workload": workload.name,
        **first,
        "compared": [
            other | {"ratio": _ratio(other["total_us"], first["total_us"])} for other in others
        ],
        "skipped": [asdict(each) for each in workload.skipped],
        "notes": list(workload.notes),
        "warnings": _warnings(runs),
    }


def as_text(runs: Runs) -> str:
    replays, workload = runs[0], runs[0][0].workload
    systems = " and ".join(f"{label(each)} ({each.engine})" for each in replays)
    title = printable(f"{workload.name} on {workload.ranks} ranks of {systems}")
    header = _header(replays)
    rows = [*_step_rows(replays), *_total_rows(runs)]
    table = render_table(header, rows, right=range(2, len(header)))
    return "\n".join([title, "", table, "", *map(printable, _remarks(runs))]).rstrip()


def _header(replays: Sequence[Replay]) -> list[str]:
    names = [each.system.name for each in replays]
    times = [
        f"{name if names.count(name) == 1 else label(each)} (us)"
        for name, each in zip(names, replays, strict=True)
    ]
    return ["name", "collective", "ranks", "bytes", *times, *["ratio"] * (len(replays) - 1)]


def _step_rows(replays: Sequence[Replay]) -> Iterator[list[str]]:
    for ops in zip_longest(*(each.ops for each in replays)):
        step = next(op.step for op in ops if op)
        collective, repeat = step.collective, f" x {step.repeat}" if step.repeat > 1 else ""
        name = step.name if len(step.name) <= _LONGEST_NAME else f"{step.name[:_LONGEST_NAME]}..."
        lead = [name + repeat, collective.kind.value, str(collective.members)]
        times = [op.time_us if op else None for op in ops]
        yield [*lead, f"{size_of(collective):,}", *_figures(times)]


def _total_rows(runs: Runs) -> Iterator[list[str]]:
    replays = runs[0]
    yield ["total", "", "", "", *_figures(list(map(_total, replays)))]
    if len(runs) > 1:
        by_seed = (_with_ratios(list(map(_total, run))) for run in runs)
        columns = [[x for x in column if x is not None] for column in zip(*by_seed, strict=True)]
        for name, pick in (("least", min), ("mean", fmean), ("greatest", max)):
            picked = [pick(column) if column else None for column in columns]
            yield [name, f"of {len(runs)} seeds", "", "", *_formatted(picked, len(replays))]
    if published := _published(replays):
        yield ["published", "", "", "", *_figures(published)]


def _remarks(runs: Runs) -> Iterator[str]:
    workload = runs[0][0].workload
    warned = set(workload.warnings)
    yield from (f"note: {note}" for note in workload.notes if sentence(note) not in warned)
    if _published(runs[0]):
        yield "note: the published times come from a training run, so they probably include waiting"
    yield from (f"skipped {each.count} x {each.name}: {each.reason}" for each in workload.skipped)
    yield from warning_lines(_warnings(runs))
    yield from (f"WRONG in {each.wrong:,} elements" for run in runs for each in run if each.wrong)


def _warnings(runs: Runs) -> list[str]:
    replays = [each for run in runs for each in run]
    found = [warning for each in replays for warning in each.warnings]
    if any(_total(each) is None for each in replays):
        found.insert(0, "The replay was interrupted, so some times and totals are missing.")
    return list(dict.fromkeys(found))


def _total(replay: Replay) -> float | None:
    return replay.total_us if len(replay.ops) == len(replay.workload.steps) else None


def _published(replays: Sequence[Replay]) -> list[float]:
    workload = replays[0].workload
    if not workload.built_in or (workload.name, workload.ranks) != ("dlrm", _DLRM_PUBLISHED_RANKS):
        return []
    if any(each.system not in (MTIA300, H100) for each in replays):
        return []
    return [DLRM_PUBLISHED_US[each.system.name] for each in replays]


def _ratio(time: float | None, first: float | None) -> float | None:
    return time / first if first and time is not None else None


def _with_ratios(times: _Times) -> _Times:
    return [*times, *(_ratio(time, times[0]) for time in times[1:])]


def _formatted(values: _Times, systems: int) -> list[str]:
    """The times of `systems` systems, and then the ratios."""
    return [
        "-" if value is None else f"{value:,.{1 if index < systems else 2}f}"
        for index, value in enumerate(values)
    ]


def _figures(times: _Times) -> list[str]:
    return _formatted(_with_ratios(times), len(times))
