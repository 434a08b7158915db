"""Runs a program on one of the engines. docs/python-api.md is the manual."""

import time
from collections import deque
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hccl_compiler._binding import dynamic_operations
from hccl_compiler._files import WriteError
from hccl_compiler._names import choose_name
from hccl_compiler.program import Program
from sim._engines import ENGINES, requested, require_limits, require_support
from sim._recording import RecordingError, recorded_session
from sim.inputs._data import Inputs, RunData
from sim.inputs._launches import Launches
from sim.native.session import RtlOptions
from sim.reference._counts import predict_splits
from sim.reference._ledger import HELD_LAUNCHES
from sim.reference._ports import Port, input_ports, output_ports
from sim.reference._room import require_memory
from sim.reference._tasks import require_functions
from sim.reference.dtypes import Tensors
from sim.reference.engine import run_launches, run_reference
from sim.reference.scoreboard import count_wrong
from sim.results._finishing import with_last_checked, with_splits
from sim.results.result import Result

__all__ = ["ENGINES", "RecordingError", "require_room", "run_program"]

_REFERENCE_LAUNCHES = 8  # the most that `run_launches` has under way
_COMPARED_LAUNCHES = 4  # enough to see whether seeded data changes the counts


def run_program(
    program: Program,
    inputs: Inputs | None = None,
    *,
    engine: str = "rtl",
    seed: int = 1,
    trace: bool = False,
    options: RtlOptions | None = None,
    repeat: int = 1,
    warmup: int = 0,
    skew_us: float = 0,
    splits: ArrayLike | None = None,
) -> Result:
    """Runs `program` on `inputs`, or on seeded data, and checks what comes out.

    If the program has tensors, `inputs` may map their names to arrays by rank, and any that it
    leaves out is seeded. If the program is one dynamic AllToAllv, `splits` gives its counts, and
    `inputs` and `Result.outputs` are then laid out as for a static one.

    It is launched `warmup` times and then `repeat` times, and only the latter are timed. Each rank
    starts a launch once its own last one has ended and a seeded delay of up to `skew_us` is over.

    Raises `HcclError` for bad input, such as an option that `engine` cannot honour, and
    `SimulationError` if the run cannot finish. If only its frames or waves could not be saved, it
    raises `RecordingError`, which holds the result.
    """
    engine, options = choose_name("engine", engine, ENGINES), options or RtlOptions()
    moves_data = inputs is not None and not dynamic_operations(program)  # or they decide counts
    require_support(engine, {"inputs": moves_data, "trace": trace} | requested(options))
    require_limits(seed, options)
    launches = Launches(repeat, warmup, skew_us)
    launches.require_fit(program)
    if engine == "model":
        return _run_model(program, RunData(program, inputs, seed, splits), launches, seed, trace)
    began, unsaved = time.monotonic(), list[WriteError]()
    require_functions(program)
    require_room(program, engine, launches=launches.count)
    data = RunData(program, inputs, seed, splits)
    if engine == "rtl":
        # A check needs as much memory as the chips, so the last waits until they are gone.
        with recorded_session(program, seed, options, unsaved) as session:
            result = session._run(
                program, data, launches, seed, check=True, trace=trace, is_last=True
            )
        result = with_last_checked(result, data)
    else:
        result = _run_reference(program, data, launches, seed)
    result = replace(with_splits(result, data), wall_s=time.monotonic() - began)
    if unsaved:
        raise RecordingError(result, unsaved)
    return result


def _run_model(
    program: Program, data: RunData, launches: Launches, seed: int, trace: bool
) -> Result:
    splits, warnings = _splits_for_model(program, data, launches)
    from sim.model.engine import simulate  # Numba is slow to import

    delays = launches.delays(program, seed)
    found = simulate(program, trace=trace, delays=delays, splits=splits or None)
    result = replace(found.result, program=program, splits=splits).with_warnings(warnings)
    if launches.is_single:
        return result
    result = result._of_launches(launches, found.interrupts)
    if result.timeline is None:
        return result
    before = found.interrupts[-2] if len(delays) > 1 else 0
    started = int((before + delays[-1]).min())
    issued, completed = result.timeline
    return replace(result, timeline=(issued - started, completed - started))


def _splits_for_model(
    program: Program, data: RunData, launches: Launches
) -> tuple[dict[int, NDArray[np.int64]], list[str]]:
    """Those of the last launch, and warnings."""
    if not dynamic_operations(program):
        return {}, []
    last = launches.count - 1
    (splits, is_exact), warnings = predict_splits(program, data(last)), list[str]()
    if not is_exact:
        warnings.append(
            "The counts depend on a sum of floats, which the model rounds only once, "
            "so the chip's counts may differ."
        )
    for launch in range(last)[1 - _COMPARED_LAUNCHES :]:
        earlier = predict_splits(program, data(launch)).splits
        if not all(np.array_equal(earlier[index], splits[index]) for index in splits):
            warnings.append(
                "The counts differ from launch to launch, but the model gives every launch those "
                "of the last."
            )
            break
    return splits, warnings


def _run_reference(program: Program, data: RunData, launches: Launches, seed: int) -> Result:
    """It keeps no time, so any skew stands for ranks that stall at random."""
    under_way = deque[Tensors]()

    def drawn(launch: int) -> Tensors:
        under_way.append([list(members) for members in data(launch)])
        return under_way[-1]

    if launches.is_single:
        ends = [run_reference(program, drawn(0))]
    else:
        order = seed if launches.skew_us else None
        ends = run_launches(program, map(drawn, range(launches.count)), seed=order)
    wrong, outputs = 0, None
    for outputs in ends:
        wrong += count_wrong(program, under_way.popleft(), outputs, against_reference=False)
    result = Result(program=program, engine="reference", wall_s=0, outputs=outputs, wrong=wrong)
    return result._of_launches(launches)


def require_room(program: Program, engine: str, *, launches: int = 1) -> None:
    """Refuses a run that this machine's memory cannot hold, before it starts to swap."""
    if engine == "model":  # it allocates none of the buffers
        return
    needed = buffers = program.ranks * sum(buffer.bytes for buffer in program.buffers)
    inputs, outputs = _bytes_of(input_ports(program)), _bytes_of(output_ports(program))
    # Slots are read through a copy, with zeros where they are unfilled, and may then be packed.
    needed += 2 * _bytes_of([port for port in output_ports(program) if port.counts])
    if engine == "rtl":
        chip = program.system.chip
        nic_bytes = chip.nic.rx_buffer_bytes + 64 * chip.nic.work_requests
        state = chip.engines * 4 * chip.engine.context_ram_bytes + chip.nics * 2 * nic_bytes
        needed += program.ranks * state + inputs + outputs
        if launches > 1:  # the reference engine checks one launch while the chips run the next
            needed += buffers + min(launches - 1, HELD_LAUNCHES) * outputs
    elif launches > 1:
        needed += min(launches, _REFERENCE_LAUNCHES) * (inputs + outputs)
    require_memory(needed, "this run", "use a smaller size, fewer ranks or the model engine")


def _bytes_of(ports: list[Port]) -> int:
    return sum(port.size(member) for port in ports for member in range(len(port.ranks)))
