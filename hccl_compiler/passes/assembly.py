"""Collects the subgraphs, buffers and QPs of some collectives into one program.

Lanes are compiled one after another, each for all ranks, but a program lists its subgraphs rank by
rank. Were the example's WQEs added as two lanes, they would be interleaved like this. Each rank's
first subgraph gains a SET, which raises the launch counter:

>>> assembly = Assembly(system, ranks=3)
>>> for lane in range(2):
...     assembly.add(np.arange(3), counts, wqes, engine=0, window=16)
>>> subgraphs = assembly.finish([]).subgraphs
>>> table(rank=subgraphs["rank"], first=subgraphs["first"], count=subgraphs["count"])
row    rank   first   count
  0       0       0       5
  1       0       5       4
  2       1       9       3
  3       1      12       2
  4       2      14       3
  5       2      17       2
"""

from collections import defaultdict, deque
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.allocator import FIRST_RKEY, Allocator, Tier
from hccl_compiler.columns import Ints, joined, positions, stable_order
from hccl_compiler.errors import HcclError
from hccl_compiler.image import code_bytes
from hccl_compiler.passes._scratch import ScratchPool
from hccl_compiler.passes.connections import Connections
from hccl_compiler.passes.lanes import window_of
from hccl_compiler.program import MAX_WQES, SUBGRAPH_DTYPE, Buffer, Operation, Program
from hccl_compiler.system import System
from rtl.spec.config import MAX_WINDOW
from rtl.spec.wqe import LAUNCH_FLAG_BYTES, WQE_BYTES, WQE_DTYPE, Mode, Opcode

RAW_WQE = np.dtype((np.void, WQE_BYTES))  # copies whole, where WQE_DTYPE copies field by field


@dataclass(frozen=True)
class _Section:
    """One subgraph on each of some ranks."""

    packets: Ints
    engine: int
    window: int
    ranks: Ints
    counts: Ints


@dataclass(frozen=True)
class Share:
    """What one stream may use of each engine. Streams that keep to it never wait for each other."""

    slots: int
    credits: int


