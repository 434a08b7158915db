"""What the reference engine tracks for subgraphs, WQEs, QPs and ranks."""

from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from rtl.spec.wqe import FLAG_BYTES, Flow, Opcode
from sim.reference._decode import Fields
from sim.reference.memory import RankMemory

_SYNC, _RX_SYNC = int(Flow.SYNC), int(Flow.RX_SYNC)  # flag arithmetic on enums is slow


@dataclass(eq=False)
class Subgraph:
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
        return (
            f"rank {self.rank}, engine {self.engine}, packet {self.packet}, subgraph {self.number}"
        )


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
    subgraphs: list[Subgraph] = field(default_factory=list)
    launch: int | None = None
    """The number of the launch that is under way, if one is."""
    waiting: deque[Subgraph] = field(default_factory=deque)
    running: dict[int, Subgraph] = field(default_factory=dict)
    packet: int = 0
    slots_used: Counter[int] = field(default_factory=Counter)
    credits_used: Counter[int] = field(default_factory=Counter)
    watchers: dict[int, list[Work]] = field(default_factory=dict)
    """WAITs whose comparison has failed, by address."""
