"""Writes files whole or not at all."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from hccl_compiler import _files
from hccl_compiler.errors import HcclError
from sim.errors import SimulationError


def require_distinct(
    *, written: Mapping[str, Path | None], read: Mapping[str, Path | str | None]
) -> None:
    """Refuses to let one option's file take the place of another's. Keys name the options."""
    owners = {os.path.realpath(path): name for name, path in read.items() if path}
    for name, path in written.items():
        if path and (owner := owners.setdefault(os.path.realpath(path), name)) != name:
            raise HcclError(f"--{name} would overwrite {path}, which is the file of --{owner}")


def replacing(path: Path, *, keep_on_fault: bool = False) -> AbstractContextManager[Path]:
    """Gives a draft to fill, which takes the place of `path` if the block ends normally.

    A draft left empty is dropped. With `keep_on_fault`, a `SimulationError` ends the block as well.
    A failure to write raises `WriteError`, which is an `HcclError` that names `path`.
    """
    return _files.replacing(path, keep_on=(SimulationError,) if keep_on_fault else ())
