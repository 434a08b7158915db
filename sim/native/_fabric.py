"""A topology, in the structures that the C++ harness builds its switches from."""

import ctypes
from dataclasses import asdict

from hccl_compiler._topology import Topology
from hccl_compiler.system import System
from sim.fabric import _credit_bytes, _uplink_bytes_per_cycle, switch_ports
from sim.host.nic import DEFAULT_QPN_BASE
from sim.native import library as c


def fabric_spec(system: System) -> c._FabricSpec:
    return c._FabricSpec(
        uplink_bytes_per_cycle=_uplink_bytes_per_cycle(system),
        sprays=system.network.routing == "spray",
        credit_bytes=_credit_bytes(system),
        hash_seed=system.network.hash_seed,
        qpn_base=DEFAULT_QPN_BASE,
    )


def port_specs(topology: Topology) -> ctypes.Array[c.PortSpec]:
    specs = [
        c.PortSpec(
            **asdict(port),
            rack=port.rank // topology.rack_size,
            works=bool(topology.nic_works[port.rank, port.nic]),
        )
        for port in switch_ports(topology.system, topology.ranks)
    ]
    return (c.PortSpec * len(specs))(*specs)


def uplink_specs(topology: Topology) -> ctypes.Array[c._UplinkSpec]:
    first_nic = topology.system.network.scale_up_nics
    specs = [
        c._UplinkSpec(rack=rack, nic=first_nic + plane, works=works)
        for rack, plane, works in topology.uplinks[["rack", "plane", "works"]].tolist()
    ]
    return (c._UplinkSpec * len(specs))(*specs)
