"""Cuts a collective's data into chunks, and has an algorithm route them.

A block is a run of bytes that the collective moves from one place to another, such as one member's
share for one peer. A stripe takes a slice of every block, and cuts each slice into chunks.

The example has one block, to which everyone (-1) contributes and which member 0 needs. Two waves
would each take half of it:

>>> problem = pose(collective, system)
>>> halves = slice_blocks(problem, 1, np.array([0, 0.5, 1]), np.arange(2), total_stripes=2)
>>> table(wave=halves.wave, source=halves.spans.source, target=halves.spans.target,
...       offset=halves.spans.input_offset, bytes=halves.spans.bytes)
row    wave  source  target  offset   bytes
  0       0      -1       0       0     128
  1       1      -1       0     128     128

We go on with a single wave, and so a single chunk. `direct` routes it in one step:

>>> chunks = slice_blocks(problem, 1, np.array([0.0, 1.0]), np.arange(1), total_stripes=1)
>>> steps = route(problem, DIRECT, chunks, 1, limit=100)
>>> table(chunk=steps[0].chunk, source=steps[0].source, target=steps[0].target)
row   chunk  source  target
  0       0       2       0
  1       0       1       0
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from hccl_compiler.collective import Collective, Kind
from hccl_compiler.columns import (
    NO_ROWS,
    Floats,
    Ints,
    offsets_in_runs,
    positions,
    run_starts,
    stable_order,
)
from hccl_compiler.errors import HcclError
from hccl_compiler.plan import Algorithm, Plan, Step
from hccl_compiler.system import System

EVERYONE = -1
"""As a source, all members contribute. As a target, all need the result."""

_WHOLE_BUFFER = frozenset({Kind.ALL_REDUCE, Kind.REDUCE, Kind.BROADCAST})
_BEAT_BYTES, _PACKET_BYTES = 64, 4096
_GRANULES_IN_CHUNK = 256  # so that rounding to granules changes a chunk by less than 0.4%
_MAX_CHUNKS_IN_BLOCK = 1 << 16
_LEAST_SHARE_OF_CHUNK = 0.5
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # its multiples fall evenly between whole numbers


@dataclass(frozen=True, kw_only=True)
class Spans:
    """Runs of bytes that go from one place in an input to one place in an output."""

    source: Ints
    target: Ints
    """The member that has the bytes and the member that needs them. Either may be `EVERYONE`."""
    input_offset: Ints
    output_offset: Ints
    bytes: Ints

    def take(self, rows: Ints, skip: Ints | int = 0, size: Ints | None = None) -> "Spans":
        """Some of the rows, each cut to `size` bytes that start `skip` bytes in."""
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
    """The rack of each member, counting only the racks that the group is in."""
    blocks: Spans

    @property
    def members(self) -> int:
        return len(self.rack)

    @property
    def racks(self) -> int:
        return int(self.rack.max()) + 1

    @cached_property
    def copied_bytes(self) -> int:
        """The most that a member copies from its own input to its output."""
        blocks = self.blocks
        is_own = (blocks.source == blocks.target) | (blocks.target == EVERYONE)
        return int(blocks.bytes[is_own].max(initial=0)) * (not self.collective.in_place)

    @cached_property
    def largest_block(self) -> int:
        return int(self.blocks.bytes.max(initial=0))


@dataclass(frozen=True, kw_only=True)
class Chunks:
    """The chunks of one lane, in order of wave. Those of a wave enter the pipeline together."""

    spans: Spans
    wave: Ints
    stripe: Ints
    """A number for the wave that no wave of another lane shares."""
    number: Ints
    """The chunk's number within its stripe."""
    dealt: bool = False
    """Whether the waves hold whole blocks."""
    rack: Ints = field(default_factory=lambda: NO_ROWS)
    """The rack of each member, if there are several."""

    def turn(self, sender: Ints, receiver: Ints, members: int) -> Ints:
        """When a member sends to each peer, such that no two send to the same one at once (incast).

        It starts with the next member up. It goes round each other rack in the same way, and round
        its own last, as that is nearest. If blocks are dealt, a wave holds only some rounds of a
        tournament, and all members take those in the same order.
        """
        if np.size(sender) > members**2:  # so pairs repeat, and each is worked out only once
            turns = self.turn(*np.divmod(np.arange(members**2), members), members)
            return turns[sender * members + receiver]
        if self.dealt:
            return (receiver + sender) % members
        if not self.rack.any():
            return (receiver - sender) % members
        sizes, by_rack = np.bincount(self.rack), stable_order(self.rack)
        slot = offsets_in_runs(run_starts(self.rack[by_rack]))[positions(by_rack)]
        near, far = self.rack[sender], self.rack[receiver]
        racks_away = (far - near - 1) % len(sizes)
        return racks_away * sizes.max() + (slot[receiver] - slot[sender]) % sizes[far]


def buffer_bytes(collective: Collective) -> tuple[int, int]:
    """The sizes of the largest input and of the largest output."""
    if collective.splits is None:
        root = collective.root
        counts = collective.input_count(root), collective.output_count(root)
    else:
        splits = _matrix(collective.splits)
        counts = splits.sum(axis=1).max(), splits.sum(axis=0).max()
    return int(counts[0]) * collective.element_bytes, int(counts[1]) * collective.element_bytes


def _matrix(splits: tuple[tuple[int, ...], ...]) -> Ints:
    """A row at a time, so that a Ctrl-C need not wait for millions of numbers."""
    return np.stack([np.fromiter(row, np.int64, len(row)) for row in splits])


