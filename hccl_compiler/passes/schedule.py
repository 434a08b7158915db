"""Puts each member's operations in the order in which its subgraph issues them.

All members sort by the same expected time, in which every operation follows those that it
needs. So no schedule can deadlock, however wrong the expected times are. Operations of one time
slot whose addresses follow each other are merged into one row.

In the example, both WRITEs are in slot 0, and the root's REDUCE is in the next slot. It needs the
WRITEs in rows 1 and 2 to have arrived:

>>> schedule = order_operations(placed, chunks, tuning.estimate.timeline, members=3)
>>> table(action=[Action(code).name for code in schedule.action], member=schedule.member,
...       moment=schedule.moment, target=schedule.target, length=schedule.length)
row  action  member  moment  target  length
  0  REDUCE       0       1    2000     256
  1   WRITE       1       0    3000     256
  2   WRITE       2       0    3256     256
>>> np.transpose(schedule.remote_needs).tolist()
[[0, 1], [0, 2]]
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from hccl_compiler.columns import (
    Floats,
    Ints,
    Mask,
    joined,
    offsets_in_runs,
    positions,
    run_numbers,
    run_starts,
    stable_order,
)
from hccl_compiler.passes.chunking import Chunks
from hccl_compiler.passes.dataflow import Action
from hccl_compiler.passes.storage import LAST_LEVEL, Placed, WideReduces
from rtl.spec.wqe import MAX_LENGTH

MAX_CHUNK_BYTES = MAX_LENGTH // 2
"""A merged row is cut once it is this long, so with its last chunk it still fits in a WQE."""
FEW_RACKS = 8
"""On more, the compiler takes care that racks and lanes come out alike, which saves time."""


@dataclass(frozen=True, kw_only=True)
class Timeline:
    """How long one wave is expected to take, for each step."""

    flight: Floats
    """From issuing the WRITEs until they have all arrived."""
    reduction: Floats
    """From then until the last REDUCE has completed."""
    levels: Ints
    """The height of the reduction tree, whose levels share that time evenly."""
    pace: float
    """From the start of one wave to the start of the next."""
    sizes: tuple[float, ...] = ()
    """Each wave's size over the mean, if they differ."""

    def starts_and_stretches(self, waves: int) -> tuple[Floats, Floats]:
        """When each wave starts, and by what factor it outlasts a mean one.

        A small wave is given as long as a mean one, because latencies do not shrink with it.
        """
        sizes = np.array(self.sizes) if self.sizes else np.ones(waves)
        return ((np.cumsum(sizes) - sizes) * self.pace)[:waves], np.maximum(sizes, 1)[:waves]

    def waves_before_first_arrival(self, waves: int) -> int:
        """How many waves a member starts before it waits for the first one to arrive."""
        starts, stretches = self.starts_and_stretches(waves)
        return int(np.count_nonzero(starts <= stretches[0] * self.flight[0]))


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """Rows in order of member and then of issue. Each becomes one WQE that moves data."""

    action: Ints
    member: Ints
    holder: Ints
    moment: Ints
    """The row's time slot, which all members number alike. Rows of one slot are independent."""
    source: Ints
    operand: Ints
    target: Ints
    length: Ints
    needs_ready: Mask
    remote_needs: tuple[Ints, Ints]
    """Pairs of a row and a peer's WRITE that must have arrived first."""
    local_needs: tuple[Ints, Ints]
    """Pairs of a row and an earlier one of the same member that must have completed first."""
    wide: WideReduces = field(default_factory=WideReduces)
    turn: Callable[[Ints, Ints], Ints] | None = None
    """On many racks, when a member sends to a peer, as `Chunks.turn` gives it."""


