"""Has the processor fetch what the next events will touch. It changes no result.

The tables of thousands of ranks are far larger than a cache, and one event after another goes to
another rank. An event finds its rows through up to three others, so it is visited three times on
its way to the head of the queue. A wrong guess costs only time.

The tables of fewer ranks fit in the farthest cache. There, the branches of those visits would cost
as much as they save, so the next event gets one glance that has no branch.
"""

from typing import Any

from sim.model._events import Kind, bucket_of
from sim.model._links import link_from, link_to
from sim.model._pointers import fetch
from sim.model._records import NONE, compiled
from sim.model._tables import HBM, READ, State, train_row

_FLOWS_AHEAD = 32  # a longer ring is read in order, which the processor notices by itself

# Sets of kinds, with a bit for each.
_OF_A_QP = sum(1 << kind for kind in (Kind.DOORBELL, Kind.SWITCHED, Kind.WRITE, Kind.LANDED))
_OF_A_WQE = sum(1 << kind for kind in (Kind.COMPLETED, Kind.ACKED, Kind.STORED))


@compiled
def _is_of_a_qp(kind: int) -> bool:
    is_in_fabric = kind == Kind.SWITCHED or kind == Kind.AT_SPINE or kind == Kind.AT_LEAF
    return is_in_fabric or kind == Kind.WRITE or kind == Kind.LANDED or kind == Kind.DOORBELL


@compiled
def _is_completion(kind: int) -> bool:
    return kind == Kind.ACKED or kind == Kind.COMPLETED or kind == Kind.STORED


@compiled
def _first_rows(m: State, event: Any) -> None:
    """The rows that the event itself names."""
    kind, subject = event.kind, event.subject
    if _is_completion(kind):
        fetch(m.subgraph_of, subject)
        fetch(m.marks, subject)
        if kind == Kind.ACKED:
            fetch(m.links, link_to(event.wqe))
    elif kind == Kind.READ or kind == Kind.ROUND:
        fetch(m.nics, subject)
        fetch(m.links, link_from(subject))
        fetch(m.links, link_to(subject))
    elif kind == Kind.ADVANCE or kind == Kind.REDUCE:
        fetch(m.engines, subject)
    elif kind == Kind.FETCHED:
        fetch(m.subgraphs, subject)
    elif kind == Kind.RELEASED or kind == Kind.SENT or kind == Kind.CREDIT:
        fetch(m.links, subject)
    elif _is_of_a_qp(kind):
        fetch(m.qps, subject)
        fetch(m.wqes, event.wqe)


@compiled
def _second_rows(m: State, event: Any) -> None:
    """The rows that the first ones name."""
    kind, subject = event.kind, event.subject
    if _is_completion(kind):
        fetch(m.subgraphs, m.subgraph_of[subject])
    elif kind == Kind.ROUND:
        nic = m.nics[subject]
        fetch(m.channels, (nic.rank, HBM, READ))
        for place in range(0, min(nic.qps, _FLOWS_AHEAD), 2):
            fetch(
                m.flows, nic.first_flow + (place if nic.qps <= _FLOWS_AHEAD else nic.turn + place)
            )
    elif kind == Kind.READ:
        nic = m.nics[subject]
        fetch(m.channels, (nic.rank, HBM, READ))
        for number in (nic.trains_sent, nic.trains_read, nic.trains_scheduled):
            fetch(m.trains, train_row(subject, number))
        fetch(m.qps, nic.ready_first)
        fetch(m.qps, nic.requeued)
    elif kind == Kind.ADVANCE:
        fetch(m.subgraphs, m.engines[subject].ready_first)
    elif kind == Kind.REDUCE:
        fetch(m.wqes, m.engines[subject].reduce_first)
    elif kind == Kind.FETCHED:
        fetch(m.engines, m.subgraphs[subject].engine)
    elif _is_of_a_qp(kind):
        qp = m.qps[subject]
        fetch(m.nics, qp.nic)
        fetch(m.nics, qp.receiver)
        fetch(m.links, link_to(qp.receiver))
        fetch(m.behind, event.wqe)


@compiled
def _third_rows(m: State, event: Any) -> None:
    """The rows that the second ones name."""
    kind, subject = event.kind, event.subject
    if _is_completion(kind):
        fetch(m.engines, m.subgraphs[m.subgraph_of[subject]].engine)
    elif kind == Kind.ADVANCE:
        subgraph = m.subgraphs[m.engines[subject].ready_first]
        for wqe in range(subgraph.next_wqe, subgraph.fetched):
            fetch(m.wqes, wqe)
        fetch(m.marks, subgraph.next_wqe)
        fetch(m.subgraph_of, subgraph.next_wqe)
        fetch(m.behind, subgraph.next_wqe)
    elif kind == Kind.READ:
        nic = m.nics[subject]
        fetch(m.wqes, m.trains[train_row(subject, nic.trains_read)].wqe)
        if nic.ready_first != NONE:
            fetch(m.wqes, m.qps[nic.ready_first].send_first)
    elif kind == Kind.SWITCHED or kind == Kind.AT_LEAF or kind == Kind.WRITE:
        fetch(m.channels, (m.nics[m.qps[subject].receiver].rank, HBM, READ))


@compiled
def look_ahead(m: State) -> None:
    """Visits the next four events of the present tick."""
    index = m.buckets[bucket_of(m.run[0].tick)].first
    if index == NONE:
        return
    _third_rows(m, m.events[index])
    index = m.events[index].next
    if index == NONE:
        return
    _second_rows(m, m.events[index])
    index = m.events[index].next
    if index == NONE:
        return
    _first_rows(m, m.events[index])
    fetch(m.events, m.events[index].next)


@compiled
def glance_ahead(m: State) -> None:
    """Fetches the rows that the next event names, and the events that may come after it.

    Where there is no such event, or its kind names no row of a table, row 0 stands in.
    """
    tick = m.run[0].tick
    index, of_next_tick = m.buckets[bucket_of(tick)].first, m.buckets[bucket_of(tick + 1)].first
    tick_ends = index == NONE
    event = m.events[max(index + tick_ends * (of_next_tick - index), 0)]
    fetch(m.events, m.buckets[bucket_of(tick + tick_ends + 2)].first)
    fetch(m.events, event.next)
    is_of_a_qp, is_of_a_wqe = _OF_A_QP >> event.kind & 1, _OF_A_WQE >> event.kind & 1
    fetch(m.qps, event.subject * is_of_a_qp)
    fetch(m.wqes, event.wqe * is_of_a_qp)
    fetch(m.subgraph_of, event.subject * is_of_a_wqe)
    fetch(m.marks, event.subject * is_of_a_wqe)
