"""Systems by name, or from a TOML file that overrides a preset."""

import dataclasses
import re
import tomllib
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, cast, get_type_hints

from pydantic import TypeAdapter, ValidationError

from hccl_compiler._names import suggestion
from hccl_compiler.errors import HcclError
from hccl_compiler.system import PRESETS, System
from hccl_compiler.text import read_text

MAX_FILE_BYTES = 1 << 20
_MAX_NUMBER = 1 << 63
_EXPECTED = {int: "a whole number", float: "a number", bool: "true or false", str: "a string"}

_Key = tuple[str, ...]


class _FieldError(HcclError):
    def __init__(self, key: _Key, message: str) -> None:
        super().__init__(message)
        self.key = key


def load_system(name_or_path: str | PathLike[str]) -> System:
    """A preset, or a TOML file.

    The file's `base` names a preset, `slice` by default, and its other keys override the fields
    of `System`. The system is named after the file unless that sets `name`.
    """
    if isinstance(name_or_path, str) and name_or_path.lower() in PRESETS:
        return PRESETS[name_or_path.lower()]
    path = Path(name_or_path)
    if not path.suffix and len(path.parts) <= 1 and not _is_file(path):
        raise HcclError(f"{_unknown_preset(str(name_or_path))}, or give a TOML file")
    text = read_text(path, max_bytes=MAX_FILE_BYTES)
    try:
        overrides = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise HcclError(f"{path} is not valid TOML: {error}") from None
    if not overrides:
        raise HcclError(f'{path} sets nothing; it needs at least a line such as base = "slice"')
    try:
        base = overrides.pop("base", "slice")
        if not isinstance(base, str) or base.lower() not in PRESETS:
            raise _FieldError(("base",), _unknown_preset(str(base)))
        return override_system(PRESETS[base.lower()], {"name": path.stem, **overrides})
    except _FieldError as error:
        line = _line_of(text, error.key)
        raise HcclError(f"{path}, line {line}: {error}" if line else f"{path}: {error}") from None


def override_system(system: System, overrides: Mapping[str, Any]) -> System:
    """`system` with some fields changed. Keys nest, or are dotted: `{"chip.nic.mtu": 1024}`."""
    values: dict[_Key, Any] = {}
    for key, value in _flatten(overrides, ()):
        if key in values:
            raise _FieldError(key, f"{'.'.join(key)} is set twice")
        values[key] = value
    types = dict(_field_types(System, ()))
    checked = {key: _checked(key, value, types) for key, value in values.items()}
    return _replaced(system, (), checked)


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # a name too long to be a file's
        return False


def _unknown_preset(name: str) -> str:
    return f"unknown system {name!r}{suggestion(name, PRESETS)}; choose from {', '.join(PRESETS)}"


def _flatten(table: Mapping[str, Any], prefix: _Key) -> Iterator[tuple[_Key, Any]]:
    for name, value in table.items():
        key = (*prefix, *name.split("."))
        if isinstance(value, Mapping) and value and len(key) < 8:  # no field is nearly so deep
            yield from _flatten(cast(Mapping[str, Any], value), key)
        else:
            yield key, value


def _field_types(section: type, prefix: _Key) -> Iterator[tuple[_Key, type]]:
    for name, kind in get_type_hints(section).items():
        yield (*prefix, name), kind
        if dataclasses.is_dataclass(kind):
            yield from _field_types(cast(type, kind), (*prefix, name))


def _checked(key: _Key, value: Any, types: Mapping[_Key, Any]) -> Any:
    name, kind = ".".join(key), types.get(key)
    if kind is None:
        elsewhere = [".".join(known) for known in types if known[-1] == key[-1]]
        hint = suggestion(name, (".".join(known) for known in types))
        if elsewhere:
            hint = f" (did you mean {' or '.join(elsewhere)}?)"
        if key[-1] == "base" and isinstance(value, str):
            hint = " (the preset is named at the top of the file, before any [table])"
        raise _FieldError(key, f"unknown key {name}{hint}")
    if dataclasses.is_dataclass(kind):
        if value != {}:
            raise _FieldError(key, f"{name} must be a table, not {value!r}")
        return value
    adapter, expected = TypeAdapter[Any](kind), _EXPECTED.get(kind, kind.__name__)
    if kind is int and isinstance(value, float) and value.is_integer():
        value = int(value)  # clock_hz = 1.9e9
    if isinstance(value, int) and abs(value) > _MAX_NUMBER:
        raise _FieldError(key, f"{name} is too large")
    try:
        return adapter.validate_python(value, strict=True)
    except ValidationError:
        raise _FieldError(key, f"{name} must be {expected}, not {value!r}") from None


def _replaced(section: Any, prefix: _Key, values: Mapping[_Key, Any]) -> Any:
    changes: dict[str, Any] = {}
    for field in dataclasses.fields(section):
        key, old = (*prefix, field.name), getattr(section, field.name)
        if dataclasses.is_dataclass(old):
            changes[field.name] = _replaced(old, key, values)
        elif key in values:
            changes[field.name] = values[key]
    try:
        return dataclasses.replace(section, **changes)
    except ValueError as error:
        blamed = re.findall(r"\w+", str(error).split()[0])[-1:]
        where = f"in [{'.'.join(prefix)}], " if prefix else ""
        raise _FieldError((*prefix, *blamed), f"{where}{error}") from None


def _line_of(text: str, key: _Key) -> int | None:
    """The line that sets `key`, or else the table nearest to it. tomllib keeps no positions."""
    table: _Key = ()
    lines: dict[_Key, int] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if match := re.match(r"\s*(\[*)([\w.\"' -]+)[\]=]", line):
            names = tuple(name.strip("\"' ") for name in match[2].split("."))
            table, found = (names, names) if match[1] else (table, table + names)
            lines.setdefault(found, number)
    return next((lines[key[:n]] for n in range(len(key), 0, -1) if key[:n] in lines), None)
