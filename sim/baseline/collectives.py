"""How long a collective takes on the baseline: a latency, plus the time of its busiest link."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.collective import Collective, Kind
from hccl_compiler.errors import HcclError
from sim.baseline._coverage import extrapolations
from sim.baseline.system import GpuSystem
from sim.inputs.sizes import bus_factor, size_of
from sim.results.base import BaseResult

_LOGGED_NODE_GPUS = 8
_BYTES_PER_US = 1000  # at 1 GB/s
_RINGS = (Kind.ALL_GATHER, Kind.REDUCE_SCATTER, Kind.BROADCAST, Kind.REDUCE)
_DIRECT = "direct"

_Floats = NDArray[np.float64]


@dataclass(frozen=True, kw_only=True)
class Estimate(BaseResult):
    """A collective's time on the baseline. No data moves, so `wrong` and `cycles` are None."""

    collective: Collective
    system: GpuSystem
    algorithm: str
    latency_us: float
    nvlink_us: float
    nic_us: float
    warnings: tuple[str, ...] = ()
    """Sentences that say where this goes beyond the logs that the baseline was fitted to."""
    repeat: int = 1
    warmup: int = 0
    engine = "model"
    wall_s = 0.0
    wrong = None
    cycles = None
    counters = MappingProxyType(dict[str, int]())

    @property
    def collectives(self) -> tuple[Collective, ...]:
        return (self.collective,)

    @property
    def algorithms(self) -> tuple[str, ...]:
        return (self.algorithm,)

    @property
    def system_name(self) -> str:
        return self.system.name

    @property
    def ranks(self) -> int:
        return max(self.collective.group) + 1

    @property
    def time_us(self) -> float:
        return self.latency_us + max(self.nvlink_us, self.nic_us)

    @property
    def utilisation(self) -> dict[str, float]:  # pyright: ignore[reportIncompatibleVariableOverride]
        busy = {"scale-up links": self.nvlink_us, "scale-out links": self.nic_us}
        return {name: time / self.time_us for name, time in busy.items()}

    @property
    def bottleneck(self) -> str:
        shares = {"latency": self.latency_us / self.time_us, **self.utilisation}
        return max(shares, key=lambda name: shares[name])

    def _describe_system(self) -> str:
        nodes = f"in nodes of {self.system.rack_size}"
        return f"{self.collective.members} x {self.system.name} {nodes}, analytic model"


def estimate(collective: Collective, system: GpuSystem) -> Estimate:
    """The quickest of the algorithms that NCCL has for `collective`."""
    collective.validate()
    if (size := size_of(collective)) > system.hbm_bytes:
        raise HcclError(
            f"a buffer of {size:,} bytes does not fit in the {system.hbm_bytes:,} of {system.name}"
        )
    warnings = extrapolations(system.name, collective, _nodes(collective, system))
    return replace(_quickest(collective, system), warnings=warnings)


def _quickest(collective: Collective, system: GpuSystem) -> Estimate:
    if collective.members == 1:
        read_and_written = 0 if collective.in_place else 2 * size_of(collective)
        copy_us = read_and_written / system.hbm_gb_per_s / _BYTES_PER_US
        return _priced(collective, system, "copy", copy_us, 0, 0)
    if collective.kind in (Kind.ALL_REDUCE, Kind.BARRIER):
        both = _ring(collective, system), _switch_tree(collective, system)
        return min(both, key=lambda each: each.time_us)
    return (_ring if collective.kind in _RINGS else _exchange)(collective, system)


def _priced(
    collective: Collective,
    system: GpuSystem,
    algorithm: str,
    steps_us: float,
    nvlink_ns: float,
    nic_ns: float,
) -> Estimate:
    return Estimate(
        collective=collective,
        system=system,
        algorithm=algorithm,
        latency_us=system.fitted.launch_us + steps_us,
        nvlink_us=float(nvlink_ns) / 1000,
        nic_us=float(nic_ns) / 1000,
    )


