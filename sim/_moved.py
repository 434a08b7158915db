"""Keeps the released path of every module that has moved."""

import importlib
import importlib.util
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

MOVED = {
    "sim.baseline.calibrate": "sim.make.fit_baseline",
    "sim.bench": "sim.results.table",
    "sim.chip_benchmarks": "sim.make.bench",
    "sim.cli.request": "sim.jobs.request",
    "sim.files": "sim.tools.files",
    "sim.fpga.route": "sim.make.fpga",
    "sim.fpga.synth": "sim.make.synth",
    "sim.host.addresses": "sim.fabric.addresses",
    "sim.model.accuracy": "sim.make.accuracy",
    "sim.model.benchmark": "sim.make.model_bench",
    "sim.model.calibrate": "sim.make.calibrate",
    "sim.names": "sim.inputs.names",
    "sim.plots": "sim.results.plots",
    "sim.result": "sim.results.result",
    "sim.scoreboard": "sim.reference.scoreboard",
    "sim.session": "sim.native.session",
    "sim.sizes": "sim.inputs.sizes",
    "sim.tensors": "sim.inputs.tensors",
    "sim.testbench.make_sim": "sim.make.sim",
    "sim.trace": "sim.results.trace",
}
"""From a released path to the module's present one."""


class _Forwarder(MetaPathFinder, Loader):
    """Both paths give one module object, so classes, pickles and patches agree."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname not in MOVED:
            return None
        return ModuleSpec(fullname, self, origin=_present_spec(fullname).origin)

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])

    def get_code(self, fullname: str) -> CodeType:
        """For `python -m`, which also needs the spec's origin."""
        return _present_spec(fullname).loader.get_code(MOVED[fullname])


def _present_spec(released: str) -> Any:
    return importlib.util.find_spec(MOVED[released])


def forward_released_paths() -> None:
    # First in line, or the finder of an editable install would answer before it.
    sys.meta_path.insert(0, _Forwarder())


def submodule(package: str, name: str) -> ModuleType:
    """For a package's `__getattr__`: imports a module that is used as an attribute.

    Programs write `sim.session` after `import sim.run` alone, which imported it at the release.
    """
    if not name.isidentifier() or not importlib.util.find_spec(f"{package}.{name}"):
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return importlib.import_module(f"{package}.{name}")
