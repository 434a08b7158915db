"""The compute grid, which runs tasks in the order of their arrival, and loads memory meanwhile."""

from hccl_compiler.grid import PES
from sim.model._events import Kind, schedule
from sim.model._memory import book, store_bytes
from sim.model._records import NONE, compiled
from sim.model._tables import HBM, READ, SRAM, WRITE, State


@compiled
def has_endless_kernel(m: State) -> bool:
    """Whether the grid runs one kernel beside the whole program, in place of tasks."""
    return len(m.tasks) == 1 and m.tasks[0].pieces > 0 and m.tasks[0].steps == 0


@compiled
def _begin(m: State, now: float, rank: int) -> None:
    grid = m.grids[rank]
    packet = m.packets[grid.packet_first]
    packet.task_started_at = now
    if not m.tasks[packet.task].pieces:
        schedule(m, now + packet.task_cycles, Kind.TASK_ENDED, grid.packet_first)
        return
    grid.task, grid.busy_pes = packet.task, PES
    for index in range(rank * PES, (rank + 1) * PES):
        m.pes[index].steps = 0
        schedule(m, now, Kind.LOAD, index)


@compiled
def on_given(m: State, now: float, rank: int) -> None:
    """Of the tasks that come in one cycle, that of the next stream in turn is taken first."""
    grid, streams, row = m.grids[rank], m.config[0].streams, NONE
    while row == NONE:
        grid.turn = (grid.turn + 1) % streams
        stream = m.streams[rank * streams + grid.turn]
        offered_tick = int(stream.offered_at) >> m.config[0].tick_bits
        if stream.offers_task and offered_tick <= m.run[0].tick:
            stream.offers_task, row = False, stream.packet
    m.packets[row].next = NONE
    if grid.packet_first == NONE:
        grid.packet_first = row
        _begin(m, now, rank)
    else:
        m.packets[grid.packet_last].next = row
    grid.packet_last = row


@compiled
def on_ended(m: State, now: float, row: int) -> None:
    packet = m.packets[row]
    rank, task = m.streams[packet.stream].rank, m.tasks[packet.task]
    packet.task_ended_at = now
    for index in range(task.first_result, task.end_result):
        store_bytes(m, now, rank, m.results[index].address, m.results[index].bytes, NONE, 0)
    m.grids[rank].packet_first = packet.next
    if packet.next != NONE:
        _begin(m, now, rank)


@compiled
def on_load(m: State, now: float, index: int) -> None:
    """Moves a piece of a processing element's tile."""
    pe = m.pes[index]
    grid = m.grids[pe.rank]
    task = m.tasks[grid.task]
    if not task.steps and m.run[0].pending < len(m.pes) and now >= m.config[0].grid_until:
        return  # an endless kernel stops once nothing else is left
    slowed = 1.0
    for tier, direction, size in (
        (HBM, READ, task.hbm_read),
        (HBM, WRITE, task.hbm_write),
        (SRAM, READ, task.sram_read),
        (SRAM, WRITE, task.sram_write),
    ):
        if size:
            slowed = max(slowed, book(m, now, pe.rank, tier, direction, round(size)))
    free_at = now + task.port_cycles * slowed
    pe.piece += 1
    if pe.piece == task.pieces:
        loaded = free_at + m.tiers[HBM if task.hbm_read else SRAM].latency
        # The next tile goes where the one before this lies, so that must have been used.
        free_at = max(free_at, pe.computed_at)
        pe.computed_at = max(loaded, pe.computed_at) + task.compute
        pe.piece = 0
        pe.steps += 1
        if pe.steps == task.steps:
            grid.computed_at = max(grid.computed_at, pe.computed_at)
            grid.busy_pes -= 1
            if not grid.busy_pes:
                schedule(m, grid.computed_at, Kind.TASK_ENDED, grid.packet_first)
            return
    schedule(m, free_at, Kind.LOAD, index)
