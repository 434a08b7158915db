"""Reads one rank's Chakra trace, which is a graph already."""

import heapq
import json
import re
from collections import defaultdict
from itertools import islice
from typing import Any

from hccl_compiler.collective import REDUCING, Kind
from hccl_compiler.system import MAX_RANKS
from sim.workloads._traces.calls import RECEIVE, SEND, Call, type_name, whole
from sim.workloads._traces.protobuf import attributes_of, read_nodes
from sim.workloads._traces.trace import (
    HOST,
    MALFORMED,
    MAX_TASKS,
    Task,
    Trace,
    malformed,
    microseconds,
    require_few_tasks,
    span_of_step,
    step_of,
)

_METADATA, _LOAD, _STORE, _COMPUTE, _SEND, _RECEIVE, _COLLECTIVE = range(1, 8)
_KINDS = dict(
    enumerate(
        [
            *(Kind.ALL_REDUCE, Kind.REDUCE, Kind.ALL_GATHER, Kind.GATHER, Kind.SCATTER),
            *(Kind.BROADCAST, Kind.ALL_TO_ALL, Kind.REDUCE_SCATTER, Kind.REDUCE_SCATTER),
            Kind.BARRIER,
        ]
    )
)
_PEER_IN_RECORD = re.compile(r", (\d{1,9}), '(?:send|recv)', ")
"""Chakra's converter gives a message no peer, but keeps the inputs of PyTorch's record."""
_MOST_STREAMS = 16
"""For compute that names no stream."""


def read_chakra(name: str, raw: bytes, step: int | None) -> Trace:
    trace = Trace(name=name, format="Chakra")
    if rank := re.search(r"\.(\d{1,9})\.et(\.\w+)?$", name, re.IGNORECASE):
        trace.rank = int(rank[1])
    try:
        _read(trace, list(islice(read_nodes(raw), MAX_TASKS + 1)), step)
    except MALFORMED as error:
        raise malformed(f"{name} is damaged, cut short or no Chakra trace", error) from None
    return trace


def _read(trace: Trace, found: list[Any], step: int | None) -> None:
    require_few_tasks(trace.name, len(found))
    nodes = {node.id: node for node in found}
    if len(nodes) < len(found):
        raise ValueError("two nodes have the same id")
    facts = {number: attributes_of(node) for number, node in nodes.items()}
    starts = {s: node.id for node in found if (s := step_of(node.name)) is not None}
    trace.steps = tuple(starts)
    first, end = span_of_step(starts, step)
    # Chakra's converter writes each node's caller there, and the true order in data_deps.
    converted = any("rf_id" in each or "tid" in each for each in facts.values())
    has_device = any(each.get("is_cpu_op") is False for each in facts.values())
    waits = {
        number: {*node.data_deps, *(() if converted else node.ctrl_deps)} - {number}
        for number, node in nodes.items()
    }
    if any(other not in nodes for node in found for other in node.data_deps):
        trace.warnings.append("Some dependencies name no node of the trace, and are left out.")

    tasks: dict[int, Task] = {}
    streams = _Streams()
    for number in _in_order(waits):
        if (node := nodes[number]).type == _METADATA or "process_group:init" in node.name:
            _learn_groups(trace, node)
        if first <= number < end:
            task = tasks[number] = _task(node, facts[number], has_device)
            streams.place(task, [tasks[each] for each in sorted(waits[number]) if each in tasks])
    trace.tasks = list(tasks.values())
    awaited = (other.call for task in trace.tasks if not task.call for other in task.after)
    if converted and trace.calls and not any(awaited):
        trace.warnings.append(
            "No compute of this trace waits for a collective, so the exposed communication may "
            "be too low. The Kineto trace from which it was made shows more."
        )


def _in_order(waits: dict[int, set[int]]) -> list[int]:
    """By id, as far as the dependencies allow."""
    left = {number: len(others & waits.keys()) for number, others in waits.items()}
    followers = defaultdict[int, list[int]](list)
    for number, others in waits.items():
        for other in others:
            followers[other].append(number)
    ready, order = sorted(number for number, count in left.items() if not count), list[int]()
    while ready:
        order.append(heapq.heappop(ready))
        for number in followers[order[-1]]:
            left[number] -= 1
            if not left[number]:
                heapq.heappush(ready, number)
    if len(order) < len(waits):
        stuck = min(number for number, count in left.items() if count)
        raise ValueError(f"node {stuck} waits for a cycle of dependencies")
    return order


