"""Takes a train through whichever kind of plane its NIC is on."""

from sim.model import _ecmp as ecmp
from sim.model import _spray as spray
from sim.model._events import Kind
from sim.model._links import link_from
from sim.model._records import NONE, compiled
from sim.model._switch import forward
from sim.model._tables import State


@compiled
def on_switched(m: State, now: float, tail_at: float, qp_row: int, wqe: int, offset: int) -> None:
    qp = m.qps[qp_row]
    if m.config[0].sprays and m.nics[qp.receiver].leaf != NONE:
        spray.on_switched(m, now, tail_at, qp_row, wqe, offset)
    elif qp.crosses:
        ecmp.send_on(m, now, tail_at, Kind.AT_SPINE, qp_row, wqe, offset)
    else:
        forward(m, now, now, qp_row, wqe, offset, link_from(qp.nic), False)


@compiled
def on_at_spine(m: State, now: float, tail_at: float, qp_row: int, wqe: int, offset: int) -> None:
    if m.config[0].sprays:
        spray.on_at_spine(m, now, tail_at, qp_row, wqe, offset)
    else:
        ecmp.send_on(m, now, tail_at, Kind.AT_LEAF, qp_row, wqe, offset)


@compiled
def on_at_leaf(m: State, now: float, tail_at: float, qp_row: int, wqe: int, offset: int) -> None:
    if m.config[0].sprays:
        spray.on_at_leaf(m, now, tail_at, qp_row, wqe, offset)
    else:
        ecmp.on_at_leaf(m, now, tail_at, qp_row, wqe, offset)
