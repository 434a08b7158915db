"""Checks all of a program but its WQEs, so that later checks can index its tables freely."""

from functools import partial
from itertools import pairwise

import numpy as np

from hccl_compiler._printable import printable
from hccl_compiler._topology import Topology
from hccl_compiler.collective import REDUCING, Kind
from hccl_compiler.program import (
    CONNECTION_DTYPE,
    SUBGRAPH_DTYPE,
    Buffer,
    Operation,
    Program,
    Task,
    Tensor,
)
from hccl_compiler.system import MAX_RANKS
from hccl_compiler.verifier._arrays import Array, find, ints, offsets, run_starts
from hccl_compiler.verifier._packets import Packets
from hccl_compiler.verifier._require import (
    MAX_BUFFER_BYTES,
    all_within,
    is_list_of,
    require,
    require_in_buffer,
    require_layout,
    require_rows,
    within,
)
from hccl_compiler.verifier._stream_tables import (
    check_stream_tables,
    check_streams_fit,
    packet_entries,
)
from hccl_compiler.verifier._tensors import COUNT_BYTES, Tensors, check_tensors_and_tasks
from hccl_compiler.verifier._titles import operation_title
from rtl.spec.config import MAX_WINDOW
from rtl.spec.packet import PACKET_ENTRY_BYTES
from rtl.spec.wqe import (
    ELEMENT_BYTES,
    FLAG_BYTES,
    LAUNCH_FLAG_BYTES,
    MAX_LENGTH,
    MOVE_ONLY_DTYPES,
    WQE_BYTES,
    WQE_DTYPE,
    ReduceOp,
)


def check_tables(program: Program) -> tuple[Packets, Tensors]:
    require(within(program.ranks, 1, MAX_RANKS), f"it must have 1 to {MAX_RANKS} ranks")
    require_layout("WQE", program.wqes, WQE_DTYPE)
    require_layout("subgraph", program.subgraphs, SUBGRAPH_DTYPE)
    require_layout("connection", program.connections, CONNECTION_DTYPE)
    _check_subgraphs(program)
    _check_connections(program)
    require(is_list_of(program.tasks, Task), "its tasks must each be a Task")
    require(is_list_of(program.tensors, Tensor), "its tensors must each be a Tensor")
    check_stream_tables(program)
    packets = Packets(program)
    _check_memory(program, packets)
    buffers = sorted((b for b in program.buffers if b.bytes), key=lambda b: b.address)
    for number, operation in enumerate(program.operations):
        require(is_list_of([operation.name], str | None), f"operation {number} has a bad name")
        _check_collective(program, operation_title(program, number), operation)
        _check_addresses(buffers, operation_title(program, number), operation)
    check_tensors_and_tasks(program, buffers)
    if not program.tensors:
        _check_operations_apart(program)
    if (counter := program.launch_counter) is not None:
        require_in_buffer(
            buffers, "its launch counter", counter, LAUNCH_FLAG_BYTES, LAUNCH_FLAG_BYTES
        )
    check_streams_fit(program, packets)
    return packets, Tensors(program, packets)


def qp_key(rank: Array, nic: Array, qp: Array) -> Array:
    """A number for each QP of a system."""
    return ints(rank) << 32 | ints(nic) << 16 | ints(qp)


def user_ranges(operation: Operation, member: int) -> list[tuple[int, int]]:
    """The start and end of a member's input and output, as one range if they overlap."""
    collective = operation.collective
    sizes = collective.input_count(member), collective.output_count(member)
    starts = operation.inputs[member], operation.outputs[member]
    ranges = sorted(
        (start, start + size * collective.element_bytes)
        for start, size in zip(starts, sizes, strict=True)
        if size
    )
    if len(ranges) == 2 and ranges[1][0] < ranges[0][1]:
        return [(ranges[0][0], max(ranges[0][1], ranges[1][1]))]
    return ranges


