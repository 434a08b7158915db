"""Finds the square matrix of counts in a file, among its titles, labels and totals.

    Splits for 2 ranks            a title: it has fewer numbers than a row of counts, or words
            0     1  Total        the header: the last such line above the counts
    0       0  1200   1200        the body. Its first column is an index, as the header lists the
    1       3    45     48        same ranks, and its last column holds totals
    Total   3  1245   1248        a row of totals

What is left must be square, so a row or column that is dropped by mistake leads to a refusal.
Where only the shape speaks for dropping one, a warning says so.
"""

import re
from collections.abc import Sequence
from os import PathLike
from typing import NamedTuple

from hccl_compiler._matrix_rows import MAX_DIGITS, Cell, Row, split_rows
from hccl_compiler._numbers import Notation, is_number, rounding_doubt
from hccl_compiler._printable import quoted
from hccl_compiler._table import LineError, names_a_total
from hccl_compiler.errors import HcclError
from hccl_compiler.system import MAX_RANKS
from hccl_compiler.text import read_text

MAX_FILE_BYTES = 256 << 20

_Counts = list[tuple[int, ...]]


class Splits(NamedTuple):
    counts: tuple[tuple[int, ...], ...]
    warnings: tuple[str, ...]
    """A sentence for each guess."""


def read_splits(path: str | PathLike[str]) -> Splits:
    text = read_text(path, max_bytes=MAX_FILE_BYTES)
    try:
        matrix = _Matrix(split_rows(text))
    except HcclError as error:
        raise HcclError(f"{path}: {error}") from None
    return Splits(tuple(matrix.counts), tuple(f"In {path}, {guess}." for guess in matrix.guesses))


