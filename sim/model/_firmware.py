"""The engines' firmware, step for step as in rtl/engine/firmware/main.c."""

from typing import Any

from rtl.spec.config import CONTROL_WIDTH
from rtl.spec.firmware import AWAITED, FETCH_WQES, LAST_PLAIN_OPCODE, Hold
from rtl.spec.wqe import WQE_BYTES, Flow, Opcode
from sim.model._events import Kind, schedule
from sim.model._pointers import fetch
from sim.model._records import NONE, compiled, compiled_apart
from sim.model._tables import COMPLETION, State
from sim.model._units import dispatch, queue_command

_FIRST_FETCH_WQES = 4
_FETCH_COMMANDS = 3
_FENCE, _SYNC, _RX_SYNC = int(Flow.FENCE), int(Flow.SYNC), int(Flow.RX_SYNC)


@compiled
def _work(engine: Any, now: float, cycles: float) -> float:
    """The core does one thing at a time. Gives the time at which it has done this one."""
    engine.core_free_at = max(engine.core_free_at, now) + cycles
    engine.core_busy += cycles
    return engine.core_free_at


@compiled
def _take_event(engine: Any, now: float, cycles: float) -> float:
    engine.is_draining = True
    return _work(engine, now, cycles)


@compiled
def _push(m: State, first: int, last: int, index: int) -> tuple[int, int]:
    """The two ends of a queue of subgraphs, once this one has joined it."""
    m.subgraphs[index].next = NONE
    if first == NONE:
        return index, index
    m.subgraphs[last].next = index
    return first, index


@compiled
def _wake(m: State, index: int) -> None:
    s = m.subgraphs[index]
    engine = m.engines[s.engine]
    s.held = Hold.NONE.value
    engine.ready_first, engine.ready_last = _push(m, engine.ready_first, engine.ready_last, index)
    if not engine.advance_pending:
        engine.advance_pending = True
        schedule(m, engine.core_free_at, Kind.ADVANCE, s.engine)


