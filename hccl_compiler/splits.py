"""Reads the element counts of an AllToAllv from a text matrix."""

import csv
import re
from decimal import Decimal
from os import PathLike
from typing import NamedTuple

from hccl_compiler.errors import HcclError
from hccl_compiler.system import MAX_RANKS
from hccl_compiler.text import read_text

MAX_FILE_BYTES = 256 << 20
_MAX_DIGITS = 18

_COMMENT = re.compile(r"(#(?![A-Z/0]+[!?]|N/A)|//).*")  # but not a spreadsheet's #REF! or #N/A
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,3})?")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([.,' ][0-9]{3})+")


class _Row(NamedTuple):
    line: int
    cells: list[str]


def load_splits(path: str | PathLike[str]) -> tuple[tuple[int, ...], ...]:
    """A square matrix with a row for each sender and a column for each receiver.

    Commas, semicolons, tabs or spaces part the counts. Blank lines, comments (`#` or `//`), a
    title, and names of columns and rows are skipped.
    """
    text = read_text(path, max_bytes=MAX_FILE_BYTES)
    try:
        return _matrix(_without_empty_columns(_without_labels(_rows(text))))
    except HcclError as error:
        raise HcclError(f"{path}: {error}") from None


def _rows(text: str) -> list[_Row]:
    rows: list[_Row] = []
    for number, line in enumerate(text.split("\n"), 1):
        line = _COMMENT.sub("", line).replace("[", "").replace("]", "").strip()
        if cells := _cells(line, number):
            rows.append(_Row(number, cells))
        if len(cells) > MAX_RANKS + 1 or len(rows) > 2 * MAX_RANKS:
            raise HcclError(f"line {number}: the matrix has more than {MAX_RANKS} ranks")
    return rows


def _cells(line: str, number: int) -> list[str]:
    line = line.rstrip(",; \t")
    delimiter = next((mark for mark in ";|" if mark in line), None)
    if delimiter is None and "," in line and ("\t" not in line or ",\t" in line):
        delimiter = ","
    if delimiter is None:
        return [cell.strip('"') for cell in line.split()]
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise HcclError(f"line {number}: {error}") from None
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _without_labels(rows: list[_Row]) -> list[_Row]:
    """Were this to drop data, what is left would not be square, and so be refused."""

    def has_numbers(cells: list[str]) -> bool:
        return any(_NUMBER.fullmatch(cell) or _GROUPED.fullmatch(cell) for cell in cells)

    first = next((i for i, row in enumerate(rows) if has_numbers(row.cells)), len(rows))
    body = rows[first:]
    ranks = [str(rank) for rank in range(len(body) - 1)]
    if ranks and body[0].cells == ["", *ranks] and [row.cells[0] for row in body[1:]] == ranks:
        return [_Row(row.line, row.cells[1:]) for row in body[1:]]  # as pandas writes a matrix
    if not has_numbers([row.cells[0] for row in body]):
        return [_Row(row.line, row.cells[1:]) for row in body]
    return body


def _without_empty_columns(rows: list[_Row]) -> list[_Row]:
    empty = {column for row in rows[:1] for column, cell in enumerate(row.cells) if not cell}
    empty = {i for i in empty if not any("".join(row.cells[i : i + 1]) for row in rows)}
    if not empty:
        return rows
    return [_Row(line, [c for i, c in enumerate(cells) if i not in empty]) for line, cells in rows]


def _matrix(rows: list[_Row]) -> tuple[tuple[int, ...], ...]:
    if not rows:
        raise HcclError("there are no counts in the file")
    if len(rows) > MAX_RANKS:
        raise HcclError(f"the matrix has more than {MAX_RANKS} ranks")
    matrix = tuple(tuple(_count(cell, row.line) for cell in row.cells) for row in rows)
    for row in rows:
        if len(row.cells) != len(rows):
            raise HcclError(
                f"line {row.line} has {len(row.cells)} counts, but the matrix has {len(rows)} "
                "rows; it needs a row and a column for each rank"
            )
    return matrix


def _count(cell: str, line: int) -> int:
    if cell.isascii() and cell.isdigit() and len(cell) <= _MAX_DIGITS:
        return int(cell)
    if not cell:
        raise HcclError(f"line {line}: a count is missing; write 0 for none")
    if _GROUPED.fullmatch(cell):
        raise HcclError(f"line {line}: {cell!r} is ambiguous; write it with no separators")
    value = Decimal(cell) if _NUMBER.fullmatch(cell) else None
    if value is None or not 0 <= value < 10**_MAX_DIGITS or value != int(value):
        raise HcclError(f"line {line}: {cell[:40]!r} is not a count of elements")
    return int(value)
