"""How the model declares a table, and compiles the functions that work on it.

Numba is quickest on NumPy arrays of records, so each table is one. A class whose annotations are
the types below describes a row, and `table` makes the array.
"""

import functools
from collections.abc import Callable
from typing import Annotated, Any

import numba
import numpy as np

NONE = -1
"""In place of a row number: no row."""

Cycles = Annotated[float, "f8", 0]
"""A duration, or a time since the run began. The names of times end in `_at`."""
Rough = Annotated[float, "f4", 0]
"""A time to seven digits, for a table with very many rows."""
Real = Annotated[float, "f8", 0]
Long = Annotated[int, "i8", 0]
Int = Annotated[int, "i4", 0]
Byte = Annotated[int, "i1", 0]
Bool = Annotated[bool, "i4", False]
Row = Annotated[int, "i4", NONE]
"""The number of a row in some table. It starts as NONE, where the other types start as zero."""

_OPTIONS: dict[str, Any] = {
    "_nrt": False,  # the loop allocates nothing, and counting references would dominate its time
    "error_model": "numpy",  # no test for division by zero
    "no_cpython_wrapper": True,  # Python never calls these functions
    "no_cfunc_wrapper": True,
}


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """For parts of the loop. They are inlined wherever they are called."""
    return numba.njit(forceinline=True, **_OPTIONS)(function)


def compiled_apart(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a part that is large and has several callers, or is seldom needed."""
    return numba.njit(**_OPTIONS)(function)


@functools.cache
def dtype_of(record: type) -> np.dtype[np.void]:
    """The widest fields come first, so that a row has no gaps and takes few cache lines."""
    fields = [(name, kind.__metadata__[0]) for name, kind in record.__annotations__.items()]
    return np.dtype(sorted(fields, key=lambda field: -np.dtype(field[1]).itemsize), align=True)


def table(record: type, shape: int | tuple[int, ...], /, **columns: Any) -> Any:
    """An array of `record`. Each of `columns` is one value for all rows, or one for each."""
    rows = np.zeros(shape, dtype_of(record))
    for name, kind in record.__annotations__.items():
        if start := kind.__metadata__[1]:
            rows[name] = start
    for name, value in columns.items():
        rows[name] = value
    return rows
