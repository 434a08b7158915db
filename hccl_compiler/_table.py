"""Cuts a table into lines and cells, as people type it or as spreadsheets and pandas save it.

This is the one table reader. `_matrix` and `sim.workloads._columns` give the cells their meaning,
and `_numbers` reads the numbers in them.
"""

import csv
import re
from collections.abc import Iterator
from typing import NamedTuple

from hccl_compiler.errors import HcclError

MAX_LINES = 2_000_000
MAX_ROW_CHARACTERS = 1 << 20

_QUOTED = r'"(?:[^"]|"")*+"'
# A comment fills its line or follows a space. A spreadsheet's #REF! or #N/A is a cell.
_COMMENT = re.compile(r'^\s*+(?:#(?![A-Z/0]+[!?]|N/A)|//|```).*|("[^"]*+")|\s(?:#|//)(?:\s.*)?$')
# A quotation mark opens a cell only at the cell's start, so that 19" can stand for inches.
_CELL_START = r"(?<![^,;|\s])"
_CLOSED_CELL = re.compile(_CELL_START + _QUOTED)
_OPEN_CELL = re.compile(_CELL_START + '"')
_BOX_BARS = str.maketrans("│┃║", "|||")
_DECORATION = re.compile(r'[-=:|+,;\s"\u2500-\u257f]*+|\[\d+ rows x \d+ columns\]')
_TOTAL = re.compile(r"(?:(?:grand|sub|row|col|column)[ _]?)?(?:totals?|sums?|all|Σ)\b", re.I)


class Line(NamedTuple):
    number: int
    text: str
    comment: str


class LineError(HcclError):
    def __init__(self, number: int, message: object) -> None:
        super().__init__(f"line {number}: {message}")


def split_lines(text: str, *, long_cells: bool = True) -> Iterator[Line]:
    """The lines that hold cells or a comment. Rules and frames are left out.

    With `long_cells`, a quoted cell may span several lines, which are then joined.
    """
    if text.count("\n") > MAX_LINES:
        raise LineError(MAX_LINES + 1, f"the file is longer than the limit of {MAX_LINES:,} lines")
    lines = enumerate(text.split("\n"), 1)
    for number, line in lines:
        comment = ""
        if "#" in line or "//" in line or "```" in line:
            cells = _COMMENT.sub(r"\1", line)
            line, comment = cells, line[len(cells) :].strip()
        if long_cells and '"' in line and _OPEN_CELL.search(_CLOSED_CELL.sub("", line)):
            line = _through_closing_quote(number, line, lines)
        if not _DECORATION.fullmatch(line):
            yield Line(number, line.translate(_BOX_BARS) if line[0] in "│┃║" else line, comment)
        elif comment:
            yield Line(number, "", comment)


def split_cells(line: Line, delimiter: str) -> list[str]:
    """The cells of `line`, without their quotes. A space stands for any run of spaces and tabs."""
    text = line.text
    if len(text) > MAX_ROW_CHARACTERS:
        raise LineError(
            line.number, f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
        )
    if delimiter == " ":
        text = text.replace("\t", " ").strip()
    try:
        cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise LineError(line.number, error) from None
    return list(map(str.strip, cells))


def names_a_total(cell: object) -> bool:
    """Whether `cell` is the label that people, Excel or pandas give to a row or column of sums."""
    return isinstance(cell, str) and _TOTAL.match(cell.lstrip("*")) is not None


def _through_closing_quote(number: int, first: str, lines: Iterator[tuple[int, str]]) -> str:
    parts, quotes = [first], 1
    while quotes % 2:
        if (following := next(lines, None)) is None:
            raise LineError(number, "a quotation mark is not closed")
        parts.append(following[1])
        quotes += following[1].count('"')
    return " ".join(parts)
