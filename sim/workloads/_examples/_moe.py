"""A step of decoding in a mixture of experts, which gives one token for each sequence.

The experts of a layer are spread over `ep`. Tokens go to them in fp8 and come back in bf16. There
are two micro-batches, so that one can travel while the grid works on the other.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from hccl_compiler.errors import HcclError
from sim.workloads._builder import WorkloadBuilder
from sim.workloads._examples._common import GEMM_EFFICIENCY, efficiency_note, lay_out
from sim.workloads._mesh import Mesh
from sim.workloads._pairwise import zipf_splits
from sim.workloads._workload import Node, Workload

_BATCHES = ("A", "B")
_SKEW = 0.2


@dataclass(frozen=True, kw_only=True)
class Shape:
    """Weights are fp8, so their number is their size."""

    mesh: Mapping[str, int]
    layers: int
    hidden: int
    token_bytes: int
    """In fp8, with its scales."""
    tokens: int
    """Of one rank, in one micro-batch."""
    experts: int
    chosen: int
    """The experts that each token goes to."""
    expert_weights: int
    attention_weights: int
    cache_bytes: int
    """The keys and values of one sequence in one layer."""
    efficiency: float


FULL = Shape(
    mesh={"dp": 1, "ep": 32},
    layers=58,
    hidden=7168,
    token_bytes=7408,
    tokens=64,
    experts=256,
    chosen=8,
    expert_weights=3 * 7168 * 2048,
    attention_weights=230_000_000,
    cache_bytes=4096 * 1152,
    efficiency=GEMM_EFFICIENCY,
)
SMALL = Shape(
    mesh={"dp": 1, "ep": 4},
    layers=3,
    hidden=1024,
    token_bytes=1056,
    tokens=32,
    experts=16,
    chosen=2,
    expert_weights=3 * 1024 * 1024,
    attention_weights=4_000_000,
    cache_bytes=256 * 1152,
    efficiency=0.3,
)


def decoding(shape: Shape, ranks: int | None, mesh: Mesh, seed: int) -> Workload:
    sizes = lay_out(shape.mesh, ranks, mesh)
    if (members := sizes["ep"]) > shape.experts:
        raise HcclError(f"{shape.experts} experts cannot be spread over {members} ranks")
    job = WorkloadBuilder(mesh=sizes)
    routed = np.array(zipf_splits(shape.tokens * shape.chosen, members, _SKEW))
    outward, back = (routed * shape.token_bytes).tolist(), (routed.T * shape.hidden).tolist()

    def exchange(name: str, batch: str, splits: list[list[int]], dtype: str, after: str) -> Node:
        return job.collective(
            "all_to_all_v",
            name=name,
            splits=splits,
            dtype=dtype,
            group="ep",
            stream=f"batch {batch}",
            after=after,
        )

    latest: dict[str, Node] = {}
    for layer in range(shape.layers):
        for batch in _BATCHES:
            job.compute(
                name := f"attention {batch}, layer {layer}",
                flops=2 * shape.tokens * shape.attention_weights / shape.efficiency,
                memory_bytes=shape.attention_weights + shape.tokens * shape.cache_bytes,
                after=latest.get(batch),
            )
            dispatch = f"dispatch {batch}, layer {layer}"
            latest[batch] = exchange(dispatch, batch, outward, "fp8_e4m3", name)
        for batch in _BATCHES:
            name = f"experts {batch}, layer {layer}"
            for member, tokens in enumerate(routed.sum(axis=0).tolist()):
                job.compute(
                    name,
                    flops=2 * tokens * shape.expert_weights / shape.efficiency,
                    memory_bytes=shape.experts / members * shape.expert_weights,
                    where={"ep": member},
                    after=latest[batch],
                )
            latest[batch] = exchange(f"combine {batch}, layer {layer}", batch, back, "bf16", name)
    loads = f"the loads of the {members} ranks of ep follow Zipf's law, with exponent {_SKEW}"
    return replace(job.build(), notes=(loads, efficiency_note(shape.efficiency)))
