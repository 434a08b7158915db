"""Per-QP state in RAM."""

from collections.abc import Callable
from typing import Any

from amaranth import Cat, Elaboratable, Module, Shape, Signal, Value
from amaranth.lib import memory, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.common.streams import Fifo, chain, fires
from rtl.nic.records import channel


class Lookup(wiring.Signature):
    """Reads a table. `row` comes two cycles after `enable`, and holds until the next one does."""

    def __init__(self, shape: Any, depth: int) -> None:
        super().__init__({"enable": Out(1), "index": Out(range(depth)), "row": In(shape)})


def update(shape: Any, depth: int) -> stream.Signature:
    """Writes a table. A lookup in any later cycle sees the new row."""
    return channel(index=range(depth), row=shape)


def look_up(m: Module, index: Any, *lookups: Any) -> None:
    for lookup in lookups:
        m.d.comb += [lookup.enable.eq(1), lookup.index.eq(index)]


class Table(Elaboratable):
    """Rows with any number of readers, each of which gets a copy of the columns that it uses.

    After reset it is `clearing`, a row a cycle, and takes no writes. `initial` gives the
    assignments that make a cleared row differ from zero. Of two writers, the first attached wins.
    """

    def __init__(
        self, shape: Any, depth: int, *, initial: Callable[[Any, Value], Any] | None = None
    ) -> None:
        self._shape = shape
        self._depth = depth
        self._initial = initial
        self._lookups: list[Any] = []
        self._updates: list[Any] = []
        self.clearing = Signal(init=1)

    def attach(self, *ports: Any) -> None:
        """Serves these `Lookup` and `update` ports of other components."""
        for port in ports:
            (self._lookups if hasattr(port, "enable") else self._updates).append(port)

    def elaborate(self, platform: object) -> Module:
        m = Module()
        width = Shape.cast(self._shape).width
        m.submodules.rows = rows = memory.Memory(shape=width, depth=self._depth, init=[])

        write = rows.write_port()
        clear_index = Signal(range(self._depth))
        blank = Signal(self._shape)
        if self._initial:
            m.d.comb += self._initial(blank, clear_index)
        with m.If(self.clearing):
            m.d.comb += [write.en.eq(1), write.addr.eq(clear_index), write.data.eq(blank)]
            m.d.sync += [
                clear_index.eq(clear_index + 1),
                self.clearing.eq(clear_index != self._depth - 1),
            ]
        for port in self._updates:
            with m.Elif(port.valid):
                m.d.comb += [
                    write.en.eq(1),
                    write.addr.eq(port.p.index),
                    write.data.eq(port.p.row),
                    port.ready.eq(1),
                ]

        for port in self._lookups:
            read = rows.read_port()
            arriving = Signal()
            held = Signal(width, reset_less=True)
            m.d.comb += [read.en.eq(port.enable), read.addr.eq(port.index), port.row.eq(held)]
            m.d.sync += arriving.eq(port.enable)
            with m.If(arriving):
                m.d.sync += held.eq(read.data)
        return m


class ReadyQueue(wiring.Component):
    """The QPs that have something to send, each at most once, in the order that they asked.

    It is never full. It takes one input a cycle, the lowest first, but none in a cycle in which it
    gives a QP, nor for `qps` cycles after reset.
    """

    def __init__(self, qps: int, *, inputs: int) -> None:
        self._qps = qps
        qp = stream.Signature(range(qps))
        super().__init__({"i": In(qp).array(inputs), "o": Out(qp)})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        # A shallower FIFO cannot take words in two cycles running.
        m.submodules.order = order = Fifo(range(self._qps), depth=max(self._qps, 3))
        m.submodules.queued = queued = memory.Memory(shape=1, depth=self._qps, init=[])
        chain(m, order.o, self.o)
        mark, check = queued.write_port(), queued.read_port(domain="comb")
        clearing = Signal(init=1)
        clear_index = Signal(range(self._qps))

        for asking in reversed(self.i):
            with m.If(asking.valid):
                m.d.comb += [check.addr.eq(asking.p), order.i.p.eq(asking.p)]
        with m.If(clearing):
            m.d.comb += [mark.en.eq(1), mark.addr.eq(clear_index)]
            m.d.sync += [clear_index.eq(clear_index + 1), clearing.eq(~clear_index.all())]
        with m.Elif(fires(self.o)):
            m.d.comb += [mark.en.eq(1), mark.addr.eq(self.o.p)]
        for asking in self.i:
            with m.Elif(asking.valid):
                m.d.comb += [
                    asking.ready.eq(1),
                    mark.en.eq(1),
                    mark.addr.eq(asking.p),
                    mark.data.eq(1),
                    order.i.valid.eq(~check.data),
                ]
        self._check(Checks(m, platform), order)
        return m

    def _check(self, checks: Checks, order: Fifo) -> None:
        asks = Cat(fires(asking) for asking in self.i).any()
        checks.guarantee("a QP that asks finds room", order.i.ready, when=order.i.valid)
        checks.guarantee(
            "the queue holds no more QPs than there are", order.level + order.i.valid <= self._qps
        )
        checks.cover("a QP asks while it is queued already", asks & ~order.i.valid)
        checks.cover("a QP is queued behind another", order.i.valid & order.o.valid)
