"""A build cache outside the source tree, keyed by content."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

_COMPLETE_MARK = ".complete"
"""A file in each entry whose build has ended. Its time is that of the entry's last use."""


def cache_root() -> Path:
    """Set MTIA_CACHE to move it. It is safe to delete whenever nothing is running."""
    return Path(os.environ.get("MTIA_CACHE") or user_cache_path("open-mtia")).absolute()


def digest(parts: Iterable[str | bytes]) -> str:
    summary = hashlib.sha256()
    for part in parts:
        summary.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return summary.hexdigest()[:20]


def cached(name: str, key: Iterable[str | bytes], build: Callable[[Path], object]) -> Path:
    """The folder that `build` filled for this key, building it if need be.

    A second process waits for the first. A folder counts only once its build has returned, so an
    interrupted one starts again.
    """
    folder = cache_root() / f"{name}-{digest(key)}"
    complete = folder / _COMPLETE_MARK
    if not complete.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not complete.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                build(folder)
                complete.touch()
    with suppress(OSError):  # the cache may be shared, and read-only
        os.utime(complete)
    return folder