class Assembly:
    def __init__(self, system: System, ranks: int, *, streams: int = 1) -> None:
        """`streams` is the number of those that communicate."""
        chip = system.chip
        self.share = Share(chip.engine.subgraph_slots // streams, chip.engine_credits // streams)
        self.allocator = Allocator(system)
        self.connections = Connections(system, ranks)
        self._pools: defaultdict[int, ScratchPool] = defaultdict(self._new_pool)
        self.scratch = self._pools[0]
        self._system, self._ranks, self._streams = system, ranks, streams
        self._is_counted = np.zeros(ranks, bool)
        """The ranks that raise the launch counter already."""
        self._sections: list[_Section] = []
        self._wqes: deque[NDArray[np.void]] = deque()
        self._wqe_count = 0
        self._packets = np.zeros(ranks, np.int64)
        """The packet that each rank's next subgraph goes into."""
        self._is_packet_empty = True
        self._first_engine = 0
        self._open: dict[Tier, tuple[int, int]] = {}
        """For each tier that peers write to, in order of region, the span that they may write."""

    def move_to(self, ranks: Ints, packets: Ints | int, streams: tuple[int, int]) -> None:
        """Puts the next operation into these packets.

        `streams` are those of its lowest and its highest rank, which differ only for a send and its
        receive. They choose its QPs and scratch space, and the engine on which its lanes begin.
        """
        self._packets[ranks] = packets
        self.connections.owner = streams
        self.scratch = self._pools[streams[0]] if len(set(streams)) == 1 else self._new_pool()
        self._first_engine = min(streams) * self._system.chip.engines // self._streams

    def _new_pool(self) -> ScratchPool:
        return ScratchPool(lambda name, size, tier: self.shared_buffer(name, size, tier).address)

    def window(self, subgraphs: int) -> int:
        """For each of so many subgraphs that a packet has on one engine."""
        if self._streams == 1:  # those that do not fit wait for their turn
            return window_of(self._system.chip, subgraphs)
        if subgraphs > min(self.share.slots, self.share.credits):
            raise HcclError(
                f"it needs {subgraphs} subgraphs on one engine, but each of {self._streams} "
                f"streams that communicate has {self.share.slots} slots and "
                f"{self.share.credits} credits"
            )
        return min(MAX_WINDOW, self.share.credits // subgraphs)

    def shared_buffer(
        self, name: str, size: int, tier: Tier, initial: bytes | None = None
    ) -> Buffer:
        """A buffer that peers may write. One region a tier serves a stream of any length."""
        buffer = self.allocator.buffer(name, size, tier, initial=initial)
        if size:
            start, _ = self._open.get(tier, (buffer.address, 0))
            self._open[tier] = start, buffer.address + size
        return buffer

    def flag_tier(self, size: int) -> Tier:
        return "sram" if size <= self.allocator.spare("sram") else "hbm"

    def rkey(self, address: Ints) -> Ints:
        key = np.zeros(len(address), np.int64)
        for region, (start, end) in enumerate(self._open.values()):
            key[(start <= address) & (address < end)] = FIRST_RKEY + region
        return key

    def add(
        self, ranks: Ints, counts: Ints, wqes: NDArray[np.void], *, engine: int, window: int
    ) -> None:
        """A subgraph for each rank in the current packet, of the next `counts` of `wqes`."""
        has_work = counts > 0
        uncounted = has_work & ~self._is_counted[ranks]
        if uncounted.any() and wqes["mode"].any():
            firsts = (np.cumsum(counts) - counts)[uncounted]
            wqes = np.insert(wqes.view(RAW_WQE), firsts, self._count_launch()).view(WQE_DTYPE)
            counts = counts + uncounted
            self._is_counted[ranks[uncounted]] = True
        if has_work.any():
            ranks, engine = (
                ranks[has_work],
                (engine + self._first_engine) % self._system.chip.engines,
            )
            self._sections.append(
                _Section(self._packets[ranks], engine, window, ranks, counts[has_work])
            )
            self._is_packet_empty = False
            self._wqes.append(wqes)
        self._wqe_count += len(wqes)
        if self._wqe_count > MAX_WQES:
            raise HcclError(f"the program needs more than the limit of {MAX_WQES:,} WQEs")

    @cached_property
    def _launch_counter(self) -> int:
        """Its address. It is allocated when it is first used."""
        size = LAUNCH_FLAG_BYTES
        return self.allocator.buffer("launches", size, self.flag_tier(size), initial=b"").address

    def _count_launch(self) -> NDArray[np.void]:
        """The SET that raises the launch counter."""
        wqe = np.zeros(1, WQE_DTYPE)
        wqe["opcode"], wqe["mode"], wqe["target"] = Opcode.SET, Mode.SIGNAL, self._launch_counter
        return wqe.view(RAW_WQE)

    def end_packet(self) -> None:
        if not self._is_packet_empty:
            self._packets += 1
        self._is_packet_empty = True

    def finish(self, operations: list[Operation], *stream_tables: NDArray[np.void]) -> Program:
        """The program has room for the image of a graph's `stream_tables`, but not the tables."""
        launch_counter = self._launch_counter  # even if nothing is sent, so that it can relaunch
        sections = self._sections
        sizes = [len(section.ranks) for section in sections]
        rank = joined(*(section.ranks for section in sections))
        count = joined(*(section.counts for section in sections))
        packet = joined(*(section.packets for section in sections))
        order = stable_order(rank << 32 | packet)
        # Where each subgraph's WQEs start once the subgraphs are sorted by rank.
        first = (np.cumsum(count[order]) - count[order])[positions(order)]
        subgraphs = np.zeros(len(rank), SUBGRAPH_DTYPE)
        subgraphs["rank"], subgraphs["count"], subgraphs["first"] = rank, count, first
        subgraphs["packet"] = packet
        for name in ("engine", "window"):
            subgraphs[name] = np.repeat([getattr(section, name) for section in sections], sizes)

        wqes = np.zeros(count.sum(), RAW_WQE)
        for section, firsts in zip(sections, np.split(first, np.cumsum(sizes)), strict=False):
            # How far each subgraph moves, from its place in the section to that in the program.
            shift = firsts - (np.cumsum(section.counts) - section.counts)
            rows = np.repeat(shift, section.counts) + np.arange(int(section.counts.sum()))
            wqes.put(rows, self._wqes.popleft().view(RAW_WQE))  # frees as it goes
        for start, end in self._open.values():
            self.allocator.region(start, end - start)
        return Program(
            system=self._system,
            ranks=self._ranks,
            operations=tuple(operations),
            wqes=wqes.view(WQE_DTYPE),
            subgraphs=subgraphs[order],
            connections=self.connections.table(),
            buffers=tuple(self.allocator.buffers),
            regions=tuple(self.allocator.regions),
            code_address=self.allocator.code(code_bytes(subgraphs, *stream_tables)),
            launch_counter=launch_counter,
        )
