"""Seeded random graphs, which the benchmarks and the tests share."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hccl_compiler._kinds import DIVIDED_INPUT, Kind
from hccl_compiler.collective import REDUCING
from hccl_compiler.graph import Graph, Node, Value
from hccl_compiler.grid import vector_add
from hccl_compiler.system import System
from rtl.spec.wqe import DType
from sim.reference.dtypes import NUMPY_DTYPE

_DTYPES = (DType.FP32, DType.BF16, DType.FP16, DType.INT32)
_KINDS = [kind for kind in Kind if kind not in (Kind.BARRIER, Kind.ALL_TO_ALL_V)]
_MOST_ELEMENTS = 1 << 15
_SKEWING_US = 6  # longer than a small collective takes


def random_graph(system: System, seed: int) -> Graph:
    """Some collectives, sends and tasks on 2 to 4 ranks, most of which use earlier results.

    With an odd seed, it starts with two streams that neighbouring ranks reach in opposite orders.
    """
    maker = _Maker(system, seed)
    if seed % 2 and system.chip.streams > 2:
        maker.opposite_orders()
    steps = [maker.collective] * 3 + [maker.task] * 2
    steps += [maker.exchange, maker.dynamic_exchange, maker.send, maker.barrier]
    for _ in range(maker.random.integers(4, 10)):
        maker.choose(steps)()
    return maker.graph


class _Maker:
    def __init__(self, system: System, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self.graph = Graph(system, int(self.random.integers(2, 5)))
        self._streams = [f"s{number}" for number in range(system.chip.streams)]

    def choose(self, choices: Any) -> Any:
        return choices[self.random.integers(len(choices))]

    def opposite_orders(self) -> None:
        """Even ranks release the first stream's collective first, and odd ranks the second's."""
        graph, ranks = self.graph, range(self.graph.ranks)
        releases: list[list[Node]] = [[], []]
        for turn in range(2):
            for parity in range(2):
                name, stream = self._name(), self._streams[2]
                task = graph.compute(
                    name, time_us=turn * _SKEWING_US, ranks=ranks[parity::2], stream=stream
                )
                releases[turn ^ parity].append(task)
        for stream, after in zip(self._streams, releases, strict=False):
            graph.all_reduce(self._input(tuple(ranks)), stream=stream, after=after)

    def collective(self) -> None:
        kind, group = self.choose(_KINDS), self._group()
        source = self._source(group, blocks=len(group) if kind in DIVIDED_INPUT else 1)
        self.graph.collective(
            kind,
            source,
            group=group,
            op=self.choose(("sum", "sum", "max")) if kind in REDUCING else "sum",
            root=int(self.random.integers(len(group))),
            algorithm=self.choose(("auto", "auto", "direct", "ring")),
            **self._placement(group),
        )

    def exchange(self) -> None:
        group = self._group()
        splits = self.random.integers(0, self._count(), (len(group), len(group)), endpoint=True)
        source = self.graph.input(self._name(), splits.sum(axis=1), "uint8", ranks=group)
        options = self._placement(group)
        self.graph.collective(
            "all_to_all_v", source, group=group, splits=splits.tolist(), **options
        )

    def dynamic_exchange(self) -> None:
        """The host or a task gives the counts. Half the time, what came is then sent back."""
        graph, group = self.graph, self._group()
        source = self._source(group, blocks=len(group))
        if self.random.integers(2):
            counts = graph.input(self._name(), len(group), "int32", ranks=group)
        else:
            counts = graph.tensor(self._name(), len(group), "int32", ranks=group)
            function = partial(_draw_counts, len(group), source.lengths[group[0]] // len(group))
            self._compute([source], counts, function)
        options = {"group": group, **self._placement(group)}
        output, received = graph.dynamic_all_to_all_v(source, counts, **options)
        if self.random.integers(2):
            graph.dynamic_all_to_all_v(output, received, group=group, **self._placement(group))

    def send(self) -> None:
        sender, receiver = self._group()[:2]
        source = self._source((sender,))
        self.graph.send(source, sender, receiver, **self._placement((sender,)))
        count, placement = source.lengths[sender], self._placement((receiver,))
        self.graph.recv(count, source.dtype, sender, receiver, **placement)

    def barrier(self) -> None:
        group = self._group()
        self.graph.barrier(group=group, **self._placement(group))

    def task(self) -> None:
        ranks = self._group()
        known = [value for value in self.graph.values.values() if set(ranks) <= set(value.ranks)]
        reads = [self.choose(known) for _ in range(self.random.integers(3)) if known]
        count, dtype = self._count(), self.choose(_DTYPES)
        output = self.graph.tensor(self._name(), count, dtype, ranks=ranks)
        self._compute(reads, output, partial(_draw_data, count, dtype))

    def _compute(self, reads: list[Value], output: Value, function: Callable[..., Any]) -> None:
        work: dict[str, Any] = {"time_us": self.random.uniform(0, 4, len(output.ranks))}
        if self.random.integers(3) == 0:
            work = {"kernel": vector_add(4096), "steps": int(self.random.integers(1, 20))}
        work |= self._placement(output.ranks)
        self.graph.compute(output.name, reads=reads, writes=output, function=function, **work)

    def _source(self, group: tuple[int, ...], blocks: int = 1) -> Value:
        """Usually an earlier tensor, if one has the same length on all of `group`."""

        def fits(value: Value) -> bool:
            length, *others = {value.lengths.get(rank) for rank in group}
            if others or length is None or value.counts or value.dtype not in _DTYPES:
                return False
            return length % blocks == 0 and length <= _MOST_ELEMENTS

        fitting = list(filter(fits, self.graph.values.values()))
        if fitting and self.random.integers(4):
            return self.choose(fitting)
        return self._input(group, blocks)

    def _input(self, group: tuple[int, ...], blocks: int = 1) -> Value:
        count, dtype = self._count() * blocks, self.choose(_DTYPES)
        return self.graph.input(self._name(), count, dtype, ranks=group)

    def _placement(self, ranks: tuple[int, ...]) -> dict[str, Any]:
        earlier = [node for node in self.graph.nodes.values() if set(node.ranks) & set(ranks)]
        after = [self.choose(earlier)] if earlier and self.random.integers(4) == 0 else []
        return {"stream": self.choose(self._streams), "after": after}

    def _group(self) -> tuple[int, ...]:
        ranks = self.graph.ranks
        members = ranks if self.random.integers(3) else self.random.integers(2, ranks + 1)
        return tuple(self.random.permutation(ranks)[:members].tolist())

    def _count(self) -> int:
        return int(_MOST_ELEMENTS ** self.random.uniform(0.3, 1))

    def _name(self) -> str:
        return f"t{len(self.graph.values)}.{len(self.graph.nodes)}"


def _generator(rank: int, inputs: tuple[NDArray[Any], ...]) -> np.random.Generator:
    """Seeded by every bit of a task's inputs, so that a stale one changes all its output."""
    return np.random.default_rng([rank, *(zlib.crc32(each.tobytes()) for each in inputs)])


def _draw_data(count: int, dtype: DType, rank: int, *inputs: NDArray[Any]) -> NDArray[Any]:
    return (10 * _generator(rank, inputs).standard_normal(count)).astype(NUMPY_DTYPE[dtype])


def _draw_counts(members: int, most: int, rank: int, *inputs: NDArray[Any]) -> NDArray[Any]:
    """A third each are empty, full and between."""
    return _generator(rank, inputs).integers(-most, 2 * most + 1, members).clip(0, most)
