"""Replays of one workload side by side, for people and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from hccl_compiler.system import MTIA300
from sim.baseline.system import H100
from sim.inputs.sizes import size_of
from sim.workloads._replay import Replay

DLRM_PUBLISHED_US = {MTIA300.name: 58_300, H100.name: 225_700}
"""Sums of the bars of the figure that dlrm.csv cites. They are shown, and never used."""
_DLRM_PUBLISHED_RANKS = 40

Runs = Sequence[Sequence[Replay]]
"""For each seed, a replay on each system."""


def label(replay: Replay) -> str:
    racks = f" in racks of {replay.rack_size}" if replay.workload.ranks > replay.rack_size else ""
    return f"{replay.system.name}{racks}"


def as_json(runs: Runs) -> dict[str, Any]:
    """The first system and seed, with the other systems under `compared`."""
    workload = runs[0][0].workload
    first, *others = (
        seeds[0].as_json() | {"total_us_by_seed": [each.total_us for each in seeds]}
        for seeds in zip(*runs, strict=True)
    )
    return {
        "workload": workload.name,
        **first,
        "compared": [other | {"ratio": other["total_us"] / first["total_us"]} for other in others],
        "skipped": [asdict(each) for each in workload.skipped],
        "notes": list(workload.notes),
    }


def as_text(runs: Runs) -> str:
    replays, workload = runs[0], runs[0][0].workload
    systems = " and ".join(f"{label(each)} ({each.engine})" for each in replays)
    names = [each.system.name for each in replays]
    times = [
        f"{name if names.count(name) == 1 else label(each)} (us)"
        for name, each in zip(names, replays, strict=True)
    ]
    rows = [["name", "collective", "ranks", "bytes", *times, *["ratio"] * (len(replays) - 1)]]
    for ops in zip(*(each.ops for each in replays), strict=True):
        step = ops[0].step
        collective, repeat = step.collective, f" x {step.repeat}" if step.repeat > 1 else ""
        lead = [step.name + repeat, collective.kind.value, str(collective.members)]
        rows.append([*lead, f"{size_of(collective):,}", *_figures([op.time_us for op in ops])])
    rows.append(["total", "", "", "", *_figures([each.total_us for each in replays])])
    if len(runs) > 1:
        totals = [[each.total_us for each in run] for run in runs]
        columns = list(zip(*(_with_ratios(run) for run in totals), strict=True))
        for name, pick in (("least", min), ("mean", fmean), ("greatest", max)):
            picked = _formatted([pick(column) for column in columns], len(replays))
            rows.append([name, f"of {len(runs)} seeds", "", "", *picked])
    if published := _published(replays):
        rows.append(["published", "", "", "", *_figures(published)])

    lines = [f"{workload.name} on {workload.ranks} ranks of {systems}", "", *_aligned(rows)]
    remarks = [f"note: {note}" for note in workload.notes]
    if published:
        remarks.append(
            "note: the published times come from a training run, so they probably include waiting"
        )
    remarks += [f"skipped {each.count} x {each.name}: {each.reason}" for each in workload.skipped]
    remarks += [f"WRONG in {each.wrong:,} elements" for run in runs for each in run if each.wrong]
    return "\n".join([*lines, "", *remarks]).rstrip()


def _published(replays: Sequence[Replay]) -> list[float]:
    workload = replays[0].workload
    if not workload.built_in or workload.ranks != _DLRM_PUBLISHED_RANKS:
        return []
    if any(each.system not in (MTIA300, H100) for each in replays):
        return []
    return [DLRM_PUBLISHED_US[each.system.name] for each in replays]


def _with_ratios(times: Sequence[float]) -> list[float]:
    return [*times, *(time / times[0] for time in times[1:])]


def _formatted(values: Sequence[float], systems: int) -> list[str]:
    return [f"{value:,.{1 if index < systems else 2}f}" for index, value in enumerate(values)]


def _figures(times: Sequence[float]) -> list[str]:
    return _formatted(_with_ratios(times), len(times))


def _aligned(rows: list[list[str]]) -> list[str]:
    """The first two columns are words, and the rest are numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if index < 2 else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]
