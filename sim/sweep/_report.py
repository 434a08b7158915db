"""What a sweep found, for people and as JSON."""

from collections.abc import Iterator
from typing import Any

from hccl_compiler._printable import printable
from hccl_compiler._tabulate import render_table
from sim.results._warnings import warning_lines
from sim.sweep._point import Point, Row
from sim.sweep._run import Outcome

_MOST_ROWS = 60
_MOST_FAILURES = 5
_FIGURES = {"bytes": ",", "time_us": ",.2f", "busbw": ",.2f"}  # with their formats


def as_json(outcome: Outcome) -> dict[str, Any]:
    return {
        "resumed": outcome.resumed,
        "failed": len(outcome.failed),
        "table": str(outcome.table),
        "plots": list(map(str, outcome.plots)),
        "rows": outcome.rows,
        "warnings": list(outcome.warnings),
    }


def as_text(points: list[Point], outcome: Outcome, *, table_saved: bool) -> str:
    """Of a long table only the beginning is shown, unless it is nowhere else."""
    shown = outcome.rows[:_MOST_ROWS] if table_saved else outcome.rows
    lines = [_table(points, shown)]
    if (more := len(outcome.rows) - len(shown)) > 0:
        lines.append(f"... and {more:,} more")
    failed = len(outcome.failed)
    measured = len(points) - outcome.resumed - failed
    lines += [
        "",
        f"{len(points):,} points: {measured:,} measured, {outcome.resumed:,} from an earlier run, "
        f"{failed:,} failed",
        *map(printable, [outcome.table] * table_saved + outcome.plots),
        *warning_lines(outcome.warnings),
    ]
    return "\n".join(lines)


def failure_lines(points: list[Point], outcome: Outcome) -> Iterator[str]:
    rows = zip(points, outcome.rows, strict=True)
    failed = [(point, row["error"]) for point, row in rows if row["error"]]
    for point, error in failed[:_MOST_FAILURES]:
        fields = "".join(f", {name} = {value}" for name, value in point.fields)
        what = f"{point.kind} of {point.size:,} B on {point.ranks} x {point.system.name}{fields}"
        yield f"{printable(what)} failed: {printable(error, keep_newlines=True)}"
    if (more := len(failed) - _MOST_FAILURES) > 0:
        yield f"{more:,} more failed; see {printable(outcome.table)}"


def _table(points: list[Point], rows: list[Row]) -> str:
    """Settings that are the same for all points are left out."""
    settings = [point.as_row() for point in points]
    names = [
        name
        for name in (rows[0] if rows else ())
        if name in ("system", "collective", "ranks")
        or (name != "size" and len({each[name] for each in settings if name in each}) > 1)
    ]
    cells = (
        [*("-" if row[name] is None else row[name] for name in names), *_figures(row)]
        for row in rows
    )
    header = [*names, "bytes", "time (us)", "busbw (GB/s)", "bottleneck"]
    return render_table(header, cells, right=range(len(names), len(names) + len(_FIGURES)))


def _figures(row: Row) -> list[str]:
    if row["error"]:
        return [f"{row['size']:,}", "-", "-", "failed"]
    figures = ("-" if row[n] is None else format(row[n], spec) for n, spec in _FIGURES.items())
    return [*figures, row["bottleneck"] or "-"]
