"""Reads a sweep file into its points."""

import itertools
import math
import os
from collections import Counter
from os import PathLike
from pathlib import Path
from typing import Any

from hccl_compiler._printable import quoted
from hccl_compiler._toml import TomlFile, leaves
from hccl_compiler.collective import Kind
from hccl_compiler.errors import HcclError
from hccl_compiler.system import MAX_RANKS, PRESETS, System
from hccl_compiler.system_file import override_system
from sim.sweep._grid import KEYS, listed, read_grid, whole
from sim.sweep._point import Point
from sim.timing import AnySystem, load_any_system, names_baseline

MAX_POINTS = 100_000

_RACK_SIZE = "network.rack_size"

_Fields = tuple[tuple[str, Any], ...]
"""Dotted names of a system's fields, with their values."""


def load_sweep(path: str | PathLike[str]) -> list[Point]:
    """Every combination that the file asks for. Raises `HcclError`, naming the line or field."""
    return _Reader(Path(path)).points()


class _Reader:
    def __init__(self, path: Path) -> None:
        self._file = TomlFile(path)
        self._grid, self._spelled = read_grid(self._file)

    def points(self) -> list[Point]:
        grid, field_axes = self._grid, self._field_axes()
        sizes = [size for entry in grid.sizes for size in entry]
        axes = (grid.engine, grid.collectives, grid.ranks, grid.dtypes, grid.algorithms, sizes)
        # Counted before any system is built, as that is the slow part.
        if math.prod(map(len, (grid.systems, *field_axes, *axes))) > MAX_POINTS:
            raise HcclError(f"{self._file.path} has more than the limit of {MAX_POINTS:,} points")
        points = (
            Point(
                system=system,
                fields=fields,
                engine=engine if isinstance(system, System) else "model",
                kind=kind,
                ranks=ranks,
                dtype=dtype,
                algorithm=algorithm if isinstance(system, System) else "auto",
                size=0 if kind is Kind.BARRIER else size,
                seed=grid.seed[0],
            )
            for system, fields in self._variants(field_axes)
            for engine, kind, ranks, dtype, algorithm, size in itertools.product(*axes)
        )
        return list(dict.fromkeys(points))

    def _field_axes(self) -> list[list[_Fields]]:
        """For each line of [fields], its choices. A table among them sets several fields."""
        axes: list[list[_Fields]] = []
        for key, values in leaves(self._grid.fields):
            name = ".".join(key)
            try:
                if name in KEYS:
                    raise HcclError("that key belongs above the line [fields]")
                axes.append([_dotted({name: value}) for value in listed(values)])
            except HcclError as error:
                raise self._error("fields", f"in {name}, {error}", *key) from None
        return axes

    def _variants(self, axes: list[list[_Fields]]) -> list[tuple[AnySystem, _Fields]]:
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
        try:
            names = dict.fromkeys(self._grid.systems)
            systems = list(dict.fromkeys(map(self._system, names)))
        except HcclError as error:
            raise self._error("systems", f"in systems, {error}") from None
        if twice := _repeated([system.name for system in systems]):
            raise self._error("systems", f"two different systems are named {twice[0]}")
        return systems

    def _system(self, name: str) -> AnySystem:
        beside = self._file.path.parent / name
        # Path.is_file would raise for a name that is too long.
        is_file = Path(name).suffix or os.path.isfile(beside)  # noqa: PTH113
        is_preset = names_baseline(name) or name.lower() in PRESETS
        return load_any_system(beside if is_file and not is_preset else name)

    def _variant(self, system: AnySystem, fields: _Fields) -> tuple[AnySystem, _Fields]:
        values = dict(fields)
        if len(values) < len(fields):
            twice = _repeated([name for name, _ in fields])
            raise self._error("fields", f"{twice[0]} is set twice")
        try:
            if isinstance(system, System):
                return override_system(system, values), fields
            if _RACK_SIZE not in values:  # the only field that the baseline shares
                return system, ()
            rack_size = whole(values[_RACK_SIZE], 1, MAX_RANKS)
            return load_any_system(system.name, rack_size), ((_RACK_SIZE, rack_size),)
        except HcclError as error:
            setting = ", ".join(f"{name} = {quoted(value)}" for name, value in fields)
            message = f"for {system.name} with {setting}: {error}"
            raise self._error("fields", message, *getattr(error, "key", ())) from None

    def _error(self, name: str, message: str, *inner: str) -> HcclError:
        return self._file.error((self._spelled.get(name, name), *inner), message)


def _dotted(table: dict[str, Any]) -> _Fields:
    fields = tuple((".".join(key), value) for key, value in leaves(table))
    if any(value == {} for _, value in fields):
        raise HcclError("an empty table sets nothing")
    return fields


def _repeated(names: list[str]) -> list[str]:
    return [name for name, times in Counter(names).items() if times > 1]
