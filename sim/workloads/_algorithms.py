"""Gives a workload's steps an algorithm that was chosen for the whole replay."""

from dataclasses import replace
from typing import Any

from hccl_compiler._printable import quoted
from hccl_compiler.errors import HcclError
from hccl_compiler.passes._choice import AlgorithmLike, resolve_algorithm
from sim.workloads._workload import Communication, Node, Send, Step, Workload


def with_algorithm(workload: Workload, algorithm: AlgorithmLike | None) -> Workload:
    """It replaces `auto` in each step that it can perform, other than a send."""
    chosen: Any = resolve_algorithm("auto" if algorithm is None else algorithm)
    if chosen is None:
        return workload

    def of_step(step: Step) -> Step:
        applies = step.algorithm == "auto" and step.collective.kind in chosen.kinds
        return replace(step, algorithm=chosen) if applies else step

    def of_node(node: Node) -> Node:
        if isinstance(node, Communication) and not isinstance(node, Send):
            return replace(node, step=of_step(node.step))
        return node

    nodes = tuple(map(of_node, workload.nodes))
    steps = tuple(node.step for node in nodes if isinstance(node, Communication))
    steps = steps if nodes else tuple(map(of_step, workload.steps))
    if not any(step.algorithm is chosen for step in steps):
        raise HcclError(
            f"the algorithm {quoted(chosen.name)} would change nothing: it performs "
            f"{', '.join(sorted(chosen.kinds))}, and no such row leaves its algorithm to auto"
        )
    return replace(workload, steps=steps, nodes=nodes)
