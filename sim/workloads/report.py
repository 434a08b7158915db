"""Replays of one workload side by side, for people and as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import zip_longest
from typing import Any

from hccl_compiler._printable import printable
from hccl_compiler._tabulate import render_table
from hccl_compiler.system import MTIA300, System
from sim.baseline.system import H100
from sim.inputs.sizes import size_of
from sim.results._warnings import warning_lines
from sim.workloads import _graph_report
from sim.workloads._examples._dlrm import PUBLISHED_RANKS
from sim.workloads._figures import (
    Runs,
    figures,
    label,
    ratio,
    shortened,
    spread_of_totals,
    time_titles,
    total,
)
from sim.workloads._iteration import RECORDED
from sim.workloads._replay import Replay
from sim.workloads._workload import sentence

DLRM_PUBLISHED_US = {MTIA300.name: 58_300, H100.name: 225_700}
"""Sums of the bars of the figure that dlrm.csv cites. They are shown, and never used."""

_METHODS = {"whole": ", as one program", "flows": ", as flows"}
_OF_THE_WHOLE = ("total_us", "compute_us", "exposed_us", "idle_us", "waiting_us")


def as_json(runs: Runs) -> dict[str, Any]:
    """The first system and seed, with the other systems under `compared`."""
    workload = runs[0][0].workload
    first, *others = (
        seeds[0].as_json()
        | ({} if seeds[0].is_complete else dict.fromkeys(_OF_THE_WHOLE) | {"critical_path": []})
        | {"total_us_by_seed": list(map(total, seeds))}
        for seeds in zip(*runs, strict=True)
    )
    return {
        "workload": workload.name,
        **first,
        "compared": [
            other | {"ratio": ratio(other["total_us"], first["total_us"])} for other in others
        ],
        "skipped": [asdict(each) for each in workload.skipped],
        "notes": _notes(runs),
        "warnings": _warnings(runs),
    }


def as_text(runs: Runs) -> str:
    replays, workload = runs[0], runs[0][0].workload
    systems = " and ".join(label(each) + _how(each) for each in replays)
    title = printable(f"{workload.name} on {workload.ranks} ranks of {systems}")
    sections = _graph_report.sections(runs) if workload.nodes else [_list_table(runs)]
    return "\n\n".join([title, *sections, "\n".join(map(printable, _remarks(runs)))]).rstrip()


def _how(replay: Replay) -> str:
    if replay.engine == RECORDED:
        return ""
    method = _METHODS.get(replay.method, "") if isinstance(replay.system, System) else ""
    return f" ({replay.engine}{method})"


def _list_table(runs: Runs) -> str:
    header = ["name", "collective", "ranks", "bytes", *time_titles(runs[0])]
    rows = [*_step_rows(runs[0]), *_total_rows(runs)]
    return render_table(header, rows, right=range(2, len(header)))


def _step_rows(replays: Sequence[Replay]) -> Iterator[list[str]]:
    for ops in zip_longest(*(each.ops for each in replays)):
        step = next(op.step for op in ops if op)
        collective, repeat = step.collective, f" x {step.repeat}" if step.repeat > 1 else ""
        lead = [shortened(step.name) + repeat, collective.kind.value, str(collective.members)]
        times = [op.time_us if op else None for op in ops]
        yield [*lead, f"{size_of(collective):,}", *figures(times)]


def _total_rows(runs: Runs) -> Iterator[list[str]]:
    yield ["total", "", "", "", *figures(list(map(total, runs[0])))]
    for name, cells in spread_of_totals(runs):
        yield [name, f"of {len(runs)} seeds", "", "", *cells]
    if published := _published(runs[0]):
        yield ["published", "", "", "", *figures(published)]


def _remarks(runs: Runs) -> Iterator[str]:
    warnings = _warnings(runs)
    yield from (f"note: {note}" for note in _notes(runs) if sentence(note) not in warnings)
    if _published(runs[0]):
        yield "note: the published times come from a training run, so they probably include waiting"
    for each in runs[0][0].workload.skipped:
        yield f"skipped {each.count} x {each.name}: {each.reason}"
    yield from warning_lines(warnings)
    yield from (f"WRONG in {each.wrong:,} elements" for run in runs for each in run if each.wrong)


def _notes(runs: Runs) -> list[str]:
    of_engines = (note for each in runs[0] for note in each.notes)
    workload = runs[0][0].workload
    notes = list(dict.fromkeys((*workload.notes, *of_engines)))
    if workload.nodes and len(runs) > 1 and len({tuple(map(total, run)) for run in runs}) == 1:
        notes.append("the seeds changed no total, as they draw only jitter and pairwise sizes")
    return notes


def _warnings(runs: Runs) -> list[str]:
    replays = [each for run in runs for each in run]
    found = [warning for each in replays for warning in each.warnings]
    if not all(each.is_complete for each in replays):
        found.insert(0, "The replay was interrupted, so some times and totals are missing.")
    return list(dict.fromkeys(found))


def _published(replays: Sequence[Replay]) -> list[float]:
    workload = replays[0].workload
    if not workload.built_in or (workload.name, workload.ranks) != ("dlrm", PUBLISHED_RANKS):
        return []
    if any(each.system not in (MTIA300, H100) for each in replays):
        return []
    return [DLRM_PUBLISHED_US[each.system.name] for each in replays]
