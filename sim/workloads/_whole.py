"""Runs a whole graph as one program, on the packet-level model or on the RTL."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.errors import HcclError
from hccl_compiler.system import System
from rtl.spec.config import MAX_STREAMS
from sim.results.result import Result
from sim.workloads._conditions import Tasks
from sim.workloads._flows import Progress
from sim.workloads._lowering import Lowering
from sim.workloads._packets import Floats, Packets
from sim.workloads._parts import NONE, Parts
from sim.workloads._schedule import Outcome, Schedule
from sim.workloads._streams import number_streams, tasks_may_overlap


class Whole:
    """Raises `HcclError` if the graph cannot be one program."""

    def __init__(self, parts: Parts, tasks: Tasks, system: System) -> None:
        if tasks_may_overlap(parts.nodes):
            raise HcclError("its recorded tasks overlap, but a chip's grid runs one at a time")
        streams = number_streams(parts.nodes)
        if (needed := 1 + max(streams.values())) > MAX_STREAMS:
            raise HcclError(f"it needs {needed} streams, and no chip has more than {MAX_STREAMS}")
        self._parts, self._own_streams = parts, system.chip.streams
        # Streams of compute belong to the grid, so they do not count against those of the chip.
        chip = replace(system.chip, streams=max(self._own_streams, needed))
        self._lowering = Lowering(parts, tasks, replace(system, chip=chip), streams)
        self._packets = Packets(self._lowering.graph)

    def run(self, engine: str, progress: Progress | None = None) -> Schedule:
        result, ended = self._packets.run(engine, progress=progress)
        streams = result.program.system.chip.streams
        notes, warnings = (), result.warnings
        if streams > self._own_streams:
            notes = (f"the chip was given {streams} streams, to have room for all of the graph's",)
            warnings = tuple(each for each in warnings if not each.startswith("chip.streams"))
        return Schedule(
            spans=self._spans(result, ended),
            method="whole",
            outcomes=self._outcomes(result),
            wrong=result.wrong,
            notes=notes,
            warnings=warnings,
        )

    def _spans(self, result: Result, ended: Floats) -> NDArray[np.void]:
        parts, last = self._parts, self._lowering.last
        spans, own = parts.empty_spans(), list(last)
        ready, start, end = spans["ready_us"], spans["start_us"], spans["end_us"]
        rows = self._packets.rows(parts.rank[own].tolist(), list(last.values()))
        end[own] = ended[rows]
        start[own] = self._packets.task_starts(result)[rows]

        # An arrival is seen only once its stream gets there, but it is no later than the ACK.
        is_sender = parts.member == 0
        sent = np.zeros(len(parts.collectives))
        sent[parts.meeting[is_sender]] = end[is_sender]
        end[parts.is_arrival] = sent[parts.meeting[parts.is_arrival]]
        for part, waits in self._lowering.arrivals.items():
            seen = self._packets.rows([parts.rank.item(part)] * len(waits), list(waits.values()))
            end[part] = min(end[part], ended[seen].min())

        for node in range(len(parts.nodes)):  # what has no work ends as soon as it is ready
            its = parts.of_node(node)
            edges = slice(*np.searchsorted(parts.later, [its.start, its.stop]))
            np.maximum.at(ready, parts.later[edges], end[parts.earlier[edges]])
            end[its] = np.maximum(end[its], ready[its])
        attends, met = parts.meeting != NONE, np.zeros(len(parts.collectives))
        np.maximum.at(met, parts.meeting[attends], ready[attends])
        start[attends] = np.minimum(met[parts.meeting[attends]], end[attends])
        ready[parts.is_arrival] = start[parts.is_arrival]
        return spans

    def _outcomes(self, result: Result) -> dict[int, Outcome]:
        parts, last = self._parts, self._lowering.last
        firsts = np.flatnonzero(parts.member == 0).tolist()
        rows = self._packets.rows(parts.rank[firsts].tolist(), [last[part] for part in firsts])
        operations = result.program.packets["operation"][rows].tolist()
        # The checks count wrong elements for the program as a whole.
        wrong = 0 if result.wrong == 0 else None
        return {
            meeting: Outcome(algorithm=result.program.operations[each].algorithm, wrong=wrong)
            for meeting, each in zip(parts.meeting[firsts].tolist(), operations, strict=True)
        }
