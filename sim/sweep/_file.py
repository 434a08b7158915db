"""Reads a sweep file into its points."""

import itertools
import math
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from hccl_compiler.collective import Kind
from hccl_compiler.errors import HcclError
from hccl_compiler.system import MAX_RANKS, PRESETS, System
from hccl_compiler.system_file import MAX_FILE_BYTES, override_system
from hccl_compiler.text import read_text
from sim.inputs.names import DEFAULT_RANKS, choose, parse_algorithm, parse_dtype, parse_kind
from sim.inputs.sizes import parse_size
from sim.results.table import sweep_sizes
from sim.sweep._point import Point
from sim.timing import TIMED_ENGINES, AnySystem, load_any_system, names_baseline

T = TypeVar("T")

MAX_POINTS = 100_000

_DEFAULTS: dict[str, Any] = {
    "systems": "mtia300",
    "collectives": None,
    "sizes": None,
    "ranks": DEFAULT_RANKS,
    "dtypes": "fp32",
    "algorithms": "auto",
    "engine": "model",
    "seed": 1,
    "fields": {},
}
_SINGULARS = {name.removesuffix("s"): name for name in _DEFAULTS}
_RACK_SIZE = "network.rack_size"

_Fields = tuple[tuple[str, Any], ...]


def load_sweep(path: str | PathLike[str]) -> list[Point]:
    """Every combination that the file asks for. Raises `HcclError`, naming the line or field."""
    return _Reader(Path(path)).points()


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path, self._text = path, read_text(path, max_bytes=MAX_FILE_BYTES)
        try:
            table = tomllib.loads(self._text)
        except (ValueError, RecursionError) as error:
            raise HcclError(f"{path} is not valid TOML: {error}") from None
        self._values: dict[str, Any] = {}
        for key, value in table.items():
            with self._about(key):
                name = choose("key", key, {name: name for name in _DEFAULTS}, _SINGULARS)
                if name in self._values:
                    raise HcclError(f"{name} is set twice")
                self._values[name] = value

    def points(self) -> list[Point]:
        engines = self._axis("engine", _engine)
        seeds = self._axis("seed", lambda value: _whole(value, 0, 2**63))
        if len(seeds) > 1:
            raise HcclError(f"{self._path}: seed must be one number")
        axes: list[list[Any]] = [
            self._variants(self._axis("systems", self._system)),
            engines,
            self._axis("collectives", lambda value: parse_kind(_string(value))),
            self._axis("ranks", lambda value: _whole(value, 1, MAX_RANKS)),
            self._axis("dtypes", lambda value: parse_dtype(_string(value))),
            self._axis("algorithms", lambda value: parse_algorithm(_string(value))),
            [size for sizes in self._axis("sizes", _sizes) for size in sizes],
        ]
        self._require_few(axes)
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
                seed=seeds[0],
            )
            for (system, fields), engine, kind, ranks, dtype, algorithm, size in itertools.product(
                *axes
            )
        )
        return list(dict.fromkeys(points))

    def _axis(self, name: str, parse: Callable[[Any], T]) -> list[T]:
        with self._about(name.removesuffix("s"), f"in {name}, "):
            return list(map(parse, _listed(self._values.get(name, _DEFAULTS[name]))))

    def _system(self, value: Any) -> AnySystem:
        name = _string(value)
        is_file = Path(name).suffix or (self._path.parent / name).is_file()
        is_preset = names_baseline(name) or name.lower() in PRESETS
        return load_any_system(self._path.parent / name if is_file and not is_preset else name)

    def _variants(self, systems: list[AnySystem]) -> list[tuple[AnySystem, _Fields]]:
        names = [system.name for system in dict.fromkeys(systems)]
        if twice := [name for name in names if names.count(name) > 1]:
            raise HcclError(f"{self._path}: two different systems are named {twice[0]}")
        with self._about("field"):
            if not isinstance(table := self._values.get("fields", {}), dict):
                raise HcclError("fields must be a table, under a line that reads [fields]")
        axes: list[list[_Fields]] = []
        for name, values in _flattened(table, ""):
            with self._about(name.rpartition(".")[2], f"in {name}, "):
                if name in _DEFAULTS or name in _SINGULARS:
                    raise HcclError("that key belongs above the line [fields]")
                if {} in _listed(values):
                    raise HcclError("an empty table sets nothing")
                # A table among the values sets several fields together.
                axes.append([tuple(_flattened({name: value}, "")) for value in _listed(values)])
        if not any(isinstance(system, System) for system in systems):
            for name, _ in (field for axis in axes for fields in axis for field in fields):
                if name != _RACK_SIZE:
                    raise HcclError(f"{self._path}: {systems[0].name} has no field {name}")
        self._require_few([systems, *axes])
        return [
            self._variant(system, tuple(itertools.chain(*choice)))
            for system in systems
            for choice in itertools.product(*axes)
        ]

    def _variant(self, system: AnySystem, fields: _Fields) -> tuple[AnySystem, _Fields]:
        names = [name for name, _ in fields]
        if twice := [name for name in names if names.count(name) > 1]:
            raise HcclError(f"{self._path}: {twice[0]} is set twice")
        try:
            if isinstance(system, System):
                return override_system(system, dict(fields)), fields
            if _RACK_SIZE not in names:  # the only field that the baseline shares
                return system, ()
            rack_size = _whole(dict(fields)[_RACK_SIZE], 1, MAX_RANKS)
            return load_any_system(system.name, rack_size), ((_RACK_SIZE, rack_size),)
        except HcclError as error:
            setting = ", ".join(f"{name} = {value!r}" for name, value in fields)
            raise HcclError(f"{self._path}: for {system.name} with {setting}: {error}") from None

    def _require_few(self, axes: list[list[Any]]) -> None:
        if math.prod(map(len, axes)) > MAX_POINTS:
            raise HcclError(f"{self._path} has more than the limit of {MAX_POINTS:,} points")

    @contextmanager
    def _about(self, key: str, lead: str = "") -> Iterator[None]:
        """Adds the line that sets `key` to an error. tomllib keeps no positions."""
        try:
            yield
        except HcclError as error:
            pattern = re.compile(rf"""[\s\[]*["']?([\w"']+\.)*{re.escape(key)}s?["']?\s*[=\]]""")
            lines = enumerate(self._text.split("\n"), 1)
            line = next((f", line {number}" for number, text in lines if pattern.match(text)), "")
            raise HcclError(f"{self._path}{line}: {lead}{error}") from None


