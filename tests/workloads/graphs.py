"""Builds small graphs by hand, for the tests of the engines that run them."""

from collections.abc import Sequence
from typing import Any

from hccl_compiler import Collective
from sim.workloads._workload import Communication, Compute, Node, Send, Step, Workload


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
