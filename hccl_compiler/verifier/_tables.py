"""Checks all of a program but its WQEs, so that later checks can index its tables freely."""

import bisect
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from hccl_compiler._printable import printable
from hccl_compiler.collective import REDUCING, Kind
from hccl_compiler.program import CONNECTION_DTYPE, SUBGRAPH_DTYPE, Buffer, Operation, Program
from hccl_compiler.system import MAX_RANKS
from hccl_compiler.verifier._arrays import Array, find, first, ints, offsets, run_starts
from hccl_compiler.verifier._error import VerificationError
from rtl.spec.config import MAX_WINDOW
from rtl.spec.packet import PACKET_ENTRY_BYTES
from rtl.spec.wqe import (
    ELEMENT_BYTES,
    FLAG_BYTES,
    LAUNCH_FLAG_BYTES,
    MOVE_ONLY_DTYPES,
    WQE_BYTES,
    WQE_DTYPE,
    ReduceOp,
)

_MAX_BUFFER_BYTES = 1 << 48  # in all, so that a rank and an offset fit in 63 bits


def check_tables(program: Program) -> None:
    _require(_within(program.ranks, 1, MAX_RANKS), f"it must have 1 to {MAX_RANKS} ranks")
    _check_table("WQE", program.wqes, WQE_DTYPE)
    _check_table("subgraph", program.subgraphs, SUBGRAPH_DTYPE)
    _check_table("connection", program.connections, CONNECTION_DTYPE)
    _check_subgraphs(program)
    _check_connections(program)
    _check_memory(program)
    buffers = sorted((b for b in program.buffers if b.bytes), key=lambda b: b.address)
    for number, operation in enumerate(program.operations):
        _check_collective(program, f"operation {number}", operation)
        _check_addresses(buffers, f"operation {number}", operation)
    _check_operations_apart(program)
    if (counter := program.launch_counter) is not None:
        _require_in_buffer(
            buffers, "its launch counter", counter, LAUNCH_FLAG_BYTES, LAUNCH_FLAG_BYTES
        )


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


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise VerificationError(f"bad program: {problem}")


def _require_rows(name: str, table: Array, holds: Array, problem: str) -> None:
    if (row := first(~holds)) is not None:
        rank = int(table["rank"][row])
        raise VerificationError(
            f"bad program: row {row} of the {name} table, for rank {rank}: {problem}", rank
        )


def _within(value: object, low: int, high: int) -> bool:
    return isinstance(value, int | np.integer) and low <= int(value) <= high  # pyright: ignore[reportUnknownArgumentType]


def _all_within(values: Sequence[Any], low: int, high: int) -> bool:
    if set(map(type, values)) == {int}:  # the usual case, and there may be millions
        return low <= min(values) and max(values) <= high
    return all(_within(value, low, high) for value in values)


def _check_table(name: str, table: Any, dtype: np.dtype[np.void]) -> None:
    layout = getattr(table, "ndim", None), getattr(table, "dtype", None)
    _require(layout == (1, dtype), f"its {name} table has the wrong layout")


def _check_subgraphs(program: Program) -> None:
    table, chip = program.subgraphs, program.system.chip

    def require(holds: Array, problem: str) -> None:
        _require_rows("subgraph", table, holds, problem)

    require(ints(table["rank"]) < program.ranks, f"the program has {program.ranks} ranks")
    require(ints(table["engine"]) < chip.engines, f"the chip has {chip.engines} engines")
    widest, window = min(MAX_WINDOW, chip.engine_credits), ints(table["window"])
    require((window >= 1) & (window <= widest), f"its window must be from 1 to {widest}")
    place = ints(table["rank"]) << 32 | ints(table["packet"])
    require(np.diff(place, prepend=0) >= 0, "subgraphs must be sorted by rank and packet")
    bounds = offsets(ints(table["count"]))
    require(ints(table["first"]) == bounds[:-1], "its WQEs must follow those of the one before")
    _require(
        bounds[-1] == len(program.wqes),
        f"its subgraphs hold {bounds[-1]} WQEs, but it has {len(program.wqes)}",
    )


