"""Finds a workload by its name or path, and picks its reader."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hccl_compiler._names import suggestion
from hccl_compiler.errors import HcclError
from sim.workloads._examples import EXAMPLES
from sim.workloads._mesh import Mesh, MeshLike
from sim.workloads._rows import load_table
from sim.workloads._traces import holds_traces, load_traces
from sim.workloads._workload import Workload

_SPREADSHEETS = (".xlsx", ".xls", ".ods")

Source = str | os.PathLike[str]


def load_workload(
    source: Source | Sequence[Source],
    *,
    ranks: int | None = None,
    seed: int = 1,
    mesh: MeshLike | None = None,
    step: int | None = None,
) -> Workload:
    """A built-in workload, a table, or traces (a file, several files, a folder or an archive).

    `ranks` is for a source that does not give their number, and `mesh` names the axes of a table
    or an example. `seed` draws the pairwise sizes of each AllToAllv that has only totals. `step`
    picks one step of a trace. Raises `HcclError`, naming the line or node at fault.
    """
    sources = [source] if isinstance(source, str | os.PathLike) else list(source)
    if not sources:
        raise HcclError("there is no workload to load")
    axes = Mesh(mesh)
    ranks = axes.count_ranks(ranks)
    if name := _example(sources):
        _refuse_step(step, name)
        return replace(EXAMPLES[name](ranks, axes, seed), name=name, built_in=True)

    paths = list(map(Path, sources))
    tables = [path for path in paths if _is_table(path)]
    if not tables:
        if axes.sizes:
            raise HcclError("--mesh has no meaning with traces, which record their own groups")
        return load_traces(paths[0] if len(paths) == 1 else paths, ranks, step)
    if len(paths) > 1:
        raise HcclError(f"only traces can be replayed together, and {tables[0]} is not one")
    _refuse_step(step, str(tables[0]))
    return load_table(tables[0], ranks, seed, axes)


def _example(sources: Sequence[Source]) -> str | None:
    """A user's file comes before an example of its name, unless that is the released `dlrm`."""
    if len(sources) > 1 or not isinstance(source := sources[0], str):
        return None
    name = source.lower().replace("_", "-")
    return name if name == "dlrm" or (name in EXAMPLES and not _exists(source)) else None


def _is_table(path: Path) -> bool:
    if _exists(path) and path.suffix.lower() in _SPREADSHEETS:
        raise HcclError(f"{path} is a spreadsheet; save it as CSV")
    if holds_traces(path):  # which may be named by a prefix, and so need not exist
        return False
    if not _exists(path):
        raise HcclError(
            f"there is no file {path}{suggestion(str(path), EXAMPLES)}; the built-in workloads "
            f"are: {', '.join(EXAMPLES)}"
        )
    return True


def _exists(path: Source) -> bool:
    return os.path.exists(path)  # noqa: PTH110 - Path.exists raises for a name that is too long


def _refuse_step(step: int | None, name: str) -> None:
    if step is not None:
        raise HcclError(f"--step picks a step of a trace, and {name} is not one")
