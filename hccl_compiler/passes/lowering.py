"""Lowers one tuned collective to work packets, by running the passes on each of its lanes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.allocator import Tier
from hccl_compiler.collective import Kind
from hccl_compiler.columns import Floats, Ints, run_numbers
from hccl_compiler.passes._repeats import Pattern, Unlinked, alike_edges, can_repeat, members_after
from hccl_compiler.passes._wave import SMALL_SCRATCH_BYTES
from hccl_compiler.passes.assembly import Assembly
from hccl_compiler.passes.chunking import (
    Chunks,
    Problem,
    buffer_bytes,
    deal_blocks,
    route,
    slice_blocks,
)
from hccl_compiler.passes.dataflow import trace_values
from hccl_compiler.passes.encode import Links, encode
from hccl_compiler.passes.lanes import Lane, wave_edges
from hccl_compiler.passes.schedule import MAX_CHUNK_BYTES, Timeline, order_operations
from hccl_compiler.passes.storage import place_values
from hccl_compiler.passes.tuning import Tuning
from hccl_compiler.program import MAX_WQES
from rtl.spec.wqe import ALTERNATE_ALIGNMENT, WQE_DTYPE, DType, Opcode, ReduceOp

_EXCHANGES = frozenset({Kind.ALL_TO_ALL, Kind.ALL_TO_ALL_V, Kind.SEND_RECV})
LANDING_ALIGNMENT = 2 * ALTERNATE_ALIGNMENT  # the widest beat, so that all launches take as long
_LEAST_PACKETS_TO_ROUND = 2.5
_SMALLEST_COPY_BYTES = 1 << 15
_LARGEST_COPY_BYTES = MAX_CHUNK_BYTES // 64

_Space = Literal["scratch", "landing", "flags"]


class _Known(NamedTuple):
    """A lane that has been through the passes."""

    pattern: Pattern
    spaces: list[tuple[_Space, int]]
    """Those that it took, with their sizes."""
    stripe: int


@dataclass(frozen=True, kw_only=True)
class Lowering:
    assembly: Assembly
    problem: Problem
    tuning: Tuning
    prefix: str
    """Starts the name of each buffer."""
    memory: Tier

    def run(self, inputs: Ints, outputs: Ints) -> None:
        """Adds the collective's packets, given the address of each member's input and output."""
        collective = self.problem.collective
        if collective.in_place and collective.kind in _EXCHANGES:
            inputs = self._snapshot(inputs)
        if can_repeat(self.problem, self.tuning):
            self._lower_alike_lanes(inputs, outputs)
        else:
            for number in range(len(self.tuning.lanes)):
                self._lower_lane(number, inputs, outputs)
        self.assembly.end_packet()
        self.assembly.scratch.free_all()

    def _lower_lane(self, number: int, inputs: Ints, outputs: Ints) -> None:
        lane, chunks = self.tuning.lanes[number], self._chunks(number, self._edges(number))
        if len(chunks.wave):
            take = partial(self._take, number)
            wqes, counts = self._encode(lane, chunks, inputs, outputs, take, self._links(number))
            window = self._window(lane)
            self.assembly.add(self._group, counts, wqes, engine=lane.engine, window=window)

    def _lower_alike_lanes(self, inputs: Ints, outputs: Ints) -> None:
        """Runs the passes for the first lane of each kind, and moves its WQEs for the others."""
        problem, tuning = self.problem, self.tuning
        known: dict[tuple[bytes, int], _Known] = {}
        for number, lane in enumerate(tuning.lanes):
            chunks = self._chunks(number, alike_edges(problem, tuning, number, self._edges(number)))
            if not len(chunks.wave):
                continue
            window, stripe = self._window(lane), int(chunks.stripe[0])
            starts = [int(each[0] + chunks.spans.input_offset[0]) for each in (inputs, outputs)]
            kind = chunks.spans.bytes.tobytes(), window
            if kind in known:
                starts += [self._take(number, *space).start for space in known[kind].spaces]
            else:
                spaces: list[tuple[_Space, int]] = []
                take = partial(self._take_and_note, number, spaces, starts)
                wqes, counts = self._encode(lane, chunks, inputs, outputs, take, Unlinked())
                known[kind] = _Known(Pattern(wqes, counts, starts), spaces, stripe)
            pattern, members = (
                known[kind].pattern,
                members_after(problem, stripe - known[kind].stripe),
            )
            wqes = pattern.placed(starts, members, self._links(number))
            ranks = self._group[members]
            self.assembly.add(ranks, pattern.counts, wqes, engine=lane.engine, window=window)

    def _encode(
        self,
        lane: Lane,
        chunks: Chunks,
        inputs: Ints,
        outputs: Ints,
        take: Callable[[_Space, int], range],
        links: Links,
    ) -> tuple[NDArray[np.void], Ints]:
        """Takes a lane through the passes. Gives what `encode` does."""
        problem, tuning = self.problem, self.tuning
        steps = route(problem, tuning.algorithm, chunks, tuning.parts, MAX_WQES)
        timeline, early_waves = self._timeline(lane), tuning.early_waves
        if early_waves:
            early_waves = max(early_waves, timeline.waves_before_first_arrival(tuning.waves))
        landing = range(0)

        def allocate_landing(size: int) -> int:
            nonlocal landing
            landing = take("landing", size)
            return landing.start

        placed = place_values(
            problem,
            chunks,
            trace_values(steps, chunks, problem.members, problem.system.chip.nmc.operands),
            inputs=inputs,
            outputs=outputs,
            staging=tuning.estimate.staging,
            allocate_scratch=lambda size: take("scratch", size).start,
            early_waves=early_waves,
            allocate_landing=allocate_landing,
        )
        schedule = order_operations(placed, chunks, timeline, problem.members)
        del steps, placed
        return encode(
            schedule,
            problem.collective,
            links,
            window=self._window(lane),
            allocate_flags=lambda size: take("flags", size).start,
            landing=landing,
        )

    def _links(self, number: int) -> Links:
        lane = self.tuning.lanes[number]
        return _Links(self.assembly, self._group, self.problem.rack, number, lane)

    def _take(self, number: int, space: _Space, size: int) -> range:
        name = f"{space}{number}"
        if space == "landing":
            return self._landing(name, size)
        start = self._scratch(name, size) if space == "scratch" else self._flags(name, size)
        return range(start, start + size)

    def _take_and_note(
        self,
        number: int,
        spaces: list[tuple[_Space, int]],
        starts: list[int],
        space: _Space,
        size: int,
    ) -> range:
        taken = self._take(number, space, size)
        spaces.append((space, size))
        starts.append(taken.start)
        return taken

    @property
    def _group(self) -> Ints:
        return np.array(self.problem.collective.group, np.int64)

    def _edges(self, lane: int) -> Floats:
        lanes, waves = self.tuning.lanes, self.tuning.waves
        expected = self.tuning.estimate
        edges = wave_edges(
            lanes, lane, waves, staggered=expected.staggered, sizes=expected.timeline.sizes
        )
        if expected.timeline.sizes:
            chunk = self.problem.largest_block / self.tuning.parts
            edges = _in_whole_packets(edges, self.problem.system.mtu / chunk)
        return edges

    def _chunks(self, lane: int, edges: Floats) -> Chunks:
        lanes, waves = self.tuning.lanes, self.tuning.waves
        stripes = lane * (waves | 1) + np.arange(waves)  # odd, so that lanes differ in each wave
        if self.tuning.dealt:
            return deal_blocks(self.problem, edges, stripes)
        return slice_blocks(self.problem, self.tuning.parts, edges, stripes, len(lanes) * waves)

    def _timeline(self, lane: Lane) -> Timeline:
        """Within a rack, a NIC with less to send than the others has a quicker pace."""
        timeline, lanes = self.tuning.estimate.timeline, self.tuning.lanes
        # With several steps, that would put a wave's later ones behind too many first ones.
        if self.problem.racks > 1 or len(timeline.flight) > 1:
            return timeline
        load = np.bincount([each.nic for each in lanes], [each.share for each in lanes])
        return replace(timeline, pace=timeline.pace * load[lane.nic] / load.max())

    def _window(self, lane: Lane) -> int:
        sharing = sum(each.engine == lane.engine for each in self.tuning.lanes)
        return self.assembly.window(sharing)

    def _tier(self, size: int) -> Tier:
        """Takes only a part of the SRAM that is left, as later lanes and all flags need some."""
        spare = self.assembly.allocator.spare("sram")
        is_small = size <= min(SMALL_SCRATCH_BYTES, spare // 8)
        return "sram" if is_small or (self.memory == "sram" and size <= spare // 2) else "hbm"

    def _scratch(self, name: str, size: int) -> int:
        return self.assembly.scratch.take(self.prefix + name, size, self._tier(size))

    def _landing(self, name: str, size: int) -> range:
        """The half of a new buffer that odd launches use."""
        half = -(-size // LANDING_ALIGNMENT) * LANDING_ALIGNMENT
        buffer = self.assembly.shared_buffer(self.prefix + name, 2 * half, self._tier(2 * half))
        return range(buffer.address, buffer.address + half)

    def _flags(self, name: str, size: int) -> int:
        tier = self.assembly.flag_tier(size)
        return self.assembly.shared_buffer(self.prefix + name, size, tier, b"").address

    def _snapshot(self, inputs: Ints) -> Ints:
        """Copies the inputs aside in a packet of its own, as outputs overwrite other blocks."""
        collective, chip = self.problem.collective, self.problem.system.chip
        blocks = self.problem.blocks
        sizes = np.zeros(collective.members, np.int64)
        np.add.at(sizes, blocks.source, blocks.bytes)
        largest = buffer_bytes(collective)[0]
        if not largest:
            return inputs
        copy = self._scratch("snapshot", largest)
        # One piece for each engine, unless that would be very small or very large.
        piece = -(-largest // (chip.engines * _SMALLEST_COPY_BYTES)) * _SMALLEST_COPY_BYTES
        piece = min(piece, _LARGEST_COPY_BYTES)
        starts = np.arange(0, largest, piece)
        for engine in range(min(chip.engines, len(starts))):
            offset = starts[engine :: chip.engines]
            length = np.minimum(sizes[:, None] - offset, piece)
            member, column = np.nonzero(length > 0)
            wqes = np.zeros(len(member), WQE_DTYPE)
            wqes["opcode"], wqes["op"], wqes["dtype"] = Opcode.REDUCE, ReduceOp.COPY, DType.UINT8
            wqes["source"], wqes["target"] = inputs[member] + offset[column], copy + offset[column]
            wqes["length"] = length[member, column]
            counts = np.bincount(member, minlength=collective.members)
            window = min(chip.nmc.queue_depth, chip.engine_credits)
            self.assembly.add(self._group, counts, wqes, engine=engine, window=window)
        self.assembly.end_packet()
        return np.full(collective.members, copy)


def _in_whole_packets(edges: Floats, packet: float) -> Floats:
    """Ends the waves at multiples of `packet`, as long as they are large enough to allow that."""
    start = float(edges[0])
    rounded: Floats = start + np.rint((edges - start) / packet) * packet
    is_large = np.append(np.diff(edges) > _LEAST_PACKETS_TO_ROUND * packet, False)
    return np.where(is_large, rounded, edges)


@dataclass(frozen=True)
class _Links:
    """The QPs and memory regions of one lane, as `encode` asks for them."""

    assembly: Assembly
    group: Ints
    rack: Ints
    number: int
    lane: Lane

    def between(self, member: Ints, peer: Ints) -> tuple[Ints, Ints]:
        members = len(self.group)
        if len(member) > members**2:  # so pairs repeat, and each is looked up only once
            pair = member * members + peer
            talks = np.bincount(pair) > 0
            nic, qp = self.between(*np.divmod(np.flatnonzero(talks), members))
            row = run_numbers(talks)[pair]
            return nic[row], qp[row]
        nic = np.where(self.rack[member] == self.rack[peer], self.lane.nic, self.lane.bridge)
        ranks = self.group[member], self.group[peer]
        return self.assembly.connections.links(self.number, *ranks, nic)

    def rkey(self, address: Ints) -> Ints:
        return self.assembly.rkey(address)
