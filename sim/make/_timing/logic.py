"""A block's logic as an and-inverter graph, between the points where paths start and end.

A literal is twice the number of a node, plus one if it is inverted. Node 0 is the constant zero.
"""

from dataclasses import dataclass, field
from enum import Enum

FALSE, TRUE = 0, 1


class Kind(Enum):
    REGISTER = "register"
    RAM = "RAM"
    PORT = "port"


@dataclass(frozen=True)
class Start:
    kind: Kind
    name: str
    node: int
    """That of a register is its inverted output, which is the only one that the cell has."""
    handover_ps: int = 0


@dataclass(frozen=True)
class End:
    kind: Kind
    name: str
    literal: int
    handover_ps: int = 0
    start: int = 0
    """The node of a register's output."""


@dataclass
class Logic:
    nodes: list[tuple[int, ...]] = field(default_factory=lambda: [()])
    """The literals that each node ANDs: two for a gate, one for a cut, and none for a start."""
    starts: list[Start] = field(default_factory=lambda: [Start(Kind.PORT, "a constant", 0)])
    """The constant is timed as an input, so that no end goes untimed for being constant."""
    ends: list[End] = field(default_factory=list[End])
    names: dict[int, str] = field(default_factory=dict[int, str])
    """Of the nodes that are signals in the RTL, or their inverses."""
    ram_bits: int = 0
    _known: dict[tuple[int, ...], int] = field(default_factory=dict[tuple[int, ...], int])

    def start(self, kind: Kind, name: str, handover_ps: int = 0) -> int:
        self.starts.append(Start(kind, name, len(self.nodes), handover_ps))
        self.nodes.append(())
        return 2 * self.starts[-1].node

    def cut(self, literal: int) -> int:
        """The same value, behind a node that the mapper cannot see through.

        It is for a select that steers a whole word. The mapper knows nothing of loads, and would
        save a gate's delay by copying the select's last gate into each bit.
        """
        if len(self.nodes[literal >> 1]) < 2:
            return literal
        return self._node((literal & ~1,)) | literal & 1

    def both(self, a: int, b: int) -> int:
        if a < b:
            a, b = b, a
        if b == FALSE or a == b ^ 1:
            return FALSE
        return a if b in (TRUE, a) else self._node((a, b))

    def either(self, a: int, b: int) -> int:
        return self.both(a ^ 1, b ^ 1) ^ 1

    def any_of(self, literals: list[int]) -> int:
        if len(literals) == 1:
            return literals[0]
        half = len(literals) // 2
        return self.either(self.any_of(literals[:half]), self.any_of(literals[half:]))

    def choose(self, select: int, high: int, low: int) -> int:
        if high == low:
            return low
        if high == TRUE:
            return self.either(select, low)
        if low == TRUE:
            return self.either(select ^ 1, high)
        return self.either(self.both(select, high), self.both(select ^ 1, low))

    def _node(self, inputs: tuple[int, ...]) -> int:
        literal = self._known.setdefault(inputs, 2 * len(self.nodes))
        if literal == 2 * len(self.nodes):
            self.nodes.append(inputs)
        return literal
