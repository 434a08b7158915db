"""Reads a table by the names in its header."""

import difflib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from hccl_compiler._names import did_you_mean, plain, suggestion
from hccl_compiler._printable import quoted
from hccl_compiler._table import Line, LineError, names_a_total, split_cells, split_lines
from hccl_compiler.errors import HcclError
from sim.workloads._aligned import aligned_cells

MAX_COLUMNS = 1000

_DELIMITERS = ",;\t| "
_HEADERS_TRIED = 100
_NEARLY = 0.72
_REMARKS = ("note", "notes", "comment", "comments", "remark", "remarks", "description")
_INDEX = re.compile(r"|#|index|level0|unnamed:\d+")  # as `plain` spells pandas' names for one
_NOTHING = ("", "-")
_PANDAS_NOTHING = ("nan", "none", "<na>")

Cells = dict[str, str]
"""By column. Empty cells are left out."""


class Row(NamedTuple):
    line: int
    cells: Cells


class _Header(NamedTuple):
    place: int
    line: Line
    delimiter: str
    known: int
    """How many of its cells name a column that we read."""
    unknown: int


class Table:
    """The rows under the header, which is a line with a cell that reads `key`.

    The header's delimiter is the table's. Case, spaces and underscores in it do not matter. The
    cells of `free_text` may have several words, and the first of those columns labels the row.
    Errors name the line.

    A title that is nearly one of `columns` is refused. Tables that are older than the columns
    `later` may have titles like theirs, so those are refused only by `refuse_near_misses`.
    """

    def __init__(
        self,
        text: str,
        columns: Sequence[str],
        *,
        later: Sequence[str],
        key: str,
        free_text: Sequence[str],
    ) -> None:
        self._columns = {plain(name): name for name in (*columns, *later)}
        self._key, self._label = key, free_text[0]
        self._later, self._free_text = later, free_text
        self._lines = list(split_lines(text))
        self._header = self._find_header()
        self.delimiter = self._header.delimiter
        self.ignored: list[str] = []
        """Columns that we do not know."""
        self.totals: list[int] = []
        """The lines of totals that `rows` has passed over."""
        self._titles = split_cells(self._header.line, self.delimiter)
        self._names = self._column_names()

    def rows(self) -> Iterator[Row]:
        lines = self._lines[self._header.place + 1 :]
        titles = list(map(plain, self._titles))
        for line, cells in zip(lines, self._cells(lines), strict=True):
            self._require_plain_comment(line, cells)
            if len(cells) == len(titles) and list(map(plain, cells)) == titles:
                continue  # the header again, as when files are joined
            if self._is_total(cells):
                self.totals.append(line.number)
            elif named := self._named(line, cells):
                yield Row(line.number, named)

    def keys_above(self) -> Iterator[tuple[int, str]]:
        """What stands in the key's column on each line that was taken for a title."""
        column = self._names.index(self._key)
        for line in self._lines[: self._header.place]:
            cells = split_cells(line, self.delimiter)
            if len(cells) > max(column, 1):
                yield line.number, cells[column]

    def hint(self, title: str) -> str:
        """Suggests the column of `later` that an ignored title is nearly, if there is one."""
        absent = [name for name in self._later if name not in self._names]
        # Their names are short, so a looser match would take "layer" for "after".
        close = difflib.get_close_matches(title[:60].lower(), absent, n=1, cutoff=_NEARLY)
        return did_you_mean(
            close or [name for name in absent if name == _first_word(title).lower()]
        )

    def refuse_near_misses(self) -> None:
        for title in self.ignored:
            if hint := self.hint(title):
                raise self._unknown(title, hint)

    def _unknown(self, title: str, hint: str) -> LineError:
        choices = ", ".join(self._columns.values())
        message = f"unknown column {quoted(title)}{hint}; choose from {choices}"
        return LineError(self._header.line.number, message)

    def _find_header(self) -> _Header:
        """A title may mention the key too, so the line that names most columns is the header."""
        headers = list(islice(self._headers(), _HEADERS_TRIED))
        if not headers:
            raise HcclError(
                f"there is no header; begin with a line such as: {self._label},{self._key},size"
            )
        perfect = (each for each in headers if each.known > 1 and not each.unknown)
        return next(perfect, None) or max(headers, key=lambda each: (each.known, -each.unknown))

    def _headers(self) -> Iterator[_Header]:
        """The lines that could be the header. np.savetxt writes it as a comment."""
        for comments in (False, True):
            found = False
            for place, line in enumerate(self._lines):
                if comments and not line.text:
                    line = Line(line.number, re.sub(r"^#+(?=[\s\w])", "", line.comment), "")
                if self._key in line.text.lower() and (header := self._as_header(place, line)):
                    found = True
                    yield header
            if found:
                return

    def _as_header(self, place: int, line: Line) -> _Header | None:
        text = line.text.replace('"', "")
        for delimiter in [mark for mark in _DELIMITERS if mark in text] or [" "]:
            cells = [plain(cell) for cell in text.split(delimiter, MAX_COLUMNS)]
            if self._key in cells:
                known = len(self._columns.keys() & cells)
                unknown = sum(cell not in self._columns and not _is_aside(cell) for cell in cells)
                return _Header(place, line, delimiter, known, unknown)
        return None

    def _column_names(self) -> list[str | None]:
        """For each column, its name; None if it is ignored; or "" if it has no title."""
        number = self._header.line.number
        if sum(map(bool, self._titles)) > MAX_COLUMNS:
            raise LineError(number, f"there are more than the limit of {MAX_COLUMNS:,} columns")
        names = [self._columns.get(plain(title)) if title else "" for title in self._titles]
        if twice := [name for name, times in Counter(names).items() if name and times > 1]:
            raise LineError(number, f"there are two columns named {twice[0]}")
        if self._key not in names:
            raise LineError(number, f"there is no column {self._key}; check the quotation marks")
        absent = [name for name in self._columns.values() if name not in (*names, *self._later)]
        for title, name in zip(self._titles, names, strict=True):
            if name is None and not _is_aside(plain(title)):
                # A column that is nearly one of ours, or one with a unit, was meant to be read.
                if hint := suggestion(title, absent) or suggestion(_first_word(title), absent):
                    raise self._unknown(title, hint)
                self.ignored.append(title)
        return names

    def _cells(self, lines: list[Line]) -> Iterator[list[str]]:
        texts = [line.text for line in lines]
        free_text = [name in (None, *self._free_text) for name in self._names]
        if self.delimiter == " " and (
            rows := aligned_cells(self._header.line.text, texts, free_text)
        ):
            return iter(rows)
        return (split_cells(line, self.delimiter) for line in lines)

    def _require_plain_comment(self, line: Line, cells: list[str]) -> None:
        """Spreadsheets do not quote a cell such as `#1` or `layer # 2`, which hides its row."""
        hidden = 0 if self.delimiter == " " else line.comment.count(self.delimiter)
        fills_the_row = hidden and hidden + max(len(cells), 1) == len(self._names)
        if fills_the_row and (cells or re.match(r"#[0-9]", line.comment)):
            raise LineError(
                line.number,
                f"{quoted(line.comment)} could be cells or a comment; quote the cell, or put the "
                "comment on a line that begins with ##",
            )

    def _is_total(self, cells: list[str]) -> bool:
        """A row that is labelled as one, and has nothing but that label in the key's column."""
        column = self._names.index(self._key)
        key = cells[column] if column < len(cells) else ""
        if reads_as_empty(key):
            words = (cell for cell in cells if cell not in _NOTHING and not cell.isdigit())
            return _is_only_total(next(words, ""))
        return _is_only_total(key)

    def _named(self, line: Line, cells: list[str]) -> Cells:
        named = Cells()
        for index, cell in enumerate(cells):
            name = self._names[index] if index < len(self._names) else ""
            if cell in _NOTHING or (name != self._label and cell.lower() in _PANDAS_NOTHING):
                continue
            if name:
                named[name] = cell
            elif name == "" and index > self._index_column:
                mark = "a space" if self.delimiter == " " else repr(self.delimiter)
                raise LineError(
                    line.number,
                    f"{quoted(cell)} is under no column; quote a cell that holds {mark}",
                )
        return named

    @property
    def _index_column(self) -> int:
        """pandas leaves the title of its index empty. In Markdown, a bar comes before it."""
        return 1 if self.delimiter == "|" and self._names[:2] == ["", ""] else 0


def reads_as_empty(cell: str) -> bool:
    return cell in _NOTHING or cell.lower() in _PANDAS_NOTHING


def _first_word(title: str) -> str:
    return re.split(r"[\W_]", title)[0]


def _is_aside(title: str) -> bool:
    """Whether a column is plainly not meant for us."""
    return title in _REMARKS or _INDEX.fullmatch(title) is not None


def _is_only_total(cell: str) -> bool:
    """Not "all reduce", whose first word is a total's."""
    return names_a_total(cell) and not re.match(r"all[\s-]*[a-z]", cell, re.IGNORECASE)
