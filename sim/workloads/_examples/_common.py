"""What the examples share."""

import math
from collections.abc import Mapping

from hccl_compiler._names import choose_name
from hccl_compiler.errors import HcclError
from sim.workloads._mesh import Mesh

GEMM_EFFICIENCY = 0.59
"""The share of the peak that MTIA 300's GEMMs reach in the recommendation model, as published in
the paper that dlrm.csv cites. We assume it for every example and system."""


def efficiency_note(efficiency: float) -> str:
    return f"arithmetic is assumed to reach {efficiency * 100:g}% of each system's peak"


def lay_out(usual: Mapping[str, int], ranks: int | None, mesh: Mesh) -> dict[str, int]:
    """An example's mesh. The user's comes first; otherwise the last axis grows to fill `ranks`."""
    if mesh.sizes:
        given = {choose_name("axis", axis, usual): size for axis, size in mesh.sizes.items()}
        return given | {axis: 1 for axis in usual if axis not in given}
    if ranks is None:
        return dict(usual)
    *inner, last = usual
    if ranks % (each := math.prod(usual[axis] for axis in inner)):
        raise HcclError(
            f"this example needs a multiple of {each} ranks, not {ranks}; or give --mesh with "
            f"the axes {', '.join(usual)}"
        )
    return {**usual, last: ranks // each}
