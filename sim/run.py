"""Runs a program on one of the engines. docs/python-api.md is the manual."""

import os
import time
from dataclasses import replace

from hccl_compiler._files import WriteError
from hccl_compiler._names import choose_name
from hccl_compiler.errors import HcclError
from hccl_compiler.program import Program
from sim._engines import ENGINES, requested, require_limits, require_support
from sim._recording import RecordingError, recorded_session
from sim.native.session import RtlOptions
from sim.reference.dtypes import Tensors
from sim.reference.engine import run_reference
from sim.reference.scoreboard import _seeded_on_demand, count_wrong
from sim.results.result import Result

__all__ = ["ENGINES", "RecordingError", "require_room", "run_program"]


def run_program(
    program: Program,
    inputs: Tensors | None = None,
    *,
    engine: str = "rtl",
    seed: int = 1,
    trace: bool = False,
    options: RtlOptions | None = None,
) -> Result:
    """Runs `program` on `inputs`, or on seeded data, and checks what comes out.

    Raises `HcclError` for bad input, such as an option that `engine` cannot honour, and
    `SimulationError` if the run cannot finish. If only its frames or waves could not be saved, it
    raises `RecordingError`, which holds the result.
    """
    engine, options = choose_name("engine", engine, ENGINES), options or RtlOptions()
    require_support(engine, {"inputs": inputs is not None, "trace": trace} | requested(options))
    require_limits(seed, options)
    if engine == "model":
        from sim.model.engine import run_model  # Numba is slow to import

        return run_model(program, trace=trace)
    began, unsaved = time.monotonic(), list[WriteError]()
    require_room(program, engine)
    inputs = _seeded_on_demand(program, seed) if inputs is None else inputs
    if engine == "rtl":
        # The check needs as much memory as the chips, so the two never hold it at the same time.
        with recorded_session(program, seed, options, unsaved) as session:
            result = session._run(program, inputs, check=False, trace=trace, is_last=True)
        inputs = [list(members) for members in inputs]
    else:
        inputs = [list(members) for members in inputs]
        outputs = run_reference(program, inputs)
        result = Result(program=program, engine=engine, wall_s=0, outputs=outputs)
    wrong = count_wrong(program, inputs, result.outputs or [], against_reference=engine == "rtl")
    result = replace(result, wrong=wrong, wall_s=time.monotonic() - began)
    if unsaved:
        raise RecordingError(result, unsaved)
    return result


def require_room(program: Program, engine: str) -> None:
    """Refuses a run that this machine's memory cannot hold, before it starts to swap."""
    if engine == "model":  # it allocates none of the buffers
        return
    needed = program.ranks * sum(buffer.bytes for buffer in program.buffers)
    if engine == "rtl":
        chip = program.system.chip
        nic_bytes = chip.nic.rx_buffer_bytes + 64 * chip.nic.work_requests
        state = chip.engines * 4 * chip.engine.context_ram_bytes + chip.nics * 2 * nic_bytes
        needed += program.ranks * state
        for collective in (operation.collective for operation in program.operations):
            counts = (
                collective.input_count(member) + collective.output_count(member)
                for member in range(collective.members)
            )
            needed += sum(counts) * collective.element_bytes
    present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > present:
        raise HcclError(
            f"this run needs about {needed / 1e9:,.0f} GB of memory, and this machine has "
            f"{present / 1e9:,.0f} GB; use a smaller size, fewer ranks or the model engine"
        )
