"""How a system's NICs are cabled to switches. Both harnesses build their network from this."""

import math
from dataclasses import dataclass

import numpy as np

from hccl_compiler._topology import Topology
from hccl_compiler.errors import HcclError
from hccl_compiler.system import System
from rtl.spec.wire import MAX_PACKET_OVERHEAD_BYTES
from sim.fabric.addresses import _AddressBook

_SPARE_FRAMES = 8  # for frames under way at both ends when a pause is sent, and the NIC's reaction
_HEADER_BYTES = 1 << MAX_PACKET_OVERHEAD_BYTES.bit_length()  # rounded up to a power of two


@dataclass(frozen=True, kw_only=True)
class SwitchPort:
    rank: int
    nic: int
    mac_address: int
    switch_id: int
    """A port reaches only those with the same number. A whole scale-out plane has one."""
    buffer_bytes: int
    pause_above: int
    resume_below: int
    cable_cycles: float
    """One way between NIC and switch. Storing a frame in the switch takes time on top of this."""


@dataclass(frozen=True, kw_only=True)
class Impairments:
    """The probability of each mishap, for every frame but PFC's."""

    loss: float = 0
    duplication: float = 0
    reordering: float = 0
    corruption: float = 0

    def __post_init__(self) -> None:
        for name, probability in vars(self).items():
            if not 0 <= probability <= 1:
                raise HcclError(f"{name} is a probability from 0 to 1, not {probability}")


def link_bytes_per_cycle(system: System) -> float:
    return system.network.link_gbit_per_s * 1e9 / 8 / system.chip.clock_hz


def _uplink_bytes_per_cycle(system: System) -> float:
    return system.network.uplink_gbit_per_s * 1e9 / 8 / system.chip.clock_hz


def switch_ports(system: System, ranks: int) -> list[SwitchPort]:
    """One for each NIC that is cabled, by rank and then NIC."""
    book, nics = _AddressBook(system), range(system.cabled_nics)
    return [_port(system, rank, nic, book.mac(rank, nic)) for rank in range(ranks) for nic in nics]


def _port(system: System, rank: int, nic: int, mac_address: int) -> SwitchPort:
    network = system.network
    rack = rank // network.rack_size if network.is_scale_up(nic) else 0
    round_trip_bytes = round(network.latency_ns(nic) * network.link_gbit_per_s / 8)
    headroom = round_trip_bytes + _SPARE_FRAMES * _frame_bytes(system)
    # A buffer too small for its headroom still works, but overflows under incast.
    pause_above = max(network.switch_buffer_bytes - headroom, network.switch_buffer_bytes // 4)
    return SwitchPort(
        rank=rank,
        nic=nic,
        mac_address=mac_address,
        switch_id=rack * system.cabled_nics + nic,
        buffer_bytes=network.switch_buffer_bytes,
        pause_above=pause_above,
        resume_below=pause_above * 7 // 8,
        cable_cycles=network.latency_ns(nic) / 2 * system.chip.clock_hz / 1e9,
    )


def _frame_bytes(system: System) -> int:
    return system.chip.nic.mtu + _HEADER_BYTES


def _credit_bytes(system: System) -> int:
    """Under spraying, the most that may be on its way through the fabric to one NIC.

    It covers the latency, and some frames on each of the uplinks that it takes to fill a link.
    """
    network = system.network
    uplinks = max(1, min(network.link_gbit_per_s / network.uplink_gbit_per_s, network.spines))
    in_flight = network.scale_out_latency_ns * network.link_gbit_per_s / 8
    return round(in_flight + _SPARE_FRAMES * _frame_bytes(system) * uplinks)


def _narrowest_gbit_per_s(system: System, ranks: int) -> float:
    """The least that the uplinks carry from one rack to another. With none, there is no limit."""
    topology, network = Topology(system, ranks), system.network
    if not topology.spines:
        return math.inf
    if network.routing == "ecmp":  # all flows may hash to one spine
        return network.uplink_gbit_per_s
    lost = (~topology.uplink_works).sum(axis=2)
    lost_by_two_racks = int(np.sort(lost, axis=0)[-2:].sum(axis=0).max())
    return max(1, topology.spines - lost_by_two_racks) * network.uplink_gbit_per_s


def _buffers_at_uplinks(system: System, ranks: int) -> int:
    """The full switch buffers behind which a frame may wait on its way between racks.

    They are those of its rack's NICs, and under ECMP those of a spine and of the last leaf.
    """
    network = system.network
    return min(network.rack_size, ranks) + 2 * (network.routing == "ecmp")
