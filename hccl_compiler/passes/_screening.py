"""Refuses a built-in algorithm that is sure to pass a limit, without surveying it.

A survey routes a whole stripe, which for an AllToAll on thousands of ranks takes many seconds and
gigabytes. These checks need only arithmetic, or the routes of a few chunks.

In the example, one chunk must visit two other members, so no algorithm needs fewer transfers:

>>> least_transfers(problem, parts=1)
2
"""

from dataclasses import replace

import numpy as np

from hccl_compiler.collective import REDUCING, Kind
from hccl_compiler.columns import Ints, joined
from hccl_compiler.errors import HcclError
from hccl_compiler.passes.chunking import EVERYONE, Problem, route, slice_blocks
from hccl_compiler.plan import Algorithm, Step
from hccl_compiler.program import MAX_WQES

MODEST_TRANSFERS = 1 << 21
"""In a stripe: few enough to survey in a moment."""

_SAMPLE_BLOCKS = 1 << 14
_SAMPLE_MARGIN = 1.1  # many times the error of so large a sample
_PAIRWISE = (Kind.ALL_TO_ALL, Kind.ALL_TO_ALL_V)


def least_transfers(problem: Problem, parts: int) -> int:
    """For one stripe. A chunk that all members contribute to, or all need, must visit them all."""
    blocks, others = problem.blocks, problem.members - 1
    if not len(blocks.bytes):
        return 0
    chunks = min(parts, max(1, int(blocks.bytes[0]) // problem.collective.element_bytes))
    tours = int(blocks.source[0] == EVERYONE) + int(blocks.target[0] == EVERYONE)
    return len(blocks.bytes) * chunks * max(1, tours * others)


def screen(
    problem: Problem, algorithm: Algorithm, parts: int, chunk_bytes: int | None, limit: int
) -> None:
    """Raises `HcclError` for too many WQEs or QPs, or more than `limit` transfers in a stripe."""
    transfers = least_transfers(problem, parts)
    wqes_each = 2 if problem.collective.kind in REDUCING else 1  # a WRITE, and its REDUCE
    if transfers * wqes_each > MAX_WQES:
        raise HcclError(f"it needs more than the limit of {MAX_WQES:,} WQEs")
    if chunk_bytes:
        stripes = int(problem.blocks.bytes.max(initial=0)) // parts // chunk_bytes
        if stripes * transfers > MAX_WQES:
            raise HcclError(
                f"with chunks of {chunk_bytes:,} bytes it needs at least "
                f"{stripes * transfers:,.0f} WQEs, and the limit is {MAX_WQES:,}"
            )
    if transfers > limit:
        raise HcclError(f"it needs more than {limit:,} transfers")
    if transfers > MODEST_TRANSFERS // 2 and parts == 1:
        _screen_transfers(problem, algorithm, limit)
        _screen_qps(problem, algorithm)


def _screen_transfers(problem: Problem, algorithm: Algorithm, limit: int) -> None:
    """A random sample of the blocks must keep to its share of the limit."""
    blocks = len(problem.blocks.bytes)
    if blocks > _SAMPLE_BLOCKS:
        sample = np.random.default_rng(0).integers(blocks, size=_SAMPLE_BLOCKS)
        share = _SAMPLE_MARGIN * _SAMPLE_BLOCKS / blocks
        try:
            _route_blocks(problem, algorithm, sample, int(limit * share))
        except HcclError:
            raise HcclError(f"it needs more than {limit:,} transfers") from None


def _screen_qps(problem: Problem, algorithm: Algorithm) -> None:
    """Member 0 needs a QP for each peer that it meets in moving its own blocks."""
    blocks, system = problem.blocks, problem.system
    own = np.flatnonzero((blocks.source == 0) | (blocks.target == 0))
    steps = _route_blocks(problem, algorithm, own, MAX_WQES)
    targets = (step.target[step.source == 0] for step in steps)
    sources = (step.source[step.target == 0] for step in steps)
    peers = np.unique(joined(*targets, *sources))
    local = int(np.count_nonzero(problem.rack[peers] == problem.rack[0]))
    remote = len(peers) - local
    if problem.collective.kind in _PAIRWISE:  # at best, the scale-out NICs share those peers
        remote //= max(1, system.network.scale_out_nics)
    if (needed := max(local, remote)) > system.chip.nic.qps:
        raise HcclError(
            f"it needs at least {needed:,} QPs on one NIC, "
            f"and a NIC of {system.name} has {system.chip.nic.qps:,}"
        )


def _route_blocks(problem: Problem, algorithm: Algorithm, rows: Ints, limit: int) -> list[Step]:
    part = replace(problem, blocks=problem.blocks.take(rows))
    chunks = slice_blocks(part, 1, np.array([0.0, 1.0]), np.array([0]), 1)
    return route(part, algorithm, chunks, 1, limit)
