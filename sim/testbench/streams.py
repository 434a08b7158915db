"""Drivers for valid/ready channels."""

import random
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from amaranth.hdl import ShapeCastable

from rtl.spec.layout import pack
from sim.testbench.bench import Bench, Driven, _Sampled

__all__ = ["ChannelSink", "ChannelSource", "StreamSink", "StreamSource"]


class ChannelSource:
    """Drives the ports `{prefix}valid` and `{prefix}{field}`, from a queue of tuples.

    Between offers the fields carry noise, so a design that reads them without `valid` goes wrong.
    """

    def __init__(
        self, bench: Bench, prefix: str, fields: Sequence[str], *, stall: float = 0
    ) -> None:
        self.queue: deque[tuple[int, ...]] = deque()
        self.stall = stall
        self._bench = bench
        self._valid = Driven(bench.dut[f"{prefix}valid"])
        self._ready = _Sampled(bench.dut[f"{prefix}ready"])
        self._fields = [Driven(bench.dut[prefix + field]) for field in fields]
        self._widths = [len(bench.dut[prefix + field]) for field in fields]
        self._noise = random.Random(prefix)
        bench.each_cycle(self._step)

    @property
    def idle(self) -> bool:
        return not self.queue and not self._valid.value

    def _step(self) -> None:
        if self._valid.value and not self._ready.get():
            return
        if self.queue and not self._bench.chance(self.stall):
            for field, value in zip(self._fields, self.queue.popleft(), strict=True):
                field.set(value)
            self._valid.set(1)
        elif self._valid.value:
            for field, width in zip(self._fields, self._widths, strict=True):
                field.set(self._noise.getrandbits(width))
            self._valid.set(0)


class ChannelSink:
    """Takes transfers from the ports `{prefix}valid` and `{prefix}{field}`.

    It is ready while `has_room()`, and fails the test if a stalled transfer changes.
    """

    def __init__(
        self,
        bench: Bench,
        prefix: str,
        fields: Sequence[str],
        take: Callable[..., object],
        *,
        has_room: Callable[[], bool] = lambda: True,
        stall: float = 0,
    ) -> None:
        self.stall = stall
        self.was_valid = False
        self._bench = bench
        self._prefix = prefix
        self._take = take
        self._has_room = has_room
        self._valid = _Sampled(bench.dut[f"{prefix}valid"])
        self._ready = Driven(bench.dut[f"{prefix}ready"])
        self._fields = [_Sampled(bench.dut[prefix + field]) for field in fields]
        self._stalled: list[int] | None = None
        bench.each_cycle(self._step)

    def _step(self) -> None:
        self.was_valid = bool(self._valid.get())
        offered = [field.get() for field in self._fields] if self.was_valid else None
        if self._stalled is not None and offered != self._stalled:
            raise AssertionError(
                f"{self._prefix}* changed while stalled, at cycle {self._bench.cycle}"
            )
        self._stalled = None if self._ready.value else offered
        if offered is not None and self._ready.value:
            self._take(*offered)
        self._ready.set(self._has_room() and not self._bench.chance(self.stall))


class StreamSource(ChannelSource):
    """Feeds the design's input stream `name`, whose payload has the given shape."""

    def __init__(self, bench: Bench, name: str, shape: Any = None, *, stall: float = 0) -> None:
        super().__init__(bench, f"{name}_", ["payload"], stall=stall)
        self._shape = shape

    def send(self, value: int = 0, /, **fields: Any) -> None:
        """Queues a number, or a struct with these fields and zero elsewhere."""
        self.queue.append((pack(self._shape, **fields) if fields else value,))


class StreamSink:
    """Drains the design's output stream `name` into `received`; `cycles` says when each came."""

    def __init__(self, bench: Bench, name: str, shape: Any = None, *, stall: float = 0) -> None:
        self.received: list[Any] = []
        self.cycles: list[int] = []
        self._bench = bench
        self._shape = shape
        self.channel = ChannelSink(bench, f"{name}_", ["payload"], self._take, stall=stall)

    def _take(self, bits: int) -> None:
        is_struct = isinstance(self._shape, ShapeCastable)
        self.received.append(self._shape.from_bits(bits) if is_struct else bits)
        self.cycles.append(self._bench.cycle)

    async def expect(self, count: int, *, timeout: int = 100_000) -> list[Any]:
        """Waits until `count` payloads have arrived in all, and returns all that have."""
        await self._bench.until(lambda: len(self.received) >= count, timeout=timeout)
        return self.received
