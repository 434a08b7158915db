"""Finds a workload by its name or path, and picks its reader."""

import os
from dataclasses import replace
from pathlib import Path

from hccl_compiler.errors import HcclError
from hccl_compiler.system import MAX_RANKS
from sim.workloads._archives import holds_traces
from sim.workloads._rows import load_table
from sim.workloads._trace_merge import load_traces
from sim.workloads._workload import Workload

_BUILT_IN_RANKS = {"dlrm": 40}
_SPREADSHEETS = (".xlsx", ".xls", ".ods")


def load_workload(
    source: str | os.PathLike[str], *, ranks: int | None = None, seed: int = 1
) -> Workload:
    """A built-in workload, a table, or PyTorch execution traces (a file, folder or archive).

    `ranks` is for a source that does not give their number. `seed` draws the pairwise sizes of
    each AllToAllv that has only totals. Raises `HcclError`, naming the line or node at fault.
    """
    if ranks is not None and not 1 <= ranks <= MAX_RANKS:
        raise HcclError(f"there must be 1 to {MAX_RANKS} ranks, not {ranks}")
    if isinstance(source, str) and (name := source.lower()) in _BUILT_IN_RANKS:
        table = Path(__file__).with_name(f"{name}.csv")
        return replace(load_table(table, ranks or _BUILT_IN_RANKS[name], seed), built_in=True)
    path = Path(source)
    if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises for a name that is too long
        raise HcclError(
            f"there is no file {path}; the built-in workloads are: {', '.join(_BUILT_IN_RANKS)}"
        )
    if path.suffix.lower() in _SPREADSHEETS:
        raise HcclError(f"{path} is a spreadsheet; save it as CSV")
    return load_traces(path, ranks) if holds_traces(path) else load_table(path, ranks, seed)
