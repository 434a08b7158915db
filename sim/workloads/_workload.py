"""What every kind of workload file is read into."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from hccl_compiler.collective import Collective
from rtl.spec.wqe import DType

MAIN = "main"
"""The stream of a node that names none."""


@dataclass(frozen=True, kw_only=True)
class Step:
    name: str
    collective: Collective
    repeat: int = 1
    algorithm: str = "auto"
    chunk_bytes: int | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Node:
    """Work on some ranks. A rank runs the nodes of one stream in the order of `Workload.nodes`."""

    name: str
    ranks: tuple[int, ...]
    """Those on which it takes a place in its stream."""
    stream: str = MAIN
    after: tuple[int, ...] = ()
    """Indices of earlier nodes. Each must have ended on a rank before this starts there, if that
    rank has a part in it."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Compute(Node):
    time_us: float | None = None
    """If None, the system's roofline times `flops` of `dtype`, and `memory_bytes`."""
    flops: float = 0
    memory_bytes: float = 0
    dtype: DType = DType.BF16
    repeat: int = 1
    unit: Literal["grid", "recorded", "host"] = "grid"
    """The grid runs one task at a time. Recorded kernels of different streams overlap, as they did.
    Time on the host is not compute, so nothing scales or jitters it."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Communication(Node):
    """A collective on each of some groups at once. `step.collective` is the first of them."""

    step: Step
    collectives: tuple[Collective, ...]
    recorded_us: float | None = None
    """In a trace, the time from the arrival of its last member to its end."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Send(Communication):
    """Each collective is an AllToAllv of the group (sender, receiver), with one block not empty.

    `ranks` are the senders. It takes no place in a receiver's stream, and ends there on arrival.
    It needs nothing of a receiver, unless a `Receive` names it.
    """


@dataclass(frozen=True, kw_only=True, eq=False)
class Receive(Node):
    """A receive that a trace recorded. The data moves once both ends have started."""

    send: int
    """The index of its `Send`, which may come later."""


@dataclass(frozen=True, kw_only=True)
class Skipped:
    """Records of a trace that are not replayed."""

    name: str
    count: int
    reason: str


@dataclass(frozen=True, kw_only=True)
class Workload:
    name: str
    steps: tuple[Step, ...]
    skipped: tuple[Skipped, ...] = ()
    notes: tuple[str, ...] = ()
    """What had to be assumed."""
    built_in: bool = False
    warnings: tuple[str, ...] = ()
    """A sentence for each thing that the reader dropped or guessed."""
    min_ranks: int = 0
    """The job has this many ranks even if the last of them are in no step's group."""
    nodes: tuple[Node, ...] = ()
    """The graph. `steps` then has the step of each `Communication`, in order. With no nodes, each
    step is timed alone, and starts once all its members are free."""

    @cached_property
    def ranks(self) -> int:
        highest = max((max(step.collective.group) for step in self.steps), default=-1)
        for node in self.nodes:
            groups = node.collectives if isinstance(node, Communication) else ()
            highest = max(highest, *node.ranks, *(max(each.group) for each in groups))
        return max(highest + 1, self.min_ranks)


def sentence(note: str) -> str:
    """A note, as it is spelled when it is a warning too."""
    return f"{note[:1].upper()}{note[1:]}."
