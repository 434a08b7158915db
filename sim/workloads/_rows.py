"""Turns the rows of a workload file into collectives."""

import re
from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import numpy as np

from hccl_compiler.collective import REDUCING, Collective, Kind
from hccl_compiler.errors import HcclError
from hccl_compiler.splits import load_splits
from hccl_compiler.system import MAX_RANKS
from rtl.spec.wqe import ELEMENT_BYTES
from sim.inputs.names import (
    DEFAULT_RANKS,
    ROOTED,
    parse_algorithm,
    parse_dtype,
    parse_kind,
    parse_op,
)
from sim.inputs.sizes import count_for_size, parse_size
from sim.workloads._pairwise import Spread, draw_splits
from sim.workloads._table import read_table
from sim.workloads._workload import Step, Workload

_TOTALS = tuple(
    f"{side}_{which}_kB" for side in ("input", "output") for which in ("min", "mean", "max")
)
_COLUMNS = (
    *("name", "collective", "size", "dtype", "op", "root", "ranks", "group", "splits"),
    *("repeat", "algorithm", *_TOTALS),
)
_MAX_REPEAT = 10**9
_MAX_KB = 10**10
_DECIMAL = re.compile(r"[0-9]{1,20}(\.[0-9]{0,20})?([eE][+-]?[0-9]{1,2})?")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([.,' ][0-9]{3})+")
_RANGE = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4})(?::([1-9][0-9]{0,3}))?)?")

_Cells = Mapping[str, str]
_Splits = tuple[tuple[int, ...], ...]


def load_table(path: Path, ranks: int | None, seed: int) -> Workload:
    steps: list[Step] = []
    drawn = takes_ranks = False
    for line, cells in read_table(path, _COLUMNS, key="collective"):
        try:
            # Each row has a stream of its own, so that editing one leaves the others alone.
            rng = np.random.default_rng([seed, len(steps)])
            collective = _collective(cells, path.parent, ranks, rng)
            repeat = _whole(cells, "repeat", 1, _MAX_REPEAT) if "repeat" in cells else 1
            algorithm = parse_algorithm(cells.get("algorithm", "auto"))
        except HcclError as error:
            raise HcclError(f"{path}, line {line}: {error}") from None
        name = cells.get("name", f"step {len(steps) + 1}")
        steps.append(Step(name=name, collective=collective, repeat=repeat, algorithm=algorithm))
        drawn |= collective.kind is Kind.ALL_TO_ALL_V and "splits" not in cells
        takes_ranks |= not cells.keys() & {"ranks", "group", "splits"}
    if not steps:
        raise HcclError(f"{path} lists no collective")
    notes = (f"pairwise sizes are drawn with seed {seed}",) if drawn else ()
    workload = Workload(name=path.stem, steps=tuple(steps), notes=notes)
    if ranks not in (None, workload.ranks):  # a row that takes them has that many at least
        raise HcclError(f"{path} is for {workload.ranks} ranks, not {ranks}")
    if takes_ranks and ranks is None and workload.ranks > DEFAULT_RANKS:
        note = f"rows that name no ranks run on {DEFAULT_RANKS}; for all, give --ranks"
        return replace(workload, notes=(*notes, f"{note} {workload.ranks}"))
    return workload


def _collective(
    cells: _Cells, folder: Path, ranks: int | None, rng: np.random.Generator
) -> Collective:
    if "collective" not in cells:
        raise HcclError("the collective is missing")
    kind, dtype = parse_kind(cells["collective"]), parse_dtype(cells.get("dtype", "fp32"))
    _require_fitting_columns(kind, cells)
    element_bytes = ELEMENT_BYTES[dtype]
    splits = load_splits(folder / cells["splits"]) if "splits" in cells else None
    group = _group(cells, ranks if splits is None else len(splits))

    size = 0
    if "size" in cells:
        size = _size(cells)
    elif _TOTALS[0] in cells:
        sent, received = (_spread(cells, side, element_bytes) for side in ("input", "output"))
        size = max(sent.greatest, received.greatest) * element_bytes
        if kind is Kind.ALL_TO_ALL_V:
            splits = draw_splits(sent, received, len(group), rng)
    if size and splits is None and not count_for_size(kind, len(group), size, element_bytes):
        raise HcclError(f"{size} bytes round down to nothing for {kind} on {len(group)} ranks")

    op = parse_op(cells.get("op", "sum") if kind in REDUCING else "sum")
    root = _whole(cells, "root", 0, len(group) - 1) if "root" in cells else 0
    if splits is None:
        collective = Collective.of_size(kind, group, size, dtype=dtype, op=op, root=root, seed=rng)
    else:
        collective = Collective(kind=kind, group=group, dtype=dtype, splits=splits)
    collective.validate()
    return collective