def _learn_groups(trace: Trace, node: Any) -> None:
    """The converter keeps PyTorch's JSON, as the one string in a list that Python printed."""
    if found := re.search(r"\[\{.*\}\]", node.inputs.values):
        trace.learn_groups(json.loads(found[0]))


def _task(node: Any, facts: dict[str, Any], has_device: bool) -> Task:
    on_host = bool(facts.get("is_cpu_op"))
    stream = facts.get("tid") if on_host else facts.get("stream", facts.get("tid"))
    task = Task(name=node.name[:60] or f"node {node.id}", stream="", after=[])
    if stream is not None or on_host:
        task.stream = f"{HOST} {stream or 1}" if on_host else f"stream {stream}"
    # The host's side of a call has its type too, but no size.
    if node.type in (_SEND, _RECEIVE, _COLLECTIVE) and (not on_host or "comm_size" in facts):
        task.call = _call(node, facts)
        task.name = task.call.label
        return task
    task.time_us = microseconds(node.duration_micros)
    if node.type != _METADATA and not (on_host and has_device):
        task.unit = "recorded" if task.stream else "grid"
    if not task.time_us and (facts.get("num_ops") or facts.get("tensor_size")):
        task.unit, task.time_us = "grid", None
        task.flops = whole(int(facts.get("num_ops", 0)), 1 << 80)
        task.memory_bytes = whole(int(facts.get("tensor_size", 0)), 1 << 60)
    return task


def _call(node: Any, facts: dict[str, Any]) -> Call:
    call = Call(name=node.name[:60], kind=None, label=f"node {node.id}")
    call.group_name = str(facts.get("pg_name", ""))
    call.time_us = microseconds(node.duration_micros) or None
    if node.type == _COLLECTIVE:
        call.kind = _KINDS.get(facts.get("comm_type", -1))
    else:
        call.kind, call.is_buffered = SEND if node.type == _SEND else RECEIVE, True
        call.tag = int(facts.get("comm_tag", 0))
        if (peer := facts.get("comm_dst" if node.type == _SEND else "comm_src")) is not None:
            call.group_name, call.peer = "", whole(peer, MAX_RANKS - 1)  # a rank of the whole job
        elif member := _PEER_IN_RECORD.search(node.inputs.values):
            call.peer = whole(int(member[1]), MAX_RANKS - 1)
    if "comm_size" in facts:
        size = whole(facts["comm_size"])
        spelled = re.search(r"Tensor\(([^)]*)\)", node.inputs.types)
        call.dtype = type_name(spelled[1]) if spelled else ""
        if not spelled or size % call.element_bytes:
            wide = "float32" if size % 4 == 0 else "bfloat16"
            call.dtype = wide if call.kind in REDUCING else "uint8"
        call.input_count = -(-size // call.element_bytes)
        call.input_splits = call.output_splits = ()
    if not all(facts.get("involved_dim", ())):
        call.doubt("involved_dim names a part of ASTRA-sim's network, but all ranks take part here")
    return call


class _Streams:
    """Keeps each named stream in order, and finds one for compute that names none."""

    def __init__(self) -> None:
        self._last: dict[str, Task] = {}
        self._made: list[str] = []
        self._places: dict[Task, int] = {}
        self._seen: dict[Task, dict[str, int]] = {}
        """For each task, the place of the last task of each stream that must end before it."""

    def place(self, task: Task, after: list[Task]) -> None:
        seen: dict[str, int] = {}
        for other in after:
            for stream, place in self._seen[other].items():
                seen[stream] = max(seen.get(stream, 0), place)
        if not task.stream and not task.call:
            task.stream = self._free(seen)
        if task.stream in self._last:
            after = [*after, self._last[task.stream]]
        self._places[task] = len(self._places)
        if task.stream:
            self._last[task.stream] = task
        self._seen[task] = seen | (
            {task.stream: self._places[task]} if task.stream in self._made else {}
        )
        in_order = sorted(after, key=self._places.__getitem__)
        task.after = list({each.stream or each: each for each in in_order}.values())

    def _free(self, seen: dict[str, int]) -> str:
        """One whose order adds no dependency, if there is room for it."""
        for stream in self._made:
            if seen.get(stream) == self._places[self._last[stream]]:
                return stream
        if len(self._made) < _MOST_STREAMS:
            self._made.append(f"compute {len(self._made) + 1}")
            return self._made[-1]
        return min(self._made, key=lambda stream: self._places[self._last[stream]])