def _nodes(collective: Collective, system: GpuSystem) -> list[int]:
    """How many members each node has."""
    return list(Counter(rank // system.rack_size for rank in collective.group).values())


def _node_rate(nodes: list[int], system: GpuSystem) -> float:
    """What a ring can pass from node to node. The node with the fewest members limits it."""
    gpus, fitted = min(nodes), system.fitted
    return min(gpus * fitted.nic_gb_per_s, fitted.node_gb_per_s * max(gpus / _LOGGED_NODE_GPUS, 1))


def _ring(collective: Collective, system: GpuSystem) -> Estimate:
    nodes, fitted = _nodes(collective, system), system.fitted
    laps = 1 if collective.kind in _RINGS else 2
    step_us = fitted.network_step_us if len(nodes) > 1 else 0
    moved = size_of(collective) * bus_factor(collective)
    return _priced(
        collective,
        system,
        "ring",
        laps * (collective.members - 1) * step_us,
        moved / fitted.nvlink_gb_per_s if max(nodes) > 1 else 0,
        moved / _node_rate(nodes, system) if len(nodes) > 1 else 0,
    )


def _switch_tree(collective: Collective, system: GpuSystem) -> Estimate:
    """Each node's switch reduces, and each GPU combines its share with those of other nodes."""
    nodes, fitted, size = _nodes(collective, system), system.fitted, size_of(collective)
    # A GPU gives the switch its whole input, and then the share that it reduced.
    through_switch = max(size * (1 + 1 / gpus) if gpus > 1 else 0 for gpus in nodes)
    steps = 2 * (max(nodes) - 1 + math.ceil(math.log2(len(nodes)))) if len(nodes) > 1 else 0
    return _priced(
        collective,
        system,
        "switch" if len(nodes) == 1 else "switch_tree" if through_switch else "tree",
        steps * fitted.network_step_us,
        through_switch / fitted.switch_gb_per_s,
        2 * size * (1 - 1 / len(nodes)) / _node_rate(nodes, system),
    )


def _exchange(collective: Collective, system: GpuSystem) -> Estimate:
    """Every pair at once, each GPU through its own NVLink ports and its own NIC."""
    pairs = _pair_bytes(collective)
    nvlink_ns, nic_ns = _exchange_ns(pairs, collective, system).max(axis=(1, 2))
    steps_us = float(_each_way(pairs > 0).max()) * system.fitted.peer_us
    return _priced(collective, system, _DIRECT, steps_us, nvlink_ns, nic_ns)


def _links_us(found: Estimate) -> _Floats:
    """How long a link is busy: by NVLink and NIC, by sending and receiving, and by member."""
    collective = found.collective
    if found.algorithm == _DIRECT:
        return _exchange_ns(_pair_bytes(collective), collective, found.system) / 1000
    return np.multiply.outer([found.nvlink_us, found.nic_us], np.ones((2, collective.members)))


def _pair_bytes(collective: Collective) -> _Floats:
    """By sender and receiver. What a member keeps crosses no link, and so is left out."""
    if collective.kind is Kind.ALL_TO_ALL_V:
        pairs = np.array(collective.splits, float) * collective.element_bytes
    else:
        pairs = np.zeros((collective.members, collective.members))
        everyone = np.arange(collective.members)
        senders, receivers = {
            Kind.GATHER: (everyone, collective.root),
            Kind.SCATTER: (collective.root, everyone),
            Kind.SEND_RECV: (everyone, np.roll(everyone, -1)),
        }.get(collective.kind, (slice(None), slice(None)))
        pairs[senders, receivers] = collective.count * collective.element_bytes
    np.fill_diagonal(pairs, 0)
    return pairs


def _exchange_ns(pairs: _Floats, collective: Collective, system: GpuSystem) -> _Floats:
    node = np.array(collective.group) // system.rack_size
    near = node[:, None] == node
    nvlink_ns = _each_way(pairs * near) / system.fitted.nvlink_gb_per_s
    return np.stack([nvlink_ns, _each_way(pairs * ~near) / system.fitted.exchange_gb_per_s])


def _each_way(pairs: NDArray[Any]) -> NDArray[Any]:
    """What each member sends, and what each receives. A link carries both at once."""
    return np.stack([pairs.sum(axis=1), pairs.sum(axis=0)])
