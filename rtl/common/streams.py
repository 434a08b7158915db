"""Buffers and switches for streams."""

from itertools import pairwise
from typing import Any

from amaranth import Cat, Module, Mux, Shape, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.common.ram import _collides, plain_ram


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
        Checks(m, platform).guarantee_stable("a stage", self.o)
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
        Checks(m, platform).guarantee_stable("a skid buffer", self.o)
        return m


class Fifo(_Buffer):
    """A queue in RAM. Latency 2, full rate; no output is combinational from an input.

    It behaves as Amaranth's `SyncFIFOBuffered`, but `i.ready` comes straight from a flip-flop, as
    the longest paths of the chip start there.
    """

    def __init__(self, shape: Any, *, depth: int) -> None:
        if depth < 1:
            raise ValueError(f"depth must be at least 1, not {depth}")
        self._depth = depth
        super().__init__(shape, level=Out(range(depth + 1)))

    def elaborate(self, platform: object) -> Module:
        m = Module()
        checks = Checks(m, platform)
        if self._depth == 1:
            self._hold_one(m)
        else:
            write, read = self._hold_many(m)
            checks.guarantee("a FIFO never reads the word that it writes", ~_collides(write, read))
        held = checks.count("held", len(self.level) + 1, up=fires(self.i), down=fires(self.o))
        checks.guarantee("a FIFO holds all that came and has not left", self.level == held)
        checks.guarantee("a FIFO holds no more than its depth", held <= self._depth)
        checks.guarantee_stable("a FIFO", self.o)
        return m

    def _hold_many(self, m: Module) -> tuple[Any, Any]:
        """Returns the RAM's write port and its read port."""
        words = self._depth - 1  # the RAM's output register holds one more
        m.submodules.storage = storage = plain_ram(self._width, max(words, 2))
        write, read = storage.write_port(), storage.read_port()
        stored = Signal(range(words + 1))
        has_room = Signal(init=1)
        has_word = Signal()
        m.d.comb += [
            self.i.ready.eq(has_room),
            write.en.eq(self.i.valid & has_room),
            write.data.eq(self.i.payload),
            read.en.eq(has_word & (self.o.ready | ~self.o.valid)),
            self.o.payload.eq(read.data),
            self.level.eq(stored + self.o.valid),
        ]
        for port in (write, read):
            with m.If(port.en):
                m.d.sync += port.addr.eq(_following(port.addr, storage.depth))
        with m.If(write.en & ~read.en):
            m.d.sync += [stored.eq(stored + 1), has_word.eq(1), has_room.eq(stored != words - 1)]
        with m.If(read.en & ~write.en):
            m.d.sync += [stored.eq(stored - 1), has_word.eq(stored != 1), has_room.eq(1)]
        with m.If(self.o.ready | ~self.o.valid):
            m.d.sync += self.o.valid.eq(has_word)
        return write, read

    def _hold_one(self, m: Module) -> None:
        held = Signal(self._width, reset_less=True)
        m.d.comb += [
            self.i.ready.eq(~self.o.valid),
            self.o.payload.eq(held),
            self.level.eq(self.o.valid),
        ]
        m.d.sync += self.o.valid.eq(Mux(self.o.valid, ~self.o.ready, self.i.valid))
        with m.If(fires(self.i)):
            m.d.sync += held.eq(self.i.payload)


def _following(index: Value, count: int) -> Value:
    return index + 1 if count == 1 << len(index) else Mux(index == count - 1, 0, index + 1)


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
        self._check(Checks(m, platform), waiting)
        return m

    def _check(self, checks: Checks, waiting: Signal) -> None:
        taken = Cat(channel.ready for channel in self.i)
        checks.expect("the input that an arbiter has chosen is still valid", taken & ~waiting == 0)
        checks.guarantee(
            "an arbiter takes an input only when its output is free",
            ~self.o.valid,
            when=taken.any(),
        )
        checks.guarantee_stable("an arbiter", self.o)
