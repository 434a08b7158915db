"""Puts each member's operations in the order in which its subgraph issues them.

All members sort by the same expected time, in which every operation follows those that it
needs. So no schedule can deadlock, however wrong the expected times are.
"""

from dataclasses import dataclass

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
from hccl_compiler.passes.storage import LAST_LEVEL, Placed
from rtl.spec.wqe import MAX_LENGTH

MAX_CHUNK_BYTES = MAX_LENGTH // 2


@dataclass(frozen=True, kw_only=True)
class Timeline:
    """How long one wave is expected to take, for each step."""

    flight: Floats
    """From issuing the WRITEs until they have all arrived."""
    reduction: Floats
    levels: Ints
    pace: float
    """From the start of one wave to the start of the next."""


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """Rows in order of member and then of issue. Each becomes one WQE that moves data."""

    action: Ints
    member: Ints
    holder: Ints
    moment: Ints
    """Rows of one moment do not depend on each other."""
    source: Ints
    operand: Ints
    target: Ints
    length: Ints
    needs_ready: Mask
    remote_needs: tuple[Ints, Ints]
    """Pairs of a row and a peer's WRITE that must have arrived first."""
    local_needs: tuple[Ints, Ints]
    """Pairs of a row and an earlier one of the same member that must have completed first."""


def order_operations(placed: Placed, chunks: Chunks, timeline: Timeline, members: int) -> Schedule:
    ops = placed.operations
    moment = _moments(chunks.wave[ops.chunk], ops.step, ops.level, timeline)
    # Each member starts with the next one up, so that no member is everyone's first.
    turn = np.where(ops.action == Action.WRITE, (ops.holder - ops.member) % members, ops.leaf)
    turn[ops.action == Action.COPY] = turn.max(initial=0) + 1
    key = (ops.member * (moment.max(initial=0) + 1) + moment) * (turn.max(initial=0) + 1) + turn
    order = stable_order(key)

    length = chunks.spans.bytes[ops.chunk[order]]
    source, operand, target = placed.source[order], placed.operand[order], placed.target[order]
    starts = run_starts(key[order])
    starts[1:] |= (np.diff(source) != length[:-1]) | (np.diff(target) != length[:-1])
    starts[1:] |= np.diff(operand) != length[:-1] * (ops.action[order[1:]] == Action.REDUCE)
    starts |= run_starts(offsets_in_runs(starts, length) // MAX_CHUNK_BYTES)
    row_of, kept = run_numbers(starts)[positions(order)], order[starts]

    user = joined(*(np.flatnonzero(values >= 0) for values in (ops.first, ops.second)))
    maker = joined(*(values[values >= 0] for values in (ops.first, ops.second)))
    remote = ops.action[maker] == Action.WRITE
    return Schedule(
        action=ops.action[kept],
        member=ops.member[kept],
        holder=ops.holder[kept],
        moment=moment[kept],
        source=source[starts],
        operand=operand[starts],
        target=target[starts],
        length=np.add.reduceat(length, np.flatnonzero(starts)),
        needs_ready=placed.needs_ready[kept],
        remote_needs=(row_of[user[remote]], row_of[maker[remote]]),
        local_needs=(
            row_of[joined(user[~remote], placed.overwriter)],
            row_of[joined(maker[~remote], placed.reader)],
        ),
    )


def _moments(wave: Ints, step: Ints, level: Ints, timeline: Timeline) -> Ints:
    """The rank, in expected time, of each operation's wave, step and level."""
    steps = int(step.max(initial=0)) + 1
    flight, reduction, levels = (
        np.resize(column, steps)[:, None]
        for column in (timeline.flight, timeline.reduction, timeline.levels)
    )
    height = np.arange(LAST_LEVEL + 1)
    lasts = np.where(height == 0, flight, (height <= levels) * reduction / np.maximum(levels, 1))
    begins = np.append(0, np.cumsum(lasts))[:-1]

    stage = step * len(height) + level
    used = np.bincount(stage, minlength=len(begins)) > 0
    waves = np.arange(int(wave.max(initial=0)) + 1)[:, None]
    times = waves * timeline.pace + begins[used]
    ranks = positions(np.argsort(times.ravel(), kind="stable")).reshape(times.shape)
    return ranks[wave, run_numbers(used)[stage]]
