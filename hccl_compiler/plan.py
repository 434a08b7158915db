"""What an algorithm is written against. docs/algorithms.md is its manual."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from hccl_compiler.collective import REDUCING, Kind
from hccl_compiler.columns import Ints
from hccl_compiler.errors import HcclError

_SHARED = frozenset({Kind.ALL_REDUCE, Kind.ALL_GATHER, Kind.BROADCAST, Kind.BARRIER})


@dataclass(frozen=True)
class Step:
    """Transfers that happen side by side, one a row."""

    chunk: Ints
    source: Ints
    target: Ints
    reduces: bool


class Plan:
    """The chunks of a collective, and a record of how an algorithm moves them.

    Each member holds at most one value of each chunk: at first its input, and at the end its
    output. Each call of `copy` or `reduce` is a step, which reads what members held before it.
    Arguments broadcast as in NumPy, and their last axis is the chunk. A rank here is a position
    in the group. A transfer from a rank to itself is skipped.
    """

    def __init__(
        self,
        kind: Kind,
        rack: Ints,
        *,
        chunk: Ints,
        stripe: Ints,
        owner: Ints,
        destination: Ints,
        limit: int,
    ) -> None:
        self.kind = kind
        self.ranks = len(rack)
        self.rank: Ints = np.arange(self.ranks)[:, None]
        """Every rank, as a column, so that it pairs with every chunk."""
        self.rack = rack
        """The rack of each rank, counting only racks that the group is in."""
        self.owner = owner
        """For each chunk, the rank that has it at first; or, if it is reduced, the one that needs
        it. AllReduce has no such rank, so its chunks are dealt evenly among the ranks."""
        self.destination = destination
        """For each chunk that just one rank needs, that rank. Otherwise its owner."""
        self.stripe = stripe
        """A number for each chunk's stripe. A stripe is a share of the whole collective; several
        run side by side, and an algorithm may vary its routes among them to even out load."""
        self.chunk = chunk
        """Each chunk's number within its stripe."""
        self.reduces = kind in REDUCING or kind == Kind.BARRIER
        """Whether every rank contributes to each chunk."""
        self.shares = kind in _SHARED
        """Whether every rank needs each chunk."""
        self.steps: list[Step] = []
        self._limit = self._room = limit

    def copy(self, source: ArrayLike, target: ArrayLike, *, where: ArrayLike = True) -> None:
        """`target` takes the value that `source` holds."""
        self._record(source, target, where, reduces=False)

    def reduce(self, source: ArrayLike, target: ArrayLike, *, where: ArrayLike = True) -> None:
        """`target` combines its value with that of `source`.

        Values that meet in one step are combined in order of rank, by as few REDUCEs as will do.
        """
        if not self.reduces:
            raise HcclError(f"step {len(self.steps)} reduces, but {self.kind} does not")
        self._record(source, target, where, reduces=True)

    def _record(
        self, source: ArrayLike, target: ArrayLike, where: ArrayLike, *, reduces: bool
    ) -> None:
        step = len(self.steps)
        arrays = np.arange(len(self.chunk)), np.asarray(source), np.asarray(target)
        if any(array.dtype.kind not in "iu" for array in arrays):
            raise HcclError(f"step {step}: ranks must be whole numbers")
        try:
            *columns, moves = np.broadcast_arrays(*arrays, np.asarray(where, bool))
        except ValueError:
            raise HcclError(
                f"step {step}: shapes {arrays[1].shape}, {arrays[2].shape} and {np.shape(where)} "
                f"do not broadcast with a last axis of {len(self.chunk)} chunks"
            ) from None
        if moves.size <= 16 * self._limit:  # otherwise even a mask is too much to build
            moves = moves & (columns[1] != columns[2])
            self._room -= np.count_nonzero(moves)
        if self._room < 0 or moves.size > 16 * self._limit:
            raise HcclError(f"it needs more than {self._limit:,} transfers")
        chunk, sources, targets = (column[moves] for column in columns)
        for ranks in (sources, targets):
            for rank in (ranks.min(initial=0), ranks.max(initial=0)):
                if not 0 <= rank < self.ranks:
                    raise HcclError(f"step {step}: there is no rank {rank} among {self.ranks}")
        self.steps.append(
            Step(
                chunk.astype(np.int32), sources.astype(np.int32), targets.astype(np.int32), reduces
            )
        )


@dataclass(frozen=True)
class Algorithm:
    """A function that moves a plan's chunks. A bare function stands for one with the defaults."""

    name: str
    route: Callable[[Plan], None]
    kinds: frozenset[Kind] = frozenset(Kind)
    """The collectives that it can perform."""
    chunks: Callable[[Kind, Ints], int] | None = None
    """The chunks in a stripe of an AllReduce, Reduce or Broadcast, given the rack of each rank.
    By default, one for each rank in an AllReduce, and otherwise one."""
