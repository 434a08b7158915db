"""Has the processor fetch what the next events will touch. It changes no result.

The tables of thousands of ranks are far larger than a cache, and one event after another goes to
another rank. An event finds its rows through up to three others, so it is visited three times on
its way to the head of the queue. A wrong guess costs only time.
"""

from typing import Any

from sim.model._events import BUCKETS, Kind
from sim.model._prefetch import fetch
from sim.model._records import NONE, compiled
from sim.model._tables import HBM, State, train_row


@compiled
def _reaches_the_peer(kind: int) -> bool:
    return kind == Kind.SWITCHED or kind == Kind.WRITE or kind == Kind.LANDED


@compiled
def _is_of_a_qp(kind: int) -> bool:
    return _reaches_the_peer(kind) or kind == Kind.ACK_SWITCHED or kind == Kind.DOORBELL


@compiled
def _channels(m: State, port: int) -> None:
    _, tiers, directions = m.channels.shape
    fetch(m.channels, (port // m.config[0].nics * tiers + HBM) * directions)


@compiled
def _first_rows(m: State, event: Any) -> None:
    """The rows that the event itself names."""
    kind, subject = event.kind, event.subject
    if kind == Kind.READ or kind == Kind.RELEASED:
        fetch(m.ports, subject)
        _channels(m, subject)
    elif _is_of_a_qp(kind):
        fetch(m.qps, subject)
        fetch(m.wqes, event.wqe)
    elif kind == Kind.COMPLETED or kind == Kind.STORED:
        fetch(m.subgraph_of, subject)
        fetch(m.marks, subject)
    elif kind == Kind.ADVANCE or kind == Kind.REDUCE:
        fetch(m.engines, subject)


@compiled
def _second_rows(m: State, event: Any) -> None:
    """The rows that the first ones name."""
    kind, subject = event.kind, event.subject
    if kind == Kind.READ:
        port = m.ports[subject]
        for number in (port.trains_sent, port.trains_read, port.trains_scheduled):
            fetch(m.trains, train_row(subject, number))
        fetch(m.qps, port.ready_first)
        fetch(m.qps, port.requeued)
    elif _is_of_a_qp(kind):
        if _reaches_the_peer(kind):
            fetch(m.qps, m.qps[subject].peer)
        fetch(m.ports, m.qps[subject].port)
        if kind == Kind.LANDED:
            fetch(m.wqes, m.qps[subject].receive_first)
            fetch(m.behind, m.qps[subject].receive_first)
            fetch(m.behind, event.wqe)
        elif kind == Kind.DOORBELL:
            fetch(m.behind, event.wqe)
    elif kind == Kind.COMPLETED or kind == Kind.STORED:
        fetch(m.subgraphs, m.subgraph_of[subject])
    elif kind == Kind.ADVANCE:
        fetch(m.subgraphs, m.engines[subject].ready_first)
    elif kind == Kind.REDUCE:
        fetch(m.wqes, m.engines[subject].reduce_first)


@compiled
def _third_rows(m: State, event: Any) -> None:
    """The rows that the second ones name."""
    kind, subject = event.kind, event.subject
    if kind == Kind.READ:
        port = m.ports[subject]
        fetch(m.wqes, m.trains[train_row(subject, port.trains_read)].wqe)
        fetch(m.wqes, m.qps[port.ready_first].send_first)
        fetch(m.behind, m.qps[port.ready_first].send_first)
    elif _reaches_the_peer(kind):
        peer = m.qps[m.qps[subject].peer]
        fetch(m.ports, peer.port)
        if kind == Kind.LANDED:
            port = m.qps[subject].port
            fetch(m.trains, train_row(port, m.ports[port].trains_read - 1))
        else:
            fetch(m.wqes, peer.receive_first)
            _channels(m, peer.port)
    elif kind == Kind.DOORBELL:
        port = m.qps[subject].port
        fetch(m.qps, m.ports[port].ready_last)
        fetch(m.trains, train_row(port, m.ports[port].trains_scheduled))
    elif kind == Kind.COMPLETED or kind == Kind.STORED:
        fetch(m.engines, m.subgraphs[m.subgraph_of[subject]].engine)
    elif kind == Kind.ADVANCE:
        fetch(m.wqes, m.subgraphs[m.engines[subject].ready_first].next_wqe)


@compiled
def look_ahead(m: State) -> None:
    """Visits the next four events of the present cycle."""
    index = m.buckets[m.run[0].cycle % BUCKETS].first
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
