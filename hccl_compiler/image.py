"""The bytes that a host loads into one rank's memory."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hccl_compiler._packets import packets_of, places_in_streams, rows_of
from hccl_compiler.errors import HcclError
from hccl_compiler.program import NONE, Program
from rtl.spec.config import MAX_STREAMS
from rtl.spec.packet import (
    COUNTED_PACKET_MAGIC,
    COUNTER_AT_ZERO,
    DESCRIPTOR_DTYPE,
    PACKET_ENTRY_BYTES,
    PACKET_HEADER_DTYPE,
    PACKET_MAGIC,
    STREAM_PACKET_MAGIC,
    EntryKind,
)
from rtl.spec.wqe import WQE_BYTES

__all__ = ["Image", "code_bytes", "image"]

_Entries = NDArray[np.void]
"""Of `DESCRIPTOR_DTYPE`."""


@dataclass(frozen=True, kw_only=True)
class Image:
    address: int
    data: bytes
    """The work packets, back to back and stream by stream, and then the WQEs."""
    packet_bytes: int
    """The length of stream 0's packets, for the launch. Zero if the rank has nothing to do."""
    wqe_address: int
    """The address of the rank's first WQE."""
    first_wqe: int
    """The index of that WQE in `Program.wqes`."""


def image(program: Program, rank: int) -> Image:
    """What `rank` runs. A packet in which it has no part is left out.

    A packet's entries are in the order of `EntryKind.START`, `AWAIT`, `TASK` and `SUBGRAPH`. The
    first packet of stream 0 starts the other streams, and is added if stream 0 has none.
    """
    if not 0 <= rank < program.ranks:
        raise HcclError(f"the program has ranks 0 to {program.ranks - 1}, and no rank {rank}")
    subgraphs = _of_rank(program.subgraphs, rank)
    first = int(subgraphs["first"][0]) if len(subgraphs) else 0
    streams = _streams(program, rank, first)
    others = [stream for stream in sorted(streams) if stream]
    if others:
        main = streams.setdefault(0, [np.zeros(0, DESCRIPTOR_DTYPE)])
        main[0] = np.concatenate([_entries(EntryKind.START, len(others), engine=others), main[0]])

    runs = [streams.get(stream, []) for stream in (0, *others)]
    sizes = [sum(1 + len(entries) for entries in run) * PACKET_ENTRY_BYTES for run in runs]
    if others:
        starts = runs[0][0][: len(others)]
        starts["address"], starts["count"] = program.code_address + np.cumsum(sizes[:-1]), sizes[1:]
    wqe_address = program.code_address + _whole_wqes(sum(sizes))
    packets = b"".join(
        _packet(entries, wqe_address, None if number else program.launch_counter)
        for number, entries in enumerate(entries for run in runs for entries in run)
    )
    wqes = program.wqes[first : first + int(subgraphs["count"].sum())]
    return Image(
        address=program.code_address,
        data=packets.ljust(_whole_wqes(len(packets)), b"\0") + wqes.tobytes(),
        packet_bytes=sizes[0],
        wqe_address=wqe_address,
        first_wqe=first,
    )


def code_bytes(subgraphs: NDArray[np.void], *others: NDArray[np.void]) -> int:
    """Room that holds the image of any rank, were each subgraph in a packet of its own.

    `others` are the program's tables of packets and of dependencies.
    """
    each = subgraphs["count"].astype(np.int64) * WQE_BYTES + 2 * PACKET_ENTRY_BYTES
    size = int(np.bincount(subgraphs["rank"], each).max(initial=0))
    if rows := sum(int(np.bincount(table["rank"]).max(initial=0)) for table in others):
        size += (2 * rows + MAX_STREAMS) * PACKET_ENTRY_BYTES
    return _whole_wqes(size)


def _of_rank(table: NDArray[np.void], rank: int) -> NDArray[np.void]:
    low, high = np.searchsorted(table["rank"], [rank, rank + 1])
    return table[low:high]


def _streams(program: Program, rank: int, first_wqe: int) -> dict[int, list[_Entries]]:
    """The entries of each packet of each stream. A subgraph's address counts from `first_wqe`."""
    subgraphs, waits = _of_rank(program.subgraphs, rank), _of_rank(program.dependencies, rank)
    packets = packets_of(_of_rank(program.packets, rank), subgraphs)
    awaited = rows_of(packets, waits["rank"], waits["after"])
    with_tasks = packets[packets["task"] != NONE]
    entries = np.concatenate(
        [
            _entries(
                EntryKind.AWAIT,
                len(waits),
                engine=packets["stream"][awaited],
                count=places_in_streams(packets)[awaited] + 1,
            ),
            _entries(EntryKind.TASK, len(with_tasks), count=with_tasks["task"]),
            _entries(
                EntryKind.SUBGRAPH,
                len(subgraphs),
                address=(subgraphs["first"] - first_wqe) * WQE_BYTES,
                **{name: subgraphs[name] for name in ("count", "window", "engine")},
            ),
        ]
    )
    packet = np.concatenate([table["packet"] for table in (waits, with_tasks, subgraphs)])
    order = np.argsort(packet, kind="stable")
    by_packet = np.split(entries[order], np.searchsorted(packet[order], packets["packet"][1:]))
    streams: dict[int, list[_Entries]] = {}
    for stream, its_entries in zip(packets["stream"].tolist(), by_packet, strict=False):
        streams.setdefault(stream, []).append(its_entries)
    return streams


def _entries(kind: EntryKind, number: int, **fields: object) -> _Entries:
    entries = np.zeros(number, DESCRIPTOR_DTYPE)
    for name, value in {"spare": kind, **fields}.items():
        entries[name] = value
    return entries


def _packet(entries: _Entries, wqe_address: int, launch_counter: int | None) -> bytes:
    is_subgraph = entries["spare"] == EntryKind.SUBGRAPH
    entries["address"][is_subgraph] += wqe_address
    header = np.zeros(1, PACKET_HEADER_DTYPE)
    plain_magic = PACKET_MAGIC if launch_counter is None else COUNTED_PACKET_MAGIC
    header["magic"] = plain_magic if is_subgraph.all() else STREAM_PACKET_MAGIC
    header["spare"] = launch_counter or 0
    if launch_counter == 0 and not is_subgraph.all():
        header["spare"] = COUNTER_AT_ZERO
    header["subgraphs"] = len(entries)
    return header.tobytes() + entries.tobytes()


def _whole_wqes(size: int) -> int:
    return -(-size // WQE_BYTES) * WQE_BYTES
