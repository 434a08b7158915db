"""The switches and links that join the ranks of a job, and the ways through them.

The compiler, the native harness and the model all read this. docs/fabric.md is its manual.
"""

import enum
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hccl_compiler.columns import Ints, Mask
from hccl_compiler.errors import HcclError
from hccl_compiler.system import MTIA300, System

NO_SPINE = -1


class SwitchKind(enum.IntEnum):
    SCALE_UP = 0  # joins one NIC of each rank of a rack
    LEAF = 1  # the same, for a scale-out NIC, with an uplink to each spine of its plane
    SPINE = 2
    IDEAL = 3  # a whole scale-out plane, where there are no spines


SWITCH_DTYPE = np.dtype([("kind", "u1"), ("nic", "<i4"), ("place", "<i4")])
"""`nic` names its plane. `place` is its rack, or a spine's number within the plane."""

UPLINK_DTYPE = np.dtype(
    [
        *((name, "<i4") for name in ("rack", "plane", "spine")),
        ("lower", "<i4"),  # the leaf's row in `Topology.switches`
        ("upper", "<i4"),  # and the spine's
        ("works", "?"),
    ]
)


class Topology:
    """Scale-out planes count from 0 here, as in `network.failed_uplinks`."""

    def __init__(self, system: System, ranks: int) -> None:
        network = system.network
        self.system, self.ranks = system, ranks
        self.rack_size = min(network.rack_size, ranks)
        self.racks = -(-ranks // self.rack_size)
        self.planes = network.scale_out_nics
        self.spines = network.spines if self.racks > 1 and self.planes else 0
        """For each plane. Within one rack, its leaf is all of a plane that a packet meets."""
        self.nics = system.cabled_nics

        self.nic_works: Mask = np.ones((ranks, self.nics), bool)
        for rank, nic in network.failed_nics:
            self.nic_works[rank : rank + 1, nic] = False
        self.uplink_works: Mask = np.ones((self.racks, self.planes, self.spines), bool)
        for rack, plane, spine in network.failed_uplinks if self.spines else ():
            self.uplink_works[rack : rack + 1, plane, spine] = False

    @cached_property
    def switches(self) -> NDArray[np.void]:
        """Those at the NICs, by NIC and then rack; and then the spines, by plane."""
        network, rows = self.system.network, list[tuple[SwitchKind, int, int]]()
        for nic in range(self.nics):
            if network.is_scale_up(nic):
                rows += [(SwitchKind.SCALE_UP, nic, rack) for rack in range(self.racks)]
            elif self.spines:
                rows += [(SwitchKind.LEAF, nic, rack) for rack in range(self.racks)]
            else:
                rows.append((SwitchKind.IDEAL, nic, 0))
        for nic in range(network.scale_up_nics, network.nics):
            rows += [(SwitchKind.SPINE, nic, spine) for spine in range(self.spines)]
        return np.array(rows, SWITCH_DTYPE)

    @cached_property
    def switch_of(self) -> Ints:
        """By rank and NIC, the row of the switch to which that NIC is cabled."""
        of_nic: Ints = self.switches["nic"]
        first: Ints = np.argmax(np.equal(of_nic, np.arange(self.nics)[:, None]), axis=1)
        is_by_rack: Mask = self.switches["kind"][first] != SwitchKind.IDEAL
        return first + np.outer(np.arange(self.ranks) // self.rack_size, is_by_rack)

    @cached_property
    def uplinks(self) -> NDArray[np.void]:
        """By rack, plane and spine. Each carries `uplink_gbit_per_s` in each direction."""
        rack, plane, spine = np.indices(self.uplink_works.shape).reshape(3, -1)
        table = np.zeros(len(rack), UPLINK_DTYPE)
        table["rack"], table["plane"], table["spine"] = rack, plane, spine
        nic = self.system.network.scale_up_nics + plane
        table["lower"] = self.switch_of[rack * self.rack_size, nic]
        table["upper"] = len(self.switches) + (plane - self.planes) * self.spines + spine
        table["works"] = self.uplink_works.ravel()
        return table

    def spines_between(self, rack: ArrayLike, other: ArrayLike, plane: ArrayLike) -> Mask:
        """Adds an axis, which says of each spine whether it reaches both racks."""
        rack, other, plane = np.asarray(rack), np.asarray(other), np.asarray(plane)
        return np.logical_and(self.uplink_works[rack, plane], self.uplink_works[other, plane])

    def joins(self, rank: Ints, peer: Ints, nic: Ints) -> Mask:
        """Whether packets get from `rank` to `peer` on the plane of `nic`."""
        network = self.system.network
        rack, other, plane = np.broadcast_arrays(
            rank // self.rack_size, peer // self.rack_size, nic - network.scale_up_nics
        )
        crosses = (rack != other) & (plane >= 0) & (plane < self.planes)
        if not self.uplink_works.all():
            between = self.spines_between(rack[crosses], other[crosses], plane[crosses])
            crosses[crosses] = between.any(axis=-1)
        return self.nic_works[rank, nic] & self.nic_works[peer, nic] & (crosses | (rack == other))

    def nics_between(self, rank: int, peer: int) -> list[int]:
        """`joins`, for one pair and every NIC."""
        every = np.arange(self.nics)
        return every[self.joins(np.array([rank]), np.array([peer]), every)].tolist()

    def ecmp_spine(self, rank: Ints, peer: Ints, nic: Ints, peer_qp: Ints) -> Ints:
        """The spine that ECMP gives a flow between racks, of those that reach both, if any does.

        A flow is all that one NIC sends to one QP. So the ACKs of a QP are a flow of their own.
        """
        flow = _mixed(np.full(len(rank), self.system.network.hash_seed, np.uint64))
        for field in (rank, peer, nic, peer_qp):
            flow = _mixed(flow ^ field.astype(np.uint64))
        if self.uplink_works.all():
            return (flow % np.uint64(self.spines)).astype(np.int64)
        plane = nic - self.system.network.scale_up_nics
        usable = self.spines_between(rank // self.rack_size, peer // self.rack_size, plane)
        so_far = usable.cumsum(axis=1, dtype=np.uint16)
        nth = flow % np.maximum(so_far[:, -1], 1)
        return np.where(usable.any(axis=1), (so_far > nth[:, None]).argmax(axis=1), NO_SPINE)

    @property
    def warnings(self) -> tuple[str, ...]:
        """What a run of this job should say of its network."""
        network, found = self.system.network, list[str]()
        if absent := [rank for rank, _ in network.failed_nics if rank >= self.ranks]:
            found.append(
                f"network.failed_nics names rank {absent[0]}, but this job has only "
                f"{self.ranks} ranks, so that failure has no effect."
            )
        if absent := [rack for rack, _, _ in network.failed_uplinks if rack >= self.racks]:
            found.append(
                f"network.failed_uplinks names rack {absent[0]}, but this job ends in rack "
                f"{self.racks - 1}, so that failure has no effect."
            )
        up = network.spines * network.uplink_gbit_per_s
        down = network.rack_size * network.link_gbit_per_s
        if self.spines and up < down and _inherits_uplinks(self.system):
            found.append(
                f"network.spines = {network.spines} is inherited from mtia300, so a leaf's uplinks "
                f"carry {up:,.0f} Gb/s and its downlinks {down:,.0f}. Set network.spines to choose "
                "the oversubscription, or to 0 for an ideal switch."
            )
        return tuple(found)

    def cut_between(self, rank: int, peer: int) -> HcclError:
        """The error for two ranks that must talk, and that no plane joins."""
        rack, other = rank // self.rack_size, peer // self.rack_size
        name, planes = self.system.name, np.arange(self.planes)
        if rack != other and self.spines and not self.spines_between(rack, other, planes).any():
            return HcclError(
                f"the cluster is cut in two: with the network.failed_uplinks of {name}, no spine "
                f"joins rack {rack} to rack {other}, so rank {rank} cannot reach rank {peer}"
            )
        if rack != other and not self.planes:
            return HcclError(f"no NIC of {name} joins ranks {rank} and {peer}")
        dead = [np.flatnonzero(~self.nic_works[each]).tolist() for each in (rank, peer)]
        lost = " and ".join(
            f"rank {each} has lost NIC {', '.join(map(str, nics))}"
            for each, nics in zip((rank, peer), dead, strict=True)
            if nics
        )
        return HcclError(
            f"the cluster is cut between ranks {rank} and {peer}: by the network.failed_nics of "
            f"{name}, {lost}, so no plane joins them, and the compiler relays through no third rank"
        )


def _inherits_uplinks(system: System) -> bool:
    ours, published = system.network, MTIA300.network
    is_same = (ours.spines, ours.uplink_gbit_per_s) == (
        published.spines,
        published.uplink_gbit_per_s,
    )
    return is_same and not ours.has_own_uplinks


def _mixed(value: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One step of SplitMix64, after which each bit depends on all the bits of `value`."""
    value = value + np.uint64(0x9E37_79B9_7F4A_7C15)
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58_476D_1CE4_E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D0_49BB_1331_11EB)
    return value ^ (value >> np.uint64(31))