class _Matrix:
    """Peels what is no count off the rows of a file."""

    def __init__(self, rows: list[Row]) -> None:
        self.guesses: list[str] = []
        self._above, self._body, self._below = _sections(rows)
        self._header: list[Cell] = []
        self._labels: list[Cell] = []
        self._label_cells = 0
        self._take_header()
        self._take_labels()
        self.counts = _counts(self._body)
        self._drop_labelled_totals()
        self._drop_index_under_header()
        self._require_no_lost_row()
        self._drop_bare_index()
        self._drop_bare_totals()
        self._require_square()
        self._check_order_of_labels()
        self._warn_of_lookalikes()
        if doubt := rounding_doubt(cell for row in self._body for cell in row.cells):
            self.guesses.append(doubt)

    @property
    def _width(self) -> int:
        return len(self.counts[0])

    def _take_header(self) -> None:
        first, *others = self._body
        numbers = _numbers(first.cells)
        # pandas numbers the columns. With no index, that line is as wide as the rows under it.
        if len(others) == len(numbers) > 1 and _is_ranks(numbers):
            if len(first.cells) <= len(others[0].cells):
                self._header, self._body = first.cells, others
        elif wide := [row for row in self._above if len(row.cells) > 1]:
            self._header = wide[-1].cells

    def _take_labels(self) -> None:
        """Drops the columns that are empty, and those of words at the left."""
        body = self._body
        empty = {i for i, cell in enumerate(body[0].cells) if cell == ""}
        empty = {i for i in empty if all(row.cells[i : i + 1] in ([], [""]) for row in body)}
        if empty:
            body = [
                _with(row, [c for i, c in enumerate(row.cells) if i not in empty]) for row in body
            ]
        starts = [_label_length(row.cells) for row in body]
        if all(starts):
            self._label_cells = min(starts)
            if body[0].delimiter != " ":  # where a label of several words is still one cell
                starts = [self._label_cells] * len(body)
            self._labels = [
                " ".join(map(str, row.cells[:start]))
                for row, start in zip(body, starts, strict=True)
            ]
            body = [_with(row, row.cells[start:]) for row, start in zip(body, starts, strict=True)]
        self._body = body

    def _drop_labelled_totals(self) -> None:
        if not (self._header and names_a_total(self._header[-1]) and self._width > 1):
            return
        if len(self.counts) == self._width and not self._looks_totalled():
            return  # the header is a title whose last word is "total"
        if _rows_end_in_sums(self.counts) or _rows_end_in_sums([row[1:] for row in self.counts]):
            self._header = self._header[:-1]
            self.counts = [row[:-1] for row in self.counts]

    def _drop_index_under_header(self) -> None:
        """A header with one label too few says that the first column holds no counts."""
        names = [cell for cell in self._header if cell != ""]
        numbers, index = _numbers(names), [row[0] for row in self.counts]
        empty_corner = self._header[:1] == [""]
        if len(numbers) == self._width - 1 and len(names) <= self._width:
            names = numbers
            same_ranks = set(numbers) == set(index) or (_is_ranks(numbers) and _is_ranks(index))
            is_index = same_ranks and (empty_corner or len(numbers) > 1)
        else:
            is_index = empty_corner and len(names) == self._width - 1 and _is_ranks(index)
            is_index &= not self._labels
        if is_index and self._width > 1:
            self._above = [
                row for row in self._above if row.cells[: len(self._header)] != self._header
            ]
            self._header, self._labels = names, list(index)
            self.counts = [row[1:] for row in self.counts]

    def _require_no_lost_row(self) -> None:
        """A row with a bad or missing count looks like a title or a footer, so look again."""
        size = len(self.counts)
        for row in (*self._above, *self._below):
            numbers = _numbers(row.cells)
            if len(numbers) == size and _is_ranks(numbers) and row.cells[0] != numbers[0]:
                continue  # a header such as "rank 0  rank 1"
            cells = row.cells[self._label_cells :]
            if len(numbers) + row.cells.count("") == len(row.cells):
                lost = set(numbers) != {size}  # some tools begin with the size of the matrix
            else:
                mostly_counts = 2 * len(numbers) >= len(row.cells) >= max(self._width - 1, 1)
                lost = mostly_counts and (size < self._width or size == 1)
            if lost:
                _counts([_with(row, cells)])
                raise _shape_error(row.line, len(cells), size + 1)

    def _drop_bare_index(self) -> None:
        index = [row[0] for row in self.counts]
        if len(index) > 1 and self._width - len(index) in (1, 2) and _is_ranks(index):
            self.counts = [row[1:] for row in self.counts]
            if not self._labels and len(self._header) < len(index):
                self.guesses.append("the first column counts up, so it was taken for rank numbers")

    def _drop_bare_totals(self) -> None:
        if len(self.counts) == self._width + 1 > 2 and _ends_in_sums(self.counts):
            self.counts.pop()
            self.guesses.append("the last row is the sum of the others, so it was left out")
        elif len(self.counts) + 1 == self._width > 2 and _rows_end_in_sums(self.counts):
            self.counts = [row[:-1] for row in self.counts]
            self.guesses.append("the last column is the sum of the others, so it was left out")

    def _require_square(self) -> None:
        if max(len(self.counts), self._width) > MAX_RANKS:
            raise HcclError(f"the matrix has more than {MAX_RANKS} ranks")
        if len(self.counts) != self._width:
            raise _shape_error(self._body[0].line, self._width, len(self.counts))

    def _check_order_of_labels(self) -> None:
        rows, columns = list(map(str, self._labels)), list(map(str, self._header))
        columns = columns[-len(rows) :] if rows else []
        if rows != columns and sorted(rows) == sorted(columns):
            raise HcclError(
                "the rows and the columns name the ranks in different orders; sort both"
            )
        ranks = [re.findall(r"[0-9]{1,9}", label) for label in rows]
        numbers = [int(found[0]) for found in ranks if len(found) == 1]
        if len(numbers) == len(rows) and numbers != sorted(numbers):
            self.guesses.append("the rows are not in the order of their labels, which were ignored")

    def _looks_totalled(self) -> bool:
        counts = self.counts
        could_be = len(counts) > 2 and counts[-1][-1] > 0
        return could_be and _rows_end_in_sums(counts) and _ends_in_sums(counts)

    def _warn_of_lookalikes(self) -> None:
        """A matrix stays square with both a header and an index, or with both kinds of totals."""
        if len(self.counts) < 3:
            return
        top, left = self.counts[0][1:], [row[0] for row in self.counts[1:]]
        if not self._labels and _is_ranks(top) and list(top) == left and top[0] == 0:
            self.guesses.append(
                "the first row and column look like labels, but were read as counts"
            )
        if self._looks_totalled():
            self.guesses.append("the last row and column look like totals, but were read as counts")


