"""Writes files whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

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


@contextmanager
def replacing(path: Path, *, keep_on_fault: bool = False) -> Iterator[Path]:
    """Gives a new file to fill, which takes the place of `path` if the block ends normally.

    A file left empty is dropped. With `keep_on_fault`, a `SimulationError` ends the block as well.
    Enter it before the slow work, so that a path that cannot be written is refused at once.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise HcclError(f"cannot write {path}: it is not a regular file")
    draft = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
    try:
        draft.touch(exist_ok=False)
    except OSError as error:
        raise HcclError(f"cannot write {path}: {error.strerror}") from error
    keep = False
    try:
        yield draft
        keep = True
    except SimulationError:
        keep = keep_on_fault
        raise
    finally:
        if keep and draft.stat().st_size:
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        draft.unlink(missing_ok=True)
