"""Reads a TOML file, and says on which line a faulty key stands."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from hccl_compiler.errors import HcclError
from hccl_compiler.text import read_text

MAX_FILE_BYTES = 1 << 20
MAX_KEY_PARTS = 32
"""tomllib takes time and memory by the square of the parts of a dotted key."""

Key = tuple[str, ...]

_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = re.compile(
    rf"(?:^[ \t]*+\[{{0,2}}|[{{,])(?:{_PART}\.){{{MAX_KEY_PARTS}}}", re.MULTILINE
)
_KEY_OR_TABLE = re.compile(r"\s*+(\[*+)([\w.\"' -]++)[\]=]")


class TomlFile:
    def __init__(self, path: Path) -> None:
        self.path, self._text = path, read_text(path, max_bytes=MAX_FILE_BYTES)
        if _LONG_KEY.search(self._text):
            raise HcclError(f"{path} has a key of more than the limit of {MAX_KEY_PARTS} parts")
        try:
            self.table = tomllib.loads(self._text)
        except (ValueError, RecursionError) as error:
            raise HcclError(f"{path} is not valid TOML: {error}") from None

    def error(self, key: Key, message: object) -> HcclError:
        """An error that names this file, and the line that sets `key` or the table around it."""
        lines = self._lines_of_keys()
        line = next((lines[key[:n]] for n in range(len(key), 0, -1) if key[:n] in lines), None)
        return HcclError(f"{self.path}{f', line {line}' if line else ''}: {message}")

    def _lines_of_keys(self) -> dict[Key, int]:
        """tomllib keeps no positions."""
        table: Key = ()
        lines: dict[Key, int] = {}
        for number, line in enumerate(self._text.split("\n"), 1):
            if match := _KEY_OR_TABLE.match(line):
                names = tuple(name.strip("\"' ") for name in match[2].split(".")[:MAX_KEY_PARTS])
                table, key = (names, names) if match[1] else (table, table + names)
                for length in range(1, len(key) + 1):
                    lines.setdefault(key[:length], number)
        return lines


def leaves(table: Mapping[str, Any], prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Each value in nested tables, with its whole key. A name with dots counts as nested."""
    for name, value in table.items():
        key = (*prefix, *name.split(".", MAX_KEY_PARTS))
        if isinstance(value, Mapping) and value and len(key) < MAX_KEY_PARTS:
            yield from leaves(cast(Mapping[str, Any], value), key)
        else:
            yield key, value
