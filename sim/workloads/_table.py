"""Reads a table with named columns, as people type it or spreadsheets save it."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from hccl_compiler._names import choose, plain
from hccl_compiler.errors import HcclError
from hccl_compiler.text import read_text

_MAX_FILE_BYTES = 16 << 20
_DELIMITERS = ",;\t| "
# A whole line, unless it begins with a spreadsheet's #REF!, or the rest of one after " # ".
_COMMENT = re.compile(r'^\s*(?:#(?![A-Z/0]+[!?]|N/A)|//|```).*|("[^"]*")|\s(?:#|//)(?:\s.*)?$')
_RULE = re.compile(r"[-=:|+,;\s\"]*")
_REMARKS = ("note", "notes", "comment", "comments", "remark", "remarks", "description")
_NOTHING = ("", "-")


class Row(NamedTuple):
    line: int
    cells: dict[str, str]
    """By column. Empty cells are left out."""


class _Line(NamedTuple):
    number: int
    text: str
    comment: str


def read_table(path: Path, columns: Sequence[str], key: str) -> Iterator[Row]:
    """The rows under the header, which is the first line with a cell that reads `key`.

    The header's delimiter is the table's. Case, spaces and underscores in it do not matter.
    Columns of remarks are dropped.
    """
    lines = list(_lines(path))
    start, delimiter = _find_header(path, lines, key)
    number, line, _ = lines[start]
    try:
        header = [_column(cell, columns) for cell in _cells(line, delimiter)]
        if twice := [name for name in header if name in columns and header.count(name) > 1]:
            raise HcclError(f"there are two columns named {twice[0]}")
        for number, line, comment in lines[start + 1 :]:
            cells = _cells(line, delimiter) if line else []
            _require_plain_comment(comment, cells, len(header), delimiter)
            if list(map(plain, cells)) == list(map(plain, header)):  # as when files are joined
                continue
            if named := _named(cells, header, delimiter):
                yield Row(number, named)
    except HcclError as error:
        raise HcclError(f"{path}, line {number}: {error}") from None


def _require_plain_comment(comment: str, cells: list[str], columns: int, delimiter: str) -> None:
    """Spreadsheets do not quote a cell such as `#1` or `layer # 2`, which would hide its row."""
    hidden = 0 if delimiter == " " else comment.count(delimiter)
    fills_the_row = hidden and hidden + max(len(cells), 1) == columns
    if fills_the_row and (cells or re.match(r"#[0-9]", comment)):
        raise HcclError(
            f"{comment[:40]!r} could be cells or a comment; quote the cell, or put the comment "
            "on a line that begins with ##"
        )


def _lines(path: Path) -> Iterator[_Line]:
    """Those that hold something. A quoted cell may span several."""
    lines = enumerate(read_text(path, max_bytes=_MAX_FILE_BYTES).split("\n"), 1)
    for number, line in lines:
        parts = [_COMMENT.sub(r"\1", line)]
        comment, quotes = line[len(parts[0]) :].strip(), parts[0].count('"')
        while quotes % 2:
            if (following := next(lines, None)) is None:
                raise HcclError(f"{path}, line {number}: a quotation mark is not closed")
            parts.append(following[1])
            quotes += following[1].count('"')
        if not _RULE.fullmatch(line := " ".join(parts)):
            yield _Line(number, line, comment)
        elif comment:
            yield _Line(number, "", comment)


def _find_header(path: Path, lines: list[_Line], key: str) -> tuple[int, str]:
    for index, (_, line, _) in enumerate(lines):
        if key not in line.lower():
            continue
        for delimiter in _DELIMITERS:
            if delimiter in line and key in map(plain, line.replace('"', "").split(delimiter)):
                return index, delimiter
        if plain(line) == key:
            return index, " "
    raise HcclError(f"{path} has no header; begin it with a line such as: name,{key},size")


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        line = line.replace("\t", " ").strip()
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise HcclError(str(error)) from None
    return [cell.strip() for cell in cells]


def _column(cell: str, columns: Sequence[str]) -> str:
    ignored = {name: name for name in ("", *_REMARKS)}
    return choose("column", cell, {name: name for name in columns}, ignored)


def _named(cells: list[str], header: list[str], delimiter: str) -> dict[str, str]:
    named = dict[str, str]()
    for index, cell in enumerate(cells):
        if cell in _NOTHING:
            continue
        if index < len(header) and header[index]:
            named[header[index]] = cell
        elif index:  # an unnamed first column is an index, as pandas writes
            mark = "a space" if delimiter == " " else repr(delimiter)
            raise HcclError(f"{cell[:40]!r} is under no column; quote a cell that holds {mark}")
    return {name: cell for name, cell in named.items() if name not in _REMARKS}
