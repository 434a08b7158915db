"""Cuts a collective's data into chunks, and has an algorithm route them."""

from dataclasses import dataclass

import numpy as np

from hccl_compiler.collective import Collective, Kind
from hccl_compiler.columns import Floats, Ints
from hccl_compiler.errors import HcclError
from hccl_compiler.plan import Algorithm, Plan, Step
from hccl_compiler.system import System

EVERYONE = -1
"""As a source, all members contribute. As a target, all need the result."""

_WHOLE_BUFFER = frozenset({Kind.ALL_REDUCE, Kind.REDUCE, Kind.BROADCAST})
_BEAT_BYTES, _PACKET_BYTES = 64, 4096


@dataclass(frozen=True, kw_only=True)
class Spans:
    """Runs of bytes that go from one place in an input to one place in an output."""

    source: Ints
    target: Ints
    input_offset: Ints
    output_offset: Ints
    bytes: Ints

    def take(self, rows: Ints, skip: Ints | int = 0, size: Ints | None = None) -> "Spans":
        return Spans(
            source=self.source[rows],
            target=self.target[rows],
            input_offset=self.input_offset[rows] + skip,
            output_offset=self.output_offset[rows] + skip,
            bytes=self.bytes[rows] if size is None else size,
        )


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A collective on a system, as blocks of data to move. No block is empty but a barrier's."""

    collective: Collective
    system: System
    rack: Ints
    blocks: Spans

    @property
    def members(self) -> int:
        return len(self.rack)

    @property
    def racks(self) -> int:
        return int(self.rack.max()) + 1


@dataclass(frozen=True, kw_only=True)
class Chunks:
    """In order of wave: the chunks of one stripe, which enter a lane's pipeline together."""

    spans: Spans
    wave: Ints
    stripe: Ints
    number: Ints


def buffer_bytes(collective: Collective) -> tuple[int, int]:
    """The sizes of the largest input and of the largest output."""
    if collective.splits is None:
        root = collective.root
        counts = collective.input_count(root), collective.output_count(root)
    else:
        splits = np.array(collective.splits, np.int64)
        counts = splits.sum(axis=1).max(), splits.sum(axis=0).max()
    return int(counts[0]) * collective.element_bytes, int(counts[1]) * collective.element_bytes


def pose(collective: Collective, system: System) -> Problem:
    group = np.array(collective.group, np.int64)
    _, firsts, rack = np.unique(
        group // system.network.rack_size, return_index=True, return_inverse=True
    )
    if len(firsts) > 1 and not system.network.scale_out_nics:
        raise HcclError(
            f"ranks {group[firsts[0]]} and {group[firsts[1]]} are in different racks, "
            f"but {system.name} has no scale-out NIC"
        )
    blocks = _blocks(collective)
    if collective.kind != Kind.BARRIER and not blocks.bytes.all():
        blocks = blocks.take(np.flatnonzero(blocks.bytes))
    return Problem(collective=collective, system=system, rack=rack, blocks=blocks)


def _blocks(collective: Collective) -> Spans:
    n, root = collective.members, collective.root
    size: Ints | int = int(collective.count) * collective.element_bytes
    each = np.arange(n)
    match collective.kind:
        case Kind.BARRIER:
            size, ends = 0, (EVERYONE, EVERYONE, 0, 0)
        case Kind.ALL_REDUCE:
            ends = EVERYONE, EVERYONE, 0, 0
        case Kind.REDUCE:
            ends = EVERYONE, root, 0, 0
        case Kind.BROADCAST:
            ends = root, EVERYONE, 0, 0
        case Kind.REDUCE_SCATTER:
            ends = EVERYONE, each, each * size, 0
        case Kind.ALL_GATHER:
            ends = each, EVERYONE, 0, each * size
        case Kind.GATHER:
            ends = each, root, 0, each * size
        case Kind.SCATTER:
            ends = root, each, each * size, 0
        case Kind.SEND_RECV:
            ends = each, (each + 1) % n, 0, 0
        case Kind.ALL_TO_ALL:
            ends = each[:, None], each, each * size, each[:, None] * size
        case Kind.ALL_TO_ALL_V:
            size = np.array(collective.splits, np.int64) * collective.element_bytes
            ends = each[:, None], each, size.cumsum(axis=1) - size, size.cumsum(axis=0) - size
    source, target, inputs, outputs, sizes = map(np.ravel, np.broadcast_arrays(*ends, size))
    return Spans(
        source=source, target=target, input_offset=inputs, output_offset=outputs, bytes=sizes
    )


