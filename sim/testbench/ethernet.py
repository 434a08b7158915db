"""The two halves of a MAC, and a cable to join them."""

import math
import random
from collections import deque
from collections.abc import Callable, Iterable

from rtl.spec.wire import FRAMING_BYTES, MIN_FRAME_BYTES
from sim.testbench.bench import Bench, Driven
from sim.testbench.streams import ChannelSink

__all__ = [
    "FRAMING_BYTES",
    "MIN_FRAME_BYTES",
    "Cable",
    "FrameSink",
    "FrameSource",
    "Impairment",
    "bytes_per_cycle",
    "wire_bytes",
]

_MAC_FIFO_BYTES = 256

Impairment = Callable[[bytes], Iterable[bytes]]
"""Gives what arrives when a frame is sent: nothing to drop it, two copies to duplicate it."""


def wire_bytes(frame: bytes) -> int:
    return max(len(frame), MIN_FRAME_BYTES) + FRAMING_BYTES


def bytes_per_cycle(bench: Bench, gbit_per_s: float) -> float:
    return gbit_per_s * 1e9 / 8 / bench.clock_hz


class FrameSink:
    """Takes frames from the design's `Frames` output `name`, no faster than the wire carries them.

    It fails the test if a frame has a gap. Each goes to `on_frame`, with the cycle in which its
    last bit leaves, or by default into `frames` and `cycles`.
    """

    def __init__(
        self, bench: Bench, name: str = "tx", *, gbit_per_s: float = 800, stall: float = 0
    ) -> None:
        self.frames: list[bytes] = []
        self.cycles: list[float] = []
        self.on_frame: Callable[[bytes, float], object] = self.record
        self._bench = bench
        self._width = len(bench.dut[f"m_axis_{name}_tkeep"])
        self._rate = bytes_per_cycle(bench, gbit_per_s)
        self._busy_until = 0.0
        self._partial = b""
        self._channel = ChannelSink(
            bench,
            f"m_axis_{name}_t",
            ["data", "keep", "last"],
            self._take,
            has_room=lambda: (self._busy_until - bench.cycle) * self._rate < _MAC_FIFO_BYTES,
            stall=stall,
        )
        bench.each_cycle(self._check_for_gap)

    @property
    def stall(self) -> float:
        """The probability that it is not ready in a cycle, even if the wire is."""
        return self._channel.stall

    @stall.setter
    def stall(self, probability: float) -> None:
        self._channel.stall = probability

    def record(self, frame: bytes, cycle: float) -> None:
        self.frames.append(frame)
        self.cycles.append(cycle)

    def _check_for_gap(self) -> None:
        if self._partial and not self._channel.was_valid:
            raise AssertionError(f"a frame has a gap at cycle {self._bench.cycle}")

    def _take(self, data: int, keep: int, last: int) -> None:
        count = keep.bit_length()
        if not count or keep != (1 << (count if last else self._width)) - 1:
            raise AssertionError(f"tkeep is {keep:#x} at cycle {self._bench.cycle}")
        self._partial += data.to_bytes(self._width, "little")[:count]
        if last:
            count += wire_bytes(self._partial) - len(self._partial)
        self._busy_until = max(self._busy_until, self._bench.cycle) + count / self._rate
        if last:
            frame, self._partial = self._partial, b""
            self.on_frame(frame, self._busy_until)


class FrameSource:
    """Drives the design's `Frames` input `name`, leaving gaps with probability `stall`.

    Between beats the port carries noise, so a design that reads it without `tvalid` goes wrong.
    """

    def __init__(self, bench: Bench, name: str = "rx", *, stall: float = 0) -> None:
        self.stall = stall
        self._bench = bench
        self._queue: deque[tuple[float, bytes]] = deque()
        self._rest = b""
        self._data, self._keep, self._last, self._valid = (
            Driven(bench.dut[f"s_axis_{name}_t{part}"])
            for part in ("data", "keep", "last", "valid")
        )
        self._width = len(bench.dut[f"s_axis_{name}_tkeep"])
        self._noise = random.Random(name)
        bench.each_cycle(self._step)

    @property
    def idle(self) -> bool:
        return not self._queue and not self._rest

    def send(self, frame: bytes, arrival: float = 0) -> None:
        """Queues a frame as it is, unpadded. Its last beat comes no sooner than cycle `arrival`."""
        self._queue.append((arrival - math.ceil(len(frame) / self._width) + 1, frame))

    def _step(self) -> None:
        if not self._rest and self._queue and self._queue[0][0] <= self._bench.cycle:
            self._rest = self._queue.popleft()[1]
        if not self._rest or self._bench.chance(self.stall):
            if self._valid.value:
                self._data.set(self._noise.getrandbits(8 * self._width))
                self._keep.set(self._noise.getrandbits(self._width))
                self._last.set(self._noise.getrandbits(1))
                self._valid.set(0)
            return
        beat, self._rest = self._rest[: self._width], self._rest[self._width :]
        # Lanes beyond tkeep hold junk, as they may on a real MAC.
        self._data.set(int.from_bytes(beat.ljust(self._width, b"\x5a"), "little"))
        self._keep.set((1 << len(beat)) - 1)
        self._last.set(not self._rest)
        self._valid.set(1)


class Cable:
    """Carries frames one way with `latency` cycles of delay. The sink still records them."""

    def __init__(
        self,
        sink: FrameSink,
        source: FrameSource,
        *,
        latency: int,
        impair: Impairment = lambda frame: [frame],
    ) -> None:
        self.impair = impair
        self._sink = sink
        self._source = source
        self._latency = latency
        sink.on_frame = self._carry

    def _carry(self, frame: bytes, cycle: float) -> None:
        self._sink.record(frame, cycle)
        for arriving in self.impair(frame.ljust(MIN_FRAME_BYTES, b"\0")):
            self._source.send(arriving, cycle + self._latency)
