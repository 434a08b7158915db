"""Sends that ask nothing of their receivers, as those of a workload do.

A put writes straight into a tensor of the receiver, and raises flags there. Any number of arrivals,
in any of the receiver's streams, then wait for those flags. Nothing holds the sender back, so a
program with a put must not be launched again before all its ranks have ended.
"""

# These would be methods of `Graph` if users needed them.
# pyright: reportPrivateUsage=false

from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.columns import Ints
from hccl_compiler.graph._graph import Graph
from hccl_compiler.graph._nodes import Arrival, Node, Put, Value
from hccl_compiler.passes.assembly import Assembly
from rtl.spec.wqe import Opcode

Waits = list[tuple[NDArray[np.void], int, int]]
"""For each lane of a put, its receiver's WAITs, its engine and its window."""


def put(
    graph: Graph,
    source: Value,
    sender: int,
    receiver: int,
    *,
    chunk_bytes: int | None,
    name: str | None = None,
    **placing: Any,
) -> Node:
    name = graph._name(name, "put")
    target = graph._new_value(name, source.dtype, {receiver: source.lengths[sender]}, None)
    node = Put(
        name=name,
        stream="",
        ranks=(sender,),
        reads=(source,),
        writes=(target,),
        receiver=receiver,
        chunk_bytes=chunk_bytes,
    )
    return graph._add(node, **placing)


def arrival(graph: Graph, of: Node, stream: str) -> Node:
    assert isinstance(of, Put)
    node = Arrival(name=graph._name(None, "arrival"), stream="", ranks=(of.receiver,), put=of)
    return graph._add(node, stream=stream)


class OneSidedAssembly(Assembly):
    _waits: Waits | None = None

    @contextmanager
    def sender_only(self) -> Generator[Waits]:
        """Takes a send apart as it is added. The receiver's ready flags and their WAITs go."""
        self._waits = []
        yield self._waits
        self._waits = None

    def add(
        self, ranks: Ints, counts: Ints, wqes: NDArray[np.void], *, engine: int, window: int
    ) -> None:
        if self._waits is not None:
            sending, receiving = np.split(wqes, counts[:1])
            assert not wqes["wqe_sync"].any() and not receiving["length"].any()
            self._waits.append((receiving[receiving["opcode"] == Opcode.WAIT], engine, window))
            wqes = sending[sending["opcode"] != Opcode.WAIT]
            ranks, counts = ranks[:1], np.array([len(wqes)])
        super().add(ranks, counts, wqes, engine=engine, window=window)