def _flattened(table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, dict) and value and prefix.count(".") < 8:  # no field is so deep
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _listed(value: Any) -> list[Any]:
    if value is None or value == []:
        raise HcclError("give at least one value")
    return value if isinstance(value, list) else [value]


def _string(value: Any) -> str:
    if not isinstance(value, str):
        raise HcclError(f"{value!r} must be a name in quotes")
    return value


def _engine(value: Any) -> str:
    return choose("engine", _string(value), {name: name for name in TIMED_ENGINES})


def _whole(value: Any, least: int, most: int) -> int:
    if type(value) not in (int, float) or not least <= value <= most or value != int(value):
        raise HcclError(f"{value!r} is not a whole number from {least} to {most:,}")
    return int(value)


def _size(value: Any) -> int:
    return parse_size(value) if isinstance(value, str) else _whole(value, 0, 2**63)


def _sizes(value: Any) -> list[int]:
    if not isinstance(value, dict):
        return [_size(value)]
    if value.keys() - {"factor"} != {"from", "to"}:
        raise HcclError('a range is written as { from = "1M", to = "1G", factor = 2 }')
    factor = _whole(value.get("factor", 2), 2, 1 << 30)
    return sweep_sizes(_size(value["from"]), _size(value["to"]), factor=factor, step=0)
