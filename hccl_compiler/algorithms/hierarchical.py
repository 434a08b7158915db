"""Algorithms in which a chunk enters and leaves each rack at most once."""

import numpy as np

from hccl_compiler.algorithms import trees
from hccl_compiler.algorithms._strides import scattering_stride
from hccl_compiler.collective import Kind
from hccl_compiler.columns import Ints, positions, stable_order
from hccl_compiler.plan import Algorithm, Plan

_MOST_DIRECT_RACKS = 8  # beyond this, a deeper tree needs far fewer QPs and WQEs


class _Racks:
    def __init__(self, rack: Ints) -> None:
        self._by_rack = stable_order(rack)
        self._size = np.bincount(rack)
        self._first = np.cumsum(self._size) - self._size
        self.count = len(self._size)
        self.largest = int(self._size.max())
        self.position = positions(self._by_rack)
        """Each rank's place when ranks are listed rack by rack."""

    def rank_at(self, rack: Ints, slot: Ints) -> Ints:
        """Slots wrap, so a small rack's ranks each stand in for several."""
        return self._by_rack[self._first[rack] + slot % self._size[rack]]


def _hierarchical(plan: Plan) -> None:
    racks = _Racks(plan.rack)
    if plan.reduces or plan.shares:
        _through_delegates(plan, racks)
    else:
        _through_one_relay(plan, racks)


def _through_delegates(plan: Plan, racks: _Racks) -> None:
    """Within racks by direct exchange, and between the delegates by a tree."""
    home, delegates = _delegates(plan, racks)
    chunks = np.arange(len(home))
    mine = delegates[plan.rack]
    # A root's rack has every chunk's home, so on many racks it must have few children.
    has_one_home = plan.kind in (Kind.BROADCAST, Kind.REDUCE)
    is_narrow = has_one_home and racks.count > _MOST_DIRECT_RACKS
    tree = trees.binomial(racks.count, radix=2 if is_narrow else _MOST_DIRECT_RACKS)

    def delegate(position: Ints) -> Ints:
        return delegates[(home + position) % racks.count, chunks]

    if plan.kind == Kind.BROADCAST:
        plan.copy(plan.owner, delegates[home, chunks])
    if plan.reduces:
        plan.reduce(plan.rank, mine)
        for child, parent in tree:
            plan.reduce(delegate(child), delegate(parent))
    if plan.shares:
        for child, parent in reversed(tree):
            plan.copy(delegate(parent), delegate(child))
        plan.copy(mine, plan.rank, where=plan.reduces | (plan.rank != plan.owner))
    if plan.kind == Kind.REDUCE:
        plan.copy(delegates[home, chunks], plan.owner)


def _delegates(plan: Plan, racks: _Racks) -> tuple[Ints, Ints]:
    """Each chunk's home rack, and its delegate in each rack.

    Slots run on from stripe to stripe, which evens out the load when racks differ in size.
    """
    every_rack = np.arange(racks.count)[:, None]
    home = plan.rack[plan.owner]
    if plan.kind in (Kind.ALL_GATHER, Kind.REDUCE_SCATTER):
        slot = racks.position[plan.owner] + plan.stripe * plan.ranks
        return home, np.where(every_rack == home, plan.owner, racks.rank_at(every_rack, slot))
    if plan.kind == Kind.ALL_REDUCE:
        # The racks just after a home do the most for its chunk, so homes lie far apart.
        spacing = max(1, racks.count // racks.largest)
        home = (plan.chunk * spacing + plan.stripe * scattering_stride(racks.count)) % racks.count
    return home, racks.rank_at(every_rack, plan.chunk + plan.stripe * racks.largest)


def _through_one_relay(plan: Plan, racks: _Racks) -> None:
    """A rank's chunks for another rack cross together, to one relay, which deals them out."""
    source, target = plan.owner, plan.destination
    near, far = (target, source) if plan.kind == Kind.SCATTER else (source, target)
    slot = racks.position[near] + plan.stripe * plan.ranks
    relay = np.where(plan.rack[near] == plan.rack[far], target, racks.rank_at(plan.rack[far], slot))
    plan.copy(source, relay)
    plan.copy(relay, target)


def _spread(plan: Plan) -> None:
    """Crosses between relays that change from chunk to chunk, so that a rank with much to send
    or receive borrows the scale-out NICs of its whole rack."""
    racks, source, target = _Racks(plan.rack), plan.owner, plan.destination
    slot = racks.position[source] + racks.position[target] + plan.stripe
    stays = plan.rack[source] == plan.rack[target]
    near, far = (
        np.where(stays, target, racks.rank_at(plan.rack[x], slot)) for x in (source, target)
    )
    plan.copy(source, near)
    plan.copy(near, far)
    plan.copy(far, target)


SPREAD = Algorithm(
    "spread",
    _spread,
    frozenset({Kind.ALL_TO_ALL, Kind.ALL_TO_ALL_V, Kind.GATHER, Kind.SCATTER, Kind.SEND_RECV}),
)
HIERARCHICAL = Algorithm(
    "hierarchical", _hierarchical, chunks=lambda kind, rack: int(np.bincount(rack).max())
)
