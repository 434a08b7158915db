"""What a sweep reads from other files. Each has a digest, so that an edit is measured again."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from sim.inputs._algorithms import algorithm_file, load_algorithm
from sim.workloads import Workload, load_workload


@dataclass(frozen=True, kw_only=True)
class Source:
    """A workload, read whole, so that a worker needs none of its files."""

    name: str
    """As the sweep gives it."""
    mesh: str | None
    digest: str
    workload: Workload = field(repr=False, compare=False)

    @classmethod
    def load(cls, name: str, folder: Path, ranks: int | None, mesh: str | None, seed: int) -> Self:
        beside = folder / name
        # Path.exists would raise for a name that is too long.
        is_file = Path(name).suffix or os.path.exists(beside)  # noqa: PTH110
        workload = load_workload(beside if is_file else name, ranks=ranks, mesh=mesh, seed=seed)
        contents = repr((workload.ranks, workload.nodes or workload.steps)).encode()
        return cls(name=name, mesh=mesh, digest=_digest(contents), workload=workload)


@dataclass(frozen=True, kw_only=True)
class OwnAlgorithm:
    text: str = field(repr=False)
    """FILE.py:NAME, with the file's whole path."""
    digest: str

    @classmethod
    def load(cls, text: str, folder: Path) -> Self | None:
        """None if `text` names a built-in algorithm."""
        if (path := algorithm_file(text)) is None:
            return None
        whole = os.path.join(folder.absolute(), text)  # noqa: PTH118 - it is more than a path
        load_algorithm(whole)
        return cls(text=whole, digest=_digest((folder / path).read_bytes()))


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()
