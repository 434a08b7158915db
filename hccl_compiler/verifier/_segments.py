"""Cuts memory wherever an access starts or stops, so that no check works byte by byte."""

from collections.abc import Iterator

import numpy as np

from hccl_compiler.verifier._accesses import BEFORE_ALL, Accesses, Role
from hccl_compiler.verifier._arrays import NONE, Array, expand, run_starts
from hccl_compiler.verifier._error import VerificationError

MAX_SEGMENTS = 1 << 28
"""Summed over all accesses."""
_BATCH = 1 << 21


class Segments:
    """Segment i is the places from cuts[i] to cuts[i + 1]."""

    def __init__(self, accesses: Accesses, more_cuts: Array, time: Array) -> None:
        self._accesses = accesses
        edges = np.sort(np.concatenate([accesses.start, accesses.stop, more_cuts]))
        self.cuts: Array = edges[run_starts(edges)]
        self.low: Array = np.searchsorted(self.cuts, accesses.start)
        self.high: Array = np.searchsorted(self.cuts, accesses.stop)
        begun = np.full(len(accesses.begin), NONE)
        timed = accesses.begin != BEFORE_ALL
        begun[timed] = time[accesses.begin[timed]]
        self.in_order: Array = np.argsort(begun, kind="stable")
        """The accesses in the order in which the run began them."""
        if (self.high - self.low).sum() > MAX_SEGMENTS:
            raise too_fragmented(MAX_SEGMENTS)

    def conflicts(self) -> Iterator[tuple[Array, Array]]:
        """Batches of pairs of accesses. If each pair is ordered, no two accesses race."""
        segments = len(self.cuts)
        low, high = self.low[self.in_order], self.high[self.in_order]
        depth = np.cumsum(
            np.bincount(low, minlength=segments) - np.bincount(high, minlength=segments)
        )
        starts = np.flatnonzero(run_starts(np.cumsum(depth) // _BATCH))
        for start, stop in zip(starts, np.append(starts, segments)[1:], strict=True):
            chosen = np.flatnonzero((low < stop) & (high > start))
            rows, segment = expand(np.maximum(low[chosen], start), np.minimum(high[chosen], stop))
            order = np.argsort(segment, kind="stable")
            yield self._neighbours(self.in_order[chosen[rows[order]]], segment[order])

    def _neighbours(self, access: Array, segment: Array) -> tuple[Array, Array]:
        """Pairs each access with the write before it, and each read with the write after it."""
        count = len(access)
        index, writes = np.arange(count), self._accesses.role[access] != Role.READ
        previous = np.maximum.accumulate(np.append(NONE, np.where(writes, index, NONE)))[:-1]
        following = np.minimum.accumulate(np.where(writes, index, count)[::-1])[::-1]
        segment = np.append(segment, NONE)  # which both NONE and `count` now index
        after_write = segment[previous] == segment[:-1]
        before_write = ~writes & (segment[following] == segment[:-1])
        return (
            access[np.concatenate([previous[after_write], index[before_write]])],
            access[np.concatenate([index[after_write], following[before_write]])],
        )


def too_fragmented(limit: int) -> VerificationError:
    return VerificationError(
        f"cannot prove: the program's accesses cut memory into more than {limit:,} pieces"
    )
