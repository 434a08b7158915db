"""Runs a graph's program, and finds when each of its packets began and ended."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from hccl_compiler import graph as hccl
from hccl_compiler.program import NONE
from sim.native.session import RtlOptions
from sim.results.result import Result
from sim.run import run_program
from sim.workloads._flows import Progress

Floats = NDArray[np.float64]
Rows = NDArray[np.intp]


class Packets:
    """A compiled graph. Rows are those of `Program.packets`, and times are in microseconds."""

    def __init__(self, graph: hccl.Graph) -> None:
        self.program = hccl.compile_graph(graph)
        self._number = {node: number for number, node in enumerate(graph.nodes.values())}
        self._cycles_per_us = graph.system.chip.clock_hz / 1e6

    def rows(self, ranks: Sequence[int], nodes: Sequence[hccl.Node]) -> Rows:
        """Of each node, on the rank beside it."""
        return self._rows(np.array(ranks), np.array([self._number[node] for node in nodes]))

    def run(
        self, engine: str, *, late_us: Floats | None = None, progress: Progress | None = None
    ) -> tuple[Result, Floats]:
        """Gives also when the work of each row ended.

        Only the model takes `late_us`, which is by rank. The reference engine keeps no time, so it
        checks the data, and the model gives the times.
        """
        if engine == "rtl":
            result, ended = self._run_rtl(progress)
        else:
            from sim.model.engine import simulate  # Numba is slow to import

            delays = None if late_us is None else [(late_us - late_us.min()) * self._cycles_per_us]
            found = simulate(self.program, delays=delays)
            result, ended = found.result, found.packet_cycles[:, 3].astype(float)
        if engine == "reference":
            result = replace(result, wrong=run_program(self.program, engine=engine).wrong)
        if result.task_cycles is not None:
            ended[self._rows_of_tasks(result.task_cycles)] = result.task_cycles[:, 3]
        return result, ended / self._cycles_per_us

    def task_starts(self, result: Result) -> Floats:
        """By row."""
        started = np.zeros(len(self.program.packets))
        if result.task_cycles is not None:
            started[self._rows_of_tasks(result.task_cycles)] = result.task_cycles[:, 2]
        return started / self._cycles_per_us

    def _run_rtl(self, progress: Progress | None) -> tuple[Result, Floats]:
        """A packet's work ends with the last of its WQEs."""
        program, options = self.program, RtlOptions(progress=progress)
        result = run_program(program, engine="rtl", trace=True, options=options)
        assert result.timeline is not None
        subgraphs, ended = program.subgraphs, np.zeros(len(program.packets))
        rows = np.repeat(self._rows(subgraphs["rank"], subgraphs["packet"]), subgraphs["count"])
        np.maximum.at(ended, rows, result.timeline[1])
        return result, ended

    def _rows(self, rank: NDArray[np.integer], packet: NDArray[np.integer]) -> Rows:
        packets = self.program.packets
        return np.searchsorted(_key(packets["rank"], packets["packet"]), _key(rank, packet))

    def _rows_of_tasks(self, task_cycles: NDArray[np.int64]) -> Rows:
        """Tasks are numbered as their nodes come, so a rank's are sorted as its packets are."""
        rows = np.flatnonzero(self.program.packets["task"] != NONE)
        packets, (rank, task, _, _) = self.program.packets[rows], task_cycles.T
        return rows[np.searchsorted(_key(packets["rank"], packets["task"]), _key(rank, task))]


def _key(rank: NDArray[np.integer], number: NDArray[np.integer]) -> NDArray[np.int64]:
    return rank.astype(np.int64) << 32 | number.astype(np.int64)
