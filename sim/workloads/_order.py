"""The nodes of a workload as it is being built, and what `after` means among them."""

import unicodedata
from collections.abc import Iterable
from dataclasses import replace

from hccl_compiler._names import suggestion
from hccl_compiler._printable import quoted
from hccl_compiler.errors import HcclError
from sim.workloads._limits import MAX_PARTS, MAX_STEPS
from sim.workloads._mesh import Ranks
from sim.workloads._workload import Node, Receive, Send

After = Node | str | None | Iterable[Node | str | None]
"""Earlier nodes, or their names. None is passed over, which suits the first turn of a loop."""

_MOST_WARNINGS = 10
_MOST_COMPARED = 1000


class UnknownNameError(HcclError):
    def __init__(self, name: str, known: Iterable[str]) -> None:
        hint = suggestion(name, list(known)[-_MOST_COMPARED:])
        if not hint and ("," in name or ";" in name):
            hint = "; part several names by +"
        super().__init__(f"after names {quoted(name)}, but nothing earlier has that name{hint}")
        self.name = name


class UnmatchedReceiveError(HcclError):
    def __init__(self, place: int, message: str) -> None:
        super().__init__(message)
        self.place = place


class Order:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.warnings: list[str] = []
        self._places: dict[Node, int] = {}
        self._reached: list[frozenset[int]] = []
        """For each node, the ranks on which it ends."""
        self._sets: dict[Ranks, frozenset[int]] = {}
        self._named: dict[str, dict[object, int]] = {}
        """For each name, its last node in each stream and on each set of ranks. A stream runs in
        order, so whatever waits for those has waited for every node of the name."""
        self._sends: dict[str, list[int]] = {}
        self._parts = self._dependencies = 0
        self._streams: dict[str, str] = {}
        """The first spelling of each."""

    def add(self, node: Node, after: After, receivers: Ranks = ()) -> Node:
        """Gives the node as it is stored."""
        if (place := len(self.nodes)) == MAX_STEPS:
            raise HcclError(f"there are more than the limit of {MAX_STEPS:,} steps")
        for what, text in (("name", node.name), ("stream", node.stream)):
            if not isinstance(text, str) or not text:  # pyright: ignore[reportUnnecessaryIsInstance]
                raise HcclError(f"a {what} must be some text, not {quoted(text)}")
        ranks = self._set(node.ranks)
        if awaited := self._resolve(after, node.name, ranks):
            node = replace(node, after=awaited)
        self._parts += len(node.ranks) + len(receivers)
        self._dependencies += len(awaited)
        require_few_parts(self._parts)
        if self._dependencies > MAX_PARTS:
            raise HcclError(f"there are more than the limit of {MAX_PARTS:,} dependencies")
        self._note_stream(node.stream)
        self.nodes.append(node)
        self._places[node] = place
        self._reached.append(self._set(node.ranks + receivers) if receivers else ranks)
        self._named.setdefault(node.name, {})[node.stream, ranks, receivers] = place
        if isinstance(node, Send):
            self._sends.setdefault(node.name, []).append(place)
        return node

    def finished(self) -> tuple[Node, ...]:
        """The nodes, where each receive has the place of the send whose name it has."""
        return tuple(
            replace(node, send=self._send_of(place)) if isinstance(node, Receive) else node
            for place, node in enumerate(self.nodes)
        )

    def _note_stream(self, stream: str) -> None:
        first = self._streams.setdefault(unicodedata.normalize("NFKC", stream).casefold(), stream)
        if first != stream:
            self.warn(
                f"The streams {quoted(first)} and {quoted(stream)} are spelled differently, so "
                "they run side by side."
            )

    def warn(self, sentence: str) -> None:
        if len(self.warnings) < _MOST_WARNINGS and sentence not in self.warnings:
            self.warnings.append(sentence)

    def _send_of(self, place: int) -> int:
        receive = self.nodes[place]
        name, sends = quoted(receive.name), self._sends.get(receive.name, [])
        if len(sends) != 1:
            problem = f"a recv needs one send of its name, {name}, but there are {len(sends)}"
            raise UnmatchedReceiveError(place, problem)
        receivers = self._reached[sends[0]].difference(self.nodes[sends[0]].ranks)
        if strangers := set(receive.ranks) - receivers:
            problem = f"rank {min(strangers)} receives {name}, which is not sent to it"
            raise UnmatchedReceiveError(place, problem)
        return sends[0]

    def _resolve(self, after: After, name: str, ranks: frozenset[int]) -> tuple[int, ...]:
        awaited: set[int] = set()
        for item in (
            after if isinstance(after, Iterable) and not isinstance(after, str) else [after]
        ):
            for label, places in self._find(item):
                near = [place for place in places if not ranks.isdisjoint(self._reached[place])]
                awaited.update(near)
                if not near:
                    self.warn(
                        f"{quoted(name)} does not wait for {quoted(label)}, as they share no "
                        "rank. Join them by a send."
                    )
        return tuple(sorted(awaited))

    def _find(self, item: Node | str | None) -> list[tuple[str, Iterable[int]]]:
        if item is None:
            return []
        if not isinstance(item, str):
            if not isinstance(item, Node) or item not in self._places:  # pyright: ignore[reportUnnecessaryIsInstance]
                raise HcclError(f"after takes names or nodes of this workload, not {quoted(item)}")
            return [(item.name, [self._places[item]])]
        # pandas saves a name that is a number as "3.0", if its column has gaps.
        whole = [name for name in (item, item.removesuffix(".0")) if name in self._named]
        names = whole[:1] or [part.strip() for part in item.split("+")]
        if unknown := [name for name in names if name not in self._named]:
            if not all(names):
                raise HcclError(f"after is {quoted(item)}, which lacks a name beside a +")
            if split := [name for name in self._named if "+" in name and name in item]:
                raise HcclError(f"{quoted(split[0])} has a +, so after cannot list it with others")
            raise UnknownNameError(unknown[0], self._named)
        return [(name, self._named[name].values()) for name in names]

    def _set(self, ranks: Ranks) -> frozenset[int]:
        if (found := self._sets.get(ranks)) is None:
            found = self._sets[ranks] = frozenset(ranks)
        return found


def require_few_parts(parts: int) -> None:
    if parts > MAX_PARTS:
        raise HcclError(
            f"the ranks of all rows add up to more than the limit of {MAX_PARTS:,}; use fewer rows "
            "or ranks"
        )