def pose(collective: Collective, system: System) -> Problem:
    """Raises `HcclError` if the system's network does not join the members."""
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
    # `ends` is the source, the target, the input offset and the output offset. They broadcast.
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
            size = _matrix(collective.splits or ()) * collective.element_bytes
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
    if not 1 <= count <= _MAX_CHUNKS_IN_BLOCK:
        raise HcclError(f"a stripe has 1 to {_MAX_CHUNKS_IN_BLOCK} chunks, not {count}")
    return count


def slice_blocks(
    problem: Problem, parts: int, edges: Floats, stripes: Ints, total_stripes: int
) -> Chunks:
    """Wave w takes the fraction from `edges[w]` to `edges[w + 1]` of every block, in `parts`."""
    blocks = problem.blocks
    granule = _granule(blocks.bytes / (parts * total_stripes), problem.collective.element_bytes)
    unit = granule * parts  # so that the chunks of a stripe, and so the ranks' loads, are equal
    # A row for each edge and a column for each block. The last wave also takes what is left over.
    fraction = edges[:, None]
    whole_units = (fraction * (blocks.bytes // unit)).astype(np.int64)
    cuts = np.where(fraction < 1, whole_units * unit, blocks.bytes)
    if problem.collective.kind == Kind.ALL_TO_ALL_V and problem.racks > 1 and total_stripes > 1:
        cuts = _sparing_small_blocks(problem, cuts, fraction, total_stripes)

    # These have a row for each slice that is not empty.
    keeps_empty = problem.collective.kind == Kind.BARRIER
    starts, ends = cuts[:-1].ravel(), cuts[1:].ravel()
    slices = np.flatnonzero((starts != ends) | keeps_empty)
    wave, block = np.divmod(slices, len(blocks.bytes))
    skip, size, number = starts[slices], ends[slices] - starts[slices], block

    if parts > 1:  # the last part likewise takes what is left over
        part, granule, size = np.arange(parts + 1), granule[block, None], size[:, None]
        bounds = np.where(part < parts, size // granule * part // parts * granule, size)
        sizes = np.diff(bounds, axis=1)
        row, part = np.nonzero((sizes > 0) | keeps_empty)
        wave, block, number = wave[row], block[row], block[row] * parts + part
        skip, size = skip[row] + bounds[row, part], sizes[row, part]
    return Chunks(
        spans=blocks.take(block, skip, size),
        wave=wave,
        stripe=stripes[wave],
        number=number,
        rack=problem.rack,
    )


def _sparing_small_blocks(problem: Problem, cuts: Ints, fraction: Floats, stripes: int) -> Ints:
    """Cuts a block that is far smaller than the largest into fewer pieces than there are stripes.

    The largest block decides the stripes. In a skewed exchange, a slice of every other block for
    each of them would be mostly WQEs of a few bytes, and each relay multiplies those.
    """
    size = problem.blocks.bytes
    wanted = problem.largest_block / stripes * _LEAST_SHARE_OF_CHUNK
    piece = int(wanted) // _BEAT_BYTES * _BEAT_BYTES
    if not piece:
        return cuts
    pieces = np.maximum(size // piece, 1)
    # Each block starts at another point between two pieces, so that all stripes get their share.
    phase = np.arange(len(size)) * _GOLDEN_RATIO % 1
    before = (fraction * pieces + phase).astype(np.int64)
    return np.where(pieces < stripes, np.where(before < pieces, before * piece, size), cuts)


def units_in_block(problem: Problem, parts: int, total_stripes: int) -> int:
    """How many pieces of the largest block `slice_blocks` shares out among the waves."""
    chunk_bytes = np.array([problem.largest_block / (parts * total_stripes)])
    granule = _granule(chunk_bytes, problem.collective.element_bytes)
    return problem.largest_block // (granule.item() * parts)


def deal_blocks(problem: Problem, edges: Floats, stripes: Ints) -> Chunks:
    """Wave w takes whole blocks, about the fraction from `edges[w]` to `edges[w + 1]` of them.

    For so many racks that slicing every block would take too many WQEs. Each wave gets all that
    passes between some pairs of racks, so it still loads every rank alike.
    """
    blocks, racks = problem.blocks, problem.racks
    rack = np.append(problem.rack, 0)  # EVERYONE is -1, so it counts as rack 0
    # Pairs of racks with the same sum form a round of a round-robin tournament: each rack is in one
    # pair. The rounds are spread evenly from 0 to 1, and each goes to the wave in which it falls.
    round_of_block = (rack[blocks.source] + rack[blocks.target]) % racks
    wave_of_round = np.searchsorted(edges, (np.arange(racks) + 0.5) / racks, side="right") - 1
    wave = wave_of_round[round_of_block]
    block = np.flatnonzero((wave >= 0) & (wave < len(stripes)))  # the rest are other lanes'
    block = block[np.argsort(wave[block], kind="stable")]
    return Chunks(
        spans=blocks.take(block),
        wave=wave[block],
        stripe=stripes[wave[block]],
        number=block,
        dealt=True,
    )


def _granule(chunk_bytes: Floats, element_bytes: int) -> Ints:
    """The power of two at whose multiples a block is cut, for chunks of about the given size.

    Whole packets are best for the links, and whole beats for memory, but a coarse granule would
    make small chunks uneven. A cut never divides an element.
    """
    beat_or_less = np.minimum(chunk_bytes, _BEAT_BYTES)
    wanted = np.maximum(chunk_bytes / _GRANULES_IN_CHUNK, beat_or_less)
    size = np.clip(wanted, element_bytes, _PACKET_BYTES)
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
