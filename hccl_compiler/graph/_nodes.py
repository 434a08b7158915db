"""What a graph is made of."""

from dataclasses import dataclass, field

from hccl_compiler.allocator import Tier
from hccl_compiler.collective import Collective
from hccl_compiler.grid import Kernel
from hccl_compiler.plan import Algorithm
from hccl_compiler.program import TaskFunction
from rtl.spec.wqe import DType


@dataclass(kw_only=True, eq=False)
class Value:
    """A tensor of a graph: a flat array on each of some ranks."""

    name: str
    dtype: DType
    lengths: dict[int, int] = field(repr=False)
    """Its elements, by rank."""
    memory: Tier | None = None
    is_input: bool = False
    counts: "Value | None" = field(default=None, repr=False)
    """Of a dynamic AllToAllv's output: how much of each slot is filled."""
    writer: "Node | None" = field(default=None, repr=False)

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(self.lengths)


@dataclass(kw_only=True, eq=False)
class Node:
    """One step of a graph. It becomes one work packet on each of its ranks."""

    name: str
    stream: str
    ranks: tuple[int, ...] = field(repr=False)
    reads: tuple[Value, ...] = field(default=(), repr=False)
    writes: tuple[Value, ...] = field(default=(), repr=False)
    after: tuple["Node", ...] = field(default=(), repr=False)
    """What must have ended on a rank before it starts there, the writers of `reads` included."""


@dataclass(kw_only=True, eq=False, repr=False)
class Compute(Node):
    cycles: tuple[int, ...]
    """For each of its ranks."""
    kernel: Kernel | None
    steps: int
    function: TaskFunction | None


@dataclass(kw_only=True, eq=False, repr=False)
class Communication(Node):
    """It reads an input and writes an output, each followed by its counts if it is dynamic."""

    collectives: tuple[Collective, ...]
    """One for each of its groups."""
    algorithm: Algorithm | None = None
    chunk_bytes: int | None = None


@dataclass(kw_only=True, eq=False, repr=False)
class Endpoint(Node):
    """A send, which reads one value, or a receive, which writes one."""

    sender: int
    receiver: int
    tag: int = 0
    """A receive takes only a send that has the same."""


@dataclass(kw_only=True, eq=False, repr=False)
class Put(Node):
    """A send that needs no receive. The value that it writes lies on its receiver."""

    receiver: int
    chunk_bytes: int | None


@dataclass(kw_only=True, eq=False, repr=False)
class Arrival(Node):
    """It ends once the data of a put is there."""

    put: Put
