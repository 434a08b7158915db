"""Checks the tables of packets and dependencies, and that streams fit the engines side by side."""

from functools import partial

import numpy as np

from hccl_compiler.program import DEPENDENCY_DTYPE, PACKET_DTYPE, Program
from hccl_compiler.verifier._arrays import NONE, Array, find, first, ints
from hccl_compiler.verifier._error import VerificationError
from hccl_compiler.verifier._packets import Packets
from hccl_compiler.verifier._require import is_list_of, require, require_layout, require_rows
from rtl.spec.config import MAX_STREAMS


def check_stream_tables(program: Program) -> None:
    require_layout("packet", program.packets, PACKET_DTYPE)
    require_layout("dependency", program.dependencies, DEPENDENCY_DTYPE)
    require(is_list_of(program.streams, str), "the names of its streams must be text")
    _check_packets(program)
    _check_dependencies(program)


def packet_entries(program: Program, packets: Packets) -> Array:
    """For each rank, the headers and entries of all its packets."""

    def count(ranks: Array) -> Array:
        return np.bincount(ranks, minlength=program.ranks)

    firsts = packets.place == 0
    started = count(packets.rank[firsts & (packets.stream != 0)])
    added = (started > 0) & (count(packets.rank[firsts & (packets.stream == 0)]) == 0)
    rows = packets.of_subgraph, packets.waiting, packets.task != NONE
    return count(packets.rank) + sum(count(packets.rank[each]) for each in rows) + started + added


def check_streams_fit(program: Program, packets: Packets) -> None:
    """No subgraph may ever wait for a slot or for credits, as another stream might hold them."""
    if not packets.several_streams:
        return
    table, chip = program.subgraphs, program.system.chip
    pairs, pair = np.unique(
        packets.of_subgraph * chip.engines + ints(table["engine"]), return_inverse=True
    )
    packet, engine = np.divmod(pairs, chip.engines)
    for what, need, room in (
        ("slots", np.bincount(pair), chip.engine.subgraph_slots),
        ("credits", ints(np.bincount(pair, table["window"])), chip.engine_credits),
    ):
        most = np.zeros((program.ranks, chip.engines, MAX_STREAMS), np.int64)
        np.maximum.at(most, (packets.rank[packet], engine, packets.stream[packet]), need)
        if (full := first(most.sum(axis=2).ravel() > room)) is None:
            continue
        rank, crowded = divmod(full, chip.engines)
        rows = np.flatnonzero((packets.rank[packet] == rank) & (engine == crowded))
        rows = rows[np.argsort(need[rows], kind="stable")]
        largest = {int(packets.stream[packet[row]]): row for row in rows.tolist()}
        shares = (
            f"{need[row]} for {packets.name(packet[row])} in {packets.stream_name(packet[row])}"
            for _, row in sorted(largest.items())
        )
        raise VerificationError(
            f"streams: engine {crowded} of rank {rank} has {room} {what}, but its streams may "
            f"need {most[rank, crowded].sum()} at once: {', '.join(shares)}",
            rank,
        )


def _keys(table: Array, field: str = "packet") -> Array:
    return ints(table["rank"]) << 32 | ints(table[field])


def _check_packets(program: Program) -> None:
    table, streams = program.packets, program.system.chip.streams
    each = partial(require_rows, "packet", table)
    each(ints(table["rank"]) < program.ranks, f"the program has {program.ranks} ranks")
    each(np.diff(_keys(table), prepend=NONE) > 0, "packets must be sorted, and listed once")
    each(ints(table["stream"]) < streams, f"the chip has {streams} streams")
    if named := len(program.streams):
        each(ints(table["stream"]) < named, f"the program names {named} streams")
    for field, count in (("task", len(program.tasks)), ("operation", len(program.operations))):
        each((table[field] >= NONE) & (table[field] < count), f"the program has {count} {field}s")
    if len(table):
        listed = find(_keys(table), _keys(program.subgraphs)) != NONE
        require_rows("subgraph", program.subgraphs, listed, "its packet is not listed")


def _check_dependencies(program: Program) -> None:
    table, packets = program.dependencies, program.packets
    each = partial(require_rows, "dependency", table)
    each(ints(table["rank"]) < program.ranks, f"the program has {program.ranks} ranks")
    waiting, awaited = (find(_keys(packets), _keys(table, field)) for field in ("packet", "after"))
    each(waiting != NONE, "its packet is not listed")
    each(awaited != NONE, "the packet that it follows is not listed")
    each(np.diff(waiting, prepend=0) >= 0, "dependencies must be sorted by rank and packet")
    streams = packets["stream"]
    each(streams[waiting] != streams[awaited], "its two packets must be in different streams")
