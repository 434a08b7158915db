"""Buffers and switches for streams."""

from itertools import pairwise
from typing import Any

from amaranth import Cat, Module, Mux, Shape, Signal, Value
from amaranth.lib import fifo, stream, wiring
from amaranth.lib.wiring import In, Out


def fires(channel: Any) -> Value:
    """High in the cycle in which a stream transfers."""
    return channel.valid & channel.ready


def chain(m: Module, source: Any, *rest: Any) -> None:
    """Connects a stream through blocks that have an `i` and an `o`, to a sink."""
    *blocks, sink = rest
    ends = [source, *(end for block in blocks for end in (block.i, block.o)), sink]
    for producer, consumer in list(pairwise(ends))[::2]:
        m.d.comb += [
            consumer.valid.eq(producer.valid),
            Value.cast(consumer.payload).eq(_same_width(producer.payload, consumer.payload)),
            producer.ready.eq(consumer.ready),
        ]


def _same_width(payload: Any, other: Any) -> Value:
    bits = Value.cast(payload)
    if len(bits) != len(Value.cast(other)):
        raise ValueError(f"cannot connect {payload!r} to {other!r}: their widths differ")
    return bits


class _Buffer(wiring.Component):
    def __init__(self, shape: Any, **members: Any) -> None:
        self._width = Shape.cast(shape).width
        channel = stream.Signature(shape)
        super().__init__({"i": In(channel), "o": Out(channel), **members})


class Stage(_Buffer):
    """A pipeline register. Latency 1, full rate; `i.ready` is combinational from `o.ready`."""

    def elaborate(self, platform: object) -> Module:
        m = Module()
        held = Signal(self._width, reset_less=True)
        m.d.comb += [self.i.ready.eq(self.o.ready | ~self.o.valid), self.o.payload.eq(held)]
        with m.If(self.i.ready):
            m.d.sync += self.o.valid.eq(self.i.valid)
        with m.If(fires(self.i)):
            m.d.sync += held.eq(self.i.payload)
        return m


class SkidBuffer(_Buffer):
    """Latency 1, full rate, and every output comes straight from a flip-flop."""

    def elaborate(self, platform: object) -> Module:
        m = Module()
        held = Signal(self._width, reset_less=True)
        spare = Signal(self._width, reset_less=True)
        spare_free = Signal(init=1)
        m.d.comb += [self.i.ready.eq(spare_free), self.o.payload.eq(held)]

        with m.If(self.o.ready | ~self.o.valid):
            m.d.sync += [self.o.valid.eq(self.i.valid | ~spare_free), spare_free.eq(1)]
            with m.If(~spare_free):
                m.d.sync += held.eq(spare)
            with m.Elif(self.i.valid):
                m.d.sync += held.eq(self.i.payload)
        with m.Elif(fires(self.i)):
            m.d.sync += [spare.eq(self.i.payload), spare_free.eq(0)]
        return m


class Fifo(_Buffer):
    """A queue in RAM. Latency 2, full rate; no output is combinational from an input."""

    def __init__(self, shape: Any, *, depth: int) -> None:
        if depth < 1:
            raise ValueError(f"depth must be at least 1, not {depth}")
        self._depth = depth
        super().__init__(shape, level=Out(range(depth + 1)))

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.queue = queue = fifo.SyncFIFOBuffered(width=self._width, depth=self._depth)
        chain(m, self.i, queue.w_stream)
        chain(m, queue.r_stream, self.o)
        m.d.comb += self.level.eq(queue.level)
        return m


class Arbiter(wiring.Component):
    """Merges streams, taking turns among those that are valid.

    Latency 2, one transfer every other cycle: the choice is registered, which keeps wide
    multiplexers off the critical path. `source` names the input that `o.payload` came from.
    """

    def __init__(self, shape: Any, *, inputs: int) -> None:
        if inputs < 1:
            raise ValueError(f"inputs must be at least 1, not {inputs}")
        channel = stream.Signature(shape)
        self._width = Shape.cast(shape).width
        super().__init__(
            {
                "i": In(channel).array(inputs),
                "o": Out(channel),
                "source": Out(range(max(inputs, 2))),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        count = len(self.i)
        chosen = Signal.like(self.source)
        granted = Signal()
        held = Signal(self._width, reset_less=True)
        waiting = Signal(count)
        later = Signal(count)
        candidates = Signal(count)
        m.d.comb += [
            waiting.eq(Cat(channel.valid for channel in self.i)),
            later.eq(waiting & Cat(0, *(chosen < index for index in range(1, count)))),
            candidates.eq(Mux(later.any(), later, waiting)),
            self.o.payload.eq(held),
        ]

        with m.If(self.o.ready):
            m.d.sync += self.o.valid.eq(0)
        with m.If(granted):
            m.d.sync += [granted.eq(0), self.o.valid.eq(1), self.source.eq(chosen)]
            with m.Switch(chosen):
                for index, channel in enumerate(self.i):
                    with m.Case(index):
                        m.d.comb += channel.ready.eq(1)
                        m.d.sync += held.eq(channel.payload)
        with m.Elif(waiting.any() & (self.o.ready | ~self.o.valid)):
            m.d.sync += granted.eq(1)
            for index in reversed(range(count)):
                with m.If(candidates[index]):
                    m.d.sync += chosen.eq(index)
        return m
