"""Gives the streams of a workload places among those of a chip."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_

from hccl_compiler._printable import quoted
from hccl_compiler.errors import HcclError
from hccl_compiler.system import System
from sim.workloads._limits import MAX_TALKING_STREAMS
from sim.workloads._workload import Compute, Node

_MOST_NAMED = 10


def number_streams(nodes: Sequence[Node]) -> dict[str, int]:
    """Streams that have no rank in common may get the same number."""
    taken: defaultdict[int, int] = defaultdict(int)  # by rank, a bit for each number
    numbers: dict[str, int] = {}
    for stream, ranks in _ranks_by_stream(nodes).items():
        busy = reduce(or_, (taken[rank] for rank in ranks), 0)
        numbers[stream] = (~busy & busy + 1).bit_length() - 1  # the lowest that is free
        for rank in ranks:
            taken[rank] |= 1 << numbers[stream]
    return numbers


def tasks_may_overlap(nodes: Sequence[Node]) -> bool:
    """Whether some rank has tasks in several streams, and not all of them wait for the grid."""
    tasks = [node for node in nodes if isinstance(node, Compute)]
    used = Counter(rank for ranks in _ranks_by_stream(tasks).values() for rank in ranks)
    return any(used[rank] > 1 for task in tasks if task.unit != "grid" for rank in task.ranks)


def talking_streams(nodes: Sequence[Node]) -> int:
    """How many of a chip's streams communicate, and so divide its engines' slots and credits."""
    numbers = number_streams(nodes)
    return len({numbers[node.stream] for node in nodes if not isinstance(node, Compute)})


def require_few_streams(nodes: Sequence[Node]) -> None:
    """The work of sharing a rank's links grows with the square of the collectives that use them."""
    streams = _ranks_by_stream(node for node in nodes if not isinstance(node, Compute))
    for rank, used in _most_used(streams):
        if used > MAX_TALKING_STREAMS:
            raise HcclError(
                f"rank {rank} has {used:,} streams of communication, and the limit is "
                f"{MAX_TALKING_STREAMS}; put some rows on the same stream"
            )


def excess_streams(nodes: Sequence[Node], system: System) -> str | None:
    """Says so if some rank has more streams of communication than its chip can run."""
    streams = _ranks_by_stream(node for node in nodes if not isinstance(node, Compute))
    for rank, used in _most_used(streams):
        if used > system.chip.streams:
            names = [quoted(name) for name, ranks in streams.items() if rank in ranks]
            listed = ", ".join(names[:_MOST_NAMED]) + ", ..." * (used > _MOST_NAMED)
            return (
                f"rank {rank} has {used} streams of communication ({listed}), but a chip of "
                f"{system.name} has chip.streams = {system.chip.streams}"
            )
    return None


def _most_used(streams: dict[str, set[int]]) -> list[tuple[int, int]]:
    """The rank that has the most streams, and their number; or nothing if there are none."""
    return Counter(rank for ranks in streams.values() for rank in ranks).most_common(1)


def _ranks_by_stream(nodes: Iterable[Node]) -> dict[str, set[int]]:
    found: defaultdict[str, set[int]] = defaultdict(set)
    for node in nodes:
        found[node.stream].update(node.ranks)
    return found
