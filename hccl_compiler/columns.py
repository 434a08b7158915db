"""Small tools for tables that are held as NumPy columns.

A run is a stretch of rows that are equal in some columns, as a sort leaves them:

>>> starts = run_starts(np.array([7, 7, 7, 9, 9]))
>>> starts.tolist(), run_numbers(starts).tolist(), offsets_in_runs(starts).tolist()
([True, False, False, True, False], [0, 0, 0, 1, 1], [0, 1, 2, 0, 1])
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.signedinteger[Any]]
Floats = NDArray[np.floating[Any]]
Mask = NDArray[np.bool_]

NO_ROWS: Ints = np.zeros(0, np.int64)

_FEW_ROWS, _LONG_STRETCH = 256, 100  # for which NumPy's stable sort is the quicker


def run_starts(*columns: Ints) -> Mask:
    """Which rows differ from the row before in some column."""
    starts = np.zeros(len(columns[0]), bool)
    starts[:1] = True
    for column in columns:
        starts[1:] |= column[1:] != column[:-1]
    return starts


def run_numbers(starts: Mask) -> Ints:
    """For each row, the number of its run."""
    return np.cumsum(starts) - 1


def offsets_in_runs(starts: Mask, sizes: Ints | None = None) -> Ints:
    """For each row, the total size of the earlier rows of its run. A size is one by default."""
    before = np.arange(len(starts)) if sizes is None else np.cumsum(sizes) - sizes
    return before - before[np.flatnonzero(starts)][run_numbers(starts)]


def stable_order(key: Ints) -> Ints:
    """The rows by ascending key, with ties left in order.

    NumPy sorts plain numbers far more quickly than it sorts rows, unless they are in long
    ascending stretches already. So where there is room, a key takes its row along in its low bits.
    """
    bits = len(key).bit_length()
    if (
        len(key) <= _FEW_ROWS
        or np.count_nonzero(key[1:] < key[:-1]) < len(key) // _LONG_STRETCH
        or key.dtype != np.int64
        or max(-int(key.min()), int(key.max())) >= 1 << (63 - bits)
    ):
        return np.argsort(key, kind="stable")
    both = key << bits
    both |= np.arange(len(key))
    both.sort()
    return both & ((1 << bits) - 1)


def positions(order: Ints) -> Ints:
    """The inverse of a permutation: where each row went."""
    inverse = np.empty(len(order), np.int64)
    inverse[order] = np.arange(len(order))
    return inverse


def joined(*parts: Ints) -> Ints:
    return np.concatenate([NO_ROWS, *parts])
