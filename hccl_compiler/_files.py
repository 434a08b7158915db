"""Writes files whole or not at all. Every file that we save for a user goes through here."""

import os
import shutil
import stat
import uuid
from collections.abc import Generator, Iterable
from contextlib import contextmanager, nullcontext, suppress
from os import PathLike
from pathlib import Path

from hccl_compiler.errors import HcclError

_drafts: set[Path] = set()


class WriteError(HcclError, OSError):
    """The file `path` could not be written. It is both errors, as callers catch either."""

    def __init__(self, path: str | PathLike[str], reason: str, code: int | None = None) -> None:
        super().__init__(path, reason, code)
        self.errno, self.strerror, self.filename = code, reason, os.fspath(path)

    def __str__(self) -> str:
        return f"cannot write {self.filename}: {self.strerror}"

    def __reduce__(self) -> tuple[type["WriteError"], tuple[object, ...]]:
        return WriteError, (self.filename, self.strerror, self.errno)


@contextmanager
def replacing(
    path: str | PathLike[str], *, keep_on: tuple[type[BaseException], ...] = ()
) -> Generator[Path]:
    """Gives a draft to fill, which takes the place of `path` when the block ends normally.

    The errors in `keep_on` let it do so too. After any other error, or if the draft is left empty,
    the old file stays as it was. A symbolic link stays a link, and a file keeps its permissions.
    A failure to write raises `WriteError`, which names `path` and not the draft.
    """
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{uuid.uuid4().hex}{target.suffix}") if target.name else target
    with _blaming(path, draft, target):
        if _is_special(target):
            raise WriteError(path, "it is not a regular file")
        _drafts.add(draft)
        try:
            draft.touch(exist_ok=False)
            try:
                yield draft
            except keep_on:
                with suppress(OSError):  # the error at hand matters more
                    _publish(draft, target)
                raise
            _publish(draft, target)
        finally:
            with suppress(OSError):
                draft.unlink()
            _drafts.discard(draft)


def write_whole(path: str | PathLike[str], parts: Iterable[bytes | memoryview]) -> None:
    """Writes `parts` in order. A device or a pipe cannot be replaced, so it is written directly."""
    place = nullcontext(Path(path)) if is_stream(path) else replacing(path)
    with _blaming(path, Path(path)), place as draft, draft.open("wb") as file:
        file.writelines(parts)


def require_writable(path: str | PathLike[str]) -> None:
    """Raises now what `replacing` would raise on entry. Call it before slow work."""
    with replacing(path):
        pass


def is_stream(path: str | PathLike[str]) -> bool:
    """Whether `path` is a pipe or a device, such as /dev/null."""
    with suppress(OSError):
        return not stat.S_ISDIR(Path(path).stat().st_mode) and _is_special(Path(path))
    return False


def remove_drafts() -> None:
    """For a process that has to end without leaving its `replacing` blocks."""
    for draft in list(_drafts):
        with suppress(OSError):
            draft.unlink()


def _is_special(path: Path) -> bool:
    """Whether something other than a regular file is there."""
    try:
        return not stat.S_ISREG(path.stat().st_mode)
    except FileNotFoundError:
        return False


def _publish(draft: Path, target: Path) -> None:
    if not draft.stat().st_size:
        return
    with draft.open("rb") as file:
        os.fsync(file.fileno())  # some file systems report a full disk only now
    if target.exists():
        shutil.copymode(target, draft)
    draft.replace(target)


@contextmanager
def _blaming(path: str | PathLike[str], *aliases: Path) -> Generator[None]:
    """Turns an error about one of `aliases`, or about no named file, into one about `path`."""
    try:
        yield
    except OSError as error:
        if error.filename is not None and str(error.filename) not in map(str, aliases):
            raise
        raise WriteError(path, error.strerror or str(error), error.errno) from error
