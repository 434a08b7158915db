"""The file to which a sweep adds each point as it finishes, and from which it resumes."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from hccl_compiler._files import WriteError
from sim.sweep._point import Row
from sim.tools.files import replacing

_UNCHECKED = (
    "Some points come from an earlier version, whose times may differ; --fresh measures them again."
)


class Journal:
    def __init__(self, path: Path, *, fresh: bool) -> None:
        """Raises `WriteError` if `path` cannot be written. With `fresh`, its points are dropped."""
        self._path, self._fresh = path, fresh
        self.failure: WriteError | None = None
        """Why a point could not be added. The sweep goes on, as its table may yet be saved."""
        self._append(b"")
        if self.failure:
            raise self.failure

    def finished(self, columns: Mapping[str, Sequence[str]]) -> dict[str, Row]:
        """The results of the keys of `columns`. Failed points are left out, to be tried again."""
        saved: dict[str, Row] = {}
        if self._fresh:
            return saved
        with self._path.open("rb") as file:
            for line in file:
                with suppress(ValueError, KeyError, TypeError, RecursionError):
                    entry = json.loads(line)
                    if "error" not in entry:
                        row = {name: entry[name] for name in columns[entry["key"]]}
                        saved[entry["key"]] = row | {
                            "warnings": entry.get("warnings", [_UNCHECKED])
                        }
        return saved

    def add(self, key: str, row: Row) -> None:
        # The break comes first, so that a line torn by a crash spoils no other.
        line = f"\n{json.dumps({'key': key, **row})}".encode()
        if not self._fresh:
            self._append(line)
            return
        # The old points go only now, in case the workers could not be reached.
        try:
            with replacing(self._path) as draft:
                draft.write_bytes(line)
            self._fresh = False
        except WriteError as error:
            self.failure = error

    def _append(self, line: bytes) -> None:
        try:
            with self._path.open("ab") as file:
                file.write(line)
        except OSError as error:
            self.failure = WriteError(self._path, error.strerror or str(error), error.errno)
