"""Plain flows between the ranks of a small fabric, with no collective around them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from hccl_compiler.builder import ProgramBuilder
from hccl_compiler.program import Program
from hccl_compiler.system import SLICE, System
from hccl_compiler.system_file import override_system


class Flow(NamedTuple):
    """One WRITE, on a QP of its own."""

    rank: int
    peer: int
    size: int


def with_network(system: System, **fields: Any) -> System:
    return override_system(system, {f"network.{name}": value for name, value in fields.items()})


def small_fabric(*, rack_size: int, spines: int, **fields: Any) -> System:
    """`slice`, with its one NIC on a scale-out plane that is short enough for that NIC to pause."""
    plane = {"scale_up_nics": 0, "scale_out_nics": 1, "scale_out_latency_ns": 1400}
    return with_network(SLICE, rack_size=rack_size, spines=spines, **plane | fields)


def flows_program(system: System, ranks: int, flows: Iterable[Flow]) -> Program:
    """All flows start at once. A rank's WQEs are its flows, in order."""
    builder, flows = ProgramBuilder(system, ranks), list(flows)
    size = max(flow.size for flow in flows)
    source, landing = builder.buffer("source", size), builder.buffer("landing", size)
    region = builder.region(landing)
    senders = {rank: builder.subgraph(rank, window=32) for rank in range(ranks)}
    for flow in flows:
        near, _ = builder.connect(flow.rank, flow.peer, nic=system.network.scale_up_nics)
        senders[flow.rank].write(near, source.address, landing.address, flow.size, region)
    return builder.build()
