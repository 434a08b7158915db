"""Builds a graph, and refuses each mistake in the call that makes it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, NotRequired, TypedDict, Unpack, cast

from hccl_compiler._kinds import Kind, parse_dtype, parse_kind
from hccl_compiler._printable import quoted
from hccl_compiler.allocator import Tier
from hccl_compiler.collective import Collective
from hccl_compiler.errors import HcclError
from hccl_compiler.graph import _shapes
from hccl_compiler.graph._nodes import Communication, Compute, Endpoint, Node, Value
from hccl_compiler.grid import Kernel
from hccl_compiler.passes._choice import AlgorithmLike, check_request, resolve_algorithm
from hccl_compiler.program import MAX_TASK_CYCLES, TaskFunction
from hccl_compiler.system import MAX_RANKS, System
from rtl.spec.wqe import DType, ReduceOp

MAX_NODES = 1 << 16
MAX_PACKETS = 1 << 24
"""The ranks of all nodes, added up."""

Group = Sequence[int] | Sequence[Sequence[int]]
"""Some ranks, or several groups of ranks that each do the same."""


class _Placement(TypedDict):
    stream: NotRequired[str]
    after: NotRequired[Node | Value | Sequence[Node | Value]]


class _Options(_Placement):
    name: NotRequired[str | None]
    group: NotRequired[Group | None]
    op: NotRequired[ReduceOp | str]
    root: NotRequired[int]
    memory: NotRequired[Tier | None]
    algorithm: NotRequired[AlgorithmLike]
    chunk_bytes: NotRequired[int | None]


class Graph:
    """Collectives, sends, receives and compute tasks, for `compile_graph`.

    Each takes `stream`, which is any name, and `after`. A rank runs the nodes of a stream in the
    order in which they were added. A node also waits, on each rank, for the nodes that write its
    inputs, and for those in `after`, where a value stands for its writer.
    """

    def __init__(self, system: System, ranks: int) -> None:
        if not isinstance(cast(object, system), System):
            raise HcclError(f"a graph needs a System, as load_system gives, not {quoted(system)}")
        if not (isinstance(ranks, Integral) and 1 <= ranks <= MAX_RANKS):
            raise HcclError(f"a graph has 1 to {MAX_RANKS} ranks, not {quoted(ranks)}")
        self.system, self.ranks = system, int(ranks)
        self.values: dict[str, Value] = {}
        self.nodes: dict[str, Node] = {}
        self.streams: list[str] = []
        self._packets = 0

    def input(
        self,
        name: str,
        count: int | Sequence[int],
        dtype: DType | str = DType.FP32,
        *,
        ranks: Sequence[int] | None = None,
        memory: Tier | None = None,
    ) -> Value:
        """A tensor that the host stores. `count` is its elements, on all its ranks or on each."""
        value = self.tensor(name, count, dtype, ranks=ranks, memory=memory)
        value.is_input = True
        return value

    def tensor(
        self,
        name: str,
        count: int | Sequence[int],
        dtype: DType | str = DType.FP32,
        *,
        ranks: Sequence[int] | None = None,
        memory: Tier | None = None,
    ) -> Value:
        """A tensor for a compute task to write."""
        lengths = _shapes.lengths(name, count, self._ranks(ranks))
        value = self._new_value(name, parse_dtype(dtype), lengths, memory)
        self.values[name] = value
        return value

    def compute(
        self,
        name: str,
        *,
        reads: Value | Sequence[Value] = (),
        writes: Value | Sequence[Value] = (),
        time_us: float | Sequence[float] | None = None,
        kernel: Kernel | None = None,
        steps: int = 1,
        function: TaskFunction | None = None,
        ranks: Sequence[int] | None = None,
        **placement: Unpack[_Placement],
    ) -> Node:
        """A task for the grid. It takes `time_us`, on all its ranks or on each, or else as long as
        `steps` steps of `kernel` do. By default it runs on the ranks of its first tensor."""
        reads, writes = self._own_values(reads), self._own_values(writes)
        first = next(iter((*writes, *reads)), None)
        ranks = self._ranks(first.ranks if ranks is None and first else ranks)
        if (time_us is None) == (kernel is None):
            raise HcclError(f"task {quoted(name)} needs either time_us or a kernel")
        _shapes.check_task(name, ranks, reads, writes, kernel, steps, function)
        times = _shapes.for_each_rank(f"time_us of {quoted(name)}", time_us, ranks)
        node = Compute(
            name=name,
            stream="",
            ranks=ranks,
            reads=reads,
            writes=writes,
            cycles=tuple(0 if kernel else self._cycles(name, time) for time in times),
            kernel=kernel,
            steps=int(steps),
            function=function,
        )
        return self._add(node, **placement)

    def collective(
        self,
        kind: Kind | str,
        source: Value,
        *,
        splits: Sequence[Sequence[int]] | None = None,
        name: str | None = None,
        group: Group | None = None,
        op: ReduceOp | str = ReduceOp.SUM,
        root: int = 0,
        memory: Tier | None = None,
        algorithm: AlgorithmLike = "auto",
        chunk_bytes: int | None = None,
        **placement: Unpack[_Placement],
    ) -> Value:
        """Any collective of `source`. Gives its output, which is called `name`, as the node is.

        `group` is by default the ranks of `source`, or all ranks for a Broadcast or a Scatter.
        """
        kind, [source] = parse_kind(kind), self._own_values([source])
        name = self._name(name, kind)
        spreads = kind in (Kind.BROADCAST, Kind.SCATTER)
        collectives = tuple(
            _shapes.collective_of(source, kind, members, op=op, root=root, splits=splits)
            for members in self._groups(source.ranks if group is None and not spreads else group)
        )
        check_request(collectives[0], memory or "hbm", chunk_bytes)
        output = self._new_value(name, source.dtype, _shapes.output_lengths(collectives), memory)
        node = _communication(name, collectives, (source,), (output,))
        node.algorithm, node.chunk_bytes = resolve_algorithm(algorithm), chunk_bytes
        self._add(node, **placement)
        return output

    def all_reduce(self, source: Value, **options: Unpack[_Options]) -> Value:
        return self.collective(Kind.ALL_REDUCE, source, **options)

    def reduce_scatter(self, source: Value, **options: Unpack[_Options]) -> Value:
        return self.collective(Kind.REDUCE_SCATTER, source, **options)

    def all_gather(self, source: Value, **options: Unpack[_Options]) -> Value:
        return self.collective(Kind.ALL_GATHER, source, **options)

    def all_to_all(self, source: Value, **options: Unpack[_Options]) -> Value:
        return self.collective(Kind.ALL_TO_ALL, source, **options)

    def dynamic_all_to_all_v(
        self,
        source: Value,
        counts: Value,
        *,
        name: str | None = None,
        counts_name: str | None = None,
        group: Group | None = None,
        memory: Tier | None = None,
        **placement: Unpack[_Placement],
    ) -> tuple[Value, Value]:
        """`source` has an equal slot for each member, and `counts` the elements to send from each.

        Gives the output, which has slots too, and the elements that arrived in each of them.
        """
        source, counts = self._own_values([source, counts])
        name = self._name(name, Kind.ALL_TO_ALL_V)
        collectives = tuple(
            _shapes.dynamic_collective_of(source, counts, members)
            for members in self._groups(source.ranks if group is None else group)
        )
        output = self._new_value(name, source.dtype, _shapes.output_lengths(collectives), memory)
        members = {rank: each.members for each in collectives for rank in each.group}
        if counts_name == name:
            raise HcclError(f"an output and its counts cannot both be called {quoted(name)}")
        received = self._new_value(counts_name or f"{name}.counts", DType.INT32, members, "sram")
        output.counts = received
        node = _communication(name, collectives, (source, counts), (output, received))
        self._add(node, **placement)
        return output, received

    def barrier(
        self,
        *,
        name: str | None = None,
        group: Group | None = None,
        **placement: Unpack[_Placement],
    ) -> Node:
        collectives = tuple(
            Collective(kind=Kind.BARRIER, group=members) for members in self._groups(group)
        )
        node = _communication(self._name(name, Kind.BARRIER), collectives, (), ())
        return self._add(node, **placement)

    def send(
        self,
        source: Value,
        sender: int,
        receiver: int,
        *,
        name: str | None = None,
        **placement: Unpack[_Placement],
    ) -> Node:
        """Sends what `sender` holds of `source`. It ends only once its `recv` has started."""
        [source] = self._own_values([source])
        node = self._endpoint(self._name(name, "send"), sender, receiver)
        _shapes.require_whole_on(source, [node.sender])
        return self._add(replace(node, ranks=(node.sender,), reads=(source,)), **placement)

    def recv(
        self,
        count: int,
        dtype: DType | str,
        sender: int,
        receiver: int,
        *,
        name: str | None = None,
        memory: Tier | None = None,
        **placement: Unpack[_Placement],
    ) -> Value:
        """The n-th receive between two ranks takes the n-th send between them."""
        node = self._endpoint(self._name(name, "recv"), sender, receiver)
        lengths = _shapes.lengths(node.name, count, (node.receiver,))
        output = self._new_value(node.name, parse_dtype(dtype), lengths, memory)
        self._add(replace(node, ranks=output.ranks, writes=(output,)), **placement)
        return output

    def _endpoint(self, name: str, sender: int, receiver: int) -> Endpoint:
        if sender == receiver:
            raise HcclError(f"rank {quoted(sender)} cannot send to itself")
        sender, receiver = self._ranks([sender, receiver])
        return Endpoint(name=name, stream="", ranks=(), sender=sender, receiver=receiver)

    def _add(self, node: Node, *, stream: str = "main", after: Any = ()) -> Node:
        """Changes the graph only once nothing can be refused any more."""
        _shapes.check_name("node", node.name, self.nodes)
        _shapes.check_name("stream", stream, ())
        if stream not in self.streams and len(self.streams) == self.system.chip.streams:
            raise HcclError(
                f"stream {quoted(stream)} is one too many: a chip of {self.system.name} has "
                f"{len(self.streams)}, and the graph uses {', '.join(map(quoted, self.streams))}"
            )
        if len(self.nodes) == MAX_NODES or self._packets + len(node.ranks) > MAX_PACKETS:
            raise HcclError(
                f"a graph has at most {MAX_NODES:,} nodes, on {MAX_PACKETS:,} ranks added together"
            )
        for value in node.reads:
            if not (value.is_input or value.writer):
                raise HcclError(
                    f"{quoted(node.name)} reads {quoted(value.name)}, which nothing has written yet"
                )
        writers = [value.writer for value in node.reads if value.writer]
        node.stream, node.after = stream, (*writers, *self._earlier(node, after))

        self.nodes[node.name] = node
        self.streams += [stream] * (stream not in self.streams)
        self._packets += len(node.ranks)
        for value in node.writes:
            value.writer, self.values[value.name] = node, value
        return node

    def _earlier(self, node: Node, after: Any) -> list[Node]:
        found: list[Node] = []
        for each in _shapes.listed(after):
            earlier = each.writer if isinstance(each, Value) else each
            if not (isinstance(earlier, Node) and self.nodes.get(earlier.name) is earlier):
                raise HcclError(
                    f"{quoted(node.name)} can come only after a node of this graph, or after a "
                    f"value that one writes, and not after {quoted(getattr(each, 'name', each))}"
                )
            if set(earlier.ranks).isdisjoint(node.ranks):
                raise HcclError(
                    f"{quoted(node.name)} cannot come after {quoted(earlier.name)}, as they have "
                    "no rank in common; join them by a send and a receive"
                )
            found.append(earlier)
        return found

    def _new_value(
        self, name: str, dtype: DType, lengths: dict[int, int], memory: Tier | None
    ) -> Value:
        _shapes.check_name("tensor", name, self.values)
        check_request(Collective(kind=Kind.BARRIER, group=(0,), dtype=dtype), memory or "hbm", None)
        lengths = dict(sorted(lengths.items()))
        return Value(name=name, dtype=DType(dtype), lengths=lengths, memory=memory)

    def _own_values(self, values: Any) -> tuple[Value, ...]:
        for value in (values := _shapes.listed(values)):
            if not (isinstance(value, Value) and self.values.get(value.name) is value):
                name = getattr(value, "name", value)
                raise HcclError(f"{quoted(name)} is not a tensor of this graph")
        return tuple(values)

    def _name(self, name: str | None, kind: str) -> str:
        """By default, the kind of node and its place in the graph."""
        return f"{kind}#{len(self.nodes)}" if name is None else name

    def _ranks(self, ranks: Any) -> tuple[int, ...]:
        return _shapes.checked_ranks(range(self.ranks) if ranks is None else ranks, self.ranks)

    def _groups(self, group: Any) -> list[tuple[int, ...]]:
        if group is None or not (members := _shapes.listed(group)):
            return [self._ranks(group)]
        groups = [members] if isinstance(members[0], Integral) else members
        self._ranks([rank for each in groups for rank in _shapes.listed(each)])  # none is in two
        return [self._ranks(each) for each in groups]

    def _cycles(self, name: str, time_us: object) -> int:
        most = MAX_TASK_CYCLES / self.system.chip.clock_hz * 1e6
        if not (isinstance(time_us, Real) and 0 <= float(time_us) <= most):
            raise HcclError(
                f"task {quoted(name)} must take from 0 to {math.floor(most):,} us, "
                f"not {quoted(time_us)}"
            )
        return self.system.cycles(float(time_us) * 1000)


def _communication(
    name: str,
    collectives: tuple[Collective, ...],
    reads: tuple[Value, ...],
    writes: tuple[Value, ...],
) -> Communication:
    ranks = tuple(rank for each in collectives for rank in each.group)
    return Communication(
        name=name, stream="", ranks=ranks, reads=reads, writes=writes, collectives=collectives
    )
