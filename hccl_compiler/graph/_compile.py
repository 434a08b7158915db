"""Turns a graph into a program. Each node becomes one packet, numbered as the node is."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from hccl_compiler._printable import quoted
from hccl_compiler.algorithms.flat import DIRECT
from hccl_compiler.allocator import Tier
from hccl_compiler.collective import REDUCING, Collective, Kind
from hccl_compiler.errors import HcclError
from hccl_compiler.graph._graph import Graph
from hccl_compiler.graph._nodes import Arrival, Communication, Compute, Endpoint, Node, Put, Value
from hccl_compiler.graph._one_sided import OneSidedAssembly, Waits
from hccl_compiler.graph._order import dependencies, pair_endpoints, refuse_deadlock
from hccl_compiler.passes._choice import Chooser, is_custom
from hccl_compiler.passes._dynamic import lower_dynamic
from hccl_compiler.passes.chunking import pose
from hccl_compiler.passes.lowering import Lowering
from hccl_compiler.passes.storage import Staging
from hccl_compiler.program import NONE, PACKET_DTYPE, Operation, Program, Task, TaskFunction, Tensor
from rtl.spec.wqe import ELEMENT_BYTES


def compile_graph(graph: Graph, *, verify: bool | None = None) -> Program:
    """One program for the whole graph, which a single launch runs.

    `verify` is by default true only if some algorithm is not built in. Raises `HcclError` for what
    cannot be compiled, and for a graph that would deadlock.
    """
    nodes = list(graph.nodes.values())
    if not nodes:
        raise HcclError("the graph has no node to compile")
    for value in graph.values.values():
        if not (value.is_input or value.writer):
            raise HcclError(f"nothing writes the tensor {quoted(value.name)}")
    pairs = pair_endpoints(nodes)
    refuse_deadlock(nodes, pairs)
    program = _Compilation(graph, pairs).program()
    algorithms = (node.algorithm for node in nodes if isinstance(node, Communication))
    if verify or (verify is None and any(map(is_custom, algorithms))):
        from hccl_compiler import verifier

        verifier.verify(program)
    return program


class _Compilation:
    def __init__(self, graph: Graph, pairs: dict[Endpoint, Endpoint]) -> None:
        self._graph, self._pairs = graph, pairs
        self._number = {node: index for index, node in enumerate(graph.nodes.values())}
        self._index = {value: index for index, value in enumerate(graph.values.values())}
        talking = (node.stream for node in self._number if not isinstance(node, Compute))
        self._talking = list(dict.fromkeys(talking))
        """The streams that communicate."""
        self._assembly = OneSidedAssembly(
            graph.system, graph.ranks, streams=len(self._talking) or 1
        )
        self._chooser = Chooser(self._assembly)
        self._room_of_counts = self._capacities()
        self._addresses = self._allocate()
        self._operations: list[Operation] = []
        self._tasks: list[Task] = []
        self._functions: dict[str, TaskFunction] = {}
        self._packets: list[NDArray[np.void]] = []
        self._puts: dict[Put, tuple[int, Waits]] = {}
        """The operation of each, and what its arrivals wait for."""

    def program(self) -> Program:
        graph, nodes = self._graph, list(self._number)
        for node in nodes:
            try:
                self._lower(node)
            except HcclError as error:
                raise HcclError(f"at {quoted(node.name)}: {error}") from None
        packets = np.concatenate(self._packets)
        packets = packets[np.lexsort((packets["packet"], packets["rank"]))]
        waits = dependencies(nodes, graph.streams, graph.ranks)
        return replace(
            self._assembly.finish(self._operations, packets, waits),
            packets=packets,
            dependencies=waits,
            streams=tuple(graph.streams),
            tasks=tuple(self._tasks),
            tensors=tuple(map(self._tensor, self._index)),
            functions=self._functions,
        )

    def _capacities(self) -> dict[Value, int]:
        """For each tensor that holds counts, the most that all its users have room for.

        Received counts are the sent ones in another order, so their users bound those too. So do
        the users of counts that a collective only moves.
        """
        room: dict[Value, int] = {}
        for node in reversed(self._number):
            for each in node.collectives if isinstance(node, Communication) else ():
                if each.capacity is not None:
                    sent, received = node.reads[1], node.writes[1]
                    room[sent] = min(room.get(value, each.capacity) for value in (sent, received))
                    room[sent] = min(room[sent], each.capacity)
                elif each.kind not in REDUCING and node.writes and node.writes[0] in room:
                    source, most = node.reads[0], room[node.writes[0]]
                    room[source] = min(room.get(source, most), most)
        return room

    def _tier(self, value: Value) -> Tier:
        """An engine waits while it reads a count, so counts belong in the nearer memory."""
        return value.memory or ("sram" if value in self._room_of_counts else "hbm")

    def _allocate(self) -> dict[Value, int]:
        """What peers never write comes first, so that it lies outside the memory regions."""
        assembly, addresses = self._assembly, dict[Value, int]()
        for value in sorted(self._index, key=_is_written_by_peers):
            size = max(value.lengths.values()) * ELEMENT_BYTES[value.dtype]
            shared = _is_written_by_peers(value)
            allocate = assembly.shared_buffer if shared else assembly.allocator.buffer
            addresses[value] = allocate(value.name, size, self._tier(value)).address
        return addresses

    def _tensor(self, value: Value) -> Tensor:
        return Tensor(
            name=value.name,
            dtype=value.dtype,
            address=self._addresses[value],
            ranks=value.ranks,
            lengths=tuple(value.lengths.values()),
            is_input=value.is_input,
            counts=self._index[value.counts] if value.counts else None,
            most=self._room_of_counts.get(value) if value.is_input else None,
        )

    def _lower(self, node: Node) -> None:
        if isinstance(node, Compute):
            self._lower_task(node)
        elif isinstance(node, Communication):
            for index, collective in enumerate(node.collectives):
                name = f"{node.name}[{index}]" if len(node.collectives) > 1 else node.name
                self._place({node: collective.group})
                self._lower_collective(name, node, collective)
        elif isinstance(node, Endpoint) and node in self._pairs:
            self._lower_send(node, self._pairs[node])
        elif isinstance(node, Put):
            self._lower_put(node)
        elif isinstance(node, Arrival):
            self._lower_arrival(node)

    def _lower_task(self, node: Compute) -> None:
        """Ranks on which it takes as long share a `Task`."""
        times, which = np.unique(node.cycles, return_inverse=True)
        self._add_packets(node, node.ranks)["task"] = len(self._tasks) + which
        task = Task(
            name=node.name,
            reads=tuple(self._index[value] for value in node.reads),
            writes=tuple(self._index[value] for value in node.writes),
            kernel=node.kernel,
            steps=node.steps,
            function=node.function and self._name_function(node.function, node.name),
        )
        self._tasks += [replace(task, cycles=cycles) for cycles in times.tolist()]

    def _name_function(self, function: TaskFunction, task: str) -> str:
        """By its own name, under which a module has it, or if that is no use then by the task's."""
        own = getattr(function, "__name__", "")
        name = own if own.isidentifier() else task
        while self._functions.setdefault(name, function) is not function:
            name = f"{name} of {task}"
        return name

    def _lower_send(self, send: Endpoint, receive: Endpoint) -> None:
        self._place({send: send.ranks, receive: receive.ranks})
        both = _transfer(f"{send.name} -> {receive.name}", send, receive, send.receiver)
        self._lower_collective(both.name, both, both.collectives[0])

    def _lower_put(self, put: Put) -> None:
        self._place({put: put.ranks})
        both = replace(_transfer(put.name, put, put, put.receiver), chunk_bytes=put.chunk_bytes)
        with self._assembly.sender_only() as waits:
            self._puts[put] = len(self._operations), waits
            self._lower_collective(both.name, both, both.collectives[0], may_stage=False)

    def _lower_arrival(self, node: Arrival) -> None:
        operation, waits = self._puts[node.put]
        self._place({node: node.ranks})
        self._packets[-1]["operation"] = operation
        for wqes, engine, window in waits:
            counts = np.array([len(wqes)])
            self._assembly.add(np.array(node.ranks), counts, wqes, engine=engine, window=window)
        self._assembly.end_packet()

    def _place(self, parts: dict[Node, tuple[int, ...]]) -> None:
        """Gives the next operation a packet on each rank of each of its nodes."""
        by_rank = sorted(parts, key=lambda node: parts[node])
        low, high = (self._talking.index(by_rank[end].stream) for end in (0, -1))
        for node, ranks in parts.items():
            self._add_packets(node, ranks)["operation"] = len(self._operations)
            self._assembly.move_to(np.array(ranks), self._number[node], (low, high))

    def _add_packets(self, node: Node, ranks: tuple[int, ...]) -> NDArray[np.void]:
        rows = np.zeros(len(ranks), PACKET_DTYPE)
        rows["rank"], rows["packet"] = ranks, self._number[node]
        rows["stream"] = self._graph.streams.index(node.stream)
        rows["task"] = rows["operation"] = NONE
        self._packets.append(rows)
        return rows

    def _lower_collective(
        self, name: str, node: Communication, collective: Collective, *, may_stage: bool = True
    ) -> None:
        """`may_stage` lets data wait in landing space, from which its receiver copies it."""
        assembly, system, prefix = self._assembly, self._graph.system, f"{name}."
        source, counts = (*(self._addresses[value] for value in node.reads), None, None)[:2]
        output, received = (*(self._addresses[value] for value in node.writes), None, None)[:2]
        inputs, outputs = (np.full(collective.members, at or 0) for at in (source, output))
        if source and output and counts and received:
            algorithm = DIRECT
            addresses = {"input": source, "output": output, "counts": counts, "received": received}
            lower_dynamic(assembly, system, collective, prefix=prefix, **addresses)
        else:
            problem = pose(collective, system)
            tuning = self._chooser.tuning(problem, node.algorithm, node.chunk_bytes)
            if not may_stage:
                tuning = replace(tuning, estimate=replace(tuning.estimate, staging=Staging.NONE))
            algorithm, memory = tuning.algorithm, self._tier(node.writes[0]) if output else "hbm"
            Lowering(
                assembly=assembly, problem=problem, tuning=tuning, prefix=prefix, memory=memory
            ).run(inputs, outputs)
        self._operations.append(
            Operation(
                collective=collective,
                algorithm=algorithm.name,
                inputs=tuple(inputs.tolist()),
                outputs=tuple(outputs.tolist()),
                name=name,
                counts=counts,
                received=received,
            )
        )


def _transfer(name: str, send: Node, receive: Node, receiver: int) -> Communication:
    """An AllToAllv of two members, in which only one block is not empty.

    With no elements it is a barrier, as it must still order the work of the two ranks.
    """
    [source], group = send.reads, (*send.ranks, receiver)
    collective = Collective(kind=Kind.BARRIER, group=group)
    if count := source.lengths[group[0]]:
        splits = ((0, count), (0, 0))
        collective = Collective(
            kind=Kind.ALL_TO_ALL_V, group=group, dtype=source.dtype, splits=splits
        )
    return Communication(
        name=name,
        stream=send.stream,
        ranks=group,
        reads=send.reads if count else (),
        writes=receive.writes if count else (),
        collectives=(collective,),
        algorithm=DIRECT,
    )


def _is_written_by_peers(value: Value) -> bool:
    return isinstance(value.writer, Communication | Endpoint | Put)
