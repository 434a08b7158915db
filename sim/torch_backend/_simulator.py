"""Compiles collectives and runs them on the chosen engine."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack
from functools import lru_cache

import numpy as np

from hccl_compiler.collective import Collective, Kind
from hccl_compiler.compiler import compile_program
from hccl_compiler.program import Program
from hccl_compiler.system import System
from sim.errors import SimulationError
from sim.native.library import library_for
from sim.native.session import RtlOptions, RtlSession
from sim.reference.dtypes import NUMPY_DTYPE
from sim.reference.engine import run_reference
from sim.run import require_room, run_program

_CACHED_PROGRAMS = 256


class Simulator:
    """A cluster with a chip for each rank of the job. It runs one collective at a time."""

    def __init__(self, system: System, ranks: int, engine: str) -> None:
        self.compiled = 0
        self.warnings: list[str] = []
        self._system, self._ranks, self._engine = system, ranks, engine
        self._prepared = lru_cache(_CACHED_PROGRAMS)(self._prepare)
        self._session: RtlSession | None = None
        self._cleanup = ExitStack()
        self._lock = threading.Lock()
        self._is_cancelled = False
        if engine == "rtl":  # built now, where Ctrl-C can stop it and no timeout is running
            library_for(system.chip, waves=False)

    def load(self) -> None:
        """Loads what the first run would. Only the model is left until then, as it is slow to."""
        if self._engine == "model":
            barrier = Collective(kind=Kind.BARRIER, group=range(self._ranks)[:2])
            run_program(compile_program(barrier, self._system), engine="model")

    def run(self, collective: Collective, data: Sequence[bytes]) -> tuple[list[bytes], int | None]:
        """Each member's output, and the cycles taken if the engine keeps time."""
        with self._lock:
            self._require_wanted()
            return self._run(collective, data)

    def cancel(self) -> None:
        """Ends a run on the RTL soon, and refuses later ones."""
        self._is_cancelled = True

    def close(self) -> None:
        self._cleanup.close()

    def _require_wanted(self, *_: int) -> None:
        if self._is_cancelled:
            raise SimulationError("the job has ended")

    def _run(self, collective: Collective, data: Sequence[bytes]) -> tuple[list[bytes], int | None]:
        program, cycles = self._prepared(collective)
        inputs = [[np.frombuffer(part, NUMPY_DTYPE[collective.dtype]) for part in data]]
        outputs = [array.tobytes() for array in run_reference(program, inputs)[0]]
        if self._engine != "rtl":
            return outputs, cycles
        if self._session is None:
            options = RtlOptions(progress=self._require_wanted)
            session = RtlSession(self._system, self._ranks, options=options)
            self._session = self._cleanup.enter_context(session)
        result = self._session.run(program, inputs, check=False)
        self._note(result.warnings)
        from_rtl = [array.tobytes() for arrays in result.outputs or () for array in arrays]
        if from_rtl != outputs:
            raise SimulationError(f"the RTL and the reference engine differ on {collective.kind}")
        return from_rtl, result.cycles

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
