"""Fills the model's tables of NICs, QPs and links, and reads the use of each link back."""

import math
from typing import Any

import numpy as np

from hccl_compiler._topology import Topology
from hccl_compiler.columns import Ints
from hccl_compiler.errors import HcclError
from hccl_compiler.program import Program
from sim.fabric import switch_ports
from sim.model import _tables as t
from sim.model._folding import Fold
from sim.model._limits import require_small_table
from sim.model._pace import Pace
from sim.model._records import NONE, table
from sim.results._network_use import LINK_DTYPE, NetworkUse


def network_tables(program: Program, fold: Fold, pace: Pace) -> dict[str, Any]:
    """By their names in `State`, for the ranks that `fold` keeps."""
    network, ends, topology = program.system.network, program.connections, fold.topology
    qps, qp_rows = _connect(program, fold)
    widths = _widths(topology)[: fold.racks * topology.planes]

    rank, nic = np.divmod(np.arange(fold.ranks * topology.nics), topology.nics)
    plane = nic - network.scale_up_nics
    has_leaf = (plane >= 0) & (plane < topology.planes) & (topology.spines > 0)
    connected = np.bincount(qps["nic"], minlength=len(nic))
    uplink_planes = network.scale_up_nics + np.arange(len(widths)) % max(topology.planes, 1)
    cables = np.concatenate([nic, np.repeat(uplink_planes, widths.shape[1])])

    spines = np.zeros(0, np.int32)
    if topology.spines and network.routing == "ecmp":
        flows = (ends[name].astype(np.int64) for name in ("rank", "peer", "nic", "peer_qp"))
        is_routed = has_leaf[qps["nic"]]
        spines = np.full(len(qps), NONE, np.int32)
        spines[is_routed] = topology.ecmp_spine(*(column[is_routed] for column in flows))
    return {
        "planes": _planes(program),
        "links": table(t.Link, 2 * len(cables), plane=np.repeat(cables, 2)),
        "widths": widths,
        "nics": table(
            t.Nic,
            len(nic),
            rank=rank,
            leaf=np.where(has_leaf, rank // topology.rack_size * topology.planes + plane, NONE),
            first_flow=np.cumsum(connected) - connected,
            qps=connected,
        ),
        "trains": table(t.Train, 0 if pace.round else len(nic) * t.TRAINS_KEPT),
        "flows": table(t.Flow, len(qps) if pace.round else 0),
        "qps": qps,
        "qp_rows": qp_rows,
        "spines": spines,
    }


def network_use(m: t.State, fold: Fold, cycles: int) -> NetworkUse:
    topology = fold.topology
    use = NetworkUse.idle(topology, cycles)
    at_nics, uplinks = np.split(m.links.reshape(-1, 2).T, [len(m.nics)], axis=1)
    for name in LINK_DTYPE.names or ():
        use.nic_links[name] = at_nics[name].reshape(2, fold.ranks, -1)[:, fold.stand_ins]
    if topology.spines:
        rack, plane, spine = np.indices(topology.uplink_works.shape)
        leaf = rack % fold.racks * topology.planes + plane
        rows = leaf * m.widths.shape[1] + _bundles(topology)[plane, spine]
        for name in LINK_DTYPE.names or ():
            use.uplinks[name] = uplinks[name][:, rows] * topology.uplink_works
    return use


def _bundles(topology: Topology) -> Ints:
    """By plane and spine, the bundle that its uplinks are in."""
    if topology.system.network.routing == "ecmp":
        return np.tile(np.arange(topology.spines), (topology.planes, 1))
    reach = topology.uplink_works.transpose(1, 2, 0)
    return np.stack([np.unique(each, axis=0, return_inverse=True)[1].ravel() for each in reach])


def _widths(topology: Topology) -> Ints:
    if not topology.spines:
        return np.zeros((0, 0), np.int32)
    bundles = _bundles(topology)
    widths = np.zeros((topology.racks, topology.planes, bundles.max() + 1), np.int32)
    rack, plane, spine = np.nonzero(topology.uplink_works)
    np.add.at(widths, (rack, plane, bundles[plane, spine]), 1)
    return widths.reshape(-1, widths.shape[2])


def _planes(program: Program) -> Any:
    ports = switch_ports(program.system, 1)  # one rank has a port on every plane
    return table(
        t.Plane,
        len(ports),
        cable_delay=[port.cable_cycles for port in ports],
        pause_above=[port.pause_above for port in ports],
        resume_below=[port.resume_below for port in ports],
    )


def require_cabled(program: Program, topology: Topology) -> None:
    """Refuses a pair of QPs between which no packet could pass."""
    ends, nics = program.connections, topology.nics
    rank, peer, nic = (ends[name].astype(np.int64) for name in ("rank", "peer", "nic"))
    is_joined = (np.maximum(rank, peer) < program.ranks) & (nic < nics)
    is_joined[is_joined] = topology.joins(rank[is_joined], peer[is_joined], nic[is_joined])
    for row in np.flatnonzero(~is_joined):
        network = program.system.network
        has_failures = network.failed_nics or network.failed_uplinks
        raise HcclError(
            f"NIC {nic[row]} does not join rank {rank[row]} to rank {peer[row]}"
            + (f", with the failures of {program.system.name}" if has_failures else "")
        )


def _connect(program: Program, fold: Fold) -> tuple[Any, Any]:
    """The QPs, and the row of each by NIC and number. If ranks are left out, no QP has a peer."""
    ends, topology, nics = program.connections, fold.topology, fold.topology.nics
    rank, peer, nic = (ends[name].astype(np.int64) for name in ("rank", "peer", "nic"))
    numbers = int(max(ends["qp"].max(initial=0), ends["peer_qp"].max(initial=0))) + 1
    shape = (program.ranks * nics, numbers)
    require_small_table(f"{numbers:,} QP numbers on each NIC", math.prod(shape) * np.int32().nbytes)
    rows = np.full(shape, NONE, np.int32)
    sender, receiver = rank * nics + nic, peer * nics + nic
    rows[sender, ends["qp"]] = np.arange(len(ends))
    others = rows[receiver, ends["peer_qp"]]
    for row in np.flatnonzero((others == NONE) | (others[others] != np.arange(len(ends)))):
        raise HcclError(
            f"QP {ends['qp'][row]} of NIC {nic[row]} of rank {rank[row]} has no other end"
        )
    crosses = (rank // topology.rack_size != peer // topology.rack_size) & (topology.spines > 0)
    receiver = fold.stand_ins[peer] * nics + nic
    qps = table(t.Qp, len(ends), nic=sender, peer=others, receiver=receiver, crosses=crosses)
    if fold.ranks == program.ranks:
        return qps, rows
    is_kept, rows = rank < fold.ranks, rows[: fold.ranks * nics]
    rows[sender[is_kept], ends["qp"][is_kept]] = np.arange(is_kept.sum())
    qps["peer"] = NONE
    return qps[is_kept], rows
