"""A training iteration of the recommendation model whose collectives are in dlrm.csv.

The paper gives their sizes, the arithmetic of a sample and the batch, but no timeline. So the
order here is assumed. It is read from the sizes:

- AA1 to AA8 have uneven inputs and even outputs, as embeddings have on the way from their tables.
- AA29 to AA35 mirror AA8 to AA2, so they take the gradients back.
- AA9 to AA28 go to the tables too, so we take them for the sparse inputs of the next batch.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from hccl_compiler.errors import HcclError
from sim.workloads._builder import WorkloadBuilder
from sim.workloads._examples._common import GEMM_EFFICIENCY, efficiency_note
from sim.workloads._mesh import Mesh
from sim.workloads._order import After
from sim.workloads._rows import load_table
from sim.workloads._workload import Node, Step, Workload

PUBLISHED_RANKS = 40
_TABLE = Path(__file__).parents[1] / "dlrm.csv"
_FLOPS = 3e9 * 6144  # of a sample, by the samples of a rank; both are published
_FORWARD_SHARE = 1 / 3  # the backward pass finds gradients of both inputs and weights
_BOTTOM_SHARE = 0.2  # assumed: the layers that come before the embeddings are needed

_SMALL_RANKS = 8
_SMALL_SCALE = 4096


def collectives(ranks: int | None, mesh: Mesh, seed: int) -> Workload:
    """The plain list, with no compute."""
    if mesh.sizes:
        raise HcclError("the recommendation model has no mesh; give --ranks")
    return load_table(_TABLE, ranks or PUBLISHED_RANKS, seed)


def iteration(ranks: int | None, mesh: Mesh, seed: int) -> Workload:
    listed = collectives(ranks, mesh, seed)
    return _with_compute(listed, listed.steps, _FLOPS)


def small_iteration(ranks: int | None, mesh: Mesh, seed: int) -> Workload:
    """Few ranks cannot have the published totals, so each stands for several of the 40."""
    listed = collectives(None, mesh, seed)
    if (ranks := ranks or _SMALL_RANKS) > PUBLISHED_RANKS:
        raise HcclError(f"dlrm-small has at most {PUBLISHED_RANKS} ranks, not {ranks}")
    steps = [_shrunk(step, ranks) for step in listed.steps]
    return _with_compute(listed, steps, _FLOPS / _SMALL_SCALE)


def _shrunk(step: Step, ranks: int) -> Step:
    """The mean rank moves 1 / `_SMALL_SCALE` of its bytes."""
    whole = step.collective
    if whole.splits is None:
        shares = whole.output_count(0) // whole.count
        count = whole.output_count(0) // _SMALL_SCALE // min(shares, ranks)
        return replace(step, collective=replace(whole, group=range(ranks), count=count))
    edges = np.arange(ranks) * whole.members // ranks
    folded = np.add.reduceat(np.add.reduceat(np.array(whole.splits), edges), edges, axis=1)
    splits = -(-folded * ranks // (whole.members * _SMALL_SCALE))  # rounded up
    return replace(step, collective=replace(whole, group=range(ranks), splits=splits))


def _with_compute(listed: Workload, steps: Sequence[Step], flops: float) -> Workload:
    job = WorkloadBuilder(ranks=steps[0].collective.members)
    by_name = {step.name: step.collective for step in steps}

    def exchange(first: int, last: int, after: After = None) -> Node:
        nodes = [
            job.collective(
                "all_to_all_v", name=name, splits=by_name[name].splits, stream="sparse", after=after
            )
            for name in (f"AA{number}" for number in range(first, last + 1))
        ]
        return nodes[-1]

    def dense(name: str, after: After = None) -> Node:
        whole = by_name[name]
        return job.collective(whole.kind, name=name, count=whole.count, stream="dense", after=after)

    def compute(name: str, share: float, after: After = None) -> Node:
        return job.compute(name, flops=flops * share / GEMM_EFFICIENCY, after=after)

    forward, backward = _FORWARD_SHARE, 1 - _FORWARD_SHARE
    embeddings = exchange(1, 8)
    compute("bottom forward", forward * _BOTTOM_SHARE)
    exchange(9, 28)
    compute("top forward", forward * (1 - _BOTTOM_SHARE), after=embeddings)
    exchange(29, 35, after=compute("top backward", backward * (1 - _BOTTOM_SHARE)))
    dense("AR", after=compute("bottom backward", backward * _BOTTOM_SHARE))
    dense("AG")
    order = "the order of the work is assumed, and lookups and the optimizer take no time"
    return replace(job.build(), notes=(*listed.notes, efficiency_note(GEMM_EFFICIENCY), order))
