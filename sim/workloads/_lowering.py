"""Turns a workload into one of the compiler's graphs, which the model and the RTL both run."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from hccl_compiler import graph as hccl
from hccl_compiler._printable import quoted
from hccl_compiler.collective import Collective, Kind
from hccl_compiler.errors import HcclError
from hccl_compiler.graph._nodes import Endpoint
from hccl_compiler.graph._one_sided import arrival, put
from hccl_compiler.grid import PES, Kernel
from hccl_compiler.system import System
from rtl.spec.wqe import DType
from sim.workloads._conditions import Tasks
from sim.workloads._parts import Parts
from sim.workloads._roofline import hbm_bytes_per_us
from sim.workloads._workload import Communication, Compute, Node, Receive, Send, Step

_TILE_BYTES = 1 << 16
_LONGEST_NAME = 80


class Operations:
    """Adds collectives to a graph. Those that need inputs of the same shape share them."""

    def __init__(self, system: System, ranks: int) -> None:
        self.graph = hccl.Graph(system, ranks)
        self._inputs: dict[object, hccl.Value] = {}

    def collective(self, step: Step, alike: Sequence[Collective], **placing: Any) -> hccl.Node:
        """`alike` differ only in their groups."""
        first, groups = alike[0], [each.group for each in alike]
        if first.kind is Kind.BARRIER:
            return self.graph.barrier(group=groups, **placing)
        counts = [first.input_count(member) for member in range(first.members)]
        lengths = {rank: n for group in groups for rank, n in zip(group, counts, strict=True)}
        output = self.graph.collective(
            first.kind,
            self._input(first.dtype, lengths),
            group=groups,
            op=first.op,
            root=first.root,
            splits=first.splits,
            algorithm=step.algorithm,
            chunk_bytes=step.chunk_bytes,
            **placing,
        )
        assert output.writer
        return output.writer

    def put(self, step: Step, pair: Collective, **placing: Any) -> hccl.Node:
        (sender, receiver), source = pair.group, self._source(pair)
        return put(self.graph, source, sender, receiver, chunk_bytes=step.chunk_bytes, **placing)

    def send(self, pair: Collective, tag: int, **placing: Any) -> hccl.Node:
        return _tagged(self.graph.send(self._source(pair), *pair.group, **placing), tag)

    def receive(self, pair: Collective, tag: int, **placing: Any) -> hccl.Node:
        output = self.graph.recv(pair.input_count(0), pair.dtype, *pair.group, **placing)
        return _tagged(output.writer, tag)

    def _source(self, pair: Collective) -> hccl.Value:
        return self._input(pair.dtype, {pair.group[0]: pair.input_count(0)})

    def _input(self, dtype: DType, lengths: dict[int, int]) -> hccl.Value:
        if (key := (dtype, *lengths.items())) not in self._inputs:
            self._inputs[key] = self.graph.input(
                f"input#{len(self._inputs)}", list(lengths.values()), dtype, ranks=list(lengths)
            )
        return self._inputs[key]


class Lowering:
    """A node becomes one or more of the graph's for each of its repeats."""

    def __init__(self, parts: Parts, tasks: Tasks, system: System, streams: dict[str, int]) -> None:
        self._parts, self._tasks, self._system, self._streams = parts, tasks, system, streams
        self._operations = Operations(system, parts.ranks)
        self.graph = self._operations.graph
        self.last: dict[int, hccl.Node] = {}
        """By part, the node with which it ends. An arrival has none if a put serves it."""
        self.arrivals: defaultdict[int, dict[int, hccl.Node]] = defaultdict(dict)
        """For those, by stream, the node that waits for the data."""
        self._puts: dict[int, hccl.Node] = {}
        receives = [index for index, node in enumerate(parts.nodes) if isinstance(node, Receive)]
        self._received = {parts.meeting.item(p): p for n in receives for p in parts.of_node(n)}
        """By meeting, the part of its `Receive`."""

        for index, node in enumerate(parts.nodes):
            self._lower(node, parts.of_node(index))
        for part in self._puts.keys() - self.arrivals.keys():
            self._await(part, streams[parts.nodes[0].stream])

    def _lower(self, node: Node, its: range) -> None:
        if isinstance(node, Compute):
            self._lower_compute(node, its)
        elif isinstance(node, Send):
            for part in its:
                if not self._parts.is_arrival[part]:
                    self._lower_send(node, part, its)
        elif isinstance(node, Communication):
            for _ in range(node.step.repeat):
                placing = self._placing(node, its)
                made = self._operations.collective(node.step, node.collectives, **placing)
                self.last |= dict.fromkeys(its, made)
        elif isinstance(node, Receive):
            for part in its:
                self._lower_receive(node, part)

    def _lower_compute(self, node: Compute, its: range) -> None:
        """Ranks that stream the same bytes share a node, as do all that do not stream."""
        alike: defaultdict[float | None, list[int]] = defaultdict(list)
        for part in its:
            alike[self._tasks.time_us.item(part) if self._tasks.streams[part] else None].append(
                part
            )
        for time_us, some in alike.items():
            work = {"time_us": self._tasks.time_us[some].tolist()}
            placing = self._placing(node, some)
            made = self.graph.compute(
                ranks=self._parts.rank[some].tolist(),
                **(work if time_us is None else _stream_for(time_us, self._system)),
                **placing,
            )
            self.last |= dict.fromkeys(some, made)

    def _lower_send(self, node: Send, part: int, its: range) -> None:
        meeting = self._parts.meeting.item(part)
        pair = self._parts.collectives[meeting]
        for _ in range(node.step.repeat):
            placing = self._placing(node, [part])
            if meeting in self._received:
                self.last[part] = self._operations.send(pair, meeting, **placing)
            else:
                self.last[part] = self._operations.put(node.step, pair, **placing)
        if meeting not in self._received:
            both = its.start + np.flatnonzero(self._parts.meeting[its] == meeting)
            self._puts[int(both[both != part][0])] = self.last[part]

    def _lower_receive(self, node: Receive, part: int) -> None:
        meeting, send = self._parts.meeting.item(part), self._parts.nodes[node.send]
        assert isinstance(send, Send)
        pair = self._parts.collectives[meeting]
        for _ in range(send.step.repeat):
            placing = self._placing(node, [part])
            self.last[part] = self._operations.receive(pair, meeting, **placing)

    def _placing(self, node: Node, some: Sequence[int]) -> dict[str, Any]:
        """A name, the stream and the dependencies of these parts. Adds the arrivals they need."""
        stream, after = self._streams[node.stream], dict[hccl.Node, None]()
        for earlier in (each for part in some for each in self._parts.awaited_by(part).tolist()):
            if earlier in self._puts:
                self._await(earlier, stream)
                continue
            if self._parts.is_arrival[earlier]:
                earlier = self._received[self._parts.meeting.item(earlier)]
            if earlier not in self.last:
                raise HcclError(f"{quoted(node.name)} waits for a send ahead of its receive")
            after[self.last[earlier]] = None
        name = f"{node.name[:_LONGEST_NAME]}#{len(self.graph.nodes)}"
        return {"name": name, "stream": str(stream), "after": list(after)}

    def _await(self, part: int, stream: int) -> None:
        if stream not in self.arrivals[part]:
            self.arrivals[part][stream] = arrival(self.graph, self._puts[part], str(stream))


def _tagged(endpoint: hccl.Node | None, tag: int) -> hccl.Node:
    assert isinstance(endpoint, Endpoint)
    endpoint.tag = tag
    return endpoint


def _stream_for(time_us: float, system: System) -> dict[str, Any]:
    """The kernel and steps of a task that reads HBM for so long, if nothing else does."""
    each = (time_us - system.memory.hbm.latency_ns / 1000) * hbm_bytes_per_us(system) / PES
    steps = math.ceil(each / _TILE_BYTES)
    return {
        "kernel": Kernel(name="stream", compute_cycles=0, hbm_read=each / steps),
        "steps": steps,
    }
