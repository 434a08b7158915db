"""Spanning trees over positions 0 to n - 1, with 0 the root.

A tree is a list of levels, leaves first, and a level is a column of children with a column of
their parents. A reduction climbs it and a broadcast descends it.
"""

import numpy as np

from hccl_compiler.columns import Ints

Tree = list[tuple[Ints, Ints]]


def star(n: int) -> Tree:
    children = _column(1, n)
    return [(children, np.zeros_like(children))] if n > 1 else []


def chain(n: int) -> Tree:
    return [(_column(child, child + 1), _column(child - 1, child)) for child in range(n - 1, 0, -1)]


def binomial(n: int, radix: int = 2) -> Tree:
    """Each level folds the upper half onto the lower, or with a higher radix, all other parts onto
    the lowest. Rotated to every root at once, it is recursive halving, which wastes no bytes.
    """
    levels = [(_column(part, min(radix * part, n)), part) for part in _powers_below(n, radix)]
    return [(children, children % part) for children, part in levels]


def binary(n: int) -> Tree:
    """In heap order, so the upper half of the positions are leaves."""
    levels = [_column(2 * width - 1, min(4 * width - 1, n)) for width in _powers_below(n)]
    return [(children, (children - 1) // 2) for children in levels if len(children)]


def _powers_below(n: int, radix: int = 2) -> list[int]:
    return [radix**power for power in reversed(range(n.bit_length())) if radix**power < n]


def _column(start: int, stop: int) -> Ints:
    return np.arange(start, stop)[:, None]
