"""The bytes that a host loads into one rank's memory."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.errors import HcclError
from hccl_compiler.program import Program
from rtl.spec.packet import (
    COUNTED_PACKET_MAGIC,
    DESCRIPTOR_DTYPE,
    PACKET_ENTRY_BYTES,
    PACKET_HEADER_DTYPE,
    PACKET_MAGIC,
)
from rtl.spec.wqe import WQE_BYTES

__all__ = ["Image", "code_bytes", "image"]


@dataclass(frozen=True, kw_only=True)
class Image:
    address: int
    data: bytes
    """The work packets, back to back, and then the WQEs."""
    packet_bytes: int
    """The length of the run of packets, for the launch. Zero if the rank has nothing to do."""
    wqe_address: int
    """The address of the rank's first WQE."""
    first_wqe: int
    """The index of that WQE in `Program.wqes`."""


def image(program: Program, rank: int) -> Image:
    """What `rank` runs. A packet in which it has no subgraph is left out."""
    if not 0 <= rank < program.ranks:
        raise HcclError(f"the program has ranks 0 to {program.ranks - 1}, and no rank {rank}")
    low, high = np.searchsorted(program.subgraphs["rank"], [rank, rank + 1])
    subgraphs = program.subgraphs[low:high]
    _, starts, sizes = np.unique(subgraphs["packet"], return_index=True, return_counts=True)
    packet_bytes = (len(starts) + len(subgraphs)) * PACKET_ENTRY_BYTES
    wqe_address = program.code_address + _whole_wqes(packet_bytes)
    first = int(subgraphs["first"][0]) if len(subgraphs) else 0

    descriptors = np.zeros(len(subgraphs), DESCRIPTOR_DTYPE)
    descriptors["address"] = wqe_address + (subgraphs["first"] - first) * WQE_BYTES
    for name in ("count", "window", "engine"):
        descriptors[name] = subgraphs[name]
    packets = b"".join(
        _packet(descriptors[start : start + size], None if start else program.launch_counter)
        for start, size in zip(starts, sizes, strict=True)
    )
    wqes = program.wqes[first : first + int(subgraphs["count"].sum())]
    return Image(
        address=program.code_address,
        data=packets.ljust(_whole_wqes(packet_bytes), b"\0") + wqes.tobytes(),
        packet_bytes=packet_bytes,
        wqe_address=wqe_address,
        first_wqe=first,
    )


def code_bytes(subgraphs: NDArray[np.void]) -> int:
    """Room that holds the image of any rank, were each subgraph in a packet of its own."""
    each = subgraphs["count"].astype(np.int64) * WQE_BYTES + 2 * PACKET_ENTRY_BYTES
    return _whole_wqes(int(np.bincount(subgraphs["rank"], each).max(initial=0)))


def _packet(descriptors: NDArray[np.void], launch_counter: int | None) -> bytes:
    header = np.zeros(1, PACKET_HEADER_DTYPE)
    header["magic"] = PACKET_MAGIC if launch_counter is None else COUNTED_PACKET_MAGIC
    header["spare"] = launch_counter or 0
    header["subgraphs"] = len(descriptors)
    return header.tobytes() + descriptors.tobytes()


def _whole_wqes(size: int) -> int:
    return -(-size // WQE_BYTES) * WQE_BYTES
