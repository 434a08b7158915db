"""Times one collective on any system, the baseline included."""

from dataclasses import asdict, replace
from os import PathLike

from hccl_compiler._names import choose_name
from hccl_compiler._printable import quoted
from hccl_compiler.collective import Collective, Kind
from hccl_compiler.compiler import compile_program
from hccl_compiler.errors import HcclError
from hccl_compiler.passes._choice import AlgorithmLike
from hccl_compiler.system import _MAX_RACK_SIZE, System
from hccl_compiler.system_file import load_system, override_system
from sim.baseline.collectives import estimate
from sim.baseline.system import H100, GpuSystem
from sim.inputs._launches import Launches
from sim.results.base import BaseResult
from sim.run import ENGINES, run_program

AnySystem = System | GpuSystem
TIMED_ENGINES = ("model", "rtl")


def names_baseline(name: object) -> bool:
    return isinstance(name, str) and name.lower() == H100.name


def load_any_system(name_or_path: str | PathLike[str], rack_size: int | None = None) -> AnySystem:
    """What `load_system` gives, or the baseline for "h100"."""
    if rack_size is not None and not 1 <= rack_size <= _MAX_RACK_SIZE:
        raise HcclError(
            f"--rack-size must be positive and at most {_MAX_RACK_SIZE:,}, not {quoted(rack_size)}"
        )
    if names_baseline(name_or_path):
        return H100 if rack_size is None else replace(H100, rack_size=rack_size)
    system = load_system(name_or_path)
    if rack_size is None:
        return system
    return override_system(system, {"network.rack_size": rack_size})


def require_engine(system: AnySystem, engine: str) -> None:
    """Raises `HcclError` unless `engine` can time a collective on `system`."""
    engine = choose_name("engine", engine, ENGINES)
    if isinstance(system, GpuSystem) and engine != "model":
        raise HcclError(f"{system.name} runs on the model engine only; use --engine model")
    if engine not in TIMED_ENGINES:
        raise HcclError(f"the {engine} engine keeps no time; choose {' or '.join(TIMED_ENGINES)}")


def time_collective(
    collective: Collective,
    system: AnySystem,
    *,
    engine: str = "model",
    algorithm: AlgorithmLike = "auto",
    seed: int = 1,
    repeat: int = 1,
    warmup: int = 0,
    skew_us: float = 0,
    chunk_bytes: int | None = None,
) -> BaseResult:
    """Compiles and runs `collective` alone, with its buffers in HBM.

    The answer is a `Result` for a chip, and an `Estimate` for the baseline. `repeat`, `warmup`
    and `skew_us` are those of `run_program`. The baseline is fitted to the means of calls that ran
    back to back, so it gives every launch the same time, and it knows no skew.
    """
    require_engine(system, engine)
    launches = Launches(repeat, warmup, skew_us)
    if isinstance(system, System):
        program = compile_program(collective, system, algorithm=algorithm, chunk_bytes=chunk_bytes)
        return run_program(program, engine=engine, seed=seed, **asdict(launches))
    if algorithm != "auto":
        name = getattr(algorithm, "name", algorithm)
        raise HcclError(f"{system.name} chooses its own algorithm, so it cannot use {name!r}")
    if chunk_bytes is not None:
        raise HcclError(f"{system.name} chooses its own size of chunk")
    if skew_us:
        raise HcclError(f"{system.name} has no model of ranks that start late, so it takes no skew")
    return replace(estimate(collective, system), repeat=repeat, warmup=warmup)


def link_ceiling(system: AnySystem, collective: Collective) -> float:
    """The bus bandwidth, in GB/s, at which the links of one rank are full.

    Only reduction in a switch can pass it. Over several racks, other limits may come first.
    """
    members = collective.members
    if isinstance(system, GpuSystem):
        near = min(system.rack_size, members)
        scale_up = system.nvlink_line_gb_per_s * (near > 1)
        scale_out = system.nic_line_gb_per_s * (near < members)
    else:
        near = min(system.network.rack_size, members)
        scale_up = system.network.scale_up_nics * system.link_payload_gb_per_s * (near > 1)
        scale_out = system.network.scale_out_nics * system.link_payload_gb_per_s
    if collective.kind is Kind.ALL_TO_ALL and near < members:
        return min(scale_up + scale_out, scale_out * (members - 1) / (members - near))
    return scale_up + scale_out
