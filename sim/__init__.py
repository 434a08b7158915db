"""Runs and times compiled collectives. docs/python-api.md is the manual."""

import importlib as _importlib
from typing import TYPE_CHECKING, Any

from sim import _moved

if TYPE_CHECKING:
    from hccl_compiler._files import WriteError
    from sim.errors import SimulationError
    from sim.fabric import Impairments
    from sim.host.diagnosis import DeviceFault
    from sim.host.driver import MemoryDamage
    from sim.native.cluster import Waves
    from sim.native.session import RtlOptions, RtlSession
    from sim.results.base import BaseResult
    from sim.results.result import Result
    from sim.results.trace import write_trace
    from sim.run import ENGINES, RecordingError, run_program
    from sim.timing import load_any_system, time_collective
    from sim.tools.process import ToolError

__all__ = [
    "ENGINES",
    "BaseResult",
    "DeviceFault",
    "Impairments",
    "MemoryDamage",
    "RecordingError",
    "Result",
    "RtlOptions",
    "RtlSession",
    "SimulationError",
    "ToolError",
    "Waves",
    "WriteError",
    "load_any_system",
    "run_program",
    "time_collective",
    "write_trace",
]

# Each is imported on first use, as NumPy and Amaranth would slow `mtia --help` and `import torch`.
_HOMES = {
    "ENGINES": "sim.run",
    "BaseResult": "sim.results.base",
    "DeviceFault": "sim.host.diagnosis",
    "Impairments": "sim.fabric",
    "MemoryDamage": "sim.host.driver",
    "RecordingError": "sim.run",
    "Result": "sim.results.result",
    "RtlOptions": "sim.native.session",
    "RtlSession": "sim.native.session",
    "SimulationError": "sim.errors",
    "ToolError": "sim.tools.process",
    "Waves": "sim.native.cluster",
    "WriteError": "hccl_compiler._files",
    "load_any_system": "sim.timing",
    "run_program": "sim.run",
    "time_collective": "sim.timing",
    "write_trace": "sim.results.trace",
}


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        if name in _HOMES:
            return getattr(_importlib.import_module(_HOMES[name]), name)
        return _moved.submodule(__name__, name)


def __dir__() -> list[str]:
    return __all__


_moved.forward_released_paths()
