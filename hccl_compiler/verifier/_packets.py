"""A program's work packets as columns, whether or not it lists them."""

import numpy as np

from hccl_compiler._packets import packets_of, places_in_streams, rows_of
from hccl_compiler.program import Program
from hccl_compiler.verifier._arrays import NONE, Array, Int, ints
from hccl_compiler.verifier._titles import operation_title, stream_title, task_title


class Packets:
    def __init__(self, program: Program) -> None:
        self._program = program
        table, waits = packets_of(program.packets, program.subgraphs), program.dependencies
        self.listed = len(program.packets) > 0
        self.rank, self.number = ints(table["rank"]), ints(table["packet"])
        self.stream, self.task = ints(table["stream"]), ints(table["task"])
        self.operation = ints(table["operation"])
        self.place: Array = ints(places_in_streams(table))
        """How many packets precede it in its stream."""
        self.several_streams = bool((self.stream != self.stream[:1]).any())
        subgraphs = program.subgraphs
        self.of_subgraph: Array = rows_of(table, subgraphs["rank"], subgraphs["packet"])
        self.waiting: Array = rows_of(table, waits["rank"], waits["packet"])
        """For each dependency."""
        self.awaited: Array = rows_of(table, waits["rank"], waits["after"])

    def owners(self) -> Array:
        """The operation that each is part of. A program's only one need not be named."""
        unnamed = len(self._program.operations) == 1 and (self.operation == NONE).all()
        return np.zeros_like(self.operation) if unnamed else self.operation

    def name(self, row: Int) -> str:
        """Within its rank."""
        work = self._work(row)
        return f"packet {self.number[row]}" + (f" ({work})" if work else "")

    def stream_name(self, row: Int) -> str:
        return stream_title(self._program, self.stream[row])

    def context(self, row: Int) -> str:
        """What to add to the name of one of its WQEs."""
        operation = self.operation[row]
        text = "" if operation == NONE else f" of {operation_title(self._program, operation)}"
        return text + (f" in {self.stream_name(row)}" if self.several_streams else "")

    def _work(self, row: Int) -> str:
        titles = (operation_title, self.operation[row]), (task_title, self.task[row])
        return " and ".join(title(self._program, index) for title, index in titles if index != NONE)
