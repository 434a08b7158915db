"""Builds small graphs by hand, for the tests of the engines that run them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hccl_compiler import Collective
from sim.workloads import WorkloadBuilder
from sim.workloads._workload import Communication, Compute, Node, Send, Step, Workload

_KINDS = (
    *("all_reduce", "all_reduce", "all_gather", "reduce_scatter"),
    *("all_to_all", "all_to_all_v", "broadcast", "reduce", "gather"),
)


def graph(*nodes: Node) -> Workload:
    steps = tuple(node.step for node in nodes if isinstance(node, Communication))
    return Workload(name="test", steps=steps, nodes=nodes)


def compute(time_us: float | None, ranks: Sequence[int] = (0, 1), **options: Any) -> Compute:
    return Compute(**{"name": "compute"} | options, ranks=tuple(ranks), time_us=time_us)


def collective(
    size: int, *groups: Sequence[int], kind: str = "all_reduce", repeat: int = 1, **options: Any
) -> Communication:
    each = tuple(Collective.of_size(kind, group, size) for group in groups or [(0, 1)])
    name = options.pop("name", kind)
    return Communication(
        name=name,
        ranks=tuple(rank for one in each for rank in one.group),
        step=Step(name=name, collective=each[0], repeat=repeat),
        collectives=each,
        **options,
    )


def send(size: int, *pairs: tuple[int, int], repeat: int = 1, **options: Any) -> Send:
    splits = ((0, size), (0, 0))
    each = tuple(
        Collective(kind="all_to_all_v", group=pair, dtype="uint8", splits=splits) for pair in pairs
    )
    name = options.pop("name", "send")
    return Send(
        name=name,
        ranks=tuple(sender for sender, _ in pairs),
        step=Step(name=name, collective=each[0], repeat=repeat),
        collectives=each,
        **options,
    )


def random_graph(seed: int, ranks: int, most_bytes: int, task_us: float) -> Workload:
    """Tasks, collectives of all kinds on a mesh, and sends, on up to three streams."""
    rng = np.random.default_rng(seed)
    job = WorkloadBuilder(mesh={"a": ranks // 2, "b": 2}, seed=seed)
    streams, nodes = ["main", "x", "y"][: rng.integers(1, 4)], []
    for _ in range(rng.integers(6, 14)):
        size = int(most_bytes / 16 ** rng.random()) // (4 * ranks) * 4 * ranks
        placing = {
            "stream": str(rng.choice(streams)),
            "after": nodes[rng.integers(len(nodes))] if nodes and rng.random() < 0.7 else None,
        }
        if (draw := rng.random()) < 0.3:
            node = job.compute(time_us=task_us * rng.random(), **placing | {"stream": "main"})
        elif draw < 0.4:
            node = job.compute(memory_bytes=int(4e6 * task_us * rng.random()), **placing)
        elif draw < 0.5:
            node = job.send(size, where={"b": 0}, to={"b": 1}, **placing)
        else:
            kind, group = str(rng.choice(_KINDS)), ["a", "b", None][rng.integers(3)]
            skew = rng.random() if kind == "all_to_all_v" else None
            node = job.collective(kind, size, group=group, skew=skew, **placing)
        nodes.append(node)
    return job.build()
