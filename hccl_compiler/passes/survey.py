"""Measures an algorithm by routing a few stripes of a collective, without compiling them.

The cost model looks only at the busiest member. In the example, that is the root for most things:
in the one step it receives 512 bytes, WAITs once and reduces them with one REDUCE. Each of the
others issues one WRITE.

>>> measured = survey(problem, DIRECT, limit=100)
>>> load = measured.steps
>>> table(local=load.local, reduced=load.reduced, writes=load.writes, waits=load.waits,
...       levels=measured.levels)
row   local reduced  writes   waits  levels
  0   512.0   512.0     1.0     1.0       1
"""

import enum
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from typing import NamedTuple

import numpy as np

from hccl_compiler.algorithms.flat import DIRECT, HALVING_DOUBLING, ONE_SHOT, RING, TREE
from hccl_compiler.columns import NO_ROWS, Floats, Ints, run_starts
from hccl_compiler.passes.chunking import Chunks, Problem, chunks_in_block, route, slice_blocks
from hccl_compiler.plan import Algorithm, Step

_SAMPLE_TRANSFERS = 1 << 20
_MOST_SAMPLES = 16
_ALIKE_IN_EVERY_STRIPE = (DIRECT, RING, HALVING_DOUBLING, TREE, ONE_SHOT)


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
    """This and the next two count the WQEs of one stripe."""
    waits: Floats
    reductions: Floats
    """REDUCEs, and the NOPs that order them."""
    of_rack: Floats = field(default_factory=lambda: np.zeros(1))
    """What `remote` is for a member, for the busiest rack."""


_NO_STEPS: Floats = np.zeros(0)


class _Details(NamedTuple):
    """Each array has an entry for each step."""

    peak: Load = Load(**{each.name: _NO_STEPS for each in fields(Load)})
    """The busiest member of a single stripe. `Survey.steps` averages over stripes first."""
    fan_in: Ints = NO_ROWS
    """The most arrivals that a member reduces into one chunk."""
    fan_out: Ints = NO_ROWS
    """The most peers to which it sends one chunk."""
    merging: Floats = _NO_STEPS
    """The share of its WRITEs that are left if neighbouring chunks merge."""
    receivers: Ints = NO_ROWS
    senders: Ints = NO_ROWS
    """The most peers that it sends to, and hears from."""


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
    details: _Details = field(default_factory=_Details)

    @property
    def bridging_members(self) -> float:
        """How many members of a rack share its uplinks, counted by the load of the busiest."""
        remote = self.total.remote.item()
        return self.total.of_rack.item() / remote if remote else 1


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
    RACK_OUT = 8
    RACK_IN = 9


class _Shape(NamedTuple):
    fan_in: int
    fan_out: int
    merging: float
    receivers: int
    senders: int


