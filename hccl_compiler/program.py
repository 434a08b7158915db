"""A compiled program: encoded WQEs for every rank, and all that a host needs to run them."""

import builtins
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.collective import Collective
from hccl_compiler.system import System

GUARD_BYTES = 64
"""The compiler leaves at least this much unused on each side of every buffer."""

MAX_WQES = 48 << 20
"""The most WQEs in a program, over all ranks: 3 GiB of them."""

SUBGRAPH_DTYPE = np.dtype(
    [
        ("rank", "<u4"),
        ("packet", "<u4"),
        ("engine", "<u2"),
        ("window", "<u2"),
        ("count", "<u4"),
        ("first", "<u8"),  # its WQEs are wqes[first : first + count]
    ]
)

CONNECTION_DTYPE = np.dtype(
    [("rank", "<u4"), ("peer", "<u4"), ("nic", "<u2"), ("qp", "<u2"), ("peer_qp", "<u2")]
)
"""One end of a pair of QPs. Both ends are listed, and both are on the same switch plane."""


@dataclass(frozen=True, kw_only=True)
class Buffer:
    """Memory that a program may touch, at the same address on every rank."""

    name: str
    address: int
    bytes: int
    initial: builtins.bytes | None = None  # the field above hides the plain name
    """If given, the host stores this at the start of the buffer, and zeros in the rest, when it
    loads the program; and before each launch, unless the program has a launch counter. Otherwise
    what it holds outside the inputs is undefined."""


@dataclass(frozen=True, kw_only=True)
class Region:
    """Memory that peers may write, at the same address on every rank.

    Region i of a program has a key whose low byte is i, which is how a NIC finds it.
    """

    rkey: int
    address: int
    bytes: int


@dataclass(frozen=True, kw_only=True)
class Operation:
    """A collective that the program claims to perform, and where its data lies."""

    collective: Collective
    algorithm: str
    inputs: tuple[int, ...]
    """The address of each member's input. In place, it lies in or around the output."""
    outputs: tuple[int, ...]
    trigger: int | None = None
    """The address of a word that must be non-zero before a member starts."""
    signal: int | None = None
    """The address of a word that a member sets to one when it is done."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Program:
    system: System
    ranks: int
    operations: tuple[Operation, ...]
    """In stream order, each on buffers of its own. Hand-written programs may have none."""
    wqes: NDArray[np.void]
    """Of `WQE_DTYPE`, exactly as the hardware reads them."""
    subgraphs: NDArray[np.void]
    """Of `SUBGRAPH_DTYPE`, sorted by rank and then packet. They tile `wqes` in order."""
    connections: NDArray[np.void]
    """Of `CONNECTION_DTYPE`."""
    buffers: tuple[Buffer, ...]
    regions: tuple[Region, ...]
    code_address: int
    """Where each rank's work packets and WQEs are loaded, clear of every buffer."""
    launch_counter: int | None = None
    """The address of the launch flag in which each rank keeps the number of its last launch.

    A program that has one claims that it can be launched again and again, each rank in its own
    time, with no host write in between but the inputs, the triggers and their signals.
    """
