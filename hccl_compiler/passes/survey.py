"""Measures an algorithm by routing a few stripes of a collective, without compiling them.

The cost model looks only at the busiest member. In the example, that is the root for most things:
in the one step it receives 512 bytes, WAITs for two flags and reduces in a tree of two levels. Each
of the others issues a WRITE of data and a WRITE of a flag.

>>> measured = survey(problem, DIRECT, limit=100)
>>> load = measured.steps
>>> table(local=load.local, reduced=load.reduced, writes=load.writes, waits=load.waits,
...       levels=measured.levels)
row   local reduced  writes   waits  levels
  0   512.0   512.0     2.0     2.0       2
"""

import enum
from dataclasses import dataclass

import numpy as np

from hccl_compiler.columns import Floats, Ints
from hccl_compiler.passes.chunking import Chunks, Problem, chunks_in_block, route, slice_blocks
from hccl_compiler.plan import Algorithm, Step

_SAMPLE_TRANSFERS = 1 << 20
_MOST_SAMPLES = 16


@dataclass(frozen=True, kw_only=True)
class Load:
    """The work of the busiest member. Each field has an entry for each step, or one for all."""

    local: Floats
    """Bytes sent or received, whichever is more, within the rack."""
    remote: Floats
    """The same between racks."""
    reduced: Floats
    """Bytes that arrive to be reduced. These three count the whole collective."""
    writes: Floats
    """WRITEs of data and of flags. This and the next two count the WQEs of one stripe."""
    waits: Floats
    reductions: Floats
    """REDUCEs, and the NOPs that order them."""


@dataclass(frozen=True, kw_only=True)
class Survey:
    parts: int
    """The chunks that a stripe cuts from each block."""
    steps: Load
    total: Load
    """Summed over the steps for each member, before the busiest is picked."""
    levels: Ints
    """The height of each step's reduction tree."""
    received: float
    """The most bytes that a member receives."""
    local_peers: int
    remote_peers: int
    """The most peers that a member has in its own rack, and in other racks."""
    wqes: float
    """About how many WQEs one stripe takes, over all members."""


class _Row(enum.IntEnum):
    """The rows of a table of loads, which has a column for each member."""

    LOCAL_OUT = 0
    REMOTE_OUT = 1
    LOCAL_IN = 2
    REMOTE_IN = 3
    REDUCED = 4
    WRITES = 5
    WAITS = 6
    REDUCTIONS = 7


def survey(problem: Problem, algorithm: Algorithm, limit: int) -> Survey:
    """Raises `HcclError` if one stripe needs more than `limit` transfers."""
    n, parts = problem.members, chunks_in_block(problem, algorithm)
    chunks = slice_blocks(problem, parts, np.array([0.0, 1.0]), np.array([0]), 1)
    steps, samples = route(problem, algorithm, chunks, parts, limit), 1
    transfers = sum(len(step.chunk) for step in steps)
    if problem.racks > 1 and 0 < transfers <= _SAMPLE_TRANSFERS // 2:
        # Routes between racks may differ from stripe to stripe, to even out load.
        samples = min(_MOST_SAMPLES, _SAMPLE_TRANSFERS // transfers)
        chunks = _repeated(chunks, samples)
        steps = route(problem, algorithm, chunks, parts, limit * samples)

    size = chunks.spans.bytes / samples
    per_step: list[Floats] = []
    levels: list[int] = []
    total = np.zeros((len(_Row), n))
    talks = np.zeros((n, n), bool)
    nobody = np.zeros(0, np.int32)
    for step in steps or [Step(nobody, nobody, nobody, reduces=False)]:
        load = _load(step, size[step.chunk], problem.rack, samples)
        per_step.append(load.max(axis=1))
        total += load
        talks[step.source, step.target] = talks[step.target, step.source] = True
        busiest = load[_Row.REDUCTIONS].argmax()
        fan_in = int(np.bincount(step.chunk[step.target == busiest]).max(initial=0))
        levels.append(fan_in.bit_length() * step.reduces)
    wqes = float(total[[_Row.WRITES, _Row.WAITS, _Row.REDUCTIONS]].sum())
    same_rack = problem.rack == problem.rack[:, None]
    return Survey(
        parts=parts,
        steps=_as_load(np.array(per_step).T),
        total=_as_load(total.max(axis=1, keepdims=True)),
        levels=np.array(levels),
        received=float((total[_Row.LOCAL_IN] + total[_Row.REMOTE_IN]).max()),
        local_peers=int((talks & same_rack).sum(axis=1).max()),
        remote_peers=int((talks & ~same_rack).sum(axis=1).max()),
        wqes=max(wqes, len(size) / samples),  # a chunk that stays where it is takes a copy
    )


def _repeated(chunks: Chunks, times: int) -> Chunks:
    count = len(chunks.wave)
    rows, stripe = np.tile(np.arange(count), times), np.repeat(np.arange(times), count)
    return Chunks(
        spans=chunks.spans.take(rows), wave=stripe, stripe=stripe, number=chunks.number[rows]
    )


def _load(step: Step, size: Floats, rack: Ints, samples: int) -> Floats:
    """A row for each `_Row`, and a column for each member."""
    n = len(rack)
    load = np.zeros((len(_Row), n))
    tier = n * (rack[step.source] != rack[step.target])  # puts the remote bins after the local ones
    sizes_out, sizes_in = (np.bincount(tier + x, size, 2 * n) for x in (step.source, step.target))
    load[_Row.LOCAL_OUT], load[_Row.REMOTE_OUT] = sizes_out.reshape(2, n)
    load[_Row.LOCAL_IN], load[_Row.REMOTE_IN] = sizes_in.reshape(2, n)
    sent = np.bincount(step.source, minlength=n) / samples
    received = np.bincount(step.target, minlength=n) / samples
    # There is one flag for each peer, and the busiest member stands for all.
    peers = np.count_nonzero(np.bincount(step.target[step.source == sent.argmax()]))
    senders = np.count_nonzero(np.bincount(step.source[step.target == received.argmax()]))
    load[_Row.WRITES] = sent + np.minimum(sent, peers)
    load[_Row.WAITS] = np.minimum(received, senders)
    if step.reduces:
        load[_Row.REDUCED] = load[_Row.LOCAL_IN] + load[_Row.REMOTE_IN]
        load[_Row.REDUCTIONS] = received + load[_Row.WAITS] // 2  # NOPs join the subtrees
    return load


def _as_load(rows: Floats) -> Load:
    return Load(
        local=np.maximum(rows[_Row.LOCAL_OUT], rows[_Row.LOCAL_IN]),
        remote=np.maximum(rows[_Row.REMOTE_OUT], rows[_Row.REMOTE_IN]),
        reduced=rows[_Row.REDUCED],
        writes=rows[_Row.WRITES],
        waits=rows[_Row.WAITS],
        reductions=rows[_Row.REDUCTIONS],
    )
