"""Has the processor fetch what the next events will touch. It changes no result.

The tables of thousands of ranks are far larger than a cache, and one event after another goes to
another rank. An event finds its rows through up to three others, so it is visited three times on
its way to the head of the queue. A wrong guess costs only time.
"""

from typing import Any

from sim.model._events import BUCKETS, Kind
from sim.model._prefetch import fetch
from sim.model._tables import HBM, NONE, TRAINS_KEPT, State, compiled


@compiled
def _reaches_the_peer(kind: int) -> bool:
    return kind == Kind.SWITCHED or kind == Kind.WRITE or kind == Kind.LANDED


@compiled
def _is_of_a_qp(kind: int) -> bool:
    return _reaches_the_peer(kind) or kind == Kind.ACK_SWITCHED or kind == Kind.DOORBELL


@compiled
def _channels(m: State, port: int) -> None:
    _, tiers, directions = m.channels.shape
    fetch(m.channels, (port // m.shape[0].nics * tiers + HBM) * directions)


@compiled
def _first_rows(m: State, event: Any) -> None:
    kind, subject = event.kind, event.subject
    if kind == Kind.READ or kind == Kind.RELEASED:
        fetch(m.ports, subject)
        _channels(m, subject)
    elif _is_of_a_qp(kind):
        fetch(m.qps, subject)
        fetch(m.wqes, event.wqe)
    elif kind == Kind.COMPLETED or kind == Kind.STORED:
        fetch(m.owners, subject)
        fetch(m.marks, subject)
    elif kind == Kind.ADVANCE or kind == Kind.REDUCE:
        fetch(m.engines, subject)


@compiled
def _second_rows(m: State, event: Any) -> None:
    kind, subject = event.kind, event.subject
    if kind == Kind.READ:
        port = m.ports[subject]
        for number in (port.oldest, port.read, port.picked):
            fetch(m.trains, subject * TRAINS_KEPT + number % TRAINS_KEPT)
        fetch(m.qps, port.ready)
        fetch(m.qps, port.again)
    elif _is_of_a_qp(kind):
        if _reaches_the_peer(kind):
            fetch(m.qps, m.qps[subject].peer)
        fetch(m.ports, m.qps[subject].port)
        if kind == Kind.LANDED:
            fetch(m.wqes, m.qps[subject].receive)
            fetch(m.links, m.qps[subject].receive)
            fetch(m.links, event.wqe)
        elif kind == Kind.DOORBELL:
            fetch(m.links, event.wqe)
    elif kind == Kind.COMPLETED or kind == Kind.STORED:
        fetch(m.subgraphs, m.owners[subject])
    elif kind == Kind.ADVANCE:
        fetch(m.subgraphs, m.engines[subject].ready)
    elif kind == Kind.REDUCE:
        fetch(m.wqes, m.engines[subject].nmc)


@compiled
def _third_rows(m: State, event: Any) -> None:
    kind, subject = event.kind, event.subject
    if kind == Kind.READ:
        port = m.ports[subject]
        fetch(m.wqes, m.trains[subject, port.read % TRAINS_KEPT].wqe)
        fetch(m.wqes, m.qps[port.ready].send)
        fetch(m.links, m.qps[port.ready].send)
    elif _reaches_the_peer(kind):
        peer = m.qps[m.qps[subject].peer]
        fetch(m.ports, peer.port)
        if kind == Kind.LANDED:
            port = m.qps[subject].port
            fetch(m.trains, port * TRAINS_KEPT + (m.ports[port].read - 1) % TRAINS_KEPT)
        else:
            fetch(m.wqes, peer.receive)
            _channels(m, peer.port)
    elif kind == Kind.DOORBELL:
        port = m.qps[subject].port
        fetch(m.qps, m.ports[port].ready_last)
        fetch(m.trains, port * TRAINS_KEPT + m.ports[port].picked % TRAINS_KEPT)
    elif kind == Kind.COMPLETED or kind == Kind.STORED:
        fetch(m.engines, m.subgraphs[m.owners[subject]].engine)
    elif kind == Kind.ADVANCE:
        fetch(m.wqes, m.subgraphs[m.engines[subject].ready].next)


@compiled
def look_ahead(m: State) -> None:
    """Visits the next four events of the present cycle."""
    index = m.buckets[m.run[0].cycle % BUCKETS].first
    if index == NONE:
        return
    _third_rows(m, m.events[index])
    index = m.events[index].link
    if index == NONE:
        return
    _second_rows(m, m.events[index])
    index = m.events[index].link
    if index == NONE:
        return
    _first_rows(m, m.events[index])
    fetch(m.events, m.events[index].link)
