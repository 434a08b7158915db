"""Reads the element counts of an AllToAllv from a text matrix."""

from os import PathLike

from hccl_compiler import _matrix

MAX_FILE_BYTES = _matrix.MAX_FILE_BYTES


def load_splits(path: str | PathLike[str]) -> tuple[tuple[int, ...], ...]:
    """A square matrix with a row for each sender and a column for each receiver.

    Commas, semicolons, tabs, bars or spaces part the counts. Blank lines, comments (`#` or `//`),
    titles, labels of columns and rows, and totals are skipped. docs/workloads.md has the details.
    """
    return _matrix.read_splits(path).counts
