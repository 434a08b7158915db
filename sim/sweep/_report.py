"""What a sweep found, for people and as JSON."""

from collections.abc import Iterator, Sequence
from typing import Any

from hccl_compiler._printable import printable
from hccl_compiler._tabulate import render_table
from sim.results._warnings import warning_lines
from sim.sweep._best import idle_settings
from sim.sweep._point import AnyPoint, Point, Row
from sim.sweep._run import Outcome
from sim.sweep._table import varied

_MOST_ROWS = 60
_MOST_FAILURES = 5
_ALWAYS_SHOWN = ("system", "collective", "workload", "ranks")
_HEADINGS = {
    "bytes": "bytes",
    "time_us": "time (us)",
    "busbw": "busbw (GB/s)",
    "total_us": "iteration (us)",
    "compute_us": "compute (us)",
    "exposed_us": "exposed (us)",
    "waiting_us": "waiting (us)",
}
"""Of the figures that the terminal shows."""


def as_json(outcome: Outcome) -> dict[str, Any]:
    return {
        "resumed": outcome.resumed,
        "failed": len(outcome.failed),
        "table": str(outcome.table),
        "plots": list(map(str, outcome.plots)),
        "rows": outcome.rows,
        "best": outcome.best,
        "warnings": list(outcome.warnings),
    }


def as_text(points: Sequence[AnyPoint], outcome: Outcome, *, table_saved: bool) -> str:
    """Of a long table only the beginning is shown, unless it is nowhere else."""
    failed = len(outcome.failed)
    measured = len(points) - outcome.resumed - failed
    lines = [
        *_table(points, outcome.rows, _MOST_ROWS if table_saved else len(points)),
        "",
        f"{len(points):,} points: {measured:,} measured, {outcome.resumed:,} from an earlier run, "
        f"{failed:,} failed",
        *map(printable, [outcome.table] * table_saved + outcome.plots),
        *warning_lines(outcome.warnings),
        *_best(points, outcome),
    ]
    return "\n".join(lines)


def failure_lines(points: Sequence[AnyPoint], outcome: Outcome) -> Iterator[str]:
    rows = zip(points, outcome.rows, strict=True)
    failed = [(point, row) for point, row in rows if row["error"]]
    differing = varied(point.as_row() for point in points)
    for point, row in failed[:_MOST_FAILURES]:
        names = dict.fromkeys([*(name for name, _ in point.fields), *differing])
        said = (*_ALWAYS_SHOWN, "size")
        others = (f", {n} = {row[n]}" for n in names if n not in said and row[n] is not None)
        size = f" of {point.size:,} B" if isinstance(point, Point) else ""
        what = f"{point.subject}{size} on {row['ranks']} x {row['system']}{''.join(others)}"
        yield f"{printable(what)} failed: {printable(row['error'], keep_newlines=True)}"
    if (more := len(failed) - _MOST_FAILURES) > 0:
        yield f"{more:,} more failed; see {printable(outcome.table)}"


def _best(points: Sequence[AnyPoint], outcome: Outcome) -> list[str]:
    best, title = outcome.best, "The best point for each job:"
    if len(best) == 1:
        title = "The best point:"
    elif len(best) == len(outcome.rows) - len(outcome.failed):
        # No two points did the same job, so that list would only repeat the table.
        best = [row for row in best if row.get("busbw")]
        best = [max(best, key=lambda row: row["busbw"])] if best else []
        title = "The best bus bandwidth:"
    idle = [
        f"No time changes with {printable(name)}, so any of its values is as good."
        for name in idle_settings(points, outcome.rows)
    ]
    return ["", *idle, title, *_table(points, best, _MOST_ROWS)] if best else []


def _table(points: Sequence[AnyPoint], rows: list[Row], most: int) -> list[str]:
    """Settings that are the same for all points are left out."""
    columns = rows[0] if rows else {}
    differing = varied(point.as_row() for point in points)
    names = [name for name in columns if name in (*_ALWAYS_SHOWN, *differing) and name != "size"]
    figures = [name for name in _HEADINGS if name in columns]
    cells = (
        [
            *("-" if row[name] is None else row[name] for name in names),
            *(_figure(row, name) for name in figures),
            _verdict(row),
        ]
        for row in rows[:most]
    )
    header = [*names, *map(_HEADINGS.__getitem__, figures), "bottleneck" * ("bytes" in columns)]
    table = render_table(header, cells, right=range(len(names), len(names) + len(figures)))
    return [table, *([f"... and {len(rows) - most:,} more"] * (len(rows) > most))]


def _verdict(row: Row) -> str:
    """The last column, which a workload leaves empty unless it failed."""
    if row["error"]:
        return "failed"
    return (row["bottleneck"] or "-") if "bottleneck" in row else ""


def _figure(row: Row, name: str) -> str:
    if name == "bytes":
        return f"{row['size' if row['error'] else name]:,}"
    return "-" if row["error"] or row[name] is None else f"{row[name]:,.2f}"
