"""Cuts the text of a matrix into rows, whether it was saved as a table or as nested lists."""

import re
from collections.abc import Iterator
from itertools import dropwhile
from typing import NamedTuple

from hccl_compiler._numbers import is_number
from hccl_compiler._table import Line, LineError, split_cells, split_lines
from hccl_compiler.system import MAX_RANKS

MAX_DIGITS = 18  # fits 64 bits

Cell = int | str
"""Plain digits are converted at once, as a large matrix would take far more memory as text."""

_MAX_CELLS = 2 * MAX_RANKS + 8  # a header such as "rank 0  rank 1" has two for each rank
_MAX_ROWS = 2 * MAX_RANKS

# No cell of a matrix is a name, so a comment may follow a count without a space.
_COMMENT = re.compile(r"(#(?![A-Z/0]+[!?]|N/A)|//).*")
_NESTED_LISTS = re.compile(r"\[\s*+\[")
_INNERMOST_LIST = re.compile(r"\[([^\[\]]*+)\]")


class Row(NamedTuple):
    line: int
    cells: list[Cell]
    delimiter: str


def split_rows(text: str) -> list[Row]:
    """Each line may have a delimiter of its own, as a title seldom has that of the counts."""
    if "#" in text or "//" in text:
        text = _COMMENT.sub("", text)
    lines = _lists(text) if _NESTED_LISTS.search(text) else split_lines(text, long_cells=False)
    rows: list[Row] = []
    for line in lines:
        row = _row(line)
        if len(row.cells) > _MAX_CELLS or len(rows) > _MAX_ROWS:
            raise LineError(line.number, f"the matrix has more than {MAX_RANKS} ranks")
        if row.cells:
            rows.append(row)
    return rows


def _lists(text: str) -> Iterator[Line]:
    """JSON, NumPy and PyTorch may put several rows on one line, or one row on several."""
    number, counted = 1, 0
    for match in _INNERMOST_LIST.finditer(text):
        number += text.count("\n", counted, match.start())
        counted = match.start()
        if not match[1].strip():
            raise LineError(number, "a row is empty")
        yield Line(number, match[1].replace("\n", " "), "")


def _row(line: Line) -> Row:
    text = line.text.replace("[", "").replace("]", "").strip().lstrip("|").rstrip(",;| \t")
    delimiter = _delimiter(text)
    cells = split_cells(line._replace(text=text), delimiter)
    while cells and not cells[-1]:
        cells.pop()
    converted = [
        int(cell) if cell.isdigit() and cell.isascii() and len(cell) <= MAX_DIGITS else cell
        for cell in cells
    ]
    return Row(line.number, converted, delimiter)


def _delimiter(text: str) -> str:
    for mark in ";|":
        if mark in text:
            return mark
    if "," not in text or ("\t" in text and ",\t" not in text):
        return " "
    # In "0  1,200" the spaces part the cells, and the comma groups digits.
    words = text.split(maxsplit=_MAX_CELLS)
    counts = list(dropwhile(lambda word: "," not in word and not is_number(word), words))
    spaced = len(counts) > 1 and all(is_number(word) and word[-1] != "," for word in counts)
    return " " if spaced else ","
