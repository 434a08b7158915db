"""HCCL: compiles collectives into work packets. docs/compiler.md is its manual.

`__all__` is the supported API.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hccl_compiler._binding import bind
    from hccl_compiler.algorithms import algorithms_for
    from hccl_compiler.builder import ProgramBuilder
    from hccl_compiler.collective import Collective, Kind, agreed_splits
    from hccl_compiler.compiler import compile_program, explain_choice
    from hccl_compiler.errors import HcclError
    from hccl_compiler.graph import Graph, compile_graph
    from hccl_compiler.grid import Kernel
    from hccl_compiler.msccl import import_msccl
    from hccl_compiler.plan import Algorithm, Plan
    from hccl_compiler.program import Buffer, Operation, Program
    from hccl_compiler.program_file import load_program, save_program
    from hccl_compiler.show import listing, traffic
    from hccl_compiler.splits import load_splits
    from hccl_compiler.system import System
    from hccl_compiler.system_file import load_system, override_system
    from hccl_compiler.verifier import VerificationError, verify
    from rtl.spec.wqe import Compare, DType, Flow, Opcode, ReduceOp

__all__ = [
    "Algorithm",
    "Buffer",
    "Collective",
    "Compare",
    "DType",
    "Flow",
    "Graph",
    "HcclError",
    "Kernel",
    "Kind",
    "Opcode",
    "Operation",
    "Plan",
    "Program",
    "ProgramBuilder",
    "ReduceOp",
    "System",
    "VerificationError",
    "agreed_splits",
    "algorithms_for",
    "bind",
    "compile_graph",
    "compile_program",
    "explain_choice",
    "import_msccl",
    "listing",
    "load_program",
    "load_splits",
    "load_system",
    "override_system",
    "save_program",
    "traffic",
    "verify",
]

# Imported on first use, as NumPy and Amaranth would slow down `mtia --help`.
_MODULES = {
    "hccl_compiler._binding": ["bind"],
    "hccl_compiler.algorithms": ["algorithms_for"],
    "hccl_compiler.builder": ["ProgramBuilder"],
    "hccl_compiler.collective": ["Collective", "Kind", "agreed_splits"],
    "hccl_compiler.compiler": ["compile_program", "explain_choice"],
    "hccl_compiler.errors": ["HcclError"],
    "hccl_compiler.graph": ["Graph", "compile_graph"],
    "hccl_compiler.grid": ["Kernel"],
    "hccl_compiler.msccl": ["import_msccl"],
    "hccl_compiler.plan": ["Algorithm", "Plan"],
    "hccl_compiler.program": ["Buffer", "Operation", "Program"],
    "hccl_compiler.program_file": ["load_program", "save_program"],
    "hccl_compiler.show": ["listing", "traffic"],
    "hccl_compiler.splits": ["load_splits"],
    "hccl_compiler.system": ["System"],
    "hccl_compiler.system_file": ["load_system", "override_system"],
    "hccl_compiler.verifier": ["VerificationError", "verify"],
    "rtl.spec.wqe": ["Compare", "DType", "Flow", "Opcode", "ReduceOp"],
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
