"""Tells PyTorch of the `mtia` backend. docs/pytorch.md is the manual.

Every `import torch` loads this module through an entry point, so it must be quick and change
nothing for other jobs. It stands outside our packages because users have modules named `sim` and
`rtl` too, and it imports none of ours until a job asks for the backend.
"""

import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

_COMMON_NAMES = ("rtl", "sim")
_BACKEND = "sim.torch_backend._group"

_ours: dict[str, ModuleType] = {}
"""Our modules in the packages that the user's hide."""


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
    hidden = [package for package in _COMMON_NAMES if _is_hidden(package)]
    if not hidden or (options.global_ranks_in_group and _BACKEND in sys.modules):
        return importlib.import_module(_BACKEND).create_group(options)
    with _ours_in_view(hidden):
        return importlib.import_module(_BACKEND).create_group(options, loads_early=True)


@contextmanager
def _ours_in_view(packages: list[str]) -> Iterator[None]:
    """For a while, these names mean our packages. Afterwards they mean the user's again."""
    root = str(_root())
    theirs = _take_modules(packages)
    sys.modules.update(_ours)
    sys.path.insert(0, root)
    try:
        yield
    finally:
        sys.path.remove(root)
        _ours.update(_take_modules(packages))
        # Functions of ours still import these, and need no parent to find them.
        deep = {name: module for name, module in _ours.items() if name.count(".") > 1}
        sys.modules.update(deep | theirs)
        if "sim" in packages:  # or the user's `sim.plots` would be taken for one of our old paths
            sys.meta_path[:] = [each for each in sys.meta_path if each.__module__ != "sim._moved"]


def _take_modules(packages: list[str]) -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}


def _is_hidden(package: str) -> bool:
    return _source_of(package) != _root() / package / "__init__.py"


def _root() -> Path:
    """The folder that holds our three packages."""
    if source := _source_of("hccl_compiler"):
        return source.parents[1]
    raise ImportError("the mtia backend cannot find its package hccl_compiler")


def _source_of(package: str) -> Path | None:
    if package in sys.modules:
        origin = getattr(sys.modules[package], "__file__", None)
    else:
        origin = getattr(importlib.util.find_spec(package), "origin", None)
    return Path(origin).resolve() if origin else None
