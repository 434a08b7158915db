"""Carries the host's AXI4-Lite accesses to the registers of each block."""

from collections.abc import Sequence
from functools import reduce
from operator import or_

from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from rtl.common._bus_checks import check_axi_lite, check_register_bus
from rtl.common._checks import Checks
from rtl.common.buses import AxiLite, AxiResponse, RegisterBus
from rtl.common.streams import fires
from rtl.spec.registers import ADDRESS_BITS, BLOCK_BYTES


class HostPort(wiring.Component):
    """An AXI4-Lite slave that makes one access at a time.

    A write of less than a whole word is refused with SLVERR, as is anything a block refuses.
    """

    def __init__(self, address_bits: int = ADDRESS_BITS) -> None:
        super().__init__({"host": In(AxiLite(address_bits)), "bus": Out(RegisterBus())})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        host, bus = self.host, self.bus
        refused = Signal()
        response = Mux(refused, AxiResponse.SLVERR, AxiResponse.OKAY)
        m.d.comb += [host.b.p.resp.eq(response), host.r.p.resp.eq(response)]
        m.d.sync += bus.request_valid.eq(0)

        with m.FSM():
            with m.State("idle"):
                # After a write a read goes first, so that neither can starve the other.
                with m.If(host.aw.valid & host.w.valid & ~(host.ar.valid & bus.request.write)):
                    m.next = "write"
                with m.Elif(host.ar.valid):
                    m.next = "read"
            with m.State("write"):
                m.d.comb += [host.aw.ready.eq(1), host.w.ready.eq(1)]
                m.d.sync += [
                    bus.request.address.eq(host.aw.p.addr),
                    bus.request.data.eq(host.w.p.data),
                    bus.request.write.eq(1),
                ]
                with m.If(host.w.p.strb.all()):
                    m.d.sync += bus.request_valid.eq(1)
                    m.next = "wait"
                with m.Else():
                    m.d.sync += refused.eq(1)
                    m.next = "answer"
            with m.State("read"):
                m.d.comb += host.ar.ready.eq(1)
                m.d.sync += [
                    bus.request.address.eq(host.ar.p.addr),
                    bus.request.write.eq(0),
                    bus.request_valid.eq(1),
                ]
                m.next = "wait"
            with m.State("wait"), m.If(bus.response_valid):
                m.d.sync += [host.r.p.data.eq(bus.response.data), refused.eq(bus.response.error)]
                m.next = "answer"
            with m.State("answer"):
                m.d.comb += [
                    host.b.valid.eq(bus.request.write),
                    host.r.valid.eq(~bus.request.write),
                ]
                with m.If(Mux(bus.request.write, host.b.ready, host.r.ready)):
                    m.next = "idle"
        self._check(Checks(m, platform))
        return m

    def _check(self, checks: Checks) -> None:
        host, bus = self.host, self.bus
        check_axi_lite(checks, "the host port", host, master=False)
        check_register_bus(checks, "the host port's bus", bus)
        asks, answers = fires(host.aw) | fires(host.ar), fires(host.b) | fires(host.r)
        open_accesses = checks.count("open_accesses", 2, up=asks, down=answers)
        checks.guarantee("the host port makes one access at a time", open_accesses <= 1)
        checks.guarantee(
            "each read and each write of a whole word reaches a block, and nothing else does",
            bus.request_valid == checks.past(fires(host.ar) | fires(host.w) & host.w.p.strb.all()),
        )

        for name, answer in (("write", host.b), ("read", host.r)):
            refused = answer.p.resp == AxiResponse.SLVERR
            checks.cover(f"the host's {name} is accepted", fires(answer) & ~refused)
            checks.cover(f"the host's {name} is refused", fires(answer) & refused)
            checks.cover(f"the answer to the host's {name} waits", answer.valid & ~answer.ready)
        checks.cover("the host writes part of a word", fires(host.w) & ~host.w.p.strb.all())
        checks.cover("the host's address comes before its data", host.aw.valid & ~host.w.valid)
        checks.cover("the host's data comes before its address", host.w.valid & ~host.aw.valid)
        checks.cover("a read waits for a write", host.ar.valid & fires(host.aw))
        checks.cover("a write waits for a read", host.aw.valid & host.w.valid & fires(host.ar))


class RegisterRouter(wiring.Component):
    """Passes each access to the output that owns its block, a cycle later each way.

    `bases[i]` lists the addresses of the blocks behind output i. Any other gets an error.
    """

    def __init__(self, bases: Sequence[Sequence[int]]) -> None:
        self._bases = bases
        super().__init__({"i": In(RegisterBus()), "o": Out(RegisterBus()).array(len(bases))})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        request = Signal.like(self.i.request, reset_less=True)
        block = self.i.request.address[(BLOCK_BYTES - 1).bit_length() :]
        hits = Signal(len(self.o))
        with m.If(self.i.request_valid):
            m.d.sync += request.eq(self.i.request)
        for index, (output, bases) in enumerate(zip(self.o, self._bases, strict=True)):
            m.d.comb += [
                hits[index].eq(block.matches(*(base // BLOCK_BYTES for base in bases))),
                output.request.eq(request),
            ]
            m.d.sync += output.request_valid.eq(self.i.request_valid & hits[index])

        missed = Signal()
        m.d.sync += [
            missed.eq(self.i.request_valid & ~hits.any()),
            self.i.response_valid.eq(Cat(missed, *(o.response_valid for o in self.o)).any()),
            self.i.response.eq(
                reduce(or_, (Mux(o.response_valid, Value.cast(o.response), 0) for o in self.o))
            ),
        ]
        with m.If(missed):
            m.d.sync += self.i.response.error.eq(1)
        self._check(Checks(m, platform), missed)
        return m

    def _check(self, checks: Checks, missed: Signal) -> None:
        check_register_bus(checks, "the bus to a router", self.i, master=False)
        for output in self.o:
            check_register_bus(checks, "a bus from a router", output)
        routes = Cat(missed, *(output.request_valid for output in self.o))
        checks.guarantee(
            "a router passes each access to one block, or else refuses it",
            sum(routes) == checks.past(self.i.request_valid),
        )