def _check_connections(program: Program) -> None:
    table, network = program.connections, program.system.network
    rank, peer, nic, qp, peer_qp = (
        ints(table[name]) for name in ("rank", "peer", "nic", "qp", "peer_qp")
    )

    def require(holds: Array, problem: str) -> None:
        _require_rows("connection", table, holds, problem)

    qps, rack_size = program.system.chip.nic.qps, min(network.rack_size, MAX_RANKS)
    require(np.maximum(rank, peer) < program.ranks, f"the program has {program.ranks} ranks")
    require(rank != peer, "a rank cannot connect to itself")
    require(nic < network.nics, f"the network uses {network.nics} NICs")
    require(np.maximum(qp, peer_qp) < qps, f"a NIC has {qps} QPs")
    require(
        (nic >= network.scale_up_nics) | (rank // rack_size == peer // rack_size),
        "a scale-up NIC cannot reach another rack",
    )
    near, far = qp_key(rank, nic, qp), qp_key(peer, nic, peer_qp)
    order = np.argsort(near)
    require(run_starts(near[order])[np.argsort(order)], "its QP is connected twice")
    other = find(near[order], far)
    require((other >= 0) & (far[order][other] == near), "its other end is not connected to it")


def _code_bytes(program: Program) -> int:
    table = program.subgraphs
    rank = ints(table["rank"])
    entries = np.bincount(rank, 1 + run_starts(rank, table["packet"]))
    packets = np.ceil(entries * PACKET_ENTRY_BYTES / WQE_BYTES)
    return int((packets + np.bincount(rank, ints(table["count"]))).max(initial=0)) * WQE_BYTES


def _check_memory(program: Program) -> None:
    memory = program.system.memory

    def require_in_memory(name: str, address: int, size: int) -> None:
        _require(
            any(
                _within(address, tier.base, tier.end) and _within(size, 0, tier.end - address)
                for tier in (memory.sram, memory.hbm)
            ),
            f"{name} does not lie in SRAM or in HBM",
        )

    spans = [(b.address, b.bytes, f"buffer {printable(b.name)}") for b in program.buffers]
    spans.append((program.code_address, _code_bytes(program), "its code"))
    for address, size, name in spans:
        require_in_memory(name, address, size)
    for (address, size, name), (above, _, other) in pairwise(sorted(s for s in spans if s[1])):
        _require(address + size <= above, f"{name} overlaps {other}")
    _require(program.code_address % WQE_BYTES == 0, "its code is misaligned")
    _require(sum(size for _, size, _ in spans) < _MAX_BUFFER_BYTES, "its buffers are too large")
    for buffer in program.buffers:
        _require(
            len(buffer.initial or b"") <= buffer.bytes,
            f"buffer {printable(buffer.name)} cannot hold its initial contents",
        )
    most = program.system.chip.nic.regions
    _require(len(program.regions) <= most, f"a NIC holds only {most} regions")
    for number, region in enumerate(program.regions):
        require_in_memory(f"region {number}", region.address, region.bytes)
        _require(
            _within(region.rkey, 0, 2**32 - 1) and region.rkey & 0xFF == number,
            f"region {number} needs a 32-bit key whose low byte is {number}",
        )


def _check_collective(program: Program, name: str, operation: Operation) -> None:
    collective = operation.collective
    group, members, splits = collective.group, collective.members, collective.splits
    _require(collective.kind in list(Kind), f"{name} is an unknown collective")
    _require(collective.dtype in list(ELEMENT_BYTES), f"{name} has an unknown type")
    _require(
        members and _all_within(group, 0, program.ranks - 1) and len(set(group)) == members,
        f"{name} needs a group of distinct ranks below {program.ranks}",
    )
    _require(_within(collective.root, 0, members - 1), f"{name} has a root outside its group")
    _require(_within(collective.count, 0, _MAX_BUFFER_BYTES), f"{name} has an impossible count")
    if collective.kind in REDUCING:
        _require(
            collective.op in (ReduceOp.SUM, ReduceOp.MIN, ReduceOp.MAX)
            and collective.dtype not in MOVE_ONLY_DTYPES,
            f"{name} has an op or a type that cannot be reduced",
        )
    if collective.kind == Kind.ALL_TO_ALL_V:
        _require(
            splits is not None
            and len(splits) == members
            and all(len(r) == members and _all_within(r, 0, _MAX_BUFFER_BYTES) for r in splits),
            f"{name} needs {members} x {members} splits, none negative",
        )


def _require_in_buffer(
    buffers: list[Buffer], what: str, address: int, size: int, alignment: int
) -> None:
    """`buffers` are in order of address."""
    outside = f"{what} does not lie within one buffer"
    _require(buffers and _within(address, buffers[0].address, 1 << 63), outside)
    buffer = buffers[bisect.bisect_right(buffers, address, key=lambda b: b.address) - 1]
    _require(address + size <= buffer.address + buffer.bytes, outside)
    _require(address % alignment == 0, f"{what} is misaligned")


def _check_addresses(buffers: list[Buffer], name: str, operation: Operation) -> None:
    collective = operation.collective
    _require(
        len(operation.inputs) == len(operation.outputs) == collective.members,
        f"{name} needs an input and an output address for each member",
    )

    def require_in_buffer(what: str, address: int, size: int, alignment: int) -> None:
        if size:
            _require_in_buffer(buffers, f"the {what} of {name}", address, size, alignment)

    element = collective.element_bytes
    for member, rank in enumerate(collective.group):
        for what, address, count in (
            ("input", operation.inputs[member], collective.input_count(member)),
            ("output", operation.outputs[member], collective.output_count(member)),
        ):
            require_in_buffer(f"{what} at rank {rank}", address, count * element, element)
    for what, word in (("trigger", operation.trigger), ("signal", operation.signal)):
        if word is not None:
            require_in_buffer(what, word, FLAG_BYTES, FLAG_BYTES)


def _check_operations_apart(program: Program) -> None:
    ranges = sorted(
        (rank, start, end, number)
        for number, operation in enumerate(program.operations)
        for member, rank in enumerate(operation.collective.group)
        for start, end in user_ranges(operation, member)
    )
    for (rank, _, end, number), (next_rank, start, _, other) in pairwise(ranges):
        _require(
            rank != next_rank or end <= start,
            f"operations {number} and {other} share memory at rank {rank}",
        )
