"""Gives a workload's steps an algorithm or a size of chunk that was chosen for the whole replay."""

from collections.abc import Callable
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

    changed = _with_steps(workload, of_step, in_sends=False)
    if not any(step.algorithm is chosen for step in changed.steps):
        raise HcclError(
            f"the algorithm {quoted(chosen.name)} would change nothing: it performs "
            f"{', '.join(sorted(chosen.kinds))}, and no such row leaves its algorithm to auto"
        )
    return changed


def with_chunks(workload: Workload, chunk_bytes: int | None) -> Workload:
    """It applies to each step that names no size of chunk."""
    if chunk_bytes is None:
        return workload

    def of_step(step: Step) -> Step:
        return replace(step, chunk_bytes=step.chunk_bytes or chunk_bytes)

    return _with_steps(workload, of_step, in_sends=True)


def _with_steps(workload: Workload, of_step: Callable[[Step], Step], *, in_sends: bool) -> Workload:
    if not workload.nodes:
        return replace(workload, steps=tuple(map(of_step, workload.steps)))

    def of_node(node: Node) -> Node:
        if isinstance(node, Communication) and (in_sends or not isinstance(node, Send)):
            return replace(node, step=of_step(node.step))
        return node

    nodes = tuple(map(of_node, workload.nodes))
    steps = tuple(node.step for node in nodes if isinstance(node, Communication))
    return replace(workload, steps=steps, nodes=nodes)