def order_operations(placed: Placed, chunks: Chunks, timeline: Timeline, members: int) -> Schedule:
    ops = placed.operations
    moment = _time_slots(chunks.wave[ops.chunk], ops.step, ops.level, timeline)
    # The order within a slot. The REDUCEs go from left to right, and COPYs come last.
    turn = np.where(
        ops.action == Action.WRITE, chunks.turn(ops.member, ops.holder, members), ops.leaf
    )
    turn[ops.action == Action.COPY] = turn.max(initial=0) + 1
    key = (ops.member * (moment.max(initial=0) + 1) + moment) * (turn.max(initial=0) + 1) + turn
    order = stable_order(key)

    # An operation joins the row before it if it has the same key, and each of its addresses carries
    # on where that row's ends. Only a REDUCE has operands, and both must have the same form.
    length = chunks.spans.bytes[ops.chunk[order]]
    source, operand, target = placed.source[order], placed.operand[order], placed.target[order]
    starts = run_starts(key[order])
    starts[1:] |= (np.diff(source) != length[:-1]) | (np.diff(target) != length[:-1])
    starts[1:] |= np.diff(operand) != length[:-1] * (ops.action == Action.REDUCE)[order[1:]]
    place = positions(order)
    form = np.zeros((3, len(order)), np.int64)
    form[:, place[placed.wide.row]] = placed.wide.operands, placed.wide.place, placed.wide.stride
    starts |= run_starts(*form)
    if length.sum() >= MAX_CHUNK_BYTES:
        starts |= run_starts(offsets_in_runs(starts, length) // MAX_CHUNK_BYTES)
    row_of = run_numbers(starts)[place]  # for each operation
    firsts = np.flatnonzero(starts)
    kept = order[firsts]  # for each row, its first operation

    # Read-after-write dependencies, in pairs of operations.
    by_first, by_second = np.flatnonzero(ops.first >= 0), np.flatnonzero(ops.second >= 0)
    consumer = joined(by_first, by_second, ops.more.operation)
    producer = joined(ops.first[by_first], ops.second[by_second], ops.more.value)
    wide = np.flatnonzero(form[0][firsts])
    remote = ops.action[producer] == Action.WRITE
    has_many_racks = chunks.rack.max(initial=0) >= FEW_RACKS
    return Schedule(
        action=ops.action[kept],
        member=ops.member[kept],
        holder=ops.holder[kept],
        moment=moment[kept],
        source=source[firsts],
        operand=operand[firsts],
        target=target[firsts],
        length=np.add.reduceat(length, firsts),
        needs_ready=placed.needs_ready[kept],
        remote_needs=(row_of[consumer[remote]], row_of[producer[remote]]),
        local_needs=(
            row_of[joined(consumer[~remote], placed.overwriter)],
            row_of[joined(producer[~remote], placed.reader)],
        ),
        wide=WideReduces(wide, *form[:, firsts[wide]]),
        turn=partial(chunks.turn, members=members) if has_many_racks else None,
    )


def _time_slots(wave: Ints, step: Ints, level: Ints, timeline: Timeline) -> Ints:
    """Numbers each wave, step and level in the order of the time at which it should begin."""
    steps = int(step.max(initial=0)) + 1
    flight, reduction, levels = (
        np.resize(column, steps)[:, None]
        for column in (timeline.flight, timeline.reduction, timeline.levels)
    )
    # A stage is one level of one step. Level 0 is the flight of the step's WRITEs.
    height = np.arange(LAST_LEVEL + 1)
    lasts = np.where(height == 0, flight, (height <= levels) * reduction / np.maximum(levels, 1))
    begins = np.append(0, np.cumsum(lasts))[:-1]

    stage = step * len(height) + level
    used = np.bincount(stage, minlength=len(begins)) > 0
    starts, stretches = timeline.starts_and_stretches(int(wave.max(initial=0)) + 1)
    times = starts[:, None] + np.outer(stretches, begins[used])
    times = np.minimum.accumulate(times[::-1])[::-1]  # a large wave is not overtaken by a small one
    slots = positions(np.argsort(times.ravel(), kind="stable")).reshape(times.shape)
    return slots[wave, run_numbers(used)[stage]]
