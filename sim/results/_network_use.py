"""What each link carried in a run. The RTL and the model both fill this in."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hccl_compiler._topology import Topology
from hccl_compiler.columns import Mask

UP, DOWN = 0, 1
"""A link's directions: towards the spines, and towards the NICs."""

LINK_DTYPE = np.dtype([("bytes", "<f8"), ("peak_queue_bytes", "<f8"), ("paused_cycles", "<f8")])
"""One direction of a cable: its bytes on the wire, the most bytes that waited for it in switches,
and the time for which PFC held its sender."""

_LISTED_LINKS = 5


@dataclass(frozen=True, kw_only=True)
class LinkUse:
    name: str
    bytes: int
    utilisation: float
    peak_queue_bytes: int
    paused_us: float


@dataclass(frozen=True, kw_only=True)
class TierUse:
    """The links of one kind that work. Each direction of a cable counts as a link."""

    links: int
    bytes: int
    mean_utilisation: float
    peak_utilisation: float
    peak_queue_bytes: int
    paused_us: float
    """That of the link which was paused longest."""
    busiest_links: tuple[LinkUse, ...]
    """A few, with the busiest first. None of them is idle."""

    def __str__(self) -> str:
        if not self.busiest_links:
            return "idle"
        queues = f"queues up to {self.peak_queue_bytes / 1000:,.1f} kB"
        pauses = f"paused up to {self.paused_us:,.2f} us" if self.paused_us else "no pauses"
        return (
            f"mean {self.mean_utilisation:.0%}, busiest {self.peak_utilisation:.0%} "
            f"({self.busiest_links[0].name}), "
            f"{queues if self.peak_queue_bytes else 'no queues'}, {pauses}"
        )


class _Tier(NamedTuple):
    links: NDArray[np.void]
    shares: NDArray[np.float64]
    members: Mask
    """Which of `links` are of this tier, and work."""
    name_of: Callable[..., str]
    """Takes an index into `links`."""


@dataclass(frozen=True, kw_only=True, eq=False)
class NetworkUse:
    """The arrays are of `LINK_DTYPE`, and their first axis is `UP` or `DOWN`."""

    topology: Topology
    cycles: float
    """Of the whole run, with all its launches."""
    nic_links: NDArray[np.void]
    """By direction, rank and NIC."""
    uplinks: NDArray[np.void]
    """By direction, rack, scale-out plane and spine."""

    @classmethod
    def idle(cls, topology: Topology, cycles: float) -> Self:
        """For an engine to fill in place."""
        return cls(
            topology=topology,
            cycles=cycles,
            nic_links=np.zeros((2, *topology.nic_works.shape), LINK_DTYPE),
            uplinks=np.zeros((2, *topology.uplink_works.shape), LINK_DTYPE),
        )

    @property
    def nic_link_utilisation(self) -> NDArray[np.float64]:
        """The share of the run for which each of `nic_links` was in use."""
        return self._shares(self.nic_links, self.topology.system.network.link_gbit_per_s)

    @property
    def uplink_utilisation(self) -> NDArray[np.float64]:
        return self._shares(self.uplinks, self.topology.system.network.uplink_gbit_per_s)

    @property
    def utilisation(self) -> dict[str, float]:
        """For each tier, that of its busiest link."""
        return {
            name: float(tier.shares.max(initial=0, where=tier.members))
            for name, tier in self._links_by_tier().items()
        }

    @cached_property
    def tiers(self) -> dict[str, TierUse]:
        return {name: self._summarise(tier) for name, tier in self._links_by_tier().items()}

    def as_json(self) -> dict[str, Any]:
        topology, loads = self.topology, self.uplinks["bytes"].round().astype(np.int64)
        has_spines = topology.spines > 0
        return {
            "racks": topology.racks,
            "spines": topology.spines,
            "routing": topology.system.network.routing if has_spines else None,
            "tiers": {
                name: asdict(tier) | {"busiest_links": list(map(asdict, tier.busiest_links))}
                for name, tier in self.tiers.items()
            },
            "uplink_bytes": (
                {"up": loads[UP].tolist(), "down": loads[DOWN].tolist()} if has_spines else None
            ),
        }

    def _rows(self) -> list[tuple[str, str]]:
        """Those of a result's summary."""
        lines = [f"{name}: {tier}" for name, tier in self.tiers.items()]
        return [("" if number else "network", line) for number, line in enumerate(lines)]

    def _links_by_tier(self) -> dict[str, _Tier]:
        topology, network = self.topology, self.topology.system.network
        is_scale_up = np.array([network.is_scale_up(nic) for nic in range(topology.nics)])
        at_nics = self.nic_links, self.nic_link_utilisation
        nic_works = np.broadcast_to(topology.nic_works, self.nic_links.shape)
        uplink_works = np.broadcast_to(topology.uplink_works, self.uplinks.shape)
        tiers = {
            "scale-up links": _Tier(*at_nics, nic_works & is_scale_up, _name_of_nic_link),
            "scale-out links": _Tier(*at_nics, nic_works & ~is_scale_up, _name_of_nic_link),
            "uplinks": _Tier(self.uplinks, self.uplink_utilisation, uplink_works, _name_of_uplink),
        }
        return {name: tier for name, tier in tiers.items() if tier.members.any()}

    def _shares(self, links: NDArray[np.void], gbit_per_s: float) -> NDArray[np.float64]:
        bytes_per_cycle = gbit_per_s * 1e9 / 8 / self.topology.system.chip.clock_hz
        return links["bytes"] / bytes_per_cycle / self.cycles

    def _microseconds(self, cycles: float) -> float:
        return float(cycles) / self.topology.system.chip.clock_hz * 1e6

    def _summarise(self, tier: _Tier) -> TierUse:
        links, shares = tier.links[tier.members], tier.shares[tier.members]
        places = np.argwhere(tier.members)
        busiest = [
            LinkUse(
                name=tier.name_of(*places[row].tolist()),
                bytes=round(links["bytes"].item(row)),
                utilisation=float(shares[row]),
                peak_queue_bytes=round(links["peak_queue_bytes"].item(row)),
                paused_us=self._microseconds(links["paused_cycles"].item(row)),
            )
            for row in np.argsort(-shares, kind="stable")[:_LISTED_LINKS].tolist()
            if shares[row]
        ]
        return TierUse(
            links=len(links),
            bytes=round(links["bytes"].sum()),
            mean_utilisation=float(shares.mean()),
            peak_utilisation=float(shares.max()),
            peak_queue_bytes=round(links["peak_queue_bytes"].max()),
            paused_us=self._microseconds(links["paused_cycles"].max()),
            busiest_links=tuple(busiest),
        )


def _name_of_nic_link(direction: int, rank: int, nic: int) -> str:
    return f"{'from' if direction == UP else 'to'} NIC {nic} of rank {rank}"


def _name_of_uplink(direction: int, rack: int, plane: int, spine: int) -> str:
    ends = [f"rack {rack}", f"spine {spine}"]
    return f"{ends[direction]} to {ends[1 - direction]} of plane {plane}"
