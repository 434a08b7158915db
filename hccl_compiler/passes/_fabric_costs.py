"""What oversubscription, hashing and failures cost a group, for the cost model.

With 16 spines, the uplinks of a full rack of `mtia300` carry half of what its NICs can send:

>>> thin = override_system(load_system("mtia300"), {"network.spines": 16})
>>> FabricCosts(thin, tuple(range(32))).bridge_speeds(senders=16)
array([0.5, 0.5])
"""

import functools
import math

import numpy as np

from hccl_compiler.columns import Floats, Mask
from hccl_compiler.passes._routes import Routes
from hccl_compiler.passes.chunking import Problem
from hccl_compiler.system import System


class FabricCosts:
    def __init__(self, system: System, group: tuple[int, ...]) -> None:
        ranks, network = np.array(group), system.network
        routes = Routes(system, max(group) + 1)
        topology, self._network = routes.topology, network
        rack = ranks // topology.rack_size
        self._is_scale_up = np.arange(network.nics) < network.scale_up_nics

        lost_near = ~topology.nic_works[ranks[:, None], routes.in_rack[rack]]
        lost_far = ~topology.nic_works[ranks, : network.nics] & ~self._is_scale_up
        self._lost_near, self._lost_far = map(_distinct_failures, (lost_near, lost_far))
        self.damaged: frozenset[int] = frozenset(np.flatnonzero(lost_near.any(axis=0)).tolist())
        """The planes that some member cannot use within its rack, and that no spare replaces."""

        self.has_uplinks = bool(topology.spines) and rack.min() < rack.max()
        by_plane = topology.uplink_works[np.unique(rack)].swapaxes(0, 1)
        self._uplinks: Floats = np.array([_useful_uplinks(works) for works in by_plane])
        self._uplink_speed = network.uplink_gbit_per_s / network.link_gbit_per_s
        self._uplink_rate = self._uplink_speed * system.link_payload_gb_per_s

    def bridge_speeds(self, senders: float) -> Floats:
        """For each scale-out NIC, the share of its rate that it gets among so many of its rack."""
        if not (self.has_uplinks and self._uplinks.any()):
            return np.ones(self._network.scale_out_nics)
        return np.minimum(1, self._uplinks * self._uplink_speed / max(senders, 1))

    def uplink_time(self, shares: Floats, flows: Floats) -> float:
        """For each byte that a rack sends. The arguments have an entry for each scale-out plane."""
        uplinks = np.maximum(self._uplinks, 1)
        busiest = 1 / uplinks
        if self._network.routing == "ecmp":
            # Flows fall on links as balls fall into bins.
            flows = np.maximum(flows, 1)
            mean = flows / uplinks
            most = np.clip(mean + np.sqrt(2 * mean * np.log(uplinks)), 1, flows)
            busiest = most / flows
        return float((shares * busiest).max()) / self._uplink_rate

    def rerouted(self, shares: Floats, flows: Floats, *, is_near: bool) -> Floats:
        """The most that each NIC carries at any member, once it helps with what others cannot."""
        most = shares
        for lost in self._lost_near if is_near else self._lost_far:
            helpers = ~lost & (self._is_scale_up == is_near)
            if not helpers.any():
                helpers = ~lost & is_near
            moved = max(1, int(flows[lost].sum()))  # each moves whole
            taken = math.ceil(moved / max(1, int(helpers.sum()))) / moved
            most = np.maximum(most, shares + helpers * taken * shares[lost].sum())
        return most


def _useful_uplinks(works: Mask) -> float:
    """How many evenly loaded uplinks a plane's worst leaf is worth. `works` is by rack and spine.

    Two racks spread their traffic over the spines that reach both. These two share only one:

    >>> _useful_uplinks(np.array([[True, True, False], [False, True, True]]))
    1.0
    """
    if works.all() or len(works) == 1:
        return float(works[0].sum())
    kinds, racks = np.unique(works, axis=0, return_counts=True)
    shared = kinds @ kinds.T.astype(float)
    if not shared.all():
        return 0
    others = (racks - np.eye(len(kinds))) / (len(works) - 1)
    return float(1 / (kinds * (others / shared @ kinds)).max())


def _distinct_failures(lost: Mask) -> Mask:
    rows = lost[lost.any(axis=1)]
    return np.unique(rows, axis=0) if len(rows) else rows


_of_group = functools.lru_cache(maxsize=4)(FabricCosts)


def fabric_costs(problem: Problem) -> FabricCosts:
    return _of_group(problem.system, tuple(problem.collective.group))