def _sections(rows: list[Row]) -> tuple[list[Row], list[Row], list[Row]]:
    """The rows above the counts, those of the counts, and those below."""
    while len(rows) > 1 and names_a_total(next(cell for cell in rows[-1].cells if cell != "")):
        rows = rows[:-1]
    widths = [_width_of_counts(row.cells) for row in rows]
    if not (widest := max(widths, default=0)):
        _counts([row for row in rows if _numbers(row.cells)][-1:])
        raise HcclError("there are no counts in the file")
    first, end = widths.index(widest), len(rows) - widths[::-1].index(widest)
    return rows[:first], rows[first:end], rows[end:]


def _width_of_counts(cells: list[Cell]) -> int:
    """How many numbers follow the label, or 0 if words follow them."""
    rest = cells[_label_length(cells) :]
    numbers = len(_numbers(rest))
    return numbers if numbers + rest.count("") == len(rest) else 0


def _label_length(cells: list[Cell]) -> int:
    """How many cells come before the first number."""
    return next((i for i, cell in enumerate(cells) if _is_number(cell)), len(cells))


def _is_number(cell: Cell) -> bool:
    return isinstance(cell, int) or is_number(cell)


def _numbers(cells: list[Cell]) -> list[Cell]:
    return [cell for cell in cells if isinstance(cell, int) or is_number(cell)]


def _is_ranks(cells: Sequence[Cell]) -> bool:
    """Whether `cells` count up from 0 or from 1."""
    return any(list(cells) == list(range(start, start + len(cells))) for start in (0, 1))


def _ends_in_sums(counts: _Counts) -> bool:
    return all(sum(column[:-1]) == column[-1] for column in zip(*counts, strict=True))


def _rows_end_in_sums(counts: _Counts) -> bool:
    return all(sum(row[:-1]) == row[-1] for row in counts)


def _with(row: Row, cells: list[Cell]) -> Row:
    return row._replace(cells=cells)


def _counts(rows: list[Row]) -> _Counts:
    """The values of `rows`, which must all be as wide."""
    texts = {cell for row in rows for cell in row.cells if isinstance(cell, str)}
    between_commas = texts if all(row.delimiter == "," for row in rows) else ()
    notation = Notation(texts, whole_between_commas=between_commas)
    counts: _Counts = []
    for row in rows:
        try:
            counts.append(
                tuple(c if isinstance(c, int) else _count(c, notation) for c in row.cells)
            )
        except HcclError as error:
            raise LineError(row.line, error) from None
        if len(row.cells) != len(rows[0].cells):
            raise _shape_error(row.line, len(row.cells), len(rows))
    return counts


def _count(cell: str, notation: Notation) -> int:
    if not cell or cell.lower() == "nan":
        raise HcclError("a count is missing; write 0 for none")
    value = notation.read(cell)
    if value is None or not 0 <= value < 10**MAX_DIGITS or value != int(value):
        raise HcclError(f"{quoted(cell)} is not a count of elements")
    return int(value)


def _shape_error(line: int, counts: int, rows: int) -> HcclError:
    return HcclError(
        f"line {line} has {counts} counts, but the matrix has {rows} rows; "
        "it needs a row and a column for each rank"
    )