@compiled_apart
def _fetch(m: State, now: float, index: int, most: int) -> None:
    """Asks for up to `most` WQEs of one aligned block, if any are left."""
    s, costs = m.subgraphs[index], m.costs[0]
    engine = m.engines[s.engine]
    count = min(s.end - s.requested, most, FETCH_WQES - s.fetch_address // WQE_BYTES % FETCH_WQES)
    if not count:
        _work(engine, now, costs.no_request)
        return
    s.requested += count
    s.fetch_address += count * WQE_BYTES
    latency = m.tiers[m.config[0].code_tier].latency + costs.fetch
    begins = (
        queue_command(m, s.engine, _work(engine, now, costs.request), _FETCH_COMMANDS) + latency
    )
    engine.read_free_at = max(engine.read_free_at, begins) + count * WQE_BYTES / CONTROL_WIDTH
    schedule(m, engine.read_free_at, Kind.FETCHED, index).offset = count


@compiled
def _start_fetching(m: State, now: float, index: int) -> None:
    """A few WQEs come first, so that they issue while the next are still arriving."""
    if m.subgraphs[index].window <= _FIRST_FETCH_WQES:
        _fetch(m, now, index, FETCH_WQES)
        return
    for most in (_FIRST_FETCH_WQES, FETCH_WQES - _FIRST_FETCH_WQES, FETCH_WQES):
        _fetch(m, now, index, most)


@compiled
def _prefetch(m: State, now: float, index: int) -> None:
    """Asks for more WQEs, if the ring has room and no fetch is under way."""
    s = m.subgraphs[index]
    if s.requested == s.fetched and s.requested - s.next_wqe <= m.config[0].ring_wqes - FETCH_WQES:
        _fetch(m, now, index, FETCH_WQES)


@compiled
def _await(m: State, s: Any, wqe: int) -> bool:
    """Whether `wqe` is in flight. If so, its completion will wake the subgraph."""
    if wqe < s.first or not m.marks[wqe]:
        return False
    m.marks[wqe] |= AWAITED
    return True


@compiled
def _check(m: State, index: int) -> Hold:
    """What, apart from the window, keeps the next WQE from issuing."""
    s = m.subgraphs[index]
    entry, engine = m.wqes[s.next_wqe], m.engines[s.engine]
    if 0 < entry.wqe_sync <= s.window and _await(m, s, s.next_wqe - entry.wqe_sync):
        return Hold.WQE_SYNC
    if entry.flow & _SYNC:
        s.wake_on = s.next_wqe
        if s.completed != s.next_wqe:
            return Hold.SYNC
    elif entry.flow & _RX_SYNC:
        s.no_recv_before = max(s.no_recv_before, s.next_wqe - s.window)
        while s.no_recv_before != s.next_wqe and m.marks[s.no_recv_before] != Opcode.RECV:
            s.no_recv_before += 1
        if s.no_recv_before != s.next_wqe and _await(m, s, s.no_recv_before):
            return Hold.RX_SYNC
    if entry.opcode == Opcode.REDUCE:
        if s.has_nmc_room:
            s.has_nmc_room = False
        elif engine.nmc_room:
            engine.nmc_room -= 1
        else:
            engine.nmc_waiter_first, engine.nmc_waiter_last = _push(
                m, engine.nmc_waiter_first, engine.nmc_waiter_last, index
            )
            return Hold.NMC_ROOM
    return Hold.NONE


@compiled
def _issue(m: State, now: float, index: int) -> Hold:
    """Issues WQEs until something holds the subgraph, and gives what."""
    s, costs = m.subgraphs[index], m.costs[0]
    engine = m.engines[s.engine]
    while s.next_wqe != s.fetched:
        wqe = s.next_wqe
        entry = m.wqes[wqe]
        if _await(m, s, wqe - s.window):
            return Hold.WINDOW
        if entry.opcode > LAST_PLAIN_OPCODE or entry.flow or entry.wqe_sync:
            _work(engine, now, costs.check)
            hold = _check(m, index)
            if hold != Hold.NONE:
                return hold
        s.next_wqe += 1
        m.marks[wqe] = entry.opcode
        dispatch(m, _work(engine, now, costs.post), wqe)
        if entry.opcode == Opcode.WAIT or entry.flow & _FENCE:
            m.marks[wqe] |= AWAITED
            return Hold.WAIT if entry.opcode == Opcode.WAIT else Hold.FENCE
    return Hold.FINISHING if s.fetched == s.end else Hold.FETCH


@compiled
def on_advance(m: State, now: float, row: int) -> None:
    engine = m.engines[row]
    if engine.core_free_at > now:  # events come before issuing
        schedule(m, engine.core_free_at, Kind.ADVANCE, row)
        return
    engine.advance_pending = engine.is_draining = False
    while engine.ready_first != NONE:
        index = engine.ready_first
        s = m.subgraphs[index]
        engine.ready_first = s.next
        _work(engine, now, m.costs[0].resume)
        s.held = _issue(m, now, index).value
        _work(engine, now, m.costs[0].suspend)
        if s.held != Hold.FINISHING:
            _prefetch(m, now, index)
            continue
        s.wake_on = s.end
        if s.completed == s.end:
            schedule(m, queue_command(m, row, engine.core_free_at, 1), Kind.FINISHED, index)


@compiled
def on_fetched(m: State, now: float, index: int, count: int) -> None:
    s, costs = m.subgraphs[index], m.costs[0]
    _take_event(m.engines[s.engine], now, max(costs.fetched - costs.request, 0.0))
    for wqe in range(s.fetched, s.fetched + count):
        fetch(m.wqes, wqe)
    s.fetched += count
    if s.held == Hold.FETCH:
        _wake(m, index)
    _prefetch(m, now, index)


@compiled
def on_completed(m: State, now: float, wqe: int) -> None:
    index, was = m.subgraph_of[wqe], m.marks[wqe]
    s, costs = m.subgraphs[index], m.costs[0]
    engine = m.engines[s.engine]
    if m.config[0].tracing:
        m.timeline[COMPLETION, wqe] = now
    m.marks[wqe] = 0
    s.completed += 1
    is_plain = was <= LAST_PLAIN_OPCODE and s.completed != s.wake_on
    cycles = costs.completion if was & AWAITED else costs.unawaited_completion
    if is_plain and engine.is_draining and engine.core_free_at > now:
        cycles = costs.plain_completion
    done_at = _take_event(engine, now, cycles)
    if s.completed == s.wake_on and s.held == Hold.FINISHING:
        schedule(m, queue_command(m, s.engine, done_at, 1), Kind.FINISHED, index)
        _work(engine, now, costs.finish)
    elif s.completed == s.wake_on or was & AWAITED:
        _wake(m, index)
    if was & ~AWAITED != Opcode.REDUCE:
        return
    waiter = engine.nmc_waiter_first
    if waiter == NONE:
        engine.nmc_room += 1
    else:
        engine.nmc_waiter_first = m.subgraphs[waiter].next
        m.subgraphs[waiter].has_nmc_room = True
        _wake(m, waiter)


@compiled
def accept(m: State, now: float, offered_at: float, index: int) -> None:
    """Starts a subgraph, for which its engine has a slot and credits."""
    s, costs = m.subgraphs[index], m.costs[0]
    engine = m.engines[s.engine]
    engine.slots -= 1
    engine.credits -= s.window
    _take_event(engine, offered_at, max(costs.offer - costs.request - costs.setup, 0.0))
    _start_fetching(m, now, index)  # early, as memory takes longer than all the rest
    engine.offer_free_at = queue_command(m, s.engine, _work(engine, now, costs.setup), 1)
    s.held = Hold.FETCH.value
    if s.first == s.end:
        _wake(m, index)


@compiled
def retire(m: State, index: int) -> None:
    """Frees a finished subgraph's slot and credits, and leaves it ready for the next launch."""
    s = m.subgraphs[index]
    s.fetch_address -= (s.end - s.first) * WQE_BYTES
    s.next_wqe = s.fetched = s.requested = s.completed = s.wake_on = s.no_recv_before = s.first
    s.held = NONE
    m.engines[s.engine].slots += 1
    m.engines[s.engine].credits += s.window
