"""Fills the model's tables of streams and work packets."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hccl_compiler._packets import packets_of, rows_of
from hccl_compiler.columns import Ints, positions
from hccl_compiler.errors import HcclError
from hccl_compiler.program import NONE, Program
from rtl.spec.packet import PACKET_ENTRY_BYTES
from sim.model._first_reads import first_reads
from sim.model._records import table
from sim.model._tables import Packet, Stream


@dataclass(frozen=True, kw_only=True, eq=False)
class Streams:
    streams: Any
    """This and the next two are the tables of `State`."""
    packets: Any
    awaits: Any
    per_rank: int
    listed: NDArray[np.void]
    """The program's packets, of `PACKET_DTYPE`."""
    of_listed: Ints
    """The row of `packets` for each of those."""
    of_subgraphs: Ints
    """And for each subgraph."""
    packet_bytes: Ints
    """What each rank's packets take in its image."""


def streams_of(program: Program) -> Streams:
    _require_tiling(program)
    subgraphs, waits = program.subgraphs, program.dependencies
    listed = packets_of(program.packets, subgraphs)
    _require_sound(program, listed)
    holders = _rows(listed, subgraphs, "packet", "a subgraph lies in")
    waiters = _rows(listed, waits, "packet", "a dependency holds up")
    awaited = _rows(listed, waits, "after", "a dependency waits for")
    if (np.diff(holders) < 0).any() or (np.diff(waiters) < 0).any():
        raise HcclError("the program's subgraphs and dependencies must be in order of packet")

    per_rank = int(listed["stream"].max(initial=0)) + 1
    ranks = listed["rank"].astype(np.int64)
    stream = ranks * per_rank + listed["stream"]
    # As in an image, a rank with nothing in stream 0 has a packet there that starts the others.
    stream = np.concatenate([stream, np.setdiff1d(ranks * per_rank, stream)])
    order = np.argsort(stream, kind="stable")
    row = positions(order)[: len(listed)]

    packets = table(Packet, len(stream), stream=stream[order])
    for name, members in (("subgraph", holders), ("await", waiters)):
        bounds = np.searchsorted(members, np.arange(len(listed) + 1))
        packets[f"first_{name}"][row], packets[f"end_{name}"][row] = bounds[:-1], bounds[1:]
    packets["task"][row] = listed["task"]
    packets["task_cycles"][row] = _task_cycles(program)[listed["task"]]

    numbers = np.arange(program.ranks * per_rank + 1)
    bounds = np.searchsorted(packets["stream"], numbers)
    started = np.unique(stream[stream % per_rank != 0])
    starts = np.bincount(started - started % per_rank, None, len(numbers) - 1)
    in_packet = 1 + (packets["task"] != NONE) + packets["end_await"] - packets["first_await"]
    in_packet += packets["end_subgraph"] - packets["first_subgraph"]
    entries = starts + np.bincount(packets["stream"], in_packet, len(starts)).astype(np.int64)
    opening = np.append(in_packet, 0)[bounds[:-1]]
    entries, opening = entries.reshape(-1, per_rank), opening.reshape(-1, per_rank)
    return Streams(
        streams=table(
            Stream,
            len(numbers) - 1,
            rank=numbers[:-1] // per_rank,
            first_packet=bounds[:-1],
            end_packet=bounds[1:],
            first_read=_first_reads(program, entries, opening).ravel(),
        ),
        packets=packets,
        awaits=row[awaited].astype(np.int32),
        per_rank=per_rank,
        listed=listed,
        of_listed=row,
        of_subgraphs=row[holders],
        packet_bytes=entries.sum(axis=1) * PACKET_ENTRY_BYTES,
    )


def _first_reads(program: Program, entries: Ints, opening: Ints) -> NDArray[np.float64]:
    """`first_reads` for each rank that has a side stream."""
    system, found = program.system, np.zeros(entries.shape)

    def latency(address: int) -> int:
        sram, hbm = system.memory.sram, system.memory.hbm
        return round(system.cycles((sram if sram.base <= address < sram.end else hbm).latency_ns))

    code = program.code_address
    counter = None if program.launch_counter is None else latency(program.launch_counter)
    for rank in np.flatnonzero(entries[:, 1:].any(axis=1)):
        counts = tuple(entries[rank].tolist()), tuple(opening[rank].tolist())
        found[rank] = first_reads(code, *counts, latency(code), counter)
    return found


def _task_cycles(program: Program) -> NDArray[np.float64]:
    """By task, and then a zero for the index NONE."""
    for task in program.tasks:
        if not task.cycles >= 0:
            raise HcclError(f"task {task.name!r} must take zero or more cycles, not {task.cycles}")
    return np.array([*(task.cycles for task in program.tasks), 0], float)


def _require_tiling(program: Program) -> None:
    rank, first, count = (
        program.subgraphs[name].astype(np.int64) for name in ("rank", "first", "count")
    )
    tiled = np.array_equal(first, np.cumsum(count) - count) and count.sum() == len(program.wqes)
    if not tiled or (np.diff(rank) < 0).any() or (rank >= program.ranks).any():
        raise HcclError("the program's subgraphs must be in order of rank, and tile its WQEs")


def _require_sound(program: Program, listed: NDArray[np.void]) -> None:
    rank, streams = listed["rank"].astype(np.int64), program.system.chip.streams
    if (rank >= program.ranks).any() or (np.diff(rank << 32 | listed["packet"]) <= 0).any():
        raise HcclError("the program's packets must be on its ranks, in order of rank and number")
    for packet in listed[listed["stream"] >= streams][:1]:
        raise HcclError(
            f"packet {packet['packet']} of rank {packet['rank']} is in stream {packet['stream']}, "
            f"but system {program.system.name} has chip.streams = {streams}"
        )
    for packet in listed[(listed["task"] < NONE) | (listed["task"] >= len(program.tasks))][:1]:
        raise HcclError(
            f"packet {packet['packet']} of rank {packet['rank']} holds task {packet['task']}, "
            "which the program lacks"
        )


def _rows(listed: NDArray[np.void], users: NDArray[np.void], column: str, what: str) -> Ints:
    """The row of `listed` that each of `users` names in `column`."""
    rows = rows_of(listed, users["rank"], users[column])
    found = np.concatenate([listed, np.zeros(1, listed.dtype)])[rows]
    is_other = (found["rank"] != users["rank"]) | (found["packet"] != users[column])
    for user in users[is_other | (rows == len(listed))][:1]:
        raise HcclError(f"{what} packet {user[column]}, which rank {user['rank']} lacks")
    return rows
