"""Turns the rows of a workload table into steps."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import numpy as np

from hccl_compiler._matrix import Splits, read_splits
from hccl_compiler._numbers import Notation, rounding_doubt
from hccl_compiler._printable import quoted
from hccl_compiler._table import LineError
from hccl_compiler.collective import REDUCING, Collective, Kind
from hccl_compiler.errors import HcclError
from hccl_compiler.system import MAX_RANKS
from hccl_compiler.text import read_text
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
from sim.workloads._columns import Cells, Row, Table
from sim.workloads._limits import (
    MAX_MEMBERS,
    MAX_REPEAT,
    MAX_STEP_BYTES,
    MAX_STEPS,
    MAX_TABLE_BYTES,
    require_few_pairs,
)
from sim.workloads._pairwise import Spread, draw_splits
from sim.workloads._workload import Step, Workload, sentence

_TOTALS = tuple(
    f"{side}_{which}_kB" for side in ("input", "output") for which in ("min", "mean", "max")
)
_COLUMNS = (
    *("name", "collective", "size", "dtype", "op", "root", "ranks", "group", "splits"),
    *("repeat", "algorithm", *_TOTALS),
)
_WHOLE_COLUMNS = ("size", "root", "ranks", "repeat")
_KB = 1000
_RANGE = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4})(?::([1-9][0-9]{0,3}))?)?")
_GROUPED_WITH_UNIT = re.compile(r"([0-9]+[,' ][0-9][0-9,.' ]*+)([KMGTB][IB]{0,2})", re.IGNORECASE)

_RANKS = tuple(range(MAX_RANKS))
"""Groups are cut from this one, so that they share its numbers."""


def load_table(path: Path, ranks: int | None, seed: int) -> Workload:
    text = read_text(path, max_bytes=MAX_TABLE_BYTES)
    try:
        table = Table(text, _COLUMNS, key="collective", label="name")
        reader = _Reader(table, path.parent, ranks)
        steps = reader.steps(seed)
    except HcclError as error:
        raise HcclError(f"{path}{',' if isinstance(error, LineError) else ':'} {error}") from None
    if not steps:
        raise HcclError(f"{path} lists no collective")

    columns = [row.cells.keys() for row in reader.rows]
    drawn = any(
        step.collective.kind is Kind.ALL_TO_ALL_V and "splits" not in given
        for step, given in zip(steps, columns, strict=True)
    )
    notes = [f"pairwise sizes are drawn with seed {seed}"] if drawn else []
    warnings = [*_dropped(table), *reader.warnings]
    used = Workload(name=path.stem, steps=steps).ranks
    # A group such as 0-15:4 leaves out the job's last ranks, so it does not give their number.
    has_groups = any("group" in given for given in columns)
    if ranks is not None and (ranks < used or (ranks > used and not has_groups)):
        raise HcclError(f"{path} is for {used} ranks, not {ranks}")
    if ranks is not None and ranks > used:
        notes.append(f"no collective uses a rank above {used - 1}")
    takes_ranks = any(not given & {"ranks", "group", "splits"} for given in columns)
    if takes_ranks and ranks is None and used > DEFAULT_RANKS:
        notes.append(
            f"rows that name no ranks run on {DEFAULT_RANKS}; for all, give --ranks {used}"
        )
        warnings.append(sentence(notes[-1]))
    workload = Workload(name=path.stem, steps=steps, notes=tuple(notes), warnings=tuple(warnings))
    return replace(workload, min_ranks=ranks) if ranks and ranks > used else workload


def _dropped(table: Table) -> Iterator[str]:
    for title in table.ignored:
        yield f"The column {quoted(title)} is unknown, so it was ignored."
    if table.totals:
        lines = ", ".join(map(str, table.totals[:10])) + ", ..." * (len(table.totals) > 10)
        yield f"Rows of totals were left out, at line {lines}."
    for line, key in table.keys_above():
        with suppress(HcclError):
            kind = parse_kind(key)
            yield f"Line {line} names {kind}, but it is above the header, so it was ignored."
            return


class _Reader:
    def __init__(self, table: Table, folder: Path, ranks: int | None) -> None:
        self._folder, self._ranks, self._ignored = folder, ranks, table.ignored
        self._matrices: dict[str, Splits] = {}
        self.rows: list[Row] = []
        for row in table.rows():
            if len(self.rows) == MAX_STEPS:
                raise LineError(row.line, f"there are more than the limit of {MAX_STEPS:,} steps")
            self.rows.append(row)
        whole, totals = (
            {row.cells[name] for row in self.rows for name in names if name in row.cells}
            for names in (_WHOLE_COLUMNS, _TOTALS)
        )
        between_commas = whole if table.delimiter == "," else ()
        self._notation = Notation(whole | totals, whole_between_commas=between_commas)

    @property
    def warnings(self) -> list[str]:
        found = [warning for matrix in self._matrices.values() for warning in matrix.warnings]
        cells = (row.cells.get(name) for row in self.rows for name in _WHOLE_COLUMNS)
        if doubt := rounding_doubt(cells):
            found.append(f"The number {doubt}.")
        return found

    def steps(self, seed: int) -> tuple[Step, ...]:
        self._require_within_limits()
        known: dict[object, Collective] = {}
        steps: list[Step] = []
        for place, (line, cells) in enumerate(self.rows):
            with self._at(line):
                collective = known.get(key := _identity(cells))
                if collective is None:
                    # Each row has a random stream of its own, so editing one leaves the others.
                    collective = self._collective(cells, seed=[seed, place])
                    if collective.splits is None or "splits" in cells:
                        known[key] = collective
                step = Step(
                    name=cells.get("name", f"step {place + 1}"),
                    collective=collective,
                    repeat=self._whole(cells, "repeat", 1, MAX_REPEAT) if "repeat" in cells else 1,
                    algorithm=parse_algorithm(cells.get("algorithm", "auto")),
                )
            steps.append(step)
        return tuple(steps)

    def _require_within_limits(self) -> None:
        """Counts the memory that the steps will take, before any is built."""
        pairs = members = 0
        seen: dict[object, int] = {}
        for line, cells in self.rows:
            with self._at(line):
                if (key := _identity(cells)) not in seen:
                    exchanges, size = _kind(cells) is Kind.ALL_TO_ALL_V, len(self._group(cells))
                    seen[key] = size**2 if exchanges else 0
                    members += size
                pairs += seen[key]
                require_few_pairs(pairs)
                if members > MAX_MEMBERS:
                    raise HcclError(
                        f"the steps have more than the limit of {MAX_MEMBERS:,} members in all"
                    )

    @contextmanager
    def _at(self, line: int) -> Iterator[None]:
        try:
            yield
        except HcclError as error:
            unknown = (
                f" (the column {quoted(self._ignored[0])} is unknown)" if self._ignored else ""
            )
            raise LineError(line, f"{error}{unknown}") from None

    def _collective(self, cells: Cells, seed: list[int]) -> Collective:
        kind, dtype = _kind(cells), parse_dtype(cells.get("dtype", "fp32"))
        element_bytes, group = ELEMENT_BYTES[dtype], self._group(cells)
        splits = self._matrix(cells).counts if "splits" in cells else None
        rng = np.random.default_rng(seed) if kind is Kind.ALL_TO_ALL_V else 0

        size = 0
        if "size" in cells:
            size = self._size(cells)
        elif _TOTALS[0] in cells:
            sent, received = (self._spread(cells, s, element_bytes) for s in ("input", "output"))
            size = max(sent.greatest, received.greatest) * element_bytes
            if kind is Kind.ALL_TO_ALL_V:
                splits = draw_splits(sent, received, len(group), np.random.default_rng(rng))
        if size and kind is Kind.BARRIER:
            raise HcclError("a barrier has no size; leave it empty, or write -")
        if size and splits is None and not count_for_size(kind, len(group), size, element_bytes):
            raise HcclError(f"{size} bytes round down to nothing for {kind} on {len(group)} ranks")

        op = parse_op(cells.get("op", "sum"))
        root = self._whole(cells, "root", 0, len(group) - 1) if "root" in cells else 0
        if splits is None:
            made = Collective.of_size(kind, group, size, dtype=dtype, op=op, root=root, seed=rng)
        else:
            made = Collective(kind=kind, group=group, dtype=dtype, splits=splits)
        made.validate()
        return made

    def _matrix(self, cells: Cells) -> Splits:
        if (name := cells["splits"]) not in self._matrices:
            self._matrices[name] = read_splits(self._folder / name)
        return self._matrices[name]

    def _group(self, cells: Cells) -> tuple[int, ...]:
        count = self._whole(cells, "ranks", 1, MAX_RANKS) if "ranks" in cells else None
        if "group" in cells:
            group = _parse_group(cells["group"])
            if count not in (None, len(group)):
                raise HcclError(f"the group has {len(group)} ranks, but ranks is {cells['ranks']}")
            return group
        if count is None:
            count = len(self._matrix(cells).counts) if "splits" in cells else self._ranks
        if count is None and _TOTALS[0] in cells:
            raise HcclError("totals need the number of ranks; give --ranks, or a ranks column")
        return _RANKS[: count or DEFAULT_RANKS]

    def _size(self, cells: Cells) -> int:
        text = cells["size"]
        if not text.startswith("-") and self._read("size", text) is not None:
            return self._whole(cells, "size", 0, MAX_STEP_BYTES)
        match = _GROUPED_WITH_UNIT.fullmatch(text)  # such as "1,024 KiB" or "1,5M"
        if match and (number := self._read("size", match[1].strip())) is not None:
            text = f"{number:f}{match[2]}"
        return parse_size(text)

    def _spread(self, cells: Cells, side: str, element_bytes: int) -> Spread:
        names = [name for name in _TOTALS if name.startswith(side)]
        sizes = [self._number(cells, name, 0, MAX_STEP_BYTES // _KB) for name in names]
        if sizes != sorted(sizes):
            raise HcclError(f"the {side}'s min, mean and max are out of order")
        return Spread(*(int(size * _KB) // element_bytes for size in sizes))

    def _whole(self, cells: Cells, column: str, least: int, most: int) -> int:
        if (number := self._number(cells, column, least, most)) != int(number):
            raise HcclError(f"{column} must be a whole number, not {cells[column]!r}")
        return int(number)

    def _number(self, cells: Cells, column: str, least: int, most: int) -> Decimal:
        number = self._read(column, cells[column])
        if number is None or not least <= number <= most:
            raise HcclError(
                f"{column} must be a number from {least} to {most:,}, not {quoted(cells[column])}"
            )
        return number

    def _read(self, column: str, text: str) -> Decimal | None:
        try:
            return self._notation.read(text)
        except HcclError as error:
            raise HcclError(f"{column} {error}") from None


def _identity(cells: Cells) -> object:
    """What makes two rows the same collective."""
    return tuple(item for item in cells.items() if item[0] not in ("name", "repeat", "algorithm"))


def _kind(cells: Cells) -> Kind:
    """The row's collective, once it is known to suit the other cells."""
    if "collective" not in cells:
        raise HcclError("the collective is missing")
    kind = parse_kind(cells["collective"])
    meant = {"op": kind in REDUCING, "root": kind in ROOTED, "splits": kind is Kind.ALL_TO_ALL_V}
    for column, applies in meant.items():
        if column in cells and not applies:
            raise HcclError(f"{column} has no meaning with {kind}; leave it empty, or write -")
    if cells.keys() & _TOTALS and (missing := [name for name in _TOTALS if name not in cells]):
        raise HcclError(f"{missing[0]} is missing")
    amounts = [column for column in ("size", "splits", _TOTALS[0]) if column in cells]
    if len(amounts) > 1:
        raise HcclError(f"give {amounts[0]} or {amounts[1]}, not both")
    if kind is not Kind.BARRIER and not amounts:
        raise HcclError(f"{kind} needs a size")
    return kind


@functools.lru_cache(maxsize=256)
def _parse_group(text: str) -> tuple[int, ...]:
    if text.isdigit():  # more likely meant as a count
        raise HcclError(f"group {quoted(text)} is one rank; put a number of ranks under ranks")
    group: list[int] = []
    listed = text.strip("[]() ")  # pandas saves a list as "[0, 3, 5]"
    for part in re.split(r"[,+\s]+", listed, maxsplit=MAX_RANKS):
        match = _RANGE.fullmatch(part)
        if not match or int(match[1]) > int(match[2] or match[1]) or len(group) >= MAX_RANKS:
            raise HcclError(f"{quoted(text)} is not a group; write 8-15, 0-63:8 or 0+3+5")
        ranks = range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1))
        if ranks[-1] >= MAX_RANKS:
            raise HcclError(f"a rank must be from 0 to {MAX_RANKS - 1:,}, not {ranks[-1]}")
        group += _RANKS[ranks.start : ranks.stop : ranks.step]
    return tuple(group)
