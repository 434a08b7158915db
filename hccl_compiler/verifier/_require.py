"""What the checks of a program's tables share. A field may hold anything until it is checked."""

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np

from hccl_compiler.program import Buffer
from hccl_compiler.verifier._arrays import Array, first
from hccl_compiler.verifier._error import VerificationError

MAX_BUFFER_BYTES = 1 << 48
"""In all, so that a rank and an offset fit in 63 bits."""


def require(holds: object, problem: str) -> None:
    if not holds:
        raise VerificationError(f"bad program: {problem}")


def require_rows(name: str, table: Array, holds: Array, problem: str) -> None:
    if (row := first(~holds)) is not None:
        rank = int(table["rank"][row])
        raise VerificationError(
            f"bad program: row {row} of the {name} table, for rank {rank}: {problem}", rank
        )


def within(value: object, low: int, high: int) -> bool:
    return isinstance(value, int | np.integer) and low <= int(value) <= high  # pyright: ignore[reportUnknownArgumentType]


def all_within(values: Any, low: int, high: int) -> bool:
    if not is_list_of(values, object):
        return False
    if set(map(type, values)) == {int}:  # the usual case, and there may be millions
        return low <= min(values) and max(values) <= high
    return all(within(value, low, high) for value in values)


def is_list_of(values: Any, kind: Any) -> bool:
    items: Sequence[object] = values
    is_list = isinstance(values, tuple | list | range)
    return is_list and (kind is object or all(isinstance(item, kind) for item in items))


def require_layout(name: str, table: Any, dtype: np.dtype[np.void]) -> None:
    layout = getattr(table, "ndim", None), getattr(table, "dtype", None)
    require(layout == (1, dtype), f"its {name} table has the wrong layout")


def require_in_buffer(
    buffers: list[Buffer], what: str, address: int, size: int, alignment: int
) -> None:
    """`buffers` are in order of address."""
    outside = f"{what} does not lie within one buffer"
    require(buffers and within(address, buffers[0].address, 1 << 62), outside)
    buffer = buffers[bisect.bisect_right(buffers, address, key=lambda b: b.address) - 1]
    require(address + size <= buffer.address + buffer.bytes, outside)
    require(address % alignment == 0, f"{what} is misaligned")
