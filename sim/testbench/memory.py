"""Memory behind AXI ports, with latency and limited bandwidth.

It is as unhelpful as the rules allow: a read takes its data when its address is accepted, and a
write takes effect only with its response. Ports are in order within themselves, and not at all
with each other.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from hccl_compiler.system import System
from rtl.common.buses import AXI_PAGE_BYTES, AxiResponse
from sim.testbench.bench import Bench
from sim.testbench.streams import ChannelSink, ChannelSource

__all__ = ["UNWRITTEN", "Bandwidth", "Memory", "ReadPort", "Tier", "WritePort", "tiers_of"]

UNWRITTEN = 0xA5
"""What memory holds at first."""
_QUEUED_BEATS = 16  # between a port and the memory, each way
_QUEUED_BURSTS = 256


@dataclass
class Bandwidth:
    """A budget of bytes that ports draw on, a beat at a time."""

    bytes_per_cycle: float = math.inf
    _spent_until: float = 0
    _refused_at: int = -1

    def take(self, cycle: int, count: int) -> bool:
        if self._is_spent(cycle):
            self._refused_at = cycle
            return False
        self._spend(cycle, count)
        return True

    def _is_spent(self, cycle: int) -> bool:
        return self._spent_until >= cycle + 1

    def _spend(self, cycle: int, count: float) -> None:
        self._spent_until = max(self._spent_until, cycle) + count / self.bytes_per_cycle


@dataclass(frozen=True)
class Tier:
    """A kind of memory. `latency` is in cycles; the default is HBM's."""

    addresses: range = range(1 << 64)
    latency: int = 285
    reads: Bandwidth = field(default_factory=Bandwidth)
    writes: Bandwidth = field(default_factory=Bandwidth)


def tiers_of(system: System) -> list[Tier]:
    tiers = []
    for tier in (system.memory.sram, system.memory.hbm):
        reads = Bandwidth(tier.gb_per_s * 1e9 / system.chip.clock_hz)
        writes = Bandwidth(reads.bytes_per_cycle) if tier.duplex else reads
        tiers.append(
            Tier(range(tier.base, tier.end), system.cycles(tier.latency_ns), reads, writes)
        )
    return tiers


class Memory:
    """Sparse memory. An access outside its tiers, or that touches `broken`, gets an AXI error.

    Ports stall each channel with probability `stall`, and add up to `jitter` cycles to each burst.
    """

    def __init__(
        self, bench: Bench, tiers: Sequence[Tier] = (), *, stall: float = 0, jitter: int = 0
    ) -> None:
        self.bench = bench
        self.tiers = list(tiers) or [Tier()]
        self.stall = stall
        self.jitter = jitter
        self.broken: list[range] = []
        self.last_write = 0
        self.pages: dict[int, bytearray] = {}

    def attach_read(self, name: str) -> "ReadPort":
        """Serves the design's `AxiRead` member `name`."""
        return ReadPort(self, f"m_axi_{name}_")

    def attach_write(self, name: str) -> "WritePort":
        """Serves the design's `AxiWrite` member `name`."""
        return WritePort(self, f"m_axi_{name}_")

    def read(self, address: int, length: int) -> bytes:
        return b"".join(self._pieces(address, length))

    def write(self, address: int, data: bytes) -> None:
        done = 0
        for piece in self._pieces(address, len(data)):
            piece[:] = data[done : done + len(piece)]
            done += len(piece)

    def _pieces(self, address: int, length: int) -> Iterator[memoryview]:
        while length:
            number, offset = divmod(address, AXI_PAGE_BYTES)
            if number not in self.pages:
                self.pages[number] = bytearray([UNWRITTEN]) * AXI_PAGE_BYTES
            piece = memoryview(self.pages[number])[offset : offset + length]
            yield piece
            address += len(piece)
            length -= len(piece)


@dataclass
class _Burst:
    address: int
    beats: int
    tier: Tier
    response: AxiResponse
    delay: int
    due: int = 0
    data: bytes = b""
    beats_done: int = 0
    strobes: list[int] = field(default_factory=list)


