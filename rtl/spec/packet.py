"""Work packets: what the control block reads from memory.

A launch names a run of packets that lie back to back. Each is a header, then one descriptor for
each subgraph. A packet starts when every subgraph of the one before has completed. Its subgraphs
start in order, each once its engine has a free slot and `window` free credits, and give both back
when they complete.

The first header may name a launch counter, from which the run takes its launch number.

The run is stream 0. In a packet with the magic number `WPK3`, an entry may also start another
stream, wait for a stream's semaphore, or hand a task to the compute grid. A stream's semaphore
counts the packets that it has completed in this launch.
"""

from amaranth.lib import data, enum

from rtl.spec.layout import numpy_dtype, size_in_bytes

__all__ = [
    "COUNTED_PACKET_MAGIC",
    "DESCRIPTOR_DTYPE",
    "PACKET_ENTRY_BYTES",
    "PACKET_HEADER_DTYPE",
    "PACKET_MAGIC",
    "STREAM_PACKET_MAGIC",
    "EntryKind",
    "PacketHeader",
    "SubgraphDescriptor",
]

PACKET_MAGIC = int.from_bytes(b"WPK1", "little")
COUNTED_PACKET_MAGIC = int.from_bytes(b"WPK2", "little")
"""Of a first packet whose `spare` is the address of the launch counter."""
STREAM_PACKET_MAGIC = int.from_bytes(b"WPK3", "little")
"""Of a packet whose descriptors have an `EntryKind` in their `spare`. The header's own `spare` is
zero, or in the run's first packet the address of the launch counter."""
COUNTER_AT_ZERO = 1
"""Stands for address 0 in such a header, as a zero there means that it names no counter."""

STREAM_SHIFT = 28
"""Inside the chip, the numbers of packets and subgraphs carry their stream from this bit up."""


class EntryKind(enum.IntEnum, shape=8):
    """A stream takes a packet's entries in order. Each leaves the fields that it omits zero."""

    SUBGRAPH = 0
    AWAIT = 1  # holds the stream until the semaphore of stream `engine` has reached `count`
    TASK = 2  # gives the grid task number `count`, with `address` as its argument; one a packet
    START = 3  # starts stream `engine`, on the `count` bytes of packets at `address`


class PacketHeader(data.Struct):
    magic: 32
    subgraphs: 32
    spare: 64


class SubgraphDescriptor(data.Struct):
    address: 64  # of the first WQE, a multiple of the WQE's size
    count: 32
    window: 16  # 1 to MAX_WINDOW: a WQE issues only after the one this far back has completed
    engine: 8
    spare: 8


PACKET_HEADER_DTYPE = numpy_dtype(PacketHeader)
DESCRIPTOR_DTYPE = numpy_dtype(SubgraphDescriptor)
PACKET_ENTRY_BYTES = size_in_bytes(SubgraphDescriptor)
"""The size of a header and of a descriptor, and the alignment of a packet."""
