"""Systems by name, or from a TOML file that overrides a preset."""

import dataclasses
import functools
import os
import re
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_origin, get_type_hints

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, create_model
from pydantic_core import ErrorDetails

from hccl_compiler import _toml
from hccl_compiler._names import did_you_mean, suggestion
from hccl_compiler._printable import quoted
from hccl_compiler._toml import Key, TomlFile, leaves
from hccl_compiler.errors import HcclError
from hccl_compiler.system import PRESETS, System

MAX_FILE_BYTES = _toml.MAX_FILE_BYTES
_MAX_NUMBER = 1 << 63

_EXPECTED = {  # by the type of pydantic's error
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "a string",
    "model_type": "a table",
}

_Section = TypeVar("_Section")


class _FieldError(HcclError):
    def __init__(self, key: Key, message: str) -> None:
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
    # Path.is_file would raise for a name that is too long.
    if not path.suffix and len(path.parts) <= 1 and not os.path.isfile(path):  # noqa: PTH113
        raise HcclError(f"{_unknown_preset(str(name_or_path))}, or give a TOML file")
    file = TomlFile(path)
    if not file.table:
        raise HcclError(f'{path} sets nothing; it needs at least a line such as base = "slice"')
    overrides = {"name": path.stem, **file.table}
    base = overrides.pop("base", "slice")
    if not isinstance(base, str) or base.lower() not in PRESETS:
        raise file.error(("base",), _unknown_preset(base))
    try:
        return override_system(PRESETS[base.lower()], overrides)
    except _FieldError as error:
        raise file.error(error.key, error) from None


def override_system(system: System, overrides: Mapping[str, Any]) -> System:
    """`system` with some fields changed. Keys nest, or are dotted: `{"chip.nic.mtu": 1024}`."""
    try:
        changes = _model_of(System).model_validate(_nested(overrides))
    except ValidationError as error:
        raise _explained(error.errors()[0]) from None
    changed = _changed(system, changes, ())
    if {("network", "spines"), ("network", "uplink_gbit_per_s")} & dict(leaves(overrides)).keys():
        network = dataclasses.replace(changed.network, has_own_uplinks=True)
        return dataclasses.replace(changed, network=network)
    return changed


def _settable(section: type) -> dict[str, Any]:
    """The type of each field that a file may set."""
    kinds = get_type_hints(section)
    fields = dataclasses.fields(section)
    return {each.name: kinds[each.name] for each in fields if not each.metadata.get("is_derived")}


@functools.cache
def _model_of(section: type) -> type[BaseModel]:
    """The model of a table that sets any fields of the dataclass `section`.

    It is derived from the dataclass, so a new field of a system needs no change here.
    """
    fields: dict[str, Any] = {}
    for name, kind in _settable(section).items():
        if dataclasses.is_dataclass(kind):
            fields[name] = (_model_of(kind), None)
        elif get_origin(kind) is tuple:  # the dataclass says best what its rows should be
            fields[name] = (Any, None)
        elif kind in (int, int | None):  # pydantic runs the last of these first
            fields[name] = (Annotated[kind, BeforeValidator(_sane), BeforeValidator(_whole)], None)
        else:
            fields[name] = (Annotated[kind, BeforeValidator(_sane)], None)
    config = ConfigDict(extra="forbid", strict=True)
    return create_model(section.__name__, __config__=config, **fields)


def _whole(value: object) -> object:
    """TOML reads `clock_hz = 1.9e9` as a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _sane(value: object) -> object:
    if isinstance(value, int) and abs(value) > _MAX_NUMBER:
        raise ValueError("is too large")
    return value


def _nested(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """`overrides` with a table for each part of a dotted key."""
    root: dict[str, Any] = {}
    for key, value in leaves(overrides):
        table = root
        for name in key[:-1]:
            if not isinstance(table.setdefault(name, {}), dict):
                raise _FieldError(key, f"{'.'.join(key)} is set twice")
            table = table[name]
        if isinstance(value, dict) and not value:
            table.setdefault(key[-1], {})
        elif key[-1] in table:
            raise _FieldError(key, f"{'.'.join(key)} is set twice")
        else:
            table[key[-1]] = value
    return root


def _changed(section: _Section, changes: BaseModel, key: Key) -> _Section:
    """The dataclasses check the ranges themselves, once all of a table's changes are made."""
    fields = {
        name: _changed(getattr(section, name), value, (*key, name))
        if isinstance(value, BaseModel)
        else value
        for name, value in changes
        if name in changes.model_fields_set
    }
    try:
        return dataclasses.replace(section, **fields)  # pyright: ignore
    except ValueError as error:
        # A message begins with the name of its field, such as "nic.mtu".
        words = tuple(re.findall(r"\w+", str(error).split()[0]))
        where = f"in [{'.'.join(key)}], " if key else ""
        raise _FieldError((*key, *words[-1:]) if key else words, f"{where}{error}") from None


def _explained(error: ErrorDetails) -> _FieldError:
    key, value = tuple(map(str, error["loc"])), error["input"]
    if error["type"] == "extra_forbidden":
        key, value = next(leaves({key[-1]: value}, key[:-1]))  # as far as the user spelled it
        return _FieldError(key, f"unknown key {'.'.join(key)}{_hint(key, value)}")
    name = ".".join(key)
    if expected := _EXPECTED.get(error["type"]):
        return _FieldError(key, f"{name} must be {expected}, not {quoted(value)}")
    reason = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return _FieldError(key, f"{name} {reason}")


def _hint(key: Key, value: object) -> str:
    if key[-1] == "base" and isinstance(value, str):
        return " (the preset is named at the top of the file, before any [table])"
    known = list(_keys(System, ""))
    if elsewhere := [name for name in known if name.rpartition(".")[2] == key[-1]]:
        return did_you_mean(elsewhere)
    return suggestion(".".join(key), [*known, "base"])


def _keys(section: type, prefix: str) -> Iterator[str]:
    for name, kind in _settable(section).items():
        yield prefix + name
        if dataclasses.is_dataclass(kind):
            yield from _keys(kind, f"{prefix}{name}.")  # pyright: ignore[reportArgumentType]


def _unknown_preset(name: object) -> str:
    hint = suggestion(name, PRESETS) if isinstance(name, str) else ""
    return f"unknown system {quoted(name)}{hint}; choose from {', '.join(PRESETS)}"
