"""Array idioms that the checks share."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba  # pyright: ignore[reportMissingTypeStubs]
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
"""Of int64, or of bool where it is a mask."""

Int = Any
"""An integer that may be an element of an array, which NumPy's types cannot tell from a slice."""

NONE = -1

_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(function: _Function) -> _Function:
    """Compile an inner loop, once for each installation. A stray index raises, as in Python.

    The loop releases the GIL, so that another thread can end the process at a Ctrl-C.
    """
    compiled = cast(Any, numba).njit(cache=True, boundscheck=True, nogil=True)
    return cast(_Function, compiled(function))


def ints(values: Any) -> Array:
    return np.array(values, np.int64)


def first(mask: Array) -> int | None:
    """The index of the first true element."""
    return int(mask.argmax()) if mask.any() else None


def run_starts(*columns: Array) -> Array:
    """Marks the rows that differ from the row before."""
    starts = np.zeros(len(columns[0]), np.bool_)
    starts[:1] = True
    for column in columns:
        starts[1:] |= column[1:] != column[:-1]
    return starts


def offsets(counts: Array) -> Array:
    """Where each of some runs begins when they lie back to back, and then where the last ends."""
    return np.concatenate([ints([0]), np.cumsum(counts, dtype=np.int64)])


def expand(low: Array, high: Array) -> tuple[Array, Array]:
    """Every pair (i, n) with low[i] <= n < high[i], in order."""
    counts = high - low
    rows = np.repeat(np.arange(len(low)), counts)
    return rows, np.arange(len(rows)) + (low - offsets(counts)[:-1])[rows]


def least_from_here(values: Array, starts: Array) -> Array:
    """For each value, the least of it and those after it in its run. None may be negative."""
    lift = np.cumsum(starts) * (int(values.max(initial=0)) + 1)
    return np.minimum.accumulate((values + lift)[::-1])[::-1] - lift


def find(keys: Array, wanted: Array) -> Array:
    """The index of each of `wanted` in the sorted `keys`, or NONE."""
    if not len(keys):
        return np.full(len(wanted), NONE)
    index = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    return np.where(keys[index] == wanted, index, NONE)


@kernel
def lower_bound(values: Array, low: Int, high: Int, value: Int) -> int:
    """The first index from `low` to `high` whose value is not below `value`, or else `high`."""
    while low < high:
        middle = (low + high) // 2
        if values[middle] < value:
            low = middle + 1
        else:
            high = middle
    return low


class Groups:
    """Values by key. Those of one key keep their order."""

    def __init__(self, keys: Array, values: Array) -> None:
        order = np.argsort(keys, kind="stable")
        self._keys, self._values = keys[order], values[order]

    def of(self, key: Int) -> Array:
        return self._values[self._keys.searchsorted(key) : self._keys.searchsorted(key, "right")]
