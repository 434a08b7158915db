"""The load that one collective's program puts on each link, read from its WQEs."""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from hccl_compiler._topology import Topology
from hccl_compiler.columns import Ints
from hccl_compiler.program import Program
from hccl_compiler.system import MAX_RANKS
from rtl.spec.wire import PACKET_OVERHEAD_BYTES
from rtl.spec.wqe import SENDING_OPCODES

Loads = defaultdict[int, dict[Hashable, tuple[float, float]]]
"""By place and resource: the microseconds for which it is busy, and the weight of the claim."""

FIRST_RACK = MAX_RANKS
"""The place of the uplinks of rack 0. Ranks are the places below it."""


def link_loads(program: Program) -> Loads:
    """A NIC serves its QPs in turn, so a collective's weight on it is the QPs it keeps busy."""
    system, network = program.system, program.system.network
    ends, wire = program.connections, _wire_bytes(program)
    ends, wire = ends[wire > 0], wire[wire > 0]
    rank, peer, nic = (ends[name].astype(np.int64) for name in ("rank", "peer", "nic"))
    nic_gb_per_s = system.chip.nic.width * system.chip.clock_hz / 1e9
    link_us = wire / min(network.link_gbit_per_s / 8, nic_gb_per_s) / 1e3
    loads: Loads = defaultdict(dict)
    _add(loads, "sends", rank, nic, link_us, ends["qp"].astype(np.int64))
    _add(loads, "receives", peer, nic, link_us, rank)

    topology = Topology(system, program.ranks)
    rack, other = rank // topology.rack_size, peer // topology.rack_size
    if topology.spines and (crosses := rack != other).any():
        rank, peer, nic, rack, other = (each[crosses] for each in (rank, peer, nic, rack, other))
        uplink_us = wire[crosses] / (network.uplink_gbit_per_s / 8) / 1e3
        if network.routing == "ecmp":
            spine = topology.ecmp_spine(rank, peer, nic, ends["peer_qp"][crosses])
            link = nic * topology.spines + spine
        else:
            usable = topology.spines_between(rack, other, nic - network.scale_up_nics)
            link, uplink_us = nic, uplink_us / usable.sum(axis=1)
        _add(loads, "up", FIRST_RACK + rack, link, uplink_us, rank)
        _add(loads, "down", FIRST_RACK + other, link, uplink_us, rank)
    return loads


def _wire_bytes(program: Program) -> NDArray[np.float64]:
    """What each row of `Program.connections` sends, with its headers."""
    wqes, ends = program.wqes, program.connections
    sends = np.isin(wqes["opcode"], SENDING_OPCODES) & (wqes["length"] > 0)
    rank = np.repeat(program.subgraphs["rank"], program.subgraphs["count"])[sends]
    length = wqes["length"][sends].astype(np.int64)
    wire = length + -(-length // program.system.mtu) * PACKET_OVERHEAD_BYTES

    def key(rank: Ints, nic: Ints, qp: Ints) -> Ints:
        return rank.astype(np.int64) << 32 | nic.astype(np.int64) << 16 | qp

    keys = key(ends["rank"], ends["nic"], ends["qp"])
    rows = np.searchsorted(keys, key(rank, wqes["nic"][sends], wqes["qp"][sends]))
    return np.bincount(rows, wire, len(ends)).astype(float)


def _add(
    loads: Loads, name: str, place: Ints, link: Ints, busy_us: NDArray[np.float64], claimant: Ints
) -> None:
    """The weight is the number of claimants, where one with little to send counts for less."""
    claims, claim = np.unique(place << 40 | link << 16 | claimant, return_inverse=True)
    each = np.bincount(claim, busy_us)
    links, which = np.unique(claims >> 16, return_inverse=True)
    total = np.bincount(which, each)
    weight = total**2 / np.bincount(which, each**2)
    for key, its_us, its_weight in zip(
        links.tolist(), total.tolist(), weight.tolist(), strict=True
    ):
        loads[key >> 24][name, key & 0xFF_FFFF] = its_us, its_weight
