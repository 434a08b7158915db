"""What becomes of a posted WQE."""

from typing import Any

from rtl.engine.devices import _QUEUED_COMMANDS
from rtl.spec.work import Status
from rtl.spec.wqe import NETWORK_OPCODES, Opcode, ReduceOp
from sim.model import _rounds as rounds
from sim.model._checks import status_of
from sim.model._events import Kind, fail, schedule
from sim.model._launches import source_of, target_of
from sim.model._memory import raise_flag, start_wait, store_bytes, store_word, tier_of
from sim.model._nmc import start_reduce
from sim.model._records import NONE, compiled, compiled_apart
from sim.model._sender import qp_of
from sim.model._tables import ISSUE, State

_WQE_CYCLES = 13  # that the dispatcher takes over a WQE which reads no count


@compiled
def queue_command(m: State, row: int, given_at: float, commands: int) -> float:
    """When an engine's dispatcher takes the last of some commands, which take it a cycle each.

    It keeps up with the core unless it reads counts. Then their queue can fill, and stall the core.
    """
    if not len(m.sizings):
        return given_at
    return _queue(m.engines, m.taken_at, row, given_at, commands)


@compiled_apart
def _queue(engines: Any, rings: Any, row: int, given_at: float, commands: int) -> float:
    engine, taken_at = engines[row], given_at
    for _ in range(commands):
        place = row * _QUEUED_COMMANDS + engine.commands % _QUEUED_COMMANDS
        stall = max(rings[place] - given_at, 0.0)
        engine.core_free_at += stall
        given_at += stall
        rings[place] = taken_at = max(given_at, engine.dispatcher_free_at)
        engine.dispatcher_free_at = taken_at + 1
        engine.commands += 1
    return taken_at


@compiled
def _issue_time(m: State, posted: float, wqe: int) -> float:
    subgraph, costs = m.subgraphs[m.subgraph_of[wqe]], m.costs[0]
    taken_at = queue_command(m, subgraph.engine, posted, 1)
    time = max(taken_at, m.ranks[subgraph.rank].numbered_at)
    if len(m.sizings):
        engine, tier = m.engines[subgraph.engine], m.sizings[wqe].count_tier
        if tier != NONE:
            # The count shares a port with fetches of WQEs, and comes behind any that is under way.
            time += m.tiers[tier].latency + costs.count
            time = max(time, engine.read_free_at - costs.dispatch)
            time += costs.cut if m.sizings[wqe].is_cut else 0.0
        engine.dispatcher_free_at = time + _WQE_CYCLES
    return time + costs.dispatch


@compiled
def dispatch(m: State, posted: float, wqe: int) -> None:
    """Hands a WQE that the core has posted to the unit that carries it out."""
    entry, costs = m.wqes[wqe], m.costs[0]
    is_empty = len(m.sizings) != 0 and m.sizings[wqe].is_empty != 0
    time, status = _issue_time(m, posted, wqe), Status.SUCCESS if is_empty else status_of(m, wqe)
    if m.config[0].tracing:
        m.timeline[ISSUE, wqe] = time
    if status != Status.SUCCESS:
        fail(m, status, wqe)
    elif is_empty:
        schedule(m, time, Kind.COMPLETED, wqe)
    elif entry.opcode in NETWORK_OPCODES:
        row = qp_of(m, wqe)
        if row == NONE:
            fail(m, Status.LOCAL_QP_ERROR, wqe)
        elif m.config[0].round_packets and not len(m.sizings):  # so it is only just ahead
            rounds.on_doorbell(m, time + costs.message, row, wqe)
        else:
            delay = 0.0 if entry.opcode == Opcode.RECV else costs.message
            schedule(m, time + delay, Kind.DOORBELL, row).wqe = wqe
    elif entry.opcode == Opcode.REDUCE and len(m.sizings):
        schedule(m, time, Kind.REDUCE_GIVEN, wqe)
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
