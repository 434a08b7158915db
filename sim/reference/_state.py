"""What the reference engine tracks for packets, streams, subgraphs, WQEs, QPs and ranks."""

from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.program import Task
from rtl.spec.wqe import FLAG_BYTES, Flow, Opcode
from sim.errors import SimulationError
from sim.reference._decode import Fields
from sim.reference.memory import RankMemory

_SYNC, _RX_SYNC = int(Flow.SYNC), int(Flow.RX_SYNC)  # flag arithmetic on enums is slow


class ProgramFaultError(SimulationError):
    """The program would fault or hang on the device. The message names rank, engine and WQE."""


@dataclass(eq=False)
class Stream:
    rank: int
    name: str
    """For messages. It is empty if the program has only one stream."""
    packets: list["Packet"] = field(default_factory=list)
    ended: int = 0
    """Its semaphore: the packets that it has completed in this launch."""
    begun: bool = False
    """Whether the next packet is past its dependencies."""
    waiting: deque["Subgraph"] = field(default_factory=deque)
    unfinished: int = 0
    """Of that packet's subgraphs and its task."""

    @property
    def packet(self) -> "Packet | None":
        return self.packets[self.ended] if self.ended < len(self.packets) else None

    def __str__(self) -> str:
        return f"rank {self.rank}, {self.name}" if self.name else f"rank {self.rank}"


@dataclass(eq=False)
class Packet:
    number: int
    stream: Stream
    place: int
    """In its stream."""
    task: Task | None
    after: list["Packet"] = field(default_factory=list)
    subgraphs: list["Subgraph"] = field(default_factory=list)

    @property
    def awaited(self) -> "Packet | None":
        """The first of its dependencies that has not ended."""
        return next((other for other in self.after if other.stream.ended <= other.place), None)

    def __str__(self) -> str:
        return f"{self.stream}, packet {self.number}"


@dataclass(eq=False)
class Subgraph:
    stream: Stream
    number: int
    rank: int
    packet: int
    engine: int
    window: int
    count: int
    first: int
    wqes: list[Fields] = field(default_factory=list)
    issued: int = 0
    in_flight: dict[int, "Work"] = field(default_factory=dict)
    receives_in_flight: int = 0
    held_by: int = -1
    """The latest WAIT or fenced WQE."""
    awake: bool = False
    """Whether an attempt to issue is scheduled."""

    def may_issue(self) -> bool:
        wqe, in_flight = self.wqes[self.issued], self.in_flight
        return not (
            self.held_by in in_flight
            or self.issued - self.window in in_flight
            or self.issued - wqe.wqe_sync in in_flight
            or (wqe.flow & _SYNC and in_flight)
            or (wqe.flow & _RX_SYNC and self.receives_in_flight)
        )

    def __str__(self) -> str:
        return f"{self.stream}, engine {self.engine}, packet {self.packet}, subgraph {self.number}"


@dataclass(eq=False, slots=True)
class Work:
    """A WQE between issue and completion."""

    subgraph: Subgraph
    index: int
    wqe: Fields
    data: NDArray[np.uint8] | None = None
    """What it has read or computed, and not yet written."""
    landed: bool = False
    launch: int = 0

    def flag_word(self, flag: int) -> int:
        """The word of a launch flag that this launch uses."""
        return flag if self.launch % 2 else flag + FLAG_BYTES

    def __str__(self) -> str:
        name = next((f" ({op.name})" for op in Opcode if op == self.wqe.opcode), "")
        return f"{self.subgraph}, WQE {self.index}{name}"


@dataclass(eq=False)
class QueuePair:
    rank: int
    peer: "QueuePair" = field(init=False)
    sends: deque[Work] = field(default_factory=deque)
    receives: deque[Work] = field(default_factory=deque)
    sent: deque[Work] = field(default_factory=deque)
    """Landed, and yet to complete."""
    received: deque[Work] = field(default_factory=deque)
    awake: bool = False
    """Whether an attempt to deliver is scheduled."""


@dataclass(eq=False)
class Rank:
    number: int
    memory: RankMemory
    streams: list[Stream]
    launch: int | None = None
    """The number of the launch that is under way, if one is."""
    running: dict[int, Subgraph] = field(default_factory=dict)
    grid: deque[Packet] = field(default_factory=deque)
    """The packets whose tasks the grid has been given. It runs the first."""
    slots_used: Counter[int] = field(default_factory=Counter)
    credits_used: Counter[int] = field(default_factory=Counter)
    watchers: dict[int, list[Work]] = field(default_factory=dict)
    """WAITs whose comparison has failed, by address."""
