"""Slow ranks, jitter and the scale of compute, and the time that they give each task."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real

import numpy as np
from numpy.typing import NDArray

from hccl_compiler._printable import quoted
from hccl_compiler.errors import HcclError
from hccl_compiler.system import System
from sim.timing import AnySystem
from sim.workloads._limits import MAX_FACTOR
from sim.workloads._parts import Parts
from sim.workloads._roofline import flops_per_us, hbm_bytes_per_us
from sim.workloads._workload import Compute, Node, Workload

Floats = NDArray[np.float64]

_JITTER_STREAM = 0x6A69  # keeps these draws apart from those of splits, which share the seed


@dataclass(frozen=True, kw_only=True, eq=False)
class Tasks:
    """The compute of each part, if nothing else runs. Parts that communicate have zeros."""

    time_us: Floats
    arithmetic: Floats
    """The share of that time for which it needs all compute units. Zero if its time was given."""
    memory: Floats
    """The share for which it needs all the bandwidth of HBM. Zero if its time was given."""
    streams: NDArray[np.bool_]
    """Whether memory limits it, and communication may run beside it and compete for that."""


@dataclass(frozen=True, kw_only=True)
class Conditions:
    slow: Mapping[int, float] = field(default_factory=dict[int, float])
    jitter: float = 0
    seed: int = 1
    compute_scale: float = 1

    def __post_init__(self) -> None:
        for rank, factor in self.slow.items():
            if not (_is_within(factor, 0, MAX_FACTOR) and factor):
                raise HcclError(
                    f"the factor of slow rank {quoted(rank)} must be above 0 and at most "
                    f"{MAX_FACTOR:,}, not {quoted(factor)}"
                )
        if not _is_within(self.jitter, 0, 1):
            raise HcclError(
                f"jitter is a share from 0 to 1, such as 0.05, not {quoted(self.jitter)}"
            )
        if not _is_within(self.compute_scale, 0, MAX_FACTOR):
            raise HcclError(
                f"the scale of compute must be from 0 to {MAX_FACTOR:,}, "
                f"not {quoted(self.compute_scale)}"
            )
        if not (isinstance(self.seed, Integral) and self.seed >= 0):
            raise HcclError(f"a seed is a whole number, 0 or more, not {quoted(self.seed)}")

    def check(self, workload: Workload) -> tuple[str, ...]:
        """Refuses a slow rank that the workload lacks, and warns of what will have no effect."""
        for rank in self.slow:
            if not (isinstance(rank, Integral) and 0 <= rank < workload.ranks):
                raise HcclError(
                    f"rank {quoted(rank)} cannot be slow, as the workload has ranks 0 to "
                    f"{workload.ranks - 1}"
                )
        if not (self.slow or self.jitter or self.compute_scale != 1):
            return ()
        computing = {rank for node in workload.nodes if _is_compute(node) for rank in node.ranks}
        if not computing:
            return (
                "The workload has no compute, so slow ranks, jitter and the scale of compute "
                "change nothing.",
            )
        idle = sorted(self.slow.keys() - computing)
        return tuple(f"Rank {rank} has no compute, so slowing it changes nothing." for rank in idle)

    def tasks(self, parts: Parts, system: AnySystem) -> Tasks:
        """The same seed gives a task the same jitter on every system and engine."""
        by_node = np.array([_cost(node, system) for node in parts.nodes], float).reshape(-1, 4)
        time_us, arithmetic, memory, repeat = by_node[parts.node].T
        slowness = np.ones(parts.ranks)
        slowness[list(self.slow)] = list(self.slow.values())
        factor = self.compute_scale * slowness[parts.rank]
        computes = parts.are("grid", "recorded")
        if self.jitter:
            random = np.random.default_rng([_JITTER_STREAM, self.seed])
            draws = random.uniform(-self.jitter, self.jitter, computes.sum())
            # The mean of n draws varies less than one does, by the square root of n.
            factor[computes] *= 1 + draws / np.sqrt(repeat[computes])
        factor[~computes] = 1
        time_us = time_us * repeat * factor
        streams = (memory == 1) & (time_us > _shortest_stream_us(system)) & _may_overlap(parts)
        return Tasks(time_us=time_us, arithmetic=arithmetic, memory=memory, streams=streams)


def _shortest_stream_us(system: AnySystem) -> float:
    """A task that takes only a few round trips to memory is too short to be a stream."""
    return 8 * system.memory.hbm.latency_ns / 1000 if isinstance(system, System) else 0


def _may_overlap(parts: Parts) -> bool:
    nodes = parts.nodes
    talking = {node.stream for node in nodes if not isinstance(node, Compute)}
    return bool(talking and (len({node.stream for node in nodes}) > 1 or parts.is_arrival.any()))


def _is_within(value: object, least: float, most: float) -> bool:
    return isinstance(value, Real) and least <= float(value) <= most


def _is_compute(node: Node) -> bool:
    return isinstance(node, Compute) and node.unit != "host"


def _cost(node: Node, system: AnySystem) -> tuple[float, float, float, int]:
    """The time of one repeat, its two shares, and the repeats."""
    if not isinstance(node, Compute):
        return 0, 0, 0, 1
    arithmetic_us = node.flops / flops_per_us(system, node.dtype)
    memory_us = node.memory_bytes / hbm_bytes_per_us(system)
    if not all(0 <= each < math.inf for each in (node.time_us or 0, arithmetic_us, memory_us)):
        raise HcclError(f"the time, flops and bytes of {quoted(node.name)} must be zero or more")
    if node.time_us is not None or not (time_us := max(arithmetic_us, memory_us)):
        return node.time_us or 0, 0, 0, node.repeat
    return time_us, arithmetic_us / time_us, memory_us / time_us, node.repeat
