"""The built-in workloads. Each of the graphs has a small form, which the RTL can run."""

from collections.abc import Callable
from functools import partial

from sim.workloads._examples import _dlrm, _llm, _moe
from sim.workloads._mesh import Mesh
from sim.workloads._workload import Workload

EXAMPLES: dict[str, Callable[[int | None, Mesh, int], Workload]] = {
    "dlrm": _dlrm.collectives,
    "dlrm-iteration": _dlrm.iteration,
    "dlrm-small": _dlrm.small_iteration,
    "llm": partial(_llm.iteration, _llm.FULL),
    "llm-small": partial(_llm.iteration, _llm.SMALL),
    "moe": partial(_moe.decoding, _moe.FULL),
    "moe-small": partial(_moe.decoding, _moe.SMALL),
}
"""Each takes the number of ranks and the mesh that the user gave, if any, and the seed."""
