"""What an experiment is given, and what it gives."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hccl_compiler._tabulate import render_table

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
    warnings: tuple[str, ...] = ()
    """Those of the runs behind `ours`."""


def warnings_of(rows: Sequence[Row]) -> list[str]:
    """Each warning once, with the results that it concerns."""
    results: dict[str, list[str]] = {}
    for row in rows:
        for warning in row.warnings:
            results.setdefault(warning, []).append(row.result)
    return [f"{warning} This concerns: {'; '.join(names)}." for warning, names in results.items()]


def as_text(rows: Sequence[Row]) -> str:
    notes = list(dict.fromkeys(row.note for row in rows if row.note))
    table: list[tuple[str, ...]] = []
    for row in rows:
        ours = f"{row.ours:,.{0 if row.ours >= 1000 else 1 if row.ours >= 10 else 2}f}"
        unit = row.unit if row.unit == "%" else f" {row.unit}"
        mark = f"[{notes.index(row.note) + 1}]" if row.note else ""
        table.append((row.result, row.published or "-", ours + unit, row.engine, mark))
    remarks = [f"[{number}] {note}" for number, note in enumerate(notes, 1)]
    remarks += [f"warning: {warning}" for warning in warnings_of(rows)]
    lines = [textwrap.fill(remark, _PAGE_WIDTH, subsequent_indent="    ") for remark in remarks]
    header = "result", "published", "ours", "engine", "note"
    return "\n".join([render_table(header, table), "", *lines]).rstrip()
