"""Merges AXI masters into one AXI4 port.

The port has one ID, so memory answers in order, and each master's writes stay in order.
"""

from collections.abc import Sequence
from typing import Any

from amaranth import Array, Cat, Module, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from rtl.chip.widen import ReadWidener, WriteWidener
from rtl.common._bus_checks import check_axi_read, check_axi_write
from rtl.common._checks import Checks
from rtl.common.buses import Axi, AxiBurst, AxiRead, AxiResponse, AxiWrite
from rtl.common.streams import Arbiter, Fifo, SkidBuffer, Stage, chain, fires

_BURSTS_IN_FLIGHT = 64  # each way
_WRITES_AHEAD_OF_DATA = 4


class MemoryPort(wiring.Component):
    """Masters of the widths `readers` and `writers` take turns, a burst at a time.

    A master narrower than the port is buffered, and cannot hold up the others. One of the full
    `width` must, like `AxiReader` and `AxiWriter`, have room for a burst before it asks, and its
    data before it gives an address. All must take their write responses.
    """

    def __init__(self, width: int, *, readers: Sequence[int], writers: Sequence[int]) -> None:
        self._readers, self._writers = readers, writers
        self._width = width
        super().__init__(
            {f"read{index}": In(AxiRead(width)) for index, width in enumerate(readers)}
            | {f"write{index}": In(AxiWrite(width)) for index, width in enumerate(writers)}
            | {"memory": Out(Axi(self._width))}
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        for kind, widths, widener, merger in (
            ("read", self._readers, ReadWidener, _ReadMerger),
            ("write", self._writers, WriteWidener, _WriteMerger),
        ):
            m.submodules[f"{kind}s"] = merged = merger(self._width, len(widths))
            wiring.connect(m, merged.o, wiring.flipped(getattr(self.memory, kind)))
            for index, width in enumerate(widths):
                port = wiring.flipped(getattr(self, f"{kind}{index}"))
                if width != self._width:
                    m.submodules[f"widen_{kind}{index}"] = wide = widener(width, self._width)
                    wiring.connect(m, port, wide.i)
                    port = wide.o
                wiring.connect(m, port, merged.i[index])
        return m


class _ReadMerger(wiring.Component):
    def __init__(self, width: int, count: int) -> None:
        super().__init__({"i": In(AxiRead(width)).array(count), "o": Out(AxiRead(width))})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        (owners,) = _take_turns(m, [i.ar for i in self.i], self.o.ar, [_BURSTS_IN_FLIGHT])
        m.submodules.beats = beats = SkidBuffer(self.o.r.p.shape())
        chain(m, self.o.r, beats.i)
        _hand_back(m, beats.o, owners, [i.r for i in self.i])
        m.d.comb += owners.ready.eq(fires(beats.o) & beats.o.p.last)
        self._check(Checks(m, platform))
        return m

    def _check(self, checks: Checks) -> None:
        for index, port in enumerate(self.i):
            check_axi_read(checks, f"reader {index} of the merged port", port, master=False)
        check_axi_read(checks, "the merged port", self.o)
        ar, r = self.o.ar, self.o.r
        _check_bursts(checks, "read", [port.ar for port in self.i], ar, r, ends=r.p.last)


class _WriteMerger(wiring.Component):
    def __init__(self, width: int, count: int) -> None:
        super().__init__({"i": In(AxiWrite(width)).array(count), "o": Out(AxiWrite(width))})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        senders, owners = _take_turns(
            m, [i.aw for i in self.i], self.o.aw, [_WRITES_AHEAD_OF_DATA, _BURSTS_IN_FLIGHT]
        )
        m.submodules.beats = beats = SkidBuffer(self.o.w.p.shape())
        chain(m, beats.o, self.o.w)
        # A master's beats come out of a RAM, which leaves no time to act on `last`.
        offers = [Stage(port.w.p.shape()) for port in self.i]
        with m.Switch(senders.payload):
            for index, offered in enumerate(offers):
                with m.Case(index):
                    m.d.comb += [
                        beats.i.valid.eq(senders.valid & offered.o.valid),
                        beats.i.p.eq(offered.o.p),
                        offered.o.ready.eq(senders.valid & beats.i.ready),
                    ]
        for index, (port, offered) in enumerate(zip(self.i, offers, strict=True)):
            m.submodules[f"offered{index}"] = offered
            chain(m, port.w, offered.i)
        m.d.comb += senders.ready.eq(fires(beats.i) & beats.i.p.last)

        m.submodules.responses = responses = SkidBuffer(self.o.b.p.shape())
        chain(m, self.o.b, responses.i)
        _hand_back(m, responses.o, owners, [i.b for i in self.i])
        m.d.comb += owners.ready.eq(fires(responses.o))
        self._check(Checks(m, platform))
        return m

    def _check(self, checks: Checks) -> None:
        for index, port in enumerate(self.i):
            check_axi_write(checks, f"writer {index} of the merged port", port, master=False)
        check_axi_write(checks, "the merged port", self.o)
        aw, w, b = self.o.aw, self.o.w, self.o.b
        _check_bursts(checks, "write", [port.aw for port in self.i], aw, b, ends=1)
        lead = checks.count("lead", 4, up=fires(aw), down=fires(w) & w.p.last).as_signed()
        checks.cover("memory takes a burst's data before its address", lead < 0)
        checks.cover("memory takes several addresses before their data", lead > 1)


def _take_turns(m: Module, sources: Sequence[Any], sink: Any, depths: Sequence[int]) -> list[Any]:
    """Merges address channels. Gives a queue of each depth, which names each burst's source.

    A burst is in the queues before `sink` takes it, as memory may wait for write data first.
    """
    m.submodules.arbiter = arbiter = Arbiter(AxiBurst, inputs=len(sources))
    m.submodules.addresses = addresses = SkidBuffer(AxiBurst)
    for source, port in zip(sources, arbiter.i, strict=True):
        chain(m, source, port)
    chain(m, addresses.o, sink)
    m.d.comb += [addresses.i.valid.eq(fires(arbiter.o)), addresses.i.p.eq(arbiter.o.p)]

    room, heads = addresses.i.ready, []
    for index, depth in enumerate(depths):
        m.submodules[f"order{index}"] = order = Fifo(len(arbiter.source), depth=depth)
        m.d.comb += [order.i.valid.eq(fires(arbiter.o)), order.i.payload.eq(arbiter.source)]
        room &= order.i.ready
        heads.append(order.o)
    m.d.comb += arbiter.o.ready.eq(room)
    return heads


def _hand_back(m: Module, responses: Any, owners: Any, sinks: Sequence[Any]) -> None:
    owner_is_ready = Signal()
    m.d.comb += [
        owner_is_ready.eq(Array(sink.ready for sink in sinks)[owners.payload]),
        responses.ready.eq(owners.valid & owner_is_ready),
    ]
    for index, sink in enumerate(sinks):
        m.d.comb += [
            sink.valid.eq(responses.valid & owners.valid & (owners.payload == index)),
            sink.p.eq(responses.p),
        ]


def _check_bursts(
    checks: Checks, kind: str, masters: Sequence[Any], addresses: Any, answers: Any, *, ends: Any
) -> None:
    bits = _BURSTS_IN_FLIGHT.bit_length() + 1
    bursts = checks.count("outstanding", bits, up=fires(addresses), down=fires(answers) & ends)
    checks.guarantee(
        f"the merged port has at most {_BURSTS_IN_FLIGHT} {kind}s outstanding",
        bursts <= _BURSTS_IN_FLIGHT,
    )
    checks.cover(f"the merged port has all the {kind}s that it can", bursts == _BURSTS_IN_FLIGHT)
    checks.cover(f"all masters {kind} at once", Cat(master.valid for master in masters).all())
    checks.cover(f"a merged {kind} fails", fires(answers) & (answers.p.resp != AxiResponse.OKAY))
