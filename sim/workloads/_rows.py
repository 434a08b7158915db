"""Turns the rows of a workload table into calls of a `WorkloadBuilder`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from hccl_compiler._matrix import Splits, read_splits
from hccl_compiler._printable import quoted
from hccl_compiler._table import LineError
from hccl_compiler.collective import Kind
from hccl_compiler.errors import HcclError
from hccl_compiler.system import MAX_RANKS
from hccl_compiler.text import read_text
from rtl.spec.wqe import ELEMENT_BYTES
from sim.inputs.names import DEFAULT_RANKS, parse_dtype, parse_op
from sim.workloads import _builder
from sim.workloads._builder import WorkloadBuilder
from sim.workloads._cells import LATER_COLUMNS, LIST_COLUMNS, TOTALS, WORK_COLUMNS, Numbers
from sim.workloads._columns import Cells, Row, Table
from sim.workloads._limits import (
    MAX_MEMBERS,
    MAX_REPEAT,
    MAX_STEP_BYTES,
    MAX_STEPS,
    MAX_TABLE_BYTES,
    require_few_pairs,
)
from sim.workloads._mesh import ALL_RANKS, Groups, Mesh, Ranks, names_axes
from sim.workloads._order import UnknownNameError, UnmatchedReceiveError, require_few_parts
from sim.workloads._pairwise import Spread, draw_splits
from sim.workloads._row_kinds import (
    RECV,
    SEND,
    UNITS,
    kind_of,
    needs_a_graph,
    parse_row_kind,
    require_suitable,
)
from sim.workloads._workload import Workload, sentence

_KB = 1000
_PLACING = ("ranks", "group", "where", "splits")
"""The columns that can say which ranks a row is for."""


def load_table(path: Path, ranks: int | None, seed: int, mesh: Mesh | None = None) -> Workload:
    text = read_text(path, max_bytes=MAX_TABLE_BYTES)
    try:
        table = Table(
            text,
            LIST_COLUMNS,
            later=LATER_COLUMNS,
            key="collective",
            free_text=("name", "stream", "after"),
        )
        reader = _Reader(table, path.parent, ranks, mesh or Mesh())
        workload = reader.workload(path.stem, seed) if reader.rows else None
    except HcclError as error:
        raise HcclError(f"{path}{',' if isinstance(error, LineError) else ':'} {error}") from None
    if workload is None:
        raise HcclError(f"{path} lists no collective")

    notes = list(workload.notes)
    warnings = [*_dropped(table), *reader.warnings, *workload.warnings]
    used = reader.used_ranks
    # A group such as 0-15:4 leaves out the job's last ranks, so it does not give their number.
    has_groups = any(row.cells.keys() & {"group", "where"} for row in reader.rows)
    if ranks is not None and (ranks < used or (ranks > used and not has_groups)):
        raise HcclError(f"{path} is for {used} ranks, not {ranks}")
    if ranks is not None and ranks > used:
        notes.append(f"no collective uses a rank above {used - 1}")
    if reader.has_too_small_a_default:
        notes.append(
            f"rows that name no ranks run on {DEFAULT_RANKS}; for all, give --ranks {used}"
        )
        warnings.append(sentence(notes[-1]))
    workload = replace(workload, notes=tuple(notes), warnings=tuple(warnings))
    if reader.is_graph:
        return workload
    return replace(workload, nodes=(), min_ranks=ranks if ranks and ranks > used else 0)


def _dropped(table: Table) -> Iterator[str]:
    for title in table.ignored:
        yield f"The column {quoted(title)} is unknown{table.hint(title)}, so it was ignored."
    if table.totals:
        lines = ", ".join(map(str, table.totals[:10])) + ", ..." * (len(table.totals) > 10)
        yield f"Rows of totals were left out, at line {lines}."
    for line, key in table.keys_above():
        with suppress(HcclError):
            kind = parse_row_kind(key)
            yield f"Line {line} names {kind}, but it is above the header, so it was ignored."
            return


class _Reader:
    def __init__(self, table: Table, folder: Path, ranks: int | None, mesh: Mesh) -> None:
        self._table, self._folder, self._ranks, self._mesh = table, folder, ranks, mesh
        self._matrices: dict[str, Splits] = {}
        self._placements: dict[object, Groups] = {}
        self._left_out: set[str] = set()
        self.used_ranks = 0
        self.is_graph = False
        self.rows: list[Row] = []
        for row in table.rows():
            with self._at(row.line):
                if len(self.rows) == MAX_STEPS:
                    raise HcclError(f"there are more than the limit of {MAX_STEPS:,} steps")
                self.is_graph |= needs_a_graph(row.cells)
            self.rows.append(row)
        if self.is_graph:
            table.refuse_near_misses()
        else:  # a plain list could always have such columns, as of the times that a user measured
            for row in self.rows:
                self._left_out.update(name for name in WORK_COLUMNS if row.cells.pop(name, None))
        self._numbers = Numbers(self.rows, table.delimiter)

    @property
    def warnings(self) -> Iterator[str]:
        for column in sorted(self._left_out):
            yield f"The column {quoted(column)} is only for compute, so it was ignored."
        for matrix in self._matrices.values():
            yield from matrix.warnings
        yield from self._numbers.warnings()
        by_axis = (
            names_axes(cells.get("group")) or "=" in cells.get("where", "") + cells.get("to", "")
            for _, cells in self.rows
        )
        if self._mesh.ranks and not any(by_axis):
            yield "No row names an axis of the mesh, so it gives only the number of ranks."

    @property
    def has_too_small_a_default(self) -> bool:
        """Whether a collective that names no ranks leaves out some that other rows use."""
        if self._ranks is not None or self.used_ranks <= DEFAULT_RANKS:
            return False
        return any(kind_of(cells) not in UNITS and _is_unplaced(cells) for _, cells in self.rows)

    def workload(self, name: str, seed: int) -> Workload:
        self._survey()
        if self.is_graph and self.has_too_small_a_default:  # a plain list keeps it, as released
            self._ranks, self._placements = self.used_ranks, {}
            self._survey()
        ranks = self._mesh.ranks or max(self.used_ranks, self._ranks or 0)
        builder = WorkloadBuilder(name, ranks=ranks, mesh=self._mesh.sizes, seed=seed)
        steps, drawn = 0, False
        for line, cells in self.rows:
            kind = kind_of(cells)
            with self._at(line):
                self._add(builder, kind, cells, seed, steps)
            steps += kind not in (RECV, *UNITS)
            drawn |= kind is Kind.ALL_TO_ALL_V and TOTALS[0] in cells
        try:
            workload = builder.build()
        except UnmatchedReceiveError as error:
            raise LineError(self.rows[error.place].line, error) from None
        return replace(workload, notes=(_builder.drawn_note(seed),)) if drawn else workload

    def _survey(self) -> None:
        """Counts the ranks, and the memory that the steps will take, before any is built."""
        pairs = members = parts = 0
        seen: dict[object, tuple[int, int]] = {}  # the pairs and the members of each kind of row
        computes_everywhere = False
        for line, cells in self.rows:
            with self._at(line):
                require_suitable(cells)
                if kind_of(cells) in UNITS and _is_unplaced(cells):
                    computes_everywhere = True
                    continue
                if (key := _identity(cells)) not in seen:
                    sizes = list(map(len, self._groups(cells)))
                    exchanges = kind_of(cells) is Kind.ALL_TO_ALL_V
                    seen[key] = (sum(n * n for n in sizes) if exchanges else 0, sum(sizes))
                    members += seen[key][1]
                    self.used_ranks = max(self.used_ranks, 1 + self._highest_rank(cells))
                pairs, parts = pairs + seen[key][0], parts + seen[key][1]
                require_few_pairs(pairs)
                if self.is_graph:
                    require_few_parts(parts)
                if members > MAX_MEMBERS:
                    raise HcclError(
                        f"the steps have more than the limit of {MAX_MEMBERS:,} members in all"
                    )
        if computes_everywhere:
            self.used_ranks = max(self.used_ranks, self._ranks or 0) or DEFAULT_RANKS

    def _highest_rank(self, cells: Cells) -> int:
        ranks = self._ranks_of(cells)
        return max(ranks + self._mesh.receivers(ranks, cells["to"]) if "to" in cells else ranks)

    def _ranks_of(self, cells: Cells) -> Ranks:
        return tuple(chain.from_iterable(self._groups(cells)))

    @contextmanager
    def _at(self, line: int) -> Iterator[None]:
        try:
            yield
        except HcclError as error:
            ignored, message = self._table.ignored, str(error)
            if isinstance(error, UnknownNameError):
                later = (row.line for row in self.rows if row.cells.get("name") == error.name)
                if found := next(later, None):
                    message = f"after names {quoted(error.name)}, which is on line {found}; "
                    message += "a row can wait only for earlier ones"
            unknown = f" (the column {quoted(ignored[0])} is unknown)" if ignored else ""
            raise LineError(line, f"{message}{unknown}") from None

    def _add(
        self, builder: WorkloadBuilder, kind: str, cells: Cells, seed: int, steps: int
    ) -> None:
        options = self._options(cells)
        if isinstance(kind, Kind):
            groups = self._groups(cells)
            members = len(groups[0])
            if "root" in cells:
                options["root"] = self._numbers.whole(cells, "root", 0, members - 1)
            options |= self._amount(kind, cells, members, seed, steps)
            placing = {column: cells[column] for column in ("group", "where") if column in cells}
            options |= placing or {"group": groups}
            builder.collective(kind, **options)
            return
        if not _is_unplaced(cells):
            options["where"] = self._ranks_of(cells)
        if kind == SEND:
            builder.send(**options)
        elif kind == RECV:
            builder.recv(**options)
        else:
            builder.compute(unit=UNITS[kind], **options)

    def _options(self, cells: Cells) -> dict[str, Any]:
        """The cells that the builder takes under their own names."""
        numbers = self._numbers
        options: dict[str, Any] = {}
        for column, text in cells.items():
            match column:
                case "name" | "stream" | "after" | "to" | "dtype" | "algorithm":
                    options[column] = text
                case "op":
                    options[column] = parse_op(text)
                case "repeat":
                    options[column] = numbers.whole(cells, column, 1, MAX_REPEAT)
                case "size" | "chunk_bytes":
                    options[column] = numbers.size(cells, column)
                case "memory_bytes":
                    options[column] = numbers.size(cells, column, _builder.MAX_MEMORY_BYTES)
                case "flops":
                    options[column] = float(numbers.flops(cells, _builder.MAX_FLOPS))
                case "time_us" | "recorded_us":
                    options[column] = float(numbers.number(cells, column, 0, _builder.MAX_TIME_US))
                case "skew":
                    options[column] = float(numbers.number(cells, column, 0, _builder.MAX_SKEW))
                case _:
                    pass
        return options

    def _amount(
        self, kind: Kind, cells: Cells, members: int, seed: int, steps: int
    ) -> dict[str, Any]:
        """How much a collective moves, if its row says so by other means than `size`."""
        element_bytes = ELEMENT_BYTES[parse_dtype(cells.get("dtype", "fp32"))]
        if "splits" in cells:
            return {"splits": self._matrix(cells).counts}
        if "block_bytes" in cells:
            count, rest = divmod(self._numbers.size(cells, "block_bytes"), element_bytes)
            if rest:
                raise HcclError(f"block_bytes must be a multiple of {element_bytes}")
            return {"count": count}
        if TOTALS[0] not in cells:
            return {}
        sent, received = (self._spread(cells, s, element_bytes) for s in ("input", "output"))
        if kind is Kind.ALL_TO_ALL_V:
            return {"splits": draw_splits(sent, received, members, _builder.generator(seed, steps))}
        return {"size": max(sent.greatest, received.greatest) * element_bytes}

    def _spread(self, cells: Cells, side: str, element_bytes: int) -> Spread:
        names = [name for name in TOTALS if name.startswith(side)]
        sizes = [self._numbers.number(cells, name, 0, MAX_STEP_BYTES // _KB) for name in names]
        if sizes != sorted(sizes):
            raise HcclError(f"the {side}'s min, mean and max are out of order")
        return Spread(*(int(size * _KB) // element_bytes for size in sizes))

    def _matrix(self, cells: Cells) -> Splits:
        if (text := cells["splits"]) not in self._matrices:
            inline = text.startswith("[[")
            self._matrices[text] = _inline(text) if inline else read_splits(self._folder / text)
        return self._matrices[text]

    def _groups(self, cells: Cells) -> Groups:
        key = (TOTALS[0] in cells, *map(cells.get, _PLACING))
        if key not in self._placements:
            self._placements[key] = self._find_groups(cells)
        return self._placements[key]

    def _find_groups(self, cells: Cells) -> Groups:
        count = self._numbers.whole(cells, "ranks", 1, MAX_RANKS) if "ranks" in cells else None
        group, where = cells.get("group"), cells.get("where")
        if group or where:
            groups = self._mesh.groups(group, where, ())
            if count not in (None, len(groups[0])):
                raise HcclError(
                    f"the group has {len(groups[0])} ranks, but ranks is {cells['ranks']}"
                )
            return groups
        if count is None:
            count = len(self._matrix(cells).counts) if "splits" in cells else self._ranks
        if count is None and TOTALS[0] in cells:
            raise HcclError("totals need the number of ranks; give --ranks, or a ranks column")
        return (ALL_RANKS[: count or DEFAULT_RANKS],)


def _is_unplaced(cells: Cells) -> bool:
    return not any(column in cells for column in _PLACING)


def _identity(cells: Cells) -> object:
    """What makes two rows the same work on the same ranks."""
    apart = ("name", "repeat", "algorithm", "stream", "after", "recorded_us", "time_us")
    return tuple(item for item in cells.items() if item[0] not in apart)


def _inline(text: str) -> Splits:
    """A matrix that stands in its cell. `Collective.validate` checks the counts."""
    with suppress(ValueError, TypeError, RecursionError):
        counts = tuple(map(tuple, json.loads(text)))
        if all(isinstance(count, int) for row in counts for count in row):
            return Splits(counts, ())
    raise HcclError(f"{quoted(text)} is not a matrix of counts; write it as [[0, 5], [7, 0]]")
