"""Variants of `slice`, each with a small collective, for `make accuracy`."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from hccl_compiler.allocator import Tier

RANGES = {
    "network.link_gbit_per_s": (50, 3200),
    "network.scale_up_latency_ns": (100, 5000),
    "network.switch_buffer_bytes": (16_000, 16_000_000),
    "memory.sram.latency_ns": (4, 400),
    "memory.sram.gb_per_s": (100, 20_000),
    "memory.hbm.latency_ns": (30, 1500),
    "memory.hbm.gb_per_s": (50, 20_000),
}
"""A field is drawn from its range so that each factor of two is equally likely."""

CHIPS: tuple[dict[str, int], ...] = (
    {},
    {  # slow and deep
        "chip.clock_hz": 1_000_000_000,
        "chip.engines": 2,
        "chip.nics_per_chiplet": 2,
        "chip.nmc.width": 32,
        "chip.nmc.read_buffer_beats": 4096,
        "chip.nmc.queue_depth": 64,
        "chip.nic.mtu": 1024,
        "chip.nic.tx_buffer_bytes": 256 << 10,
        "chip.nic.rx_buffer_bytes": 2 << 20,
    },
    {  # fast and shallow
        "chip.clock_hz": 3_000_000_000,
        "chip.engine.context_ram_bytes": 32 << 10,
        "chip.engine.subgraph_slots": 4,
        "chip.nmc.width": 64,
        "chip.nmc.read_buffer_beats": 64,
        "chip.nmc.queue_depth": 2,
        "chip.nic.width": 32,
        "chip.nic.work_requests": 64,
        "chip.nic.mtu": 2048,
        "chip.nic.tx_buffer_bytes": 8 << 10,
    },
)
"""Each chip takes minutes to build, so there are only a few."""

_EDGES: tuple[dict[str, int], ...] = (
    {"memory.hbm.latency_ns": 3000},
    {"memory.hbm.gb_per_s": 60},
    {"network.link_gbit_per_s": 3200},
    {"network.scale_up_latency_ns": 20},
    {"chip.clock_hz": 100_000_000, "chip.nic.mtu": 512, "chip.nmc.read_buffer_beats": 32},
)

_CHIP_WEIGHTS = (3, 1, 1)
_CHANGED_SHARE = 2 / 3  # the chance that a file sets a field of `RANGES`
_COLLECTIVES = (
    *("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv"),
    *("broadcast", "reduce", "gather", "scatter"),
)


@dataclass(frozen=True, kw_only=True)
class Trial:
    changes: dict[str, Any]
    """What the system file sets."""
    collective: str
    ranks: int
    size: int
    memory: Tier

    def system_file(self) -> str:
        lines = [f"{name} = {str(value).lower()}\n" for name, value in self.changes.items()]
        return "".join(['base = "slice"\n', *lines])


def edge_trials() -> Iterator[Trial]:
    """The ends of the ranges in `sim.model._warnings` that no preset or random chip has."""
    for changes in _EDGES:
        for collective, ranks, size in (("all_reduce", 3, 384 << 10), ("gather", 4, 512 << 10)):
            yield Trial(
                changes=changes, collective=collective, ranks=ranks, size=size, memory="hbm"
            )


def random_trials(seed: int) -> Iterator[Trial]:
    """Never ends."""
    rng = random.Random(seed)
    while True:
        changes: dict[str, Any] = dict(rng.choices(CHIPS, _CHIP_WEIGHTS)[0])
        for name, (low, high) in RANGES.items():
            if rng.random() < _CHANGED_SHARE:
                changes[name] = round(math.exp(rng.uniform(math.log(low), math.log(high))))
        for tier in ("sram", "hbm"):
            changes[f"memory.{tier}.duplex"] = rng.random() < 0.5
        ranks = rng.randint(2, 5)
        yield Trial(
            changes=changes,
            collective=rng.choice(_COLLECTIVES),
            ranks=ranks,
            size=ranks * rng.choice((1, 16, 64, 128, 256)) << 10,
            memory=rng.choice(("hbm", "hbm", "sram")),
        )