def _accept(memory: Memory, address: int, beats: int, width: int) -> _Burst:
    end = address + beats * width
    if address % width or address // AXI_PAGE_BYTES != (end - 1) // AXI_PAGE_BYTES:
        raise AssertionError(f"the burst of {beats} beats at {address:#x} is unaligned or too long")
    tier = next((tier for tier in memory.tiers if address in tier.addresses), None)
    response = AxiResponse.OKAY
    if tier is None:
        tier, response = Tier(), AxiResponse.DECERR
    elif any(bad.start < end and address < bad.stop for bad in memory.broken):
        response = AxiResponse.SLVERR
    delay = tier.latency + (memory.jitter and memory.bench.random.randint(0, memory.jitter))
    return _Burst(address, beats, tier, response, delay)


class ReadPort:
    def __init__(self, memory: Memory, prefix: str) -> None:
        self.bytes_read = 0
        self._memory = memory
        self._bursts: deque[_Burst] = deque()
        bench = memory.bench
        self._width = len(bench.dut[f"{prefix}rdata"]) // 8
        self._ar = ChannelSink(
            bench,
            f"{prefix}ar",
            ["addr", "len"],
            self._take_address,
            has_room=lambda: len(self._bursts) < _QUEUED_BURSTS,
            stall=memory.stall,
        )
        bench.each_cycle(self._fetch)
        self._r = ChannelSource(bench, f"{prefix}r", ["data", "resp", "last"], stall=memory.stall)

    def _take_address(self, address: int, length: int) -> None:
        burst = _accept(self._memory, address, length + 1, self._width)
        burst.due = self._memory.bench.cycle + burst.delay
        burst.data = self._memory.read(address, burst.beats * self._width)
        self._bursts.append(burst)

    def _fetch(self) -> None:
        if not self._bursts or len(self._r.queue) >= _QUEUED_BEATS:
            return
        burst, cycle = self._bursts[0], self._memory.bench.cycle
        if cycle >= burst.due and burst.tier.reads.take(cycle, self._width):
            start = burst.beats_done * self._width
            data = int.from_bytes(burst.data[start : start + self._width], "little")
            burst.beats_done += 1
            self.bytes_read += self._width
            self._r.queue.append((data, burst.response.value, burst.beats_done == burst.beats))
            if burst.beats_done == burst.beats:
                self._bursts.popleft()


class WritePort:
    """`written` lists the address and length of every run of bytes that has been stored."""

    def __init__(self, memory: Memory, prefix: str) -> None:
        self.written: list[tuple[int, int]] = []
        self._memory = memory
        self._filling: deque[_Burst] = deque()
        self._landing: deque[_Burst] = deque()
        self._beats: deque[tuple[int, int, int]] = deque()
        bench = memory.bench
        self._width = len(bench.dut[f"{prefix}wdata"]) // 8
        self._aw = ChannelSink(
            bench,
            f"{prefix}aw",
            ["addr", "len"],
            lambda at, length: self._filling.append(_accept(memory, at, length + 1, self._width)),
            has_room=lambda: len(self._filling) + len(self._landing) < _QUEUED_BURSTS,
            stall=memory.stall,
        )
        self._w = ChannelSink(
            bench,
            f"{prefix}w",
            ["data", "strb", "last"],
            lambda *beat: self._beats.append(beat),
            has_room=lambda: len(self._beats) < _QUEUED_BEATS,
            stall=memory.stall,
        )
        bench.each_cycle(self._step)
        self._b = ChannelSource(bench, f"{prefix}b", ["resp"], stall=memory.stall)

    def _step(self) -> None:
        cycle = self._memory.bench.cycle
        if self._beats and self._filling and self._filling[0].tier.writes.take(cycle, self._width):
            burst = self._filling[0]
            data, strobes, last = self._beats.popleft()
            burst.data += data.to_bytes(self._width, "little")
            burst.strobes.append(strobes)
            if bool(last) != (len(burst.strobes) == burst.beats):
                raise AssertionError(f"wlast is wrong in the burst at {burst.address:#x}")
            if last:
                burst.due = cycle + burst.delay
                self._landing.append(self._filling.popleft())
        if self._landing and cycle >= self._landing[0].due:
            burst = self._landing.popleft()
            if burst.response is AxiResponse.OKAY:
                self._store(burst)
            self._memory.last_write = cycle
            self._b.queue.append((burst.response.value,))

    def _store(self, burst: _Burst) -> None:
        mask = sum(strobes << beat * self._width for beat, strobes in enumerate(burst.strobes))
        while mask:
            start = (mask & -mask).bit_length() - 1
            length = (mask >> start ^ (mask >> start) + 1).bit_length() - 1
            self._memory.write(burst.address + start, burst.data[start : start + length])
            self.written.append((burst.address + start, length))
            mask &= -1 << start + length