def chunks_in_block(problem: Problem, algorithm: Algorithm) -> int:
    """The chunks that each stripe cuts from a block."""
    kind = problem.collective.kind
    if kind not in _WHOLE_BUFFER:
        return 1
    if algorithm.chunks is None:
        return problem.members if kind == Kind.ALL_REDUCE else 1
    count = int(algorithm.chunks(kind, problem.rack))
    if not 1 <= count <= 1 << 16:
        raise HcclError(f"a stripe has 1 to {1 << 16} chunks, not {count}")
    return count


def slice_blocks(
    problem: Problem, parts: int, edges: Floats, stripes: Ints, total_stripes: int
) -> Chunks:
    """Wave w takes the fraction from `edges[w]` to `edges[w + 1]` of every block, in `parts`."""
    blocks = problem.blocks
    granule = _granule(blocks.bytes / (parts * total_stripes), problem.collective.element_bytes)
    unit = granule * parts  # so that the chunks of a stripe, and so the ranks' loads, are equal
    fraction = edges[:, None]
    cuts = np.where(fraction < 1, (fraction * (blocks.bytes // unit)).astype(np.int64) * unit, -1)
    cuts = np.where(cuts < 0, blocks.bytes, cuts)

    start, size, part = cuts[:-1, :, None], np.diff(cuts, axis=0)[..., None], np.arange(parts + 1)
    bounds = np.where(
        part < parts, size // granule[:, None] * part // parts * granule[:, None], size
    )
    sizes = np.diff(bounds, axis=2)
    wave, block, number = np.nonzero((sizes > 0) | (problem.collective.kind == Kind.BARRIER))
    skip = (start + bounds)[wave, block, number]
    return Chunks(
        spans=blocks.take(block, skip, sizes[wave, block, number]),
        wave=wave,
        stripe=stripes[wave],
        number=block * parts + number,
    )


def deal_blocks(problem: Problem, edges: Floats, stripes: Ints) -> Chunks:
    """Wave w takes whole blocks, about the fraction from `edges[w]` to `edges[w + 1]` of them.

    For so many racks that slicing every block would take too many WQEs. Each wave gets all that
    passes between some pairs of racks, so it still loads every rank alike.
    """
    blocks, racks = problem.blocks, problem.racks
    rack = np.append(problem.rack, 0)  # the last is that of EVERYONE
    wave_of = np.searchsorted(edges, (np.arange(racks) + 0.5) / racks, side="right") - 1
    wave = wave_of[(rack[blocks.source] + rack[blocks.target]) % racks]
    block = np.flatnonzero((wave >= 0) & (wave < len(stripes)))
    block = block[np.argsort(wave[block], kind="stable")]
    return Chunks(
        spans=blocks.take(block), wave=wave[block], stripe=stripes[wave[block]], number=block
    )


def _granule(chunk_bytes: Floats, element_bytes: int) -> Ints:
    """Where to cut: between packets, beats or elements, the coarsest that keeps loads even."""
    fine = np.minimum(chunk_bytes, _BEAT_BYTES)
    size = np.clip(np.maximum(chunk_bytes / 256, fine), element_bytes, _PACKET_BYTES)
    return 1 << np.log2(size).astype(np.int64)


def route(
    problem: Problem, algorithm: Algorithm, chunks: Chunks, parts: int, limit: int
) -> list[Step]:
    """The algorithm's steps for these chunks, refused once they pass `limit` transfers."""
    source, target = chunks.spans.source, chunks.spans.target
    owner = np.where(source == EVERYONE, target, source)
    if problem.collective.kind in (Kind.ALL_REDUCE, Kind.BARRIER):
        owner = chunks.number * problem.members // parts
    plan = Plan(
        problem.collective.kind,
        problem.rack.copy(),
        chunk=chunks.number.copy(),
        stripe=chunks.stripe.copy(),
        owner=owner,
        destination=np.where(target == EVERYONE, owner, target),
        limit=limit,
    )
    algorithm.route(plan)
    return plan.steps
