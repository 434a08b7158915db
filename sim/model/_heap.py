"""A binary heap in a table of `Distant` rows, as the loop may not allocate one for `heapq`."""

from typing import Any

from sim.model._records import compiled, compiled_apart


@compiled
def _key(row: Any) -> tuple[int, int]:
    return row.tick, row.order


@compiled
def _fill(row: Any, tick: int, order: int, event: int) -> None:
    row.tick, row.order, row.event = tick, order, event


@compiled_apart
def push(rows: Any, count: int, tick: int, order: int, event: int) -> None:
    """Adds to a heap of `count` rows."""
    hole = count
    while hole and (tick, order) < _key(rows[(hole - 1) // 2]):
        parent = rows[(hole - 1) // 2]
        _fill(rows[hole], parent.tick, parent.order, parent.event)
        hole = (hole - 1) // 2
    _fill(rows[hole], tick, order, event)


@compiled_apart
def pop(rows: Any, count: int) -> None:
    """Removes the first of `count` rows. The last one sinks from the top to its new place."""
    hole, count = 0, count - 1
    last = rows[count]
    while 2 * hole + 1 < count:
        child = 2 * hole + 1
        if child + 1 < count and _key(rows[child + 1]) < _key(rows[child]):
            child += 1
        if _key(last) < _key(rows[child]):
            break
        _fill(rows[hole], rows[child].tick, rows[child].order, rows[child].event)
        hole = child
    _fill(rows[hole], last.tick, last.order, last.event)
