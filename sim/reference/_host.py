"""The reference engine's hosts: each gives its rank inputs, launches it and takes its outputs."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.program import Operation, Program
from sim.errors import SimulationError
from sim.reference._machine import Machine
from sim.reference._schedule import Schedule
from sim.reference.dtypes import NUMPY_DTYPE, Tensors
from sim.reference.memory import RankMemory

Outputs = list[list[NDArray[Any]]]


@dataclass
class _Launch:
    inputs: Tensors
    outputs: Outputs
    ranks_left: int


class Host:
    """Launches each rank on its own, with at most `in_flight` launches begun and not yielded."""

    def __init__(
        self,
        program: Program,
        inputs: Iterator[Tensors],
        schedule: Schedule,
        seed: int | None,
        *,
        in_flight: int,
    ) -> None:
        self._program, self._inputs, self._schedule = program, inputs, schedule
        self._random = None if seed is None else random.Random(seed)
        self._in_flight = in_flight
        self._memories = [RankMemory(program) for _ in range(program.ranks)]
        self._machine = Machine(program, self._memories, schedule, self._end)
        self._roles: list[list[tuple[int, int]]] = [[] for _ in range(program.ranks)]
        """For each rank, its operations, and which member of each it is."""
        for index, operation in enumerate(program.operations):
            for member, rank in enumerate(operation.collective.group):
                self._roles[rank].append((index, member))
        self._launches: dict[int, _Launch] = {}
        self._oldest = 0
        self._ended = [0] * program.ranks
        self._idle = list(range(program.ranks))
        self._untriggered: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
        """By rank and trigger, the roles whose inputs have yet to be stored."""

    def run(self) -> Iterator[Outputs]:
        while self._launch(self._oldest):
            idle, self._idle = self._idle, []
            for rank in idle:
                self._start(rank)
            self._schedule.run()
            while self._launches[self._oldest].ranks_left:
                if not self._untriggered:
                    self._machine.require_finished()
                waiting = list(self._untriggered)
                self._trigger(*(self._random.choice(waiting) if self._random else waiting[0]))
                self._schedule.run()
            while self._oldest in self._launches and not self._launches[self._oldest].ranks_left:
                self._oldest += 1
                yield self._launches.pop(self._oldest - 1).outputs
        del self._machine  # it points back here, so the memories would wait for the collector

    def _launch(self, number: int) -> _Launch | None:
        """A launch that has begun, or else the next one, if there are inputs for it."""
        if number in self._launches:
            return self._launches[number]
        program, inputs = self._program, next(self._inputs, None)
        if inputs is None:
            return None
        if number and program.launch_counter is None:
            raise SimulationError("the program has no launch counter, so it can be launched once")
        if len(inputs) != len(program.operations):
            raise ValueError(
                f"the program has {len(program.operations)} operations, "
                f"but got inputs for {len(inputs)}"
            )
        inputs = [list(arrays) for arrays in inputs]
        for operation, arrays in zip(program.operations, inputs, strict=True):
            _check_inputs(operation, arrays)
        outputs: Outputs = [[np.empty(0)] * len(arrays) for arrays in inputs]
        self._launches[number] = _Launch(inputs, outputs, program.ranks)
        return self._launches[number]

    def _start(self, rank: int) -> None:
        number = self._ended[rank]
        if number >= self._oldest + self._in_flight or not self._launch(number):
            self._idle.append(rank)
            return
        for index, member in self._roles[rank]:
            operation = self._program.operations[index]
            for word in (operation.trigger, operation.signal):
                if number and word is not None:
                    self._machine.store_flag(rank, word, 0)
            if operation.trigger is None:
                self._store_input(rank, index, member)
            else:
                self._untriggered[rank, operation.trigger].append((index, member))
        self._machine.launch(rank)

    def _store_input(self, rank: int, index: int, member: int) -> None:
        array = self._launches[self._ended[rank]].inputs[index][member]
        self._memories[rank].lend(self._program.operations[index].inputs[member], array)

    def _trigger(self, rank: int, word: int) -> None:
        for index, member in self._untriggered.pop((rank, word)):
            self._store_input(rank, index, member)
        self._machine.store_flag(rank, word, 1)

    def _end(self, rank: int) -> None:
        for index, _ in self._roles[rank]:
            word = self._program.operations[index].trigger
            if word is not None and (rank, word) in self._untriggered:
                self._trigger(rank, word)
        launch = self._launches[self._ended[rank]]
        for index, member in self._roles[rank]:
            launch.outputs[index][member] = self._output(rank, index, member)
        launch.ranks_left -= 1
        if not launch.ranks_left:
            self._schedule.pause()
        self._ended[rank] += 1
        self._start(rank)

    def _output(self, rank: int, index: int, member: int) -> NDArray[Any]:
        operation = self._program.operations[index]
        dtype = NUMPY_DTYPE[operation.collective.dtype]
        length = operation.collective.output_count(member) * dtype.itemsize
        output = self._memories[rank].read(operation.outputs[member], length).view(dtype)
        if self._in_flight > 1:  # or else nothing will overwrite it
            output = output.copy()
            output.flags.writeable = False
        return output


def _check_inputs(operation: Operation, arrays: Sequence[NDArray[Any]]) -> None:
    collective = operation.collective
    dtype = NUMPY_DTYPE[collective.dtype]
    if len(arrays) != collective.members:
        raise ValueError(f"{collective.kind} needs {collective.members} inputs, not {len(arrays)}")
    for member, array in enumerate(arrays):
        count = collective.input_count(member)
        if array.shape != (count,) or (count and array.dtype != dtype):
            raise ValueError(
                f"member {member} of {collective.kind} needs {count} elements of {dtype}, "
                f"not shape {array.shape} of {array.dtype}"
            )
