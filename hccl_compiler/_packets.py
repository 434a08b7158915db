"""The work packets of each rank, by stream, whether or not the program lists them."""

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.columns import Ints, offsets_in_runs, positions, run_starts
from hccl_compiler.program import NONE, PACKET_DTYPE


def packets_of(listed: NDArray[np.void], subgraphs: NDArray[np.void]) -> NDArray[np.void]:
    """The packets that a program has `listed`, or else those of its subgraphs, in stream 0."""
    if len(listed):
        return listed
    keys = np.unique(_keys(subgraphs["rank"], subgraphs["packet"]))
    packets = np.zeros(len(keys), PACKET_DTYPE)
    packets["rank"], packets["packet"] = keys >> 32, keys & 0xFFFF_FFFF
    packets["task"] = packets["operation"] = NONE
    return packets


def rows_of(packets: NDArray[np.void], rank: Ints, packet: Ints) -> Ints:
    """The row of `packets` that holds each given packet, which must be there."""
    return np.searchsorted(_keys(packets["rank"], packets["packet"]), _keys(rank, packet))


def places_in_streams(packets: NDArray[np.void]) -> Ints:
    """How many packets precede each in its stream. The hardware knows a packet by this number."""
    order = np.lexsort((packets["stream"], packets["rank"]))
    starts = run_starts(packets["rank"][order], packets["stream"][order])
    return offsets_in_runs(starts)[positions(order)]


def _keys(rank: Ints, packet: Ints) -> Ints:
    return np.asarray(rank, np.int64) << 32 | np.asarray(packet, np.int64)
