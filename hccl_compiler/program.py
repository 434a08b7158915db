"""A compiled program: encoded WQEs for every rank, and all that a host needs to run them."""

import builtins
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.collective import Collective
from hccl_compiler.grid import Kernel
from hccl_compiler.system import System
from rtl.spec.wqe import DType

GUARD_BYTES = 64
"""The compiler leaves at least this much unused on each side of every buffer."""

MAX_WQES = 48 << 20
"""The most WQEs in a program, over all ranks: 3 GiB of them."""

MAX_TASK_CYCLES = 1 << 40
MAX_TASK_STEPS = 1 << 30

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

NONE = -1
"""In place of an index."""

PACKET_DTYPE = np.dtype(
    [("rank", "<u4"), ("packet", "<u4"), ("stream", "<u4"), ("task", "<i4"), ("operation", "<i4")]
)
"""A work packet of one rank, with the indices of its task and of the operation that it is part of.

A rank numbers its packets across all its streams, and a stream runs its own in rising order.
"""

DEPENDENCY_DTYPE = np.dtype([("rank", "<u4"), ("packet", "<u4"), ("after", "<u4")])
"""A packet starts only once the packet `after`, of another stream of its rank, has ended."""

TaskFunction = Callable[..., Any]
"""Takes the rank and a flat array for each tensor that a task reads. Returns an array for each
tensor that it writes, in a tuple if there are several. It may be called more than once, so its
result must depend on its arguments alone."""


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
class Tensor:
    """A flat array on each of some ranks, at one address. It gets its value once in a launch."""

    name: str
    dtype: DType
    address: int
    ranks: tuple[int, ...]
    lengths: tuple[int, ...]
    """The elements on each of those ranks."""
    is_input: bool = False
    """Whether the host stores it before the launch. Otherwise a task or an operation writes it."""
    counts: int | None = None
    """The index of a tensor of int32. If given, this one has an equal slot for each of that one's
    elements, which says how much of the slot is filled. The rest is undefined in memory, and tasks
    and results see zeros there."""
    most: int | None = None
    """Of an input that holds counts: seeded data lies between 0 and this."""


@dataclass(frozen=True, kw_only=True)
class Task:
    """Work for the compute grid, which runs one task at a time, in the order of their arrival."""

    name: str
    reads: tuple[int, ...] = ()
    """Indices into `Program.tensors`."""
    writes: tuple[int, ...] = ()
    cycles: int = 0
    """What it takes, exactly, if it has no kernel."""
    kernel: Kernel | None = None
    """A load on memory. The task ends once each processing element has made `steps` steps."""
    steps: int = 1
    function: str | None = None
    """A key of `Program.functions`, which is applied at its end. With none, it writes zeros."""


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
    name: str | None = None
    """What a graph calls it."""
    counts: int | None = None
    """In a dynamic AllToAllv, the address of the int32 elements that it sends to each member."""
    received: int | None = None
    """And the address at which it stores how many came from each."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Program:
    system: System
    ranks: int
    operations: tuple[Operation, ...]
    """Unless the program has tensors, they are in stream order, and each has buffers of its own.
    Hand-written programs may have none."""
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
    packets: NDArray[np.void] = field(default_factory=lambda: np.zeros(0, PACKET_DTYPE))
    """Of `PACKET_DTYPE`, sorted by rank and packet. Without any, there is one stream."""
    dependencies: NDArray[np.void] = field(default_factory=lambda: np.zeros(0, DEPENDENCY_DTYPE))
    """Of `DEPENDENCY_DTYPE`, sorted."""
    streams: tuple[str, ...] = ()
    """Their names, if they have any."""
    tasks: tuple[Task, ...] = ()
    tensors: tuple[Tensor, ...] = ()
    """If there are any, every operation's data lies in them, and they replace the operations in a
    run's data: its inputs are the tensors that are inputs, and its outputs are all the tensors."""
    functions: Mapping[str, TaskFunction] = field(default_factory=dict[str, TaskFunction])
    """What the tasks compute. A file holds only their names."""
