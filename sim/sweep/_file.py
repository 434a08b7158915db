"""Reads a sweep file into its points."""

import itertools
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, cast

from hccl_compiler._printable import quoted
from hccl_compiler._toml import TomlFile, leaves
from hccl_compiler.collective import Kind
from hccl_compiler.errors import HcclError
from hccl_compiler.system import MAX_RANKS, PRESETS, System
from hccl_compiler.system_file import override_system
from sim.inputs.names import DEFAULT_RANKS
from sim.sweep._grid import KEYS, CollectiveGrid, WorkloadGrid, listed, read_grid, whole
from sim.sweep._point import AUTO, AnyPoint, Fields, Point, WorkloadPoint
from sim.sweep._sources import OwnAlgorithm, Source
from sim.timing import AnySystem, load_any_system, names_baseline
from sim.workloads._conditions import Conditions
from sim.workloads._mesh import Mesh
from sim.workloads._options import parse_slow

MAX_POINTS = 100_000
MAX_WORKLOADS = 256

_RACK_SIZE = "network.rack_size"
_ADDRESSES = "network.addresses"
"""The field whose one value is a list of tables."""
_FAILURES = ("network.failed_uplinks", "network.failed_nics")
"""The fields whose one value is a list of lists."""

_Settings = dict[str, Any]
_Maker = Callable[[_Settings, list[_Settings]], Iterator[AnyPoint]]
"""Gives the points of one system, from its settings and the ways to compile for it."""


def load_sweep(path: str | PathLike[str]) -> list[AnyPoint]:
    """Every combination that the file asks for. Raises `HcclError`, naming the line or field."""
    return _Reader(Path(path)).points()


