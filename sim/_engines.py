"""What each engine can be asked for. An option that one cannot honour is refused, not dropped."""

from collections.abc import Mapping
from dataclasses import asdict, fields

from hccl_compiler.errors import HcclError
from sim.native.session import RtlOptions

ENGINES = ("rtl", "reference", "model")

MAX_SEED = (1 << 64) - 1
MAX_THREADS = 1024
MAX_JITTER_CYCLES = 1_000_000
MAX_PATIENCE_CYCLES = 1 << 62

_MOVES_DATA = ("rtl", "reference"), "the rtl or reference engine: the model moves no data"
_KEEPS_TIME = ("rtl", "model"), "an engine that keeps time: rtl or model"
_RTL_ONLY = ("rtl",), "the rtl engine"
_NEEDS = {
    "input": _MOVES_DATA,
    "inputs": _MOVES_DATA,
    "output": _MOVES_DATA,
    "trace": _KEEPS_TIME,
    "plot": _KEEPS_TIME,
}
"""Any other option needs the RTL, so a new one is refused elsewhere until it has a row here."""


def require_support(engine: str, options: Mapping[str, object]) -> None:
    """Refuses the first true option that `engine` cannot honour. A name may start with dashes."""
    for name, value in options.items():
        engines, needed = _NEEDS.get(name.lstrip("-"), _RTL_ONLY)
        if value and engine not in engines:
            raise HcclError(f"{name} needs {needed}")


def requested(options: RtlOptions) -> dict[str, object]:
    """By name, what `options` asks of an engine. One that is quick may report no progress."""
    asked = {field.name: getattr(options, field.name) for field in fields(options)}
    del asked["progress"]
    return asdict(asked.pop("impairments")) | asked


def require_limits(seed: int, options: RtlOptions) -> None:
    """The native harness would take these numbers modulo a power of two."""
    for name, value, most in (
        ("seed", seed, MAX_SEED),
        ("threads", options.threads, MAX_THREADS),
        ("memory_jitter", options.memory_jitter, MAX_JITTER_CYCLES),
        ("patience_cycles", options.patience_cycles, MAX_PATIENCE_CYCLES),
    ):
        if value is not None and not 0 <= value <= most:
            raise HcclError(f"{name} must be from 0 to {most:,}, not {value}")
    if options.waves:
        window = options.waves.cycles
        if not 0 <= window.start <= window.stop < 1 << 64 or window.step != 1:
            raise HcclError(f"waves need a run of consecutive cycles from 0 up, not {window}")
