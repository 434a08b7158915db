"""What a row of a workload table may be, and which cells suit each kind of row."""

import functools
from typing import Literal

from hccl_compiler._names import choose
from hccl_compiler.collective import REDUCING, Kind
from hccl_compiler.errors import HcclError
from sim.inputs.names import ROOTED
from sim.workloads._cells import GRAPH_COLUMNS, TOTALS, WORK_COLUMNS
from sim.workloads._columns import Cells
from sim.workloads._mesh import names_axes

UNITS: dict[str, Literal["grid", "recorded", "host"]] = {
    "compute": "grid",
    "kernel": "recorded",
    "host": "host",
}
"""The kinds of row that only take time, each with its `Compute.unit`."""
SEND, RECV = "send", "recv"

_KINDS: dict[str, str] = {str(kind): kind for kind in (*Kind, *UNITS, SEND, RECV)}
_EVERY_ROW = {"name", "collective", "stream", "after", "where", "ranks", "group"}
_MOVING = {"size", "dtype", "repeat", "chunk_bytes", "recorded_us"}
_AMOUNTS = ("size", "splits", TOTALS[0], "block_bytes")


@functools.lru_cache(maxsize=256)
def parse_row_kind(text: str) -> str:
    """A `Kind`, one of `UNITS`, `SEND` or `RECV`."""
    return choose("collective", text, _KINDS)


def kind_of(cells: Cells) -> str:
    if "collective" not in cells:
        raise HcclError("the collective is missing")
    return parse_row_kind(cells["collective"])


def needs_a_graph(cells: Cells) -> bool:
    """Whether the row says more than a plain list of collectives could."""
    group = cells.get("group", "")
    return (
        not isinstance(kind_of(cells), Kind)
        or any(column in cells for column in GRAPH_COLUMNS)
        or names_axes(group)
        or "/" in group
    )


def require_suitable(cells: Cells) -> None:
    """Raises `HcclError` if the row lacks a cell that its kind needs, or has one that it cannot."""
    kind = kind_of(cells)
    if unsuitable := [column for column in cells if column not in _columns_of(kind)]:
        raise HcclError(f"{unsuitable[0]} has no meaning with {kind}; leave it empty, or write -")
    if kind == SEND and "to" not in cells:
        raise HcclError("a send needs a receiver under to, such as pp=1 or a rank")
    if kind == RECV and not {"name", "where"} <= cells.keys():
        raise HcclError("a recv needs the name of its send, and its ranks under where")
    if kind == "host" and "time_us" not in cells:
        raise HcclError("host needs time_us")
    if cells.keys() & TOTALS and (missing := [name for name in TOTALS if name not in cells]):
        raise HcclError(f"{missing[0]} is missing")
    amounts = [column for column in _AMOUNTS if column in cells]
    if len(amounts) > 1:
        raise HcclError(f"give {amounts[0]} or {amounts[1]}, not both")
    if not amounts and kind not in (Kind.BARRIER, RECV, *UNITS):
        raise HcclError(f"{kind} needs a size")


@functools.cache
def _columns_of(kind: str) -> set[str]:
    if kind == RECV:
        return _EVERY_ROW
    if kind == SEND:
        return _EVERY_ROW | _MOVING | {"to"}
    if kind in UNITS:
        return _EVERY_ROW | {
            "repeat",
            *(["time_us"] if kind == "host" else [*WORK_COLUMNS, "dtype"]),
        }
    applies = {
        "op": kind in REDUCING,
        "root": kind in ROOTED,
        "splits": kind is Kind.ALL_TO_ALL_V,
        "skew": kind is Kind.ALL_TO_ALL_V,
        "block_bytes": kind not in (Kind.ALL_TO_ALL_V, Kind.BARRIER),
    }
    return {*_EVERY_ROW, *_MOVING, *TOTALS, "algorithm", *filter(applies.__getitem__, applies)}
