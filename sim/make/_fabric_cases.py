"""The runs of `make accuracy` that stand for large jobs: racks, long messages and congestion.

A cycle of `mtia300` costs as much to simulate as a dozen of `slice`, so most congested cases use
`slice`, and only enough of them use the full chip to show that ten NICs change nothing.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from hccl_compiler.compiler import compile_program
from hccl_compiler.program import Program
from hccl_compiler.system import MTIA300, System
from rtl.spec.wqe import DType
from sim.jobs.request import Request
from sim.make._traffic import Flow, flows_program, small_fabric, with_network

_MIB = 1 << 20
_SMALL_BUFFER_BYTES = 300_000  # which flows of a MiB or less can fill


@dataclass(frozen=True)
class Case:
    traffic: str
    network: str
    """What is special about it."""
    compile: Callable[[], Program]


def _collective(kind: str, size: str, ranks: int, system: System, network: str = "") -> Case:
    def compile() -> Program:
        request = Request(collective=kind, ranks=ranks, size=size)
        return compile_program(request.make_collective(None, DType.BF16, seed=1), system)

    return Case(f"{kind} {size}", network, compile)


def rack_cases() -> Iterator[Case]:
    """Full chips, with no fewer uplinks than they need."""
    full = partial(with_network, MTIA300)
    yield _collective("all_reduce", "16M", 16, MTIA300)
    yield _collective("all_to_all", "16M", 16, MTIA300)
    yield _collective("reduce_scatter", "8M", 16, MTIA300)
    yield _collective("all_to_all_v", "4M", 16, MTIA300)
    yield _collective("all_reduce", "4M", 16, full(failed_nics=[[5, 3]]), "a failed NIC")
    no_spare = full(scale_up_nics=10, failed_nics=[[5, 3]])
    yield _collective("all_gather", "8M", 16, no_spare, "a failed NIC, and no spare")
    yield _collective("all_gather", "8M", 16, full(rack_size=4))
    yield _collective("all_reduce", "4M", 32, MTIA300)
    yield _collective("all_to_all", "1280K", 40, MTIA300)


def long_cases() -> Iterator[Case]:
    """Long enough for the model's short cuts. It takes one unasked only in the last."""
    thin = partial(small_fabric, rack_size=4, spines=3)
    yield _collective("all_reduce", "16M", 8, small_fabric(rack_size=2, spines=5))
    yield _collective("all_to_all", "16M", 8, thin())
    yield _collective("all_to_all", "16M", 8, thin(routing="ecmp"))
    yield _collective("all_reduce", "64M", 4, with_network(MTIA300, rack_size=2))
    yield _collective("all_gather", "128M", 16, MTIA300)
    small_packets = small_fabric(rack_size=4, spines=6, mtu=512)
    yield _collective("all_reduce", "80M", 8, small_packets, "packets of 512 B")


def congested_cases() -> Iterator[Case]:
    for routing in ("spray", "ecmp"):
        yield from _congested_slices(routing)
    spread = small_fabric(rack_size=4, spines=8, routing="ecmp", qps_per_connection=4)
    yield _collective("all_to_all", "2M", 8, spread, "4 QPs a connection")
    reseeded = small_fabric(rack_size=4, spines=8, routing="ecmp", hash_seed=2)
    yield _collective("all_to_all", "2M", 8, reseeded, "another hash")
    for routing, spines in (("spray", 6), ("ecmp", 20)):
        system = with_network(MTIA300, rack_size=8, spines=spines, routing=routing)
        yield _collective("all_to_all", "4M", 16, system)


def _congested_slices(routing: str) -> Iterator[Case]:
    fabric = partial(small_fabric, rack_size=4, routing=routing)
    small_buffers = partial(fabric, switch_buffer_bytes=_SMALL_BUFFER_BYTES)
    failed = [[0, 0, 0], [0, 0, 1], [1, 0, 2]]
    yield _collective("all_to_all", "4M", 8, fabric(spines=2))
    yield _collective("all_to_all", "2M", 16, fabric(spines=4))
    yield _collective("all_to_all", "256K", 16, fabric(spines=2))
    yield _collective("all_to_all", "3M", 12, small_buffers(spines=3), "small buffers")
    damaged = fabric(spines=6, failed_uplinks=failed)
    yield _collective("all_to_all", "3M", 12, damaged, "3 failed uplinks")
    yield _collective("all_to_all_v", "2M", 8, fabric(spines=3))
    yield _collective("all_reduce", "2M", 8, fabric(rack_size=2, spines=1))
    slow = fabric(spines=2, uplink_gbit_per_s=100)
    yield _collective("all_gather", "1536K", 12, slow, "uplinks of 100 Gb/s")
    yield _collective("gather", "6M", 12, small_buffers(spines=10), "small buffers")

    # The bystander has the most to send, so the run ends when it does.
    flows = [*(Flow(rank, 0, _MIB) for rank in (2, 3, 4)), Flow(5, 1, 4 * _MIB)]
    shared = small_buffers(rack_size=3, spines=1, uplink_gbit_per_s=2400)
    program = partial(flows_program, shared, 6, flows)
    yield Case("incast and bystander", "small buffers, uplinks of 2,400 Gb/s", program)
