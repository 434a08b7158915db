"""Pairs sends with receives, finds what each rank must wait for, and refuses a deadlock."""

from collections import defaultdict
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise, zip_longest

import numpy as np
from numpy.typing import NDArray

from hccl_compiler._printable import quoted
from hccl_compiler.errors import HcclError
from hccl_compiler.graph._nodes import Communication, Endpoint, Node
from hccl_compiler.program import DEPENDENCY_DTYPE, NONE

_Meeting = tuple[Node, int]
"""What ranks begin and end together: a node and its first rank, for each group that it has."""


def pair_endpoints(nodes: Sequence[Node]) -> dict[Endpoint, Endpoint]:
    """The receive of each send."""
    sends: defaultdict[tuple[int, int, int], list[Endpoint]] = defaultdict(list)
    receives: defaultdict[tuple[int, int, int], list[Endpoint]] = defaultdict(list)
    for node in nodes:
        if isinstance(node, Endpoint):
            (sends if node.reads else receives)[node.sender, node.receiver, node.tag].append(node)
    pairs: dict[Endpoint, Endpoint] = {}
    for sender, receiver, tag in {**sends, **receives}:
        its_sends, its_receives = sends[sender, receiver, tag], receives[sender, receiver, tag]
        for send, receive in zip_longest(its_sends, its_receives):
            if send is None or receive is None:
                lone = max(its_sends, its_receives, key=len)[min(len(its_sends), len(its_receives))]
                raise HcclError(
                    f"{quoted(lone.name)} has no partner: from rank {sender} to rank "
                    f"{receiver}, sends number {len(its_sends)} and receives {len(its_receives)}"
                )
            sent, room = _contents(send), _contents(receive)
            if sent != room:
                raise HcclError(
                    f"{quoted(send.name)} sends {sent}, but {quoted(receive.name)} expects {room}"
                )
            pairs[send] = receive
    return pairs


def _contents(node: Endpoint) -> str:
    [value], [rank] = (*node.reads, *node.writes), node.ranks
    return f"{value.lengths[rank]:,} x {value.dtype.name.lower()}"


def dependencies(nodes: Sequence[Node], streams: Sequence[str], ranks: int) -> NDArray[np.void]:
    """A node's packet has the node's number. It waits only for the last that it needs of each other
    stream, and not even for that if an earlier packet of its own stream has."""
    number = {node: index for index, node in enumerate(nodes)}
    awaited = np.full((len(streams), len(streams), ranks), NONE)
    parts = [np.zeros(0, DEPENDENCY_DTYPE)]
    for node in nodes:
        for earlier in sorted(node.after, key=number.__getitem__, reverse=True):
            if earlier.stream == node.stream:
                continue
            known = awaited[streams.index(node.stream), streams.index(earlier.stream)]
            shared = np.intersect1d(node.ranks, earlier.ranks, assume_unique=True)
            shared = shared[known[shared] < number[earlier]]
            known[shared] = number[earlier]
            rows = np.zeros(len(shared), DEPENDENCY_DTYPE)
            rows["rank"], rows["packet"], rows["after"] = shared, number[node], number[earlier]
            parts.append(rows)
    table = np.concatenate(parts)
    return table[np.lexsort((table["after"], table["packet"], table["rank"]))]


def refuse_deadlock(nodes: Sequence[Node], pairs: dict[Endpoint, Endpoint]) -> None:
    """Takes each collective, and each send with its receive, to need all its ranks at once.

    All ranks meet other nodes in the same order, so only a send and its receive can close a cycle.
    """
    if not pairs:
        return
    send_of = {receive: send for send, receive in pairs.items()}
    meetings: dict[Node, dict[int, _Meeting]] = {}
    last: dict[tuple[int, str], Node] = {}
    waits: defaultdict[_Meeting, dict[_Meeting, tuple[int, Node, Node]]] = defaultdict(dict)
    for node in nodes:
        meetings[node] = _meetings(node, send_of)
        for rank, meeting in meetings[node].items():
            for earlier in (last.get((rank, node.stream)), *node.after):
                if earlier and rank in meetings[earlier]:
                    waits[meeting].setdefault(meetings[earlier][rank], (rank, node, earlier))
            last[rank, node.stream] = node
    try:
        TopologicalSorter(waits).prepare()
    except CycleError as error:
        steps = [waits[later][earlier] for later, earlier in pairwise(reversed(error.args[1]))]
        lines = "".join(
            f"\n  on rank {rank}, {quoted(node.name)} in stream {quoted(node.stream)} waits for "
            f"{quoted(earlier.name)}"
            for rank, node, earlier in steps
        )
        raise HcclError(
            f"deadlock: a send ends only once its receive has started, and in this cycle none can"
            f"{lines}\nreorder them, or give the receives a stream of their own"
        ) from None


def _meetings(node: Node, send_of: dict[Endpoint, Endpoint]) -> dict[int, _Meeting]:
    if isinstance(node, Endpoint):
        return {node.ranks[0]: (send_of.get(node, node), node.sender)}
    if isinstance(node, Communication):
        return {rank: (node, each.group[0]) for each in node.collectives for rank in each.group}
    return {rank: (node, rank) for rank in node.ranks}