def _check_subgraphs(program: Program) -> None:
    table, chip = program.subgraphs, program.system.chip
    each = partial(require_rows, "subgraph", table)
    each(ints(table["rank"]) < program.ranks, f"the program has {program.ranks} ranks")
    each(ints(table["engine"]) < chip.engines, f"the chip has {chip.engines} engines")
    widest, window = min(MAX_WINDOW, chip.engine_credits), ints(table["window"])
    each((window >= 1) & (window <= widest), f"its window must be from 1 to {widest}")
    place = ints(table["rank"]) << 32 | ints(table["packet"])
    each(np.diff(place, prepend=0) >= 0, "subgraphs must be sorted by rank and packet")
    bounds = offsets(ints(table["count"]))
    each(ints(table["first"]) == bounds[:-1], "its WQEs must follow those of the one before")
    require(
        bounds[-1] == len(program.wqes),
        f"its subgraphs hold {bounds[-1]} WQEs, but it has {len(program.wqes)}",
    )


def _check_connections(program: Program) -> None:
    table, network = program.connections, program.system.network
    rank, peer, nic, qp, peer_qp = (
        ints(table[name]) for name in ("rank", "peer", "nic", "qp", "peer_qp")
    )
    each = partial(require_rows, "connection", table)
    qps, rack_size = program.system.chip.nic.qps, min(network.rack_size, MAX_RANKS)
    each(np.maximum(rank, peer) < program.ranks, f"the program has {program.ranks} ranks")
    each(rank != peer, "a rank cannot connect to itself")
    topology = Topology(program.system, program.ranks)
    each(nic < topology.nics, f"the network uses {topology.nics} NICs")
    each(np.maximum(qp, peer_qp) < qps, f"a NIC has {qps} QPs")
    is_scale_out = (network.scale_up_nics <= nic) & (nic < network.nics)
    each(
        is_scale_out | (rank // rack_size == peer // rack_size),
        "a scale-up NIC cannot reach another rack",
    )
    each(topology.joins(rank, peer, nic), "failures have cut its ranks apart on that plane")
    near, far = qp_key(rank, nic, qp), qp_key(peer, nic, peer_qp)
    order = np.argsort(near)
    each(run_starts(near[order])[np.argsort(order)], "its QP is connected twice")
    other = find(near[order], far)
    each((other >= 0) & (far[order][other] == near), "its other end is not connected to it")


def _code_bytes(program: Program, packets: Packets) -> int:
    table = program.subgraphs
    wqes = np.bincount(ints(table["rank"]), ints(table["count"]), program.ranks)
    headers = np.ceil(packet_entries(program, packets) * PACKET_ENTRY_BYTES / WQE_BYTES)
    return int((headers + wqes).max()) * WQE_BYTES


def _check_memory(program: Program, packets: Packets) -> None:
    memory = program.system.memory

    def require_in_memory(name: str, address: int, size: int) -> None:
        require(
            any(
                within(address, tier.base, tier.end) and within(size, 0, tier.end - address)
                for tier in (memory.sram, memory.hbm)
            ),
            f"{name} does not lie in SRAM or in HBM",
        )

    spans = [(b.address, b.bytes, f"buffer {printable(b.name)}") for b in program.buffers]
    spans.append((program.code_address, _code_bytes(program, packets), "its code"))
    for address, size, name in spans:
        require_in_memory(name, address, size)
    for (address, size, name), (above, _, other) in pairwise(sorted(s for s in spans if s[1])):
        require(address + size <= above, f"{name} overlaps {other}")
    require(program.code_address % WQE_BYTES == 0, "its code is misaligned")
    require(sum(size for _, size, _ in spans) < MAX_BUFFER_BYTES, "its buffers are too large")
    for buffer in program.buffers:
        require(
            len(buffer.initial or b"") <= buffer.bytes,
            f"buffer {printable(buffer.name)} cannot hold its initial contents",
        )
    most = program.system.chip.nic.regions
    require(len(program.regions) <= most, f"a NIC holds only {most} regions")
    for number, region in enumerate(program.regions):
        require_in_memory(f"region {number}", region.address, region.bytes)
        require(
            within(region.rkey, 0, 2**32 - 1) and region.rkey & 0xFF == number,
            f"region {number} needs a 32-bit key whose low byte is {number}",
        )


def _check_collective(program: Program, name: str, operation: Operation) -> None:
    collective = operation.collective
    group, members, splits = collective.group, collective.members, collective.splits
    require(collective.kind in list(Kind), f"{name} is an unknown collective")
    require(collective.dtype in list(ELEMENT_BYTES), f"{name} has an unknown type")
    require(
        members and all_within(group, 0, program.ranks - 1) and len(set(group)) == members,
        f"{name} needs a group of distinct ranks below {program.ranks}",
    )
    require(within(collective.root, 0, members - 1), f"{name} has a root outside its group")
    require(within(collective.count, 0, MAX_BUFFER_BYTES), f"{name} has an impossible count")
    if collective.kind in REDUCING:
        require(
            collective.op in (ReduceOp.SUM, ReduceOp.MIN, ReduceOp.MAX)
            and collective.dtype not in MOVE_ONLY_DTYPES,
            f"{name} has an op or a type that cannot be reduced",
        )
    most = collective.capacity
    if most is not None:
        require(collective.kind == Kind.ALL_TO_ALL_V, f"{name} cannot have a capacity")
        require(
            within(most, 0, MAX_LENGTH // collective.element_bytes),
            f"{name} has an impossible capacity",
        )
        require(program.tensors, f"{name} is dynamic, so the program needs tensors")
    if collective.kind == Kind.ALL_TO_ALL_V and (most is None or splits is not None):
        limit = MAX_BUFFER_BYTES if most is None else most
        require(
            splits is not None
            and is_list_of(splits, object)
            and len(splits) == members
            and all(all_within(row, 0, limit) and len(row) == members for row in splits),
            f"{name} needs {members} x {members} splits, none negative"
            + ("" if most is None else " or above its capacity"),
        )


def _check_addresses(buffers: list[Buffer], name: str, operation: Operation) -> None:
    collective = operation.collective
    require(
        len(operation.inputs) == len(operation.outputs) == collective.members,
        f"{name} needs an input and an output address for each member",
    )

    def require_data(what: str, address: int, size: int, alignment: int) -> None:
        if size:
            require_in_buffer(buffers, f"the {what} of {name}", address, size, alignment)

    element = collective.element_bytes
    for member, rank in enumerate(collective.group):
        for what, address, count in (
            ("input", operation.inputs[member], collective.input_count(member)),
            ("output", operation.outputs[member], collective.output_count(member)),
        ):
            require_data(f"{what} at rank {rank}", address, count * element, element)
    for what, word in (("trigger", operation.trigger), ("signal", operation.signal)):
        if word is not None:
            require_data(what, word, FLAG_BYTES, FLAG_BYTES)
    for what, address in (("counts", operation.counts), ("received counts", operation.received)):
        require(
            (address is None) == (collective.capacity is None),
            f"{name} must have an address for its {what} if it is dynamic, and only then",
        )
        if address is not None:
            require_data(
                f"place for the {what}", address, collective.members * COUNT_BYTES, COUNT_BYTES
            )


def _check_operations_apart(program: Program) -> None:
    ranges = sorted(
        (rank, start, end, number)
        for number, operation in enumerate(program.operations)
        for member, rank in enumerate(operation.collective.group)
        for start, end in user_ranges(operation, member)
    )
    for (rank, _, end, number), (next_rank, start, _, other) in pairwise(ranges):
        require(
            rank != next_rank or end <= start,
            f"operations {number} and {other} share memory at rank {rank}",
        )
