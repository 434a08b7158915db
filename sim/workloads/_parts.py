"""Unfolds a graph into parts, one for each node on each rank, and finds what each waits for."""

from itertools import chain

import numpy as np
from numpy.typing import NDArray

from hccl_compiler._printable import quoted
from hccl_compiler.collective import Collective
from hccl_compiler.errors import HcclError
from sim.workloads._limits import MAX_PARTS
from sim.workloads._schedule import SPAN_DTYPE
from sim.workloads._workload import Communication, Compute, Node, Receive, Send, Workload

NONE = -1

Ints = NDArray[np.int64]


class Parts:
    """Parts are numbered in order of node and then rank, as the rows of a schedule's spans are.

    A meeting is one collective of one node. Its guests are the parts that attend it.
    """

    def __init__(self, workload: Workload) -> None:
        self.nodes, self.ranks = workload.nodes, workload.ranks
        if (count := sum(map(_count_parts, self.nodes))) > MAX_PARTS:
            raise HcclError(
                f"the rows of this workload are on {count:,} ranks added together, and the limit "
                f"is {MAX_PARTS:,}; use fewer rows or ranks"
            )
        self.collectives: list[Collective] = []
        """That of each meeting."""
        self.first_meeting: list[int] = []
        """Of each node, and then the number of meetings."""
        for node in self.nodes:
            self.first_meeting.append(len(self.collectives))
            self.collectives += node.collectives if isinstance(node, Communication) else ()
        self.first_meeting.append(len(self.collectives))
        self.node_of_meeting = np.repeat(np.arange(len(self.nodes)), np.diff(self.first_meeting))

        node, rank, meeting, member = self._unfold()
        order = np.lexsort((rank, node))
        self.node, self.rank = node[order], rank[order]
        self.meeting, self.member = meeting[order], member[order]
        """NONE for compute. A member is a position in the group."""
        self.first = np.searchsorted(self.node, np.arange(len(self.nodes) + 1))
        """The first part of each node, and then the number of parts."""
        is_send = np.array([isinstance(each, Send) for each in self.nodes], bool)
        self.is_arrival: NDArray[np.bool_] = is_send[self.node] & (self.member == 1)
        """A send's part on its receiver, which is in no stream and waits for nothing."""
        self.earlier, self.later = self._edges()
        """Each part in `later`, which is sorted, waits for the part beside it in `earlier`."""
        self._guests = np.argsort(self.meeting, kind="stable")
        meetings = np.arange(len(self.collectives) + 1)
        self._first_guest = np.searchsorted(self.meeting[self._guests], meetings)

    def __len__(self) -> int:
        return len(self.node)

    def of_node(self, node: int) -> range:
        return range(int(self.first[node]), int(self.first[node + 1]))

    def guests(self, meeting: int) -> Ints:
        """The parts that attend it."""
        return self._guests[self._first_guest[meeting] : self._first_guest[meeting + 1]]

    def awaited_by(self, part: int) -> Ints:
        return self.earlier[slice(*np.searchsorted(self.later, [part, part + 1]))]

    def are(self, *units: str) -> NDArray[np.bool_]:
        """Whether each part is compute on one of these units."""
        found = [isinstance(each, Compute) and each.unit in units for each in self.nodes]
        return np.array(found, bool)[self.node]

    def empty_spans(self) -> NDArray[np.void]:
        spans = np.zeros(len(self), SPAN_DTYPE)
        spans["node"], spans["rank"] = self.node, self.rank
        return spans

    def _unfold(self) -> tuple[Ints, Ints, Ints, Ints]:
        """The node, rank, meeting and member of each part."""
        runs: list[tuple[int, int, int]] = []  # a node, a meeting and the first member
        ranks: list[tuple[int, ...]] = []
        for index, node in enumerate(self.nodes):
            if isinstance(node, Communication):
                for meeting, each in enumerate(node.collectives, self.first_meeting[index]):
                    runs.append((index, meeting, 0))
                    ranks.append(each.group)
            elif isinstance(node, Receive):
                for rank, meeting in self._received(node):
                    runs.append((index, meeting, 1))
                    ranks.append((rank,))
            else:
                runs.append((index, NONE, NONE))
                ranks.append(node.ranks)
        sizes = np.array(list(map(len, ranks)), np.int64)
        node, meeting, member = np.repeat(np.array(runs, np.int64).reshape(-1, 3), sizes, axis=0).T
        member = np.where(meeting == NONE, NONE, member + counted(sizes))
        return node, np.fromiter(chain.from_iterable(ranks), np.int64), meeting, member

    def _received(self, node: Receive) -> list[tuple[int, int]]:
        """Each of its ranks, with the meeting that it attends."""
        send = self.nodes[node.send] if 0 <= node.send < len(self.nodes) else None
        pairs = send.collectives if isinstance(send, Send) else ()
        to = {each.group[1]: index for index, each in enumerate(pairs)}
        for rank in set(node.ranks) - to.keys():
            raise HcclError(f"nothing is sent to the receive {quoted(node.name)} on rank {rank}")
        return [(rank, self.first_meeting[node.send] + to[rank]) for rank in node.ranks]

    def _edges(self) -> tuple[Ints, Ints]:
        earlier, later = map(np.concatenate, zip(self._in_streams(), self._after(), strict=True))
        order = np.argsort(later, kind="stable")
        return earlier[order], later[order]

    def _in_streams(self) -> tuple[Ints, Ints]:
        numbers: dict[str, int] = {}
        stream = np.array([numbers.setdefault(each.stream, len(numbers)) for each in self.nodes])
        queued = np.flatnonzero(~self.is_arrival)
        queue = stream[self.node[queued]] * self.ranks + self.rank[queued]
        order = np.argsort(queue, kind="stable")
        follows = np.diff(queue[order]) == 0
        return queued[order][:-1][follows], queued[order][1:][follows]

    def _after(self) -> tuple[Ints, Ints]:
        named = [(index, each) for index, node in enumerate(self.nodes) for each in node.after]
        node, other = np.array(named, np.int64).reshape(-1, 2).T
        for bad in node[(other < 0) | (other >= node)][:1]:
            raise HcclError(f"{quoted(self.nodes[bad].name)} can come only after earlier nodes")
        sizes = np.diff(self.first)[node]
        if sizes.sum() > MAX_PARTS:
            raise HcclError(
                f"this workload has {sizes.sum():,} dependencies over all its ranks, and the limit "
                f"is {MAX_PARTS:,}"
            )
        later = np.repeat(self.first[node], sizes) + counted(sizes)
        keys = self.node * self.ranks + self.rank
        wanted = np.repeat(other, sizes) * self.ranks + self.rank[later]
        first = np.searchsorted(keys, wanted)
        found = (np.searchsorted(keys, wanted, side="right") - first) * ~self.is_arrival[later]
        return np.repeat(first, found) + counted(found), np.repeat(later, found)


def counted(sizes: Ints) -> Ints:
    """0 to n - 1 for each n in `sizes`, end to end."""
    return np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)


def _count_parts(node: Node) -> int:
    if isinstance(node, Communication):
        return sum(each.members for each in node.collectives)
    return len(node.ranks)
