"""Reads the traces of real jobs."""

from collections.abc import Sequence
from pathlib import Path

from hccl_compiler.errors import HcclError
from sim.workloads import _trace_merge
from sim.workloads._archives import holds_traces
from sim.workloads._workload import Workload

__all__ = ["holds_traces", "load_traces"]


def load_traces(
    source: Path | Sequence[Path], ranks: int | None, step: int | None = None
) -> Workload:
    if step is not None or not isinstance(source, Path):
        raise HcclError("an execution trace is read whole, from one file, folder or archive")
    return _trace_merge.load_traces(source, ranks)
