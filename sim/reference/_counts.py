"""Works out the splits of a program's dynamic operations in NumPy, without running its WQEs.

Only the tasks and operations on which the counts depend are evaluated.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hccl_compiler._binding import dynamic_operations
from hccl_compiler._printable import quoted
from hccl_compiler.collective import REDUCING
from hccl_compiler.errors import HcclError
from hccl_compiler.program import Operation, Program, Task
from rtl.spec.wqe import ELEMENT_BYTES, ReduceOp
from sim.reference._ports import input_ports
from sim.reference._room import require_memory
from sim.reference._tasks import evaluate
from sim.reference._values import Key, Place, Values, over_capacity, task_runs
from sim.reference.dtypes import FLOATS, NUMPY_DTYPE, Tensors
from sim.reference.oracle import expected_outputs

_ADVICE = "give the splits to sim.model.engine.simulate yourself"


class Predicted(NamedTuple):
    splits: dict[int, NDArray[np.int64]]
    """By operation."""
    is_exact: bool
    """False if they depend on a sum of floats, which the chip may round otherwise."""


@dataclass(frozen=True, eq=False)
class _Step:
    reads: list[Key]
    perform: Callable[[], None]
    is_exact: bool = True


def predict_splits(program: Program, inputs: Tensors) -> Predicted:
    """Raises `HcclError` if a count is over capacity."""
    graph, dynamic = _Evaluation(program, inputs), dynamic_operations(program)
    steps = graph.steps_for([key for i in dynamic for key in graph.counts(program.operations[i])])
    require_memory(graph.bytes_written(steps), "working out the counts", _ADVICE)
    for step in steps:
        step.perform()
    splits = {index: graph.splits_of(program.operations[index]) for index in dynamic}
    return Predicted(splits, all(step.is_exact for step in steps))


class _Evaluation:
    def __init__(self, program: Program, inputs: Tensors) -> None:
        self._program, self._values = program, Values(program)
        self._writers: dict[Key, list[_Step]] = {}
        indices = [index for index, tensor in enumerate(program.tensors) if tensor.is_input]
        for index, port, arrays in zip(indices, input_ports(program), inputs, strict=True):
            for member, rank in enumerate(port.ranks):
                take = partial(self._take, (index, rank), port.checked, arrays, member)
                self._add([(index, rank)], _Step([], take))
        for task, rank in task_runs(program):
            reads = self._on_rank(task.reads, rank) if task.function is not None else []
            compute = partial(self._compute, task, rank)
            self._add(self._on_rank(task.writes, rank), _Step(reads, compute))
        for operation in program.operations:
            self._add_operation(operation)

    def counts(self, operation: Operation) -> list[Key]:
        return _keys(self._values.counts_at(operation, operation.counts))

    def splits_of(self, operation: Operation) -> NDArray[np.int64]:
        splits = self._values.splits_of(operation)
        for sender, receiver in np.argwhere(splits > (operation.collective.capacity or 0))[:1]:
            count = int(splits[sender, receiver])
            raise HcclError(over_capacity(operation, sender, receiver, count))
        return splits

    def steps_for(self, wanted: list[Key]) -> list[_Step]:
        """Those that give these tensors their values, each after all that it needs."""
        needs: dict[_Step, list[_Step]] = {}
        pending = self._writers_of(wanted)
        while pending:
            if (step := pending.pop()) not in needs:
                needs[step] = self._writers_of(step.reads)
                pending += needs[step]
        try:
            return list(TopologicalSorter(needs).static_order())
        except CycleError:
            raise HcclError("the counts depend on a tensor that depends on itself") from None

    def bytes_written(self, steps: list[_Step]) -> int:
        tensors, chosen = self._program.tensors, set(steps)
        return sum(
            self._values.length(key) * ELEMENT_BYTES[tensors[key[0]].dtype]
            for key, writers in self._writers.items()
            if not chosen.isdisjoint(writers)
        )

    def _writers_of(self, keys: list[Key]) -> list[_Step]:
        """With those of the counts that say how much of each tensor is filled."""
        tensors, steps = self._program.tensors, list[_Step]()
        counts = [(own, rank) for i, rank in keys if (own := tensors[i].counts) is not None]
        for key in (*keys, *counts):
            if key not in self._writers:
                raise HcclError(
                    f"the counts depend on {quoted(tensors[key[0]].name)}, which no task or "
                    f"operation writes on rank {key[1]}; {_ADVICE}"
                )
            steps += self._writers[key]
        return steps

    def _add(self, writes: list[Key], step: _Step) -> None:
        for key in writes:
            self._writers.setdefault(key, []).append(step)

    def _add_operation(self, operation: Operation) -> None:
        values, each = self._values, operation.collective
        reads = _keys(values.inputs_of(operation))
        if each.capacity is not None:  # what it receives can be known without moving any data
            reads += self.counts(operation)
            received = values.counts_at(operation, operation.received)
            exchange = partial(self._exchange_counts, operation, received)
            self._add(_keys(received), _Step(self.counts(operation), exchange))
        rounds = each.kind in REDUCING and each.op == ReduceOp.SUM and each.dtype in FLOATS
        step = _Step(reads, partial(self._communicate, operation), not rounds or each.members < 3)
        self._add(_keys(values.outputs_of(operation)), step)

    def _on_rank(self, indices: tuple[int, ...], rank: int) -> list[Key]:
        return [(i, rank) for i in indices if self._values.length((i, rank))]

    def _take(self, key: Key, checked: Callable[..., Any], arrays: Any, member: int) -> None:
        dtype = NUMPY_DTYPE[self._program.tensors[key[0]].dtype]
        self._values.known[key] = checked(member, arrays[member]).view(dtype)

    def _compute(self, task: Task, rank: int) -> None:
        results = evaluate(self._program, task, rank, self._values.arguments(task, rank))
        for index, result in zip(task.writes, results, strict=True):
            self._values.known[index, rank] = result

    def _exchange_counts(self, operation: Operation, received: list[Place]) -> None:
        for place, column in zip(received, self.splits_of(operation).T, strict=True):
            self._values.store(place, column.astype(np.int32))

    def _communicate(self, operation: Operation) -> None:
        values = self._values
        if operation.collective.capacity is not None:
            self.splits_of(operation)
        inputs = [values.at(place) for place in values.inputs_of(operation)]
        outputs = expected_outputs(values.as_run(operation), inputs)
        for place, output in zip(values.outputs_of(operation), outputs, strict=True):
            values.store(place, output)


def _keys(places: list[Place]) -> list[Key]:
    return [place.key for place in places if place.key is not None]
