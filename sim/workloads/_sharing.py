"""Shares resources among the flows that use them at the same time.

A place is a rank, or a switch of the fabric, and has a few resources. A flow that needs some share
of a resource to go at its full pace gets it, unless the resource is overbooked. Then those who need
little are served in full, and the others divide the rest by their weights. A flow goes at the pace
of its worst place, and what it cannot use elsewhere goes to others. This is max-min fairness.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

_SETTLED = 1e-4  # a change of pace that is not worth passing on
_MOST_ROUNDS = 32

_Use = tuple[int, float, float]
"""A flow, its share of a resource, and its weight."""


@dataclass(frozen=True, eq=False)
class Need:
    """What a flow asks of one place. Flows that ask the same should share the object."""

    of: Mapping[Hashable, tuple[float, float]]
    """By resource, the share that the flow uses at its full pace, and its weight."""


@dataclass(eq=False, slots=True)
class Flow:
    needs: dict[int, Need]
    """By place."""
    pace: float = 1
    """Its speed, where 1 is that at which it goes alone."""
    limits: dict[int, float] = field(default_factory=dict[int, float])
    """The pace that each place allows it, where that is below 1."""


class Sharing:
    def __init__(self) -> None:
        # The values are ordered sets, so that every run makes the same choices.
        self._users: defaultdict[int, dict[Flow, None]] = defaultdict(dict)
        self._unsettled: dict[int, None] = {}

    def add(self, flow: Flow) -> None:
        for place in flow.needs:
            users = self._users[place]
            if users:
                self._unsettled[place] = None
            users[flow] = None

    def remove(self, flow: Flow, places: Iterable[int]) -> None:
        for place in places:
            users = self._users[place]
            del users[flow], flow.needs[place]
            if users:
                self._unsettled[place] = None
            if flow.limits.pop(place, None):
                self._unsettled.update(dict.fromkeys(flow.needs))

    def settle(self) -> dict[Flow, float]:
        """Finds the new paces. Gives each flow whose pace has changed, with its old one."""
        before: dict[Flow, float] = {}
        for _ in range(_MOST_ROUNDS):
            if not self._unsettled:
                break
            places, self._unsettled = self._unsettled, {}
            for flow in {flow: None for place in places for flow in self._divide(place)}:
                pace = min(flow.limits.values(), default=1.0)
                if abs(pace - flow.pace) > _SETTLED * pace:
                    self._unsettled.update(dict.fromkeys(flow.needs))
                if pace != flow.pace:
                    before.setdefault(flow, flow.pace)
                    flow.pace = pace
        self._unsettled = {}
        return before

    def _divide(self, place: int) -> Iterable[Flow]:
        users = self._users[place]
        asks = tuple(
            # A flow that this place holds back would take more if it could.
            (flow.needs[place], 1.0 if flow.limits.get(place, 1.0) <= flow.pace else flow.pace)
            for flow in users
        )
        for flow, limit in zip(users, _limits(asks), strict=True):
            if limit < 1:
                flow.limits[place] = limit
            else:
                flow.limits.pop(place, None)
        return users


@lru_cache(maxsize=1 << 14)
def _limits(asks: tuple[tuple[Need, float], ...]) -> tuple[float, ...]:
    """The pace that a place allows each flow, given the paces to which others hold the rest."""
    users: defaultdict[Hashable, list[_Use]] = defaultdict(list)
    for flow, (need, _) in enumerate(asks):
        for resource, (share, weight) in need.of.items():
            if share:
                users[resource].append((flow, share, weight))
    crowded = [uses for uses in users.values() if sum(share for _, share, _ in uses) > 1]
    allowed: list[dict[int, float]] = [{} for _ in asks]
    """By flow and resource, where that is below 1."""
    for _ in range(_MOST_ROUNDS):
        before = [dict(each) for each in allowed]
        for resource, uses in enumerate(crowded):
            for flow, _, _ in uses:
                allowed[flow].pop(resource, None)
            paces = [min([asks[flow][1], *allowed[flow].values()]) for flow, _, _ in uses]
            level = _level(uses, paces)
            for flow, share, weight in uses:
                if (pace := round(level * weight / share, 9)) < 1:
                    allowed[flow][resource] = pace
        if allowed == before:
            break
    return tuple(min(each.values(), default=1.0) for each in allowed)


def _level(uses: list[_Use], paces: list[float]) -> float:
    """The most of a resource that a user gets for each unit of its weight."""
    wants = sorted(
        (share * pace / weight, weight)
        for (_, share, weight), pace in zip(uses, paces, strict=True)
    )
    left, weights = 1.0, sum(weight for _, weight in wants)
    for want, weight in wants[:-1]:
        if want * weights > left:
            break
        left, weights = left - want * weight, weights - weight
    return left / weights
