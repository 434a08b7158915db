"""The table of a sweep: a row for each point, with its settings and then what was measured."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from hccl_compiler._printable import printable
from sim.sweep._point import AnyPoint, Row
from sim.tools.files import replacing

_FORMULA_STARTS = ("=", "+", "-", "@")


def rows_of(points: Sequence[AnyPoint], found: Mapping[int, Row]) -> list[Row]:
    """Every row has every column. A setting that a point lacks, as the baseline does, is None."""
    settings = [point.as_row() for point in points]
    fields = (name for point in points for name, _ in point.fields)
    measured = (name for kind in dict.fromkeys(map(type, points)) for name in kind.MEASURED)
    # The longest row has the settings in their right order.
    others = (name for each in sorted(settings, key=len, reverse=True) for name in each)
    empty = dict.fromkeys(["system", *fields, *others, *measured, "error"])
    return [empty | each | {"warnings": []} | found[index] for index, each in enumerate(settings)]


def varied(settings: Iterable[Row]) -> list[str]:
    """The names of the settings that have more than one value."""
    values: dict[str, set[object]] = {}
    for each in settings:
        for name, value in each.items():
            values.setdefault(name, set()).add(value)
    return [name for name, seen in values.items() if len(seen) > 1]


def write_table(path: Path, rows: list[Row]) -> None:
    with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(rows[0] if rows else [])
        writer.writerows(map(_cell, row.values()) for row in rows)


def _cell(value: object) -> object:
    """A spreadsheet would run text such as =1+1, unless an apostrophe comes first."""
    if isinstance(value, list):
        value = " ".join(value)
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