class _Reader:
    def __init__(self, path: Path) -> None:
        self._file, self._folder = TomlFile(path), path.parent
        self._grid, self._spelled = read_grid(self._file)

    def points(self) -> list[AnyPoint]:
        grid, field_axes = self._grid, self._field_axes()
        given = (axis for name, axis in grid if axis and name != "fields")
        sizes = (len(_flattened(axis)) for axis in (*given, *field_axes))
        # Counted before any system is built, as that is the slow part.
        if math.prod(sizes) > MAX_POINTS:
            raise HcclError(f"{self._file.path} has more than the limit of {MAX_POINTS:,} points")
        variants = self._variants(field_axes)
        with self._in("algorithms"):
            own = {text: OwnAlgorithm.load(text, self._folder) for text in grid.algorithms}
        methods = [
            {"algorithm": algorithm, "own_algorithm": own[algorithm], "chunk": chunk}
            for algorithm in grid.algorithms
            for chunk in _flattened(grid.chunks)
        ]
        make = self._collectives(grid) if isinstance(grid, CollectiveGrid) else self._workloads()
        points = (
            point
            for system, fields in variants
            for engine in (grid.engine if isinstance(system, System) else ["model"])
            for point in make(
                {"system": system, "fields": fields, "engine": engine, "seed": grid.seed[0]},
                methods if isinstance(system, System) else [{"algorithm": AUTO}],
            )
        )
        return list(dict.fromkeys(points))

    def _collectives(self, grid: CollectiveGrid) -> _Maker:
        places = [
            self._place(ranks, mesh, group)
            for ranks, mesh, group in _combinations(grid.ranks, grid.meshes, grid.groups)
        ]

        def make(common: _Settings, methods: list[_Settings]) -> Iterator[AnyPoint]:
            axes = (grid.collectives, places, grid.dtypes, methods, grid.sizes)
            for kind, place, dtype, method, size in _combinations(*axes):
                size = 0 if kind is Kind.BARRIER else size
                yield Point(kind=kind, dtype=dtype, size=size, **common, **place, **method)

        return make

    def _place(self, ranks: int | None, mesh: str | None, group: str | None) -> _Settings:
        """Where a collective runs. Beside a group, `ranks` is the whole job's."""
        with self._in("meshes"):
            ranks = Mesh(mesh).count_ranks(ranks)
        if group is None:
            return {"ranks": ranks or DEFAULT_RANKS, "mesh": mesh}
        with self._in("groups"):
            groups = Mesh(mesh).groups(group, None, ())
            if ranks and (last := max(map(max, groups))) >= ranks:
                raise HcclError(f"there is no rank {last}, as the ranks go from 0 to {ranks - 1}")
            if len(set(map(len, groups))) > 1:
                raise HcclError(f"the groups of {quoted(group)} differ in size")
        return {"ranks": len(groups[0]), "mesh": mesh, "group": group}

    def _workloads(self) -> _Maker:
        grid = cast(WorkloadGrid, self._grid)
        shapes = list(dict.fromkeys(_combinations(grid.workloads, grid.ranks, grid.meshes)))
        with self._in("workloads"):
            if len(shapes) > MAX_WORKLOADS:
                raise HcclError(
                    f"with their ranks and meshes they make {len(shapes):,} graphs, and the limit "
                    f"is {MAX_WORKLOADS}"
                )
            sources = [
                Source.load(name, self._folder, ranks, mesh, grid.seed[0])
                for name, ranks, mesh in shapes
            ]
        with self._in("slow"):
            for text in set(grid.slow or ()) - {"none"}:
                for source in sources:
                    Conditions(slow=parse_slow([text])).check(source.workload)

        def make(common: _Settings, methods: list[_Settings]) -> Iterator[AnyPoint]:
            axes = (sources, methods, grid.slow, grid.jitter, grid.compute_scale)
            for source, method, slow, jitter, scale in _combinations(*axes):
                conditions = {"slow": slow, "jitter": jitter, "compute_scale": scale}
                yield WorkloadPoint(source=source, **common, **method, **conditions)

        return make

    def _field_axes(self) -> list[list[Fields]]:
        """For each line of [fields], its choices. A table among them sets several fields."""
        axes: list[list[Fields]] = []
        for key, values in leaves(self._grid.fields):
            name = ".".join(key)
            try:
                if name in KEYS:
                    raise HcclError("that key belongs above the line [fields]")
                axes.append([_dotted({name: value}) for value in _choices(name, values)])
            except HcclError as error:
                raise self._error("fields", f"in {name}, {error}", *key) from None
        return axes

    def _variants(self, axes: list[list[Fields]]) -> list[tuple[AnySystem, Fields]]:
        systems = self._systems()
        if not any(isinstance(system, System) for system in systems):
            for name, _ in (field for axis in axes for fields in axis for field in fields):
                if name != _RACK_SIZE:
                    raise self._error("fields", f"{systems[0].name} has no field {name}")
        return [
            self._variant(system, tuple(itertools.chain(*choice)))
            for system in systems
            for choice in itertools.product(*axes)
        ]

    def _systems(self) -> list[AnySystem]:
        with self._in("systems"):
            names = dict.fromkeys(self._grid.systems)
            systems = list(dict.fromkeys(map(self._system, names)))
        if twice := _repeated([system.name for system in systems]):
            raise self._error("systems", f"two different systems are named {twice[0]}")
        return systems

    def _system(self, name: str) -> AnySystem:
        beside = self._folder / name
        # Path.is_file would raise for a name that is too long.
        is_file = Path(name).suffix or os.path.isfile(beside)  # noqa: PTH113
        is_preset = names_baseline(name) or name.lower() in PRESETS
        return load_any_system(beside if is_file and not is_preset else name)

    def _variant(self, system: AnySystem, fields: Fields) -> tuple[AnySystem, Fields]:
        values = dict(fields)
        if len(values) < len(fields):
            twice = _repeated([name for name, _ in fields])
            raise self._error("fields", f"{twice[0]} is set twice")
        try:
            if isinstance(system, System):
                changed = override_system(system, values)
                return changed, tuple((name, _frozen(value)) for name, value in fields)
            if _RACK_SIZE not in values:  # the only field that the baseline shares
                return system, ()
            rack_size = whole(values[_RACK_SIZE], 1, MAX_RANKS)
            return load_any_system(system.name, rack_size), ((_RACK_SIZE, rack_size),)
        except HcclError as error:
            setting = ", ".join(f"{name} = {quoted(value)}" for name, value in fields)
            message = f"for {system.name} with {setting}: {error}"
            raise self._error("fields", message, *getattr(error, "key", ())) from None

    @contextmanager
    def _in(self, name: str) -> Iterator[None]:
        """Gives an error the line of this key."""
        try:
            yield
        except HcclError as error:
            raise self._error(name, f"in {name}, {error}") from None

    def _error(self, name: str, message: str, *inner: str) -> HcclError:
        return self._file.error((self._spelled.get(name, name), *inner), message)


def _flattened(axis: list[Any] | None) -> list[Any]:
    """The values of an axis, with its ranges spelled out. One that is not given has only None."""
    entries = (entry if isinstance(entry, list) else [entry] for entry in axis or [None])
    return list(itertools.chain.from_iterable(entries))


def _combinations(*axes: list[Any] | None) -> Iterator[tuple[Any, ...]]:
    return itertools.product(*map(_flattened, axes))


def _choices(name: str, values: Any) -> list[Any]:
    is_one_list = name in _FAILURES and isinstance(values, list)
    if is_one_list and all(isinstance(v, list) and v and type(v[0]) is int for v in values):
        return [values]
    if name == _ADDRESSES and all(isinstance(v, dict) for v in listed(values)):
        return [listed(values)]
    return listed(values)


def _frozen(value: Any) -> Any:
    """A point must be hashable."""
    if isinstance(value, dict):
        return tuple((name, _frozen(each)) for name, each in value.items())
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _dotted(table: dict[str, Any]) -> Fields:
    fields = tuple((".".join(key), value) for key, value in leaves(table))
    if any(value == {} for _, value in fields):
        raise HcclError("an empty table sets nothing")
    return fields


def _repeated(names: list[str]) -> list[str]:
    return [name for name, times in Counter(names).items() if times > 1]
