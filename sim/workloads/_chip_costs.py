"""What collectives take as flows on a chip. Each distinct one is simulated once, alone."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from hccl_compiler.collective import Collective
from hccl_compiler.compiler import compile_program
from hccl_compiler.passes._choice import AlgorithmLike
from hccl_compiler.system import System
from sim.run import run_program
from sim.workloads._conditions import Tasks
from sim.workloads._costs import RecordedCosts, naming
from sim.workloads._flows import Work
from sim.workloads._parts import Parts
from sim.workloads._schedule import Outcome
from sim.workloads._sharing import Need


class ChipCosts(RecordedCosts):
    def __init__(self, parts: Parts, tasks: Tasks, system: System, engine: str) -> None:
        super().__init__(parts, tasks)
        self._system, self._engine = system, engine
        self._placed, self._alone = cache(self._place), cache(self._simulate)

    def of_meeting(self, meeting: int, early_us: Sequence[float]) -> Work:
        node = self._node(meeting)
        step, collective = node.step, self._parts.collectives[meeting]
        with naming(node.name, self._system):
            work, self.outcomes[meeting] = self._placed(
                collective, step.algorithm, step.chunk_bytes, step.repeat
            )
        return work

    def _place(
        self, collective: Collective, algorithm: AlgorithmLike, chunk_bytes: int | None, repeat: int
    ) -> tuple[Work, Outcome]:
        size = self._system.network.rack_size
        racks = sorted({rank // size for rank in collective.group})
        moved: dict[int, int] = {}
        for number, rack in enumerate(racks):
            inside = sorted(rank for rank in collective.group if rank // size == rack)
            moved |= {rank: number * size + place for place, rank in enumerate(inside)}
        alike = replace(collective, group=[moved[rank] for rank in collective.group])
        time_us, busy_us, need, outcome = self._alone(alike, algorithm, chunk_bytes)
        ends_us = [time_us * repeat] * collective.members
        needs = dict.fromkeys(collective.group, need)
        return Work(ends_us=ends_us, busy_us=busy_us * repeat, needs=needs), outcome

    def _simulate(
        self, collective: Collective, algorithm: AlgorithmLike, chunk_bytes: int | None
    ) -> tuple[float, float, Need, Outcome]:
        program = compile_program(
            collective, self._system, algorithm=algorithm, chunk_bytes=chunk_bytes
        )
        result = run_program(program, engine=self._engine)
        self.warnings.update(dict.fromkeys(result.warnings))
        most = float(np.max([*result.utilisation.values(), 1e-9]))
        need = Need({name: (share / most, 1) for name, share in result.utilisation.items()})
        outcome = Outcome(
            algorithm=result.algorithms[0], bottleneck=result.bottleneck, wrong=result.wrong
        )
        time_us = result.time_us or 0
        return time_us, time_us * min(most, 1), need, outcome
