"""What an experiment is given, and what it gives."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

_PAGE_WIDTH = 100


@dataclass(frozen=True, kw_only=True)
class Settings:
    quick_engine: str = "model"
    """For the experiments that are small enough for the RTL. The others always use the model."""
    seeds: int = 3
    plots: Path | None = None
    """A folder that exists."""


@dataclass(frozen=True, kw_only=True)
class Row:
    result: str
    published: str | None = None
    ours: float
    unit: str
    engine: str = "model"
    note: str | None = None


def as_text(rows: Sequence[Row]) -> str:
    notes = list(dict.fromkeys(row.note for row in rows if row.note))
    table = [("result", "published", "ours", "engine", "note")]
    for row in rows:
        ours = f"{row.ours:,.{0 if row.ours >= 1000 else 1 if row.ours >= 10 else 2}f}"
        unit = row.unit if row.unit == "%" else f" {row.unit}"
        mark = f"[{notes.index(row.note) + 1}]" if row.note else ""
        table.append((row.result, row.published or "-", ours + unit, row.engine, mark))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
    remarks = [
        textwrap.fill(f"[{number}] {note}", _PAGE_WIDTH, subsequent_indent="    ")
        for number, note in enumerate(notes, 1)
    ]
    return "\n".join([*lines, "", *remarks]).rstrip()