def _require_fitting_columns(kind: Kind, cells: _Cells) -> None:
    meant = {"op": kind in REDUCING, "root": kind in ROOTED, "splits": kind is Kind.ALL_TO_ALL_V}
    for column, applies in meant.items():
        if column in cells and not applies:
            raise HcclError(f"{column} has no meaning with {kind}; leave it empty, or write -")
    if cells.keys() & _TOTALS and (missing := [name for name in _TOTALS if name not in cells]):
        raise HcclError(f"{missing[0]} is missing")
    amounts = [column for column in ("size", "splits", _TOTALS[0]) if column in cells]
    if len(amounts) > 1:
        raise HcclError(f"give {amounts[0]} or {amounts[1]}, not both")
    if kind is Kind.BARRIER and amounts and cells.get("size") != "0":
        raise HcclError("a barrier has no size; leave it empty, or write -")
    if kind is not Kind.BARRIER and not amounts:
        raise HcclError(f"{kind} needs a size")


def _group(cells: _Cells, default: int | None) -> tuple[int, ...]:
    if "group" not in cells:
        if "ranks" in cells:
            return tuple(range(_whole(cells, "ranks", 1, MAX_RANKS)))
        if default is None and _TOTALS[0] in cells:
            raise HcclError("totals need the number of ranks; give --ranks, or a ranks column")
        return tuple(range(default or DEFAULT_RANKS))
    if cells["group"].isdigit():  # more likely meant as a count
        raise HcclError(f"group {cells['group']!r} is one rank; put a number of ranks under ranks")
    group: list[int] = []
    for part in re.split(r"[,+\s]+", cells["group"], maxsplit=MAX_RANKS):
        match = _RANGE.fullmatch(part)
        if not match or int(match[1]) > int(match[2] or match[1]) or len(group) >= MAX_RANKS:
            raise HcclError(f"{cells['group'][:40]!r} is not a group; write 8-15, 0-63:8 or 0+3+5")
        group += range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1))
    if "ranks" in cells and _whole(cells, "ranks", 1, MAX_RANKS) != len(group):
        raise HcclError(f"the group has {len(group)} ranks, but ranks is {cells['ranks']}")
    return tuple(group)


def _size(cells: _Cells) -> int:
    if _DECIMAL.fullmatch(cells["size"]) or _GROUPED.fullmatch(cells["size"]):
        return _whole(cells, "size", 0, _MAX_KB * 1000)
    return parse_size(cells["size"])


def _spread(cells: _Cells, side: str, element_bytes: int) -> Spread:
    sizes = [_number(cells, name, 0, _MAX_KB) for name in _TOTALS if name.startswith(side)]
    if sizes != sorted(sizes):
        raise HcclError(f"the {side}'s min, mean and max are out of order")
    return Spread(*(int(size * 1000) // element_bytes for size in sizes))


def _number(cells: _Cells, column: str, least: int, most: int) -> Decimal:
    text = cells[column]
    if _GROUPED.fullmatch(text):
        raise HcclError(f"{column} {text!r} is ambiguous; write it with no separators")
    if not _DECIMAL.fullmatch(text) or not least <= Decimal(text) <= most:
        raise HcclError(f"{column} must be a number from {least} to {most:,}, not {text[:40]!r}")
    return Decimal(text)


def _whole(cells: _Cells, column: str, least: int, most: int) -> int:
    if (number := _number(cells, column, least, most)) != int(number):
        raise HcclError(f"{column} must be a whole number, not {cells[column]!r}")
    return int(number)
