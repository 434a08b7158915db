"""HCCL: compiles collectives into work packets. docs/compiler.md is its manual."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hccl_compiler.algorithms import algorithms_for as algorithms_for
    from hccl_compiler.builder import ProgramBuilder as ProgramBuilder
    from hccl_compiler.collective import Collective as Collective
    from hccl_compiler.collective import Kind as Kind
    from hccl_compiler.collective import agreed_splits as agreed_splits
    from hccl_compiler.compiler import compile_program as compile_program
    from hccl_compiler.compiler import explain_choice as explain_choice
    from hccl_compiler.errors import HcclError as HcclError
    from hccl_compiler.plan import Algorithm as Algorithm
    from hccl_compiler.plan import Plan as Plan
    from hccl_compiler.program import Program as Program
    from hccl_compiler.program_file import load_program as load_program
    from hccl_compiler.program_file import save_program as save_program
    from hccl_compiler.show import listing as listing
    from hccl_compiler.show import traffic as traffic
    from hccl_compiler.system import System as System
    from hccl_compiler.system_file import load_system as load_system

# Imported on first use, as NumPy and Amaranth would slow down `mtia --help`.
_MODULES = {
    "algorithms": ["algorithms_for"],
    "builder": ["ProgramBuilder"],
    "collective": ["Collective", "Kind", "agreed_splits"],
    "compiler": ["compile_program", "explain_choice"],
    "errors": ["HcclError"],
    "plan": ["Algorithm", "Plan"],
    "program": ["Program"],
    "program_file": ["load_program", "save_program"],
    "show": ["listing", "traffic"],
    "system": ["System"],
    "system_file": ["load_system"],
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(name for names in _MODULES.values() for name in names)
