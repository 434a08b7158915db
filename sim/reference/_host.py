"""The reference engine's hosts: each gives its rank inputs, launches it and takes its outputs."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.program import Program
from sim.errors import SimulationError
from sim.reference._machine import Machine
from sim.reference._ports import Port, input_ports, output_ports, require_inputs
from sim.reference._schedule import Schedule
from sim.reference.dtypes import Tensors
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
        self._input_ports, self._output_ports = input_ports(program), output_ports(program)
        self._takes = _places_by_rank(self._input_ports, program.ranks)
        self._gives = _places_by_rank(self._output_ports, program.ranks)
        self._triggers: list[list[int]] = [[] for _ in range(program.ranks)]
        self._signals: list[list[int]] = [[] for _ in range(program.ranks)]
        for operation in program.operations:
            for rank in operation.collective.group:
                self._triggers[rank] += [] if operation.trigger is None else [operation.trigger]
                self._signals[rank] += [] if operation.signal is None else [operation.signal]
        self._launches: dict[int, _Launch] = {}
        self._oldest = 0
        self._ended = [0] * program.ranks
        self._idle = list(range(program.ranks))
        self._untriggered: dict[tuple[int, int], list[tuple[int, int]]] = {}
        """By rank and trigger, the ports and members whose inputs have yet to be stored."""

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
        require_inputs(self._input_ports, inputs)
        inputs = [
            [port.checked(member, array) for member, array in enumerate(arrays)]
            for port, arrays in zip(self._input_ports, inputs, strict=True)
        ]
        outputs: Outputs = [[np.empty(0)] * len(port.ranks) for port in self._output_ports]
        self._launches[number] = _Launch(inputs, outputs, program.ranks)
        return self._launches[number]

    def _start(self, rank: int) -> None:
        number = self._ended[rank]
        if number >= self._oldest + self._in_flight or not self._launch(number):
            self._idle.append(rank)
            return
        for word in (*self._triggers[rank], *self._signals[rank]) if number else ():
            self._machine.store_flag(rank, word, 0)
        self._untriggered |= {(rank, word): [] for word in self._triggers[rank]}
        for index, member in self._takes[rank]:
            if (word := self._input_ports[index].trigger) is None:
                self._store_input(rank, index, member)
            else:
                self._untriggered[rank, word].append((index, member))
        self._machine.launch(rank)

    def _store_input(self, rank: int, index: int, member: int) -> None:
        array = self._launches[self._ended[rank]].inputs[index][member]
        self._memories[rank].lend(self._input_ports[index].addresses[member], array)

    def _trigger(self, rank: int, word: int) -> None:
        for index, member in self._untriggered.pop((rank, word)):
            self._store_input(rank, index, member)
        self._machine.store_flag(rank, word, 1)

    def _end(self, rank: int) -> None:
        for word in self._triggers[rank]:
            if (rank, word) in self._untriggered:
                self._trigger(rank, word)
        launch = self._launches[self._ended[rank]]
        for index, member in self._gives[rank]:
            launch.outputs[index][member] = self._output(rank, index, member)
        launch.ranks_left -= 1
        if not launch.ranks_left:
            self._schedule.pause()
        self._ended[rank] += 1
        self._start(rank)

    def _output(self, rank: int, index: int, member: int) -> NDArray[Any]:
        output = self._output_ports[index].read(member, self._memories[rank].read)
        if self._in_flight > 1:  # or else nothing will overwrite it
            output = output.copy()
        output.flags.writeable = False
        return output


def _places_by_rank(ports: list[Port], ranks: int) -> list[list[tuple[int, int]]]:
    """For each rank, its ports, and which member of each it is."""
    places: list[list[tuple[int, int]]] = [[] for _ in range(ranks)]
    for index, port in enumerate(ports):
        for member, rank in enumerate(port.ranks):
            places[rank].append((index, member))
    return places
