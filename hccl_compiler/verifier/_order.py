"""Answers whether one event happens before another in every run.

The search walks chains, not events: from a point on one chain, a link gives the earliest point on
another that surely comes later. Programs are regular, so the route that answered one question
about two chains nearly always answers the next.
"""

from typing import NamedTuple

import numpy as np

from hccl_compiler.verifier._arrays import (
    NONE,
    Array,
    Int,
    kernel,
    least_from_here,
    lower_bound,
    run_starts,
)
from hccl_compiler.verifier._events import Edges, Events

_NEVER = np.iinfo(np.int64).max


class _Links(NamedTuple):
    """A link is all the edges from one chain to another.

    The links of a chain are sorted by their first departure. A stream's chain has a link for every
    subgraph, so in a long stream a search must look only at those that are near in time.
    """

    first_link: Array  # by chain
    origin: Array  # by link: the chain that it leaves
    destination: Array
    first_edge: Array
    end_edge: Array
    latest_departure: Array  # of this link and the earlier ones of its chain
    departure: Array  # by edge, rising within a link
    arrival: Array  # the earliest that this edge or a later one of the link leads to


class _Search(NamedTuple):
    """All by chain."""

    earliest: Array
    via: Array
    queued: Array
    queue: Array
    touched: Array


class Order:
    def __init__(self, events: Events, edges: Edges, time: Array) -> None:
        self._events, self._time = events, time
        chain, chains = events.chain, len(events.chain_starts) - 1
        before, after = edges
        order = np.lexsort((before, chain[before] * chains + chain[after]))
        before, after = before[order], after[order]
        starts = run_starts(chain[before], chain[after])
        bounds = np.append(np.flatnonzero(starts), len(before))
        by_departure = np.argsort(before[starts], kind="stable")  # events are numbered by chain
        first_edge, end_edge = bounds[:-1][by_departure], bounds[1:][by_departure]
        origin = chain[before[first_edge]]
        self._links = _Links(
            first_link=np.searchsorted(origin, np.arange(chains + 1)),
            origin=origin,
            destination=chain[after[first_edge]],
            first_edge=first_edge,
            end_edge=end_edge,
            latest_departure=np.maximum.accumulate(before[end_edge - 1]),
            departure=before,
            arrival=least_from_here(after, starts),
        )
        self._search = _Search(
            np.full(chains, _NEVER), *(np.zeros(chains, np.int64) for _ in range(4))
        )

    def unordered(self, before: Array, after: Array, *, most: int = 1) -> Array:
        """The indices of up to `most` pairs whose first event may come after their second."""
        chain = self._events.chain
        sure = (chain[before] == chain[after]) & (before <= after)
        sure |= self._in_earlier_packet(before, after)
        doubts = np.flatnonzero(~sure)
        before, after = before[doubts], after[doubts]
        order = np.lexsort((-before, chain[before] * len(self._search.via) + chain[after]))
        failed = np.zeros(len(order), np.bool_)
        _answer(
            self._links, self._search, chain, self._time, before[order], after[order], most, failed
        )
        return doubts[order[failed]]

    def reaches(self, before: int, after: Array) -> Array:
        """Which of many events surely come after one."""
        chain, search = self._events.chain, self._search
        last = after[self._time[after].argmax()]
        touched = _explore(self._links, search, self._time, chain[before], before, NONE, last)
        reached = search.earliest[chain[after]] <= after
        search.earliest[search.touched[:touched]] = _NEVER
        return reached

    def _in_earlier_packet(self, before: Array, after: Array) -> Array:
        chain, packet_start = self._events.chain, self._events.packet_start_of_subgraph
        if not len(packet_start):
            return np.zeros(len(before), np.bool_)

        def on_rank_chain(event: Array, shift: int) -> Array:
            local = chain[event] < len(packet_start)
            return np.where(local, packet_start[np.where(local, chain[event], 0)] + shift, event)

        over, begun = on_rank_chain(before, 1), on_rank_chain(after, 0)
        return (chain[over] == chain[begun]) & (over <= begun)


@kernel
def _cross(links: _Links, link: Int, event: Int) -> int:
    high = links.end_edge[link]
    edge = lower_bound(links.departure, links.first_edge[link], high, event)
    return links.arrival[edge] if edge < high else _NEVER


@kernel
def _explore(
    links: _Links, search: _Search, time: Array, home: Int, start: Int, goal_chain: Int, goal: Int
) -> int:
    """Searches breadth first among the events that the run had before `goal`, and stops at `goal`
    unless `goal_chain` is NONE. Returns the number of chains that it touched."""
    size = len(search.queue)
    deadline = time[goal]
    search.earliest[home] = start
    search.queue[0] = search.touched[0] = home
    head, tail, touched = 0, 1, 1
    while head < tail:
        chain = search.queue[head % size]
        head += 1
        search.queued[chain] = 0
        if goal_chain != NONE and search.earliest[goal_chain] <= goal:
            continue  # only to clear the marks
        low, high = links.first_link[chain], links.first_link[chain + 1]
        low = lower_bound(links.latest_departure, low, high, search.earliest[chain])
        for link in range(low, high):
            if time[links.departure[links.first_edge[link]]] > deadline:
                break
            other = links.destination[link]
            arrival = _cross(links, link, search.earliest[chain])
            if arrival < search.earliest[other] and time[arrival] <= deadline:
                if search.earliest[other] == _NEVER:
                    search.touched[touched] = other
                    touched += 1
                search.earliest[other], search.via[other] = arrival, link
                if not search.queued[other]:
                    search.queued[other] = 1
                    search.queue[tail % size] = other
                    tail += 1
    return touched


@kernel
def _answer(
    links: _Links,
    search: _Search,
    chain: Array,
    time: Array,
    before: Array,
    after: Array,
    most: int,
    failed: Array,
) -> None:
    """Questions come sorted by their two chains, and then with the latest `before` first."""
    route = search.via.copy()  # links, from the last to the first
    home = goal_chain = NONE
    hops, best = 0, _NEVER
    for question in range(len(before)):
        start, goal = before[question], after[question]
        if chain[start] != home or chain[goal] != goal_chain:
            home, goal_chain, hops, best = chain[start], chain[goal], 0, _NEVER
        if best > goal and hops:
            event = start
            for hop in range(hops - 1, -1, -1):
                event = _cross(links, route[hop], event)
            best = min(best, event)
        if best <= goal:
            continue
        touched = _explore(links, search, time, home, start, goal_chain, goal)
        if search.earliest[goal_chain] <= goal:
            best, hops, at = search.earliest[goal_chain], 0, goal_chain
            while at != home:
                route[hops] = search.via[at]
                at = links.origin[route[hops]]
                hops += 1
        else:
            failed[question] = True
            most -= 1
        for index in range(touched):
            search.earliest[search.touched[index]] = _NEVER
        if most == 0:
            return
