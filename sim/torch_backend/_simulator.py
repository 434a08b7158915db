"""Compiles collectives and runs them on the chosen engine."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import lru_cache

import numpy as np

from hccl_compiler.collective import Collective
from hccl_compiler.compiler import compile_program
from hccl_compiler.program import Program
from hccl_compiler.system import System
from sim.errors import SimulationError
from sim.native.session import RtlSession
from sim.reference.dtypes import NUMPY_DTYPE
from sim.reference.engine import run_reference
from sim.run import require_room, run_program

_CACHED_PROGRAMS = 256


class Simulator:
    """A cluster with a chip for each rank of the job. The RTL starts at the first collective."""

    def __init__(self, system: System, ranks: int, engine: str) -> None:
        self.compiled = 0
        self.warnings: list[str] = []
        self._system, self._ranks, self._engine = system, ranks, engine
        self._prepared = lru_cache(_CACHED_PROGRAMS)(self._prepare)
        self._session: RtlSession | None = None
        self._cleanup = ExitStack()

    def run(self, collective: Collective, data: Sequence[bytes]) -> tuple[list[bytes], int | None]:
        """Each member's output, and the cycles taken if the engine keeps time."""
        program, cycles = self._prepared(collective)
        inputs = [[np.frombuffer(part, NUMPY_DTYPE[collective.dtype]) for part in data]]
        outputs = [array.tobytes() for array in run_reference(program, inputs)[0]]
        if self._engine != "rtl":
            return outputs, cycles
        if self._session is None:
            self._session = self._cleanup.enter_context(RtlSession(self._system, self._ranks))
        result = self._session.run(program, inputs, check=False)
        self._note(result.warnings)
        from_rtl = [array.tobytes() for arrays in result.outputs or () for array in arrays]
        if from_rtl != outputs:
            raise SimulationError(f"the RTL and the reference engine differ on {collective.kind}")
        return from_rtl, result.cycles

    def close(self) -> None:
        self._cleanup.close()

    def _prepare(self, collective: Collective) -> tuple[Program, int | None]:
        """The model's time does not depend on the data, so it is kept with the program."""
        program = compile_program(collective, self._system, ranks=self._ranks)
        self.compiled += 1
        if self._engine == "model":
            require_room(program, "reference")
            result = run_program(program, engine="model")
            self._note(result.warnings)
            return program, result.cycles
        require_room(program, self._engine)
        return program, None

    def _note(self, warnings: Sequence[str]) -> None:
        self.warnings += [warning for warning in warnings if warning not in self.warnings]