def survey(problem: Problem, algorithm: Algorithm, limit: int) -> Survey:
    """Raises `HcclError` if one stripe needs more than `limit` transfers."""
    n, parts = problem.members, chunks_in_block(problem, algorithm)
    operands = problem.system.chip.nmc.operands
    chunks = slice_blocks(problem, parts, np.array([0.0, 1.0]), np.array([0]), 1)
    nobody = np.zeros(0, np.int32)
    steps = route(problem, algorithm, chunks, parts, limit) or [Step(nobody, nobody, nobody, False)]
    shapes = [_shape(step) for step in steps]

    def loads_of(steps: list[Step], chunks: Chunks, stripes: int) -> Iterator[Floats]:
        for step, shape in zip(steps, shapes, strict=False):
            size = chunks.spans.bytes[step.chunk]
            load = _load(step, shape, size, problem.rack, operands) / stripes
            load[_Row.WAITS] = np.minimum(load[_Row.WAITS], 1)  # one serves all of a step's flags
            yield load

    peak, total = _busiest_and_total(loads_of(steps, chunks, 1))
    mean, samples, stripe_chunks = peak, 1, len(chunks.wave)
    transfers = sum(len(step.chunk) for step in steps)
    may_vary = problem.racks > 1 and algorithm not in _ALIKE_IN_EVERY_STRIPE
    if may_vary and 0 < transfers <= _SAMPLE_TRANSFERS // 2:
        # Routes between racks may differ from stripe to stripe, to even out load.
        samples = min(_MOST_SAMPLES, _SAMPLE_TRANSFERS // transfers)
        chunks = _repeated(chunks, samples)
        steps = route(problem, algorithm, chunks, parts, limit * samples)
        mean, total = _busiest_and_total(loads_of(steps, chunks, samples))

    talks = np.zeros((n, n), bool)
    for step in steps:
        talks[step.source, step.target] = talks[step.target, step.source] = True
    wqes = float(total[[_Row.WRITES, _Row.WAITS, _Row.REDUCTIONS]].sum())
    same_rack = problem.rack == problem.rack[:, None]
    details = _Details(_as_load(peak), *(np.array(column) for column in zip(*shapes, strict=True)))
    return Survey(
        parts=parts,
        steps=_as_load(mean),
        total=_as_load(total.max(axis=1, keepdims=True)),
        levels=np.array([_levels(int(arrivals), operands) for arrivals in details.fan_in]),
        received=float((total[_Row.LOCAL_IN] + total[_Row.REMOTE_IN]).max()),
        local_peers=int((talks & same_rack).sum(axis=1).max()),
        remote_peers=int((talks & ~same_rack).sum(axis=1).max()),
        wqes=max(wqes, stripe_chunks),  # a chunk that stays where it is takes a copy
        details=details,
    )


def _repeated(chunks: Chunks, times: int) -> Chunks:
    count = len(chunks.wave)
    rows, stripe = np.tile(np.arange(count), times), np.repeat(np.arange(times), count)
    return Chunks(
        spans=chunks.spans.take(rows), wave=stripe, stripe=stripe, number=chunks.number[rows]
    )


def _shape(step: Step) -> _Shape:
    """The members that send and receive the most chunks stand for all."""
    if not len(step.chunk):
        return _Shape(0, 0, 1, 0, 0)
    sent = step.source == np.bincount(step.source).argmax()
    received = step.target == np.bincount(step.target).argmax()
    target, chunk = step.target[sent], step.chunk[sent]
    order = np.lexsort((chunk, target))
    runs = run_starts(target[order], chunk[order] - np.arange(len(order)))
    return _Shape(
        fan_in=int(np.bincount(step.chunk[received]).max()) * step.reduces,
        fan_out=int(np.bincount(chunk).max()),
        merging=float(runs.mean()),
        receivers=int(np.count_nonzero(np.bincount(target))),
        senders=int(np.count_nonzero(np.bincount(step.source[received]))),
    )


def _levels(arrivals: int, operands: int) -> int:
    """The height of the tree that reduces them with a member's own value."""
    return next(level for level in itertools.count() if operands**level > arrivals)


def _load(step: Step, shape: _Shape, size: Ints, rack: Ints, operands: int) -> Floats:
    """A row for each `_Row`, and a column for each member."""
    n = len(rack)
    load = np.zeros((len(_Row), n))
    tier = n * (rack[step.source] != rack[step.target])  # puts the remote bins after the local ones
    sizes_out, sizes_in = (np.bincount(tier + x, size, 2 * n) for x in (step.source, step.target))
    load[_Row.LOCAL_OUT], load[_Row.REMOTE_OUT] = sizes_out.reshape(2, n)
    load[_Row.LOCAL_IN], load[_Row.REMOTE_IN] = sizes_in.reshape(2, n)
    load[_Row.RACK_OUT] = np.bincount(rack, load[_Row.REMOTE_OUT])[rack]
    load[_Row.RACK_IN] = np.bincount(rack, load[_Row.REMOTE_IN])[rack]
    received = np.bincount(step.target, minlength=n)
    load[_Row.WRITES] = np.bincount(step.source, minlength=n)
    load[_Row.WAITS] = received
    if shape.fan_in:
        load[_Row.REDUCED] = load[_Row.LOCAL_IN] + load[_Row.REMOTE_IN]
        reduces = math.ceil(shape.fan_in / (operands - 1))
        nops = (reduces - 1) // 2  # they join the subtrees
        load[_Row.REDUCTIONS] = received / shape.fan_in * (reduces + nops)
    return load


def _busiest_and_total(loads: Iterable[Floats]) -> tuple[Floats, Floats]:
    """The greatest load of each step, and each member's load over all steps."""
    busiest: list[Floats] = []
    total: Floats = np.zeros((len(_Row), 1))
    for load in loads:
        busiest.append(load.max(axis=1))
        total = total + load
    return np.array(busiest).T, total


def _as_load(rows: Floats) -> Load:
    return Load(
        local=np.maximum(rows[_Row.LOCAL_OUT], rows[_Row.LOCAL_IN]),
        remote=np.maximum(rows[_Row.REMOTE_OUT], rows[_Row.REMOTE_IN]),
        reduced=rows[_Row.REDUCED],
        writes=rows[_Row.WRITES],
        waits=rows[_Row.WAITS],
        reductions=rows[_Row.REDUCTIONS],
        of_rack=np.maximum(rows[_Row.RACK_OUT], rows[_Row.RACK_IN]),
    )
