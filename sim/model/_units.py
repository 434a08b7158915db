"""What becomes of a posted WQE: its checks, its route, and the NMC."""

from rtl.spec.work import Status
from rtl.spec.wqe import (
    FLAG_BYTES,
    MAX_LENGTH,
    NETWORK_OPCODES,
    OPCODES,
    READING_OPCODES,
    REMOTE_WRITE_OPCODES,
    WRITING_OPCODES,
    Compare,
    Opcode,
    ReduceOp,
)
from sim.model._events import Kind, append_wqe, fail, schedule
from sim.model._memory import (
    book,
    is_mapped,
    start_wait,
    store_bytes,
    store_word,
    throttle,
    tier_of,
)
from sim.model._records import NONE, compiled
from sim.model._sender import qp_of
from sim.model._tables import ISSUE, NMC_READER, NMC_WRITER, READ, WRITE, State

_BURST_BYTES = 4096  # the NMC buffers a whole burst before it writes


@compiled
def _may_write(m: State, wqe: int) -> bool:
    entry = m.wqes[wqe]
    for index in range(len(m.regions)):
        region = m.regions[index]
        if region.rkey == entry.rkey:
            return region.address <= entry.target <= region.end - entry.length
    return False


@compiled
def _status(m: State, wqe: int) -> Status:
    """Looks for the faults that leave a WQE with no meaning to time. The verifier finds more."""
    entry = m.wqes[wqe]
    opcode = entry.opcode
    if opcode not in OPCODES or entry.length > MAX_LENGTH:
        return Status.BAD_WQE
    if entry.wqe_sync > wqe - m.subgraphs[m.subgraph_of[wqe]].first:
        return Status.BAD_WQE
    if opcode == Opcode.NOP:
        return Status.SUCCESS
    if opcode == Opcode.SET or opcode == Opcode.WAIT:
        address = entry.target if opcode == Opcode.SET else entry.source
        if address % FLAG_BYTES or (opcode == Opcode.WAIT and entry.compare > Compare.LT):
            return Status.BAD_WQE
        return Status.SUCCESS if is_mapped(m, address, FLAG_BYTES) else Status.MEMORY_ERROR
    if opcode in REMOTE_WRITE_OPCODES and entry.length and not _may_write(m, wqe):
        return Status.REMOTE_ACCESS_ERROR
    reads_operand = opcode == Opcode.REDUCE and entry.op != ReduceOp.COPY
    if (
        (opcode in READING_OPCODES and not is_mapped(m, entry.source, entry.length))
        or (opcode in WRITING_OPCODES and not is_mapped(m, entry.target, entry.length))
        or (reads_operand and not is_mapped(m, entry.operand, entry.length))
    ):
        return Status.MEMORY_ERROR
    return Status.SUCCESS


@compiled
def dispatch(m: State, posted: float, wqe: int) -> None:
    """Hands a WQE that the core has posted to the unit that carries it out."""
    entry, costs = m.wqes[wqe], m.costs[0]
    time, status = posted + costs.dispatch, _status(m, wqe)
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
        index = m.subgraphs[m.subgraph_of[wqe]].engine
        engine = m.engines[index]
        if engine.reduce_first == NONE:
            schedule(m, max(time, engine.nmc_free_at), Kind.REDUCE, index)
        engine.reduce_first, engine.reduce_last = append_wqe(
            m, engine.reduce_first, engine.reduce_last, wqe
        )
    elif entry.opcode == Opcode.SET:
        schedule(
            m, time + m.tiers[tier_of(m, entry.target)].latency + costs.store, Kind.STORED, wqe
        )
    elif entry.opcode == Opcode.WAIT:
        start_wait(m, time, wqe)
    else:
        schedule(m, time, Kind.COMPLETED, wqe)


@compiled
def on_reduce(m: State, now: float, index: int) -> None:
    """Does a time slice of the oldest reduction.

    The NMC is a pipeline, so the next reduction starts right behind the last beat of this one. The
    latencies of reading and writing delay only the completion.
    """
    config, engine = m.config[0], m.engines[index]
    wqe, rank = engine.reduce_first, index // config.engines
    entry = m.wqes[wqe]
    size = min(entry.length - engine.reduced_bytes, int(config.time_slice) * config.nmc_width)
    source, target = tier_of(m, entry.source), tier_of(m, entry.target)
    slowed = max(book(m, now, rank, source, READ, size), book(m, now, rank, target, WRITE, size))
    farthest = source  # the tier of the operand that takes longer to come
    if entry.op != ReduceOp.COPY:
        operand = tier_of(m, entry.operand)
        slowed = max(slowed, book(m, now, rank, operand, READ, size))
        farthest = operand if m.tiers[operand].latency > m.tiers[source].latency else source
    beats = -(-size // config.nmc_width)
    engine.nmc_busy += beats
    start = throttle(m, now, NMC_READER, index, farthest, size)
    start = throttle(m, start, NMC_WRITER, index, target, size)
    engine.nmc_free_at = max(now + beats * slowed, start + beats)
    engine.reduced_bytes += size
    if engine.reduced_bytes == entry.length:
        latency = m.tiers[farthest].latency
        latency += m.tiers[target].latency + min(entry.length, _BURST_BYTES) / config.nmc_width
        latency = m.costs[0].reduce + (latency if entry.length else 0.0)
        engine.reduce_first, engine.reduced_bytes = m.behind[wqe], 0
        schedule(m, engine.nmc_free_at + latency, Kind.STORED, wqe)
    if engine.reduce_first != NONE:
        schedule(m, engine.nmc_free_at, Kind.REDUCE, index)


@compiled
def on_stored(m: State, now: float, wqe: int) -> None:
    entry, rank = m.wqes[wqe], m.subgraphs[m.subgraph_of[wqe]].rank
    if entry.opcode == Opcode.SET:
        store_word(m, now, rank, entry.target, entry.value)
    else:
        origin = rank if entry.op == ReduceOp.COPY else NONE
        store_bytes(m, now, rank, entry.target, entry.length, origin, entry.source)
