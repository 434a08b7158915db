"""The host driver: what a CPU beside the chip does. It is the same under every simulator."""

from types import ModuleType

from sim import _moved


def __getattr__(name: str) -> ModuleType:
    return _moved.submodule(__name__, name)
