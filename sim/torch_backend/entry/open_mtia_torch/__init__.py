"""Tells PyTorch of the `mtia` backend. docs/pytorch.md is the manual.

Every `import torch` loads this module through an entry point, so it must be quick and change
nothing for other jobs. It stands outside our packages because users have modules named `sim` and
`rtl` too, and it imports none of ours until a job asks for the backend.
"""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

_PACKAGES = ("rtl", "hccl_compiler", "sim")
# The backend imports these on first use, which would look for them in the user's package.
_IMPORTED_LATE = ("sim.model.engine", "sim.native.shell", "sim.tools.sources")


def register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("mtia", _create, extended_api=True, devices=["cpu"])
        dist.Backend._plugins = _Plugins(dist.Backend._plugins)


class _Plugins(dict[str, Any]):
    """Torch's table of plugins, which gives ours to those who ask for it but does not list it.

    Once any plugin is listed, torch leaves a group on "cpu:gloo" without a default backend.
    """

    def __init__(self, plugins: dict[str, Any]) -> None:
        super().__init__(plugins)
        self._unlisted = {"MTIA": self.pop("MTIA")}

    def __contains__(self, name: object) -> bool:
        return name in self._unlisted or super().__contains__(name)

    def __missing__(self, name: str) -> Any:
        return self._unlisted[name]


def _create(options: Any, _: object) -> Any:
    return _import_backend()(options)


@cache
def _import_backend() -> Callable[[Any], Any]:
    """Imports our packages even if the user's hide them, and then puts the user's back."""
    theirs: dict[str, Any] = {}
    try:
        for package in _PACKAGES:
            if _is_hidden(package):
                names = [name for name in sys.modules if name.partition(".")[0] == package]
                theirs |= {name: sys.modules.pop(name) for name in names}
                _import_from_here(package)
        for name in _IMPORTED_LATE if theirs else ():
            importlib.import_module(name)
        return importlib.import_module("sim.torch_backend._group").create_group
    finally:
        sys.modules.update(theirs)


def _is_hidden(package: str) -> bool:
    if package in sys.modules:
        origin = getattr(sys.modules[package], "__file__", None)
    else:
        origin = getattr(importlib.util.find_spec(package), "origin", None)
    return origin is None or Path(origin).resolve() != _source(package)


def _import_from_here(package: str) -> None:
    spec: Any = importlib.util.spec_from_file_location(package, _source(package))
    sys.modules[package] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _source(package: str) -> Path:
    return Path(__file__).resolve().with_name(package) / "__init__.py"
