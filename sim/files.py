"""Writes files whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hccl_compiler.errors import HcclError
from sim.errors import SimulationError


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
            draft.replace(target)
        draft.unlink(missing_ok=True)
