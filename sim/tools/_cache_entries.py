"""What the cache holds, and the removal of what is no longer used."""

import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from sim.tools.cache import _COMPLETE_MARK, cache_root

_SECONDS_A_DAY = 24 * 60 * 60
# MTIA_CACHE may name a folder that holds a user's files too, so a folder is ours only if it has
# such a name, and our mark or lock.
_KEYED = re.compile(r"(.+)-[0-9a-f]{20}")


@dataclass(frozen=True)
class Entry:
    folder: Path
    kind: str
    bytes: int
    idle_days: float
    """Since a run last used it."""
    abandoned: bool
    """Its build was interrupted, or is still under way."""

    def is_stale(self, days: float) -> bool:
        return self.abandoned or self.idle_days >= days


def cache_entries() -> list[Entry]:
    entries: list[Entry] = []
    for folder in sorted(cache_root().glob("*/")):
        keyed = _KEYED.fullmatch(folder.name)
        mark = folder / _COMPLETE_MARK
        if not keyed or folder.is_symlink() or not (mark.exists() or _lock_of(folder).exists()):
            continue
        try:
            files = [path.lstat() for path in (folder, *folder.rglob("*"))]
            used = mark.stat().st_mtime if mark.exists() else max(each.st_mtime for each in files)
        except FileNotFoundError:  # a build is changing it
            continue
        entries.append(
            Entry(
                folder=folder,
                kind=keyed[1],
                bytes=sum({each.st_ino: each.st_size for each in files}.values()),
                idle_days=max(time.time() - used, 0) / _SECONDS_A_DAY,
                abandoned=not mark.exists(),
            )
        )
    return entries


def remove(entry: Entry) -> bool:
    """Leaves an entry alone, and says so, if another process is building it or has just done so."""
    mark = entry.folder / _COMPLETE_MARK
    try:
        with FileLock(_lock_of(entry.folder), blocking=False):
            if entry.abandoned and mark.exists():
                return False
            mark.unlink(missing_ok=True)  # first, so that half an entry never counts as whole
            shutil.rmtree(entry.folder)
    except Timeout:
        return False
    return True


def _lock_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.lock")
