"""What becomes of a posted WQE."""

from rtl.spec.work import Status
from rtl.spec.wqe import NETWORK_OPCODES, Opcode, ReduceOp
from sim.model._checks import status_of
from sim.model._events import Kind, fail, schedule
from sim.model._launches import source_of, target_of
from sim.model._memory import raise_flag, start_wait, store_bytes, store_word, tier_of
from sim.model._nmc import start_reduce
from sim.model._records import NONE, compiled
from sim.model._sender import qp_of
from sim.model._tables import ISSUE, State


@compiled
def dispatch(m: State, posted: float, wqe: int) -> None:
    """Hands a WQE that the core has posted to the unit that carries it out."""
    entry, costs = m.wqes[wqe], m.costs[0]
    numbered_at = m.ranks[m.subgraphs[m.subgraph_of[wqe]].rank].numbered_at
    time, status = max(posted, numbered_at) + costs.dispatch, status_of(m, wqe)
    if m.config[0].tracing:
        m.timeline[ISSUE, wqe] = time
    if status != Status.SUCCESS:
        fail(m, status, wqe)
    elif entry.opcode in NETWORK_OPCODES:
        row = qp_of(m, wqe)
        if row == NONE:
            fail(m, Status.LOCAL_QP_ERROR, wqe)
        else:
            delay = 0.0 if entry.opcode == Opcode.RECV else costs.message
            schedule(m, time + delay, Kind.DOORBELL, row).wqe = wqe
    elif entry.opcode == Opcode.REDUCE:
        start_reduce(m, time, wqe)
    elif entry.opcode == Opcode.SET:
        schedule(
            m, time + m.tiers[tier_of(m, entry.target)].latency + costs.store, Kind.STORED, wqe
        )
    elif entry.opcode == Opcode.WAIT:
        start_wait(m, time, wqe)
    else:
        schedule(m, time, Kind.COMPLETED, wqe)


@compiled
def on_stored(m: State, now: float, wqe: int) -> None:
    entry, rank = m.wqes[wqe], m.subgraphs[m.subgraph_of[wqe]].rank
    if entry.opcode == Opcode.SET and entry.mode:
        raise_flag(m, now, rank, entry.target, m.ranks[rank].number)
    elif entry.opcode == Opcode.SET:
        store_word(m, now, rank, entry.target, entry.value)
    else:
        origin = rank if entry.op == ReduceOp.COPY else NONE
        store_bytes(m, now, rank, target_of(m, wqe), entry.length, origin, source_of(m, wqe))
