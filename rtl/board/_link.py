"""Carries out the requests that the host sends over the UART. `rtl.spec._board` has them."""

from typing import Any

from amaranth import Cat, Module, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out, connect, flipped

from rtl.board._frame_fifo import FrameFifo
from rtl.board._slip import Deframer, Framer
from rtl.common._bus_checks import check_register_bus
from rtl.common._checks import Checks
from rtl.common.buses import RegisterResponse
from rtl.common.streams import fires
from rtl.spec._board import WINDOW_BYTES, LinkStatus, Operation, Request
from rtl.spec.layout import size_in_bytes
from rtl.spec.registers import WORD_BYTES


class WordBus(wiring.Signature):
    """One access at a time. Each `valid` is a pulse, and the request holds until its response."""

    def __init__(self) -> None:
        super().__init__(
            {
                "request_valid": Out(1),
                "address": Out(32),
                "write": Out(1),
                "data": Out(32),
                "response_valid": In(1),
                "response": In(RegisterResponse),
            }
        )


def check_word_bus(checks: Checks, bus: Any, *, master: bool = True) -> None:
    """For a `WordBus`. `master` says whether the unit is the one that makes requests."""
    check_register_bus(checks, "the host's bus", bus, master=master)
    rule = checks.guarantee if master else checks.expect
    request = Cat(bus.address, bus.write, bus.data)
    waits = checks.count("waits", 1, up=bus.request_valid, down=bus.response_valid)
    rule("an access holds until its response", request == checks.past(request), when=waits)
    rule("an access is aligned to a word", bus.address % WORD_BYTES == 0, when=bus.request_valid)


class HostLink(wiring.Component):
    """A request waits in a FIFO until its CRC is known to be right. `lost` pulses for any other."""

    rx: In(stream.Signature(8, always_ready=True))
    tx: Out(stream.Signature(8))
    bus: Out(WordBus())
    lost: Out(1)

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.deframer = deframer = Deframer()
        m.submodules.requests = requests = FrameFifo(1, capacity=WINDOW_BYTES, lossy=True)
        m.submodules.framer = framer = Framer()
        connect(m, flipped(self.rx), deframer.i)
        connect(m, deframer.o, requests.i)
        connect(m, framer.o, flipped(self.tx))
        m.d.comb += [
            requests.error.eq(deframer.error),
            self.lost.eq(requests.bad | requests.overflow),
        ]
        server = _Server(m, requests.o, framer.i, self.bus)
        server.build()
        server.check(Checks(m, platform))
        return m


class _Server:
    def __init__(self, m: Module, requests: Any, replies: Any, bus: Any) -> None:
        self._m, self._requests, self._replies, self._bus = m, requests, replies, bus
        self._request = Signal(Request, name="request")
        self._status = Signal(LinkStatus, name="status")
        self._index = Signal(range(size_in_bytes(Request)), name="index")
        self._ended = Signal(name="ended")  # the request's last byte has been taken

    def build(self) -> None:
        m, request, bus = self._m, self._request, self._bus
        reads = request.operation == Operation.READ
        fills = request.operation == Operation.FILL
        m.d.comb += [bus.address.eq(request.address), bus.write.eq(~reads)]
        with m.FSM():
            with m.State("tag"), m.If(self._requests.tvalid):
                m.d.sync += [self._ended.eq(0), self._index.eq(0), self._status.eq(LinkStatus.OKAY)]
                with m.If(self._reply(self._requests.tdata)):
                    m.next = "header"
            with m.State("header"):
                self._take(request.as_value(), then="check header")
            with m.State("check header"):
                is_known = request.operation.matches(*Operation)
                is_aligned = request.address % WORD_BYTES == 0
                with m.If(~is_known | ~is_aligned | (request.count == 0) | (reads != self._ended)):
                    self._fail(LinkStatus.MALFORMED)
                with m.Elif(reads):
                    m.next = "ask"
                with m.Else():
                    m.next = "word"
            with m.State("word"):
                self._take(bus.data, then="check word")
            with m.State("check word"):
                with m.If(self._ended != (fills | (request.count == 1))):
                    self._fail(LinkStatus.MALFORMED)
                with m.Else():
                    m.next = "ask"
            with m.State("ask"):
                m.d.comb += bus.request_valid.eq(1)
                m.next = "wait"
            with m.State("wait"), m.If(bus.response_valid):
                with m.If(bus.response.error):
                    self._fail(LinkStatus.REFUSED)
                with m.Elif(reads):
                    m.d.sync += bus.data.eq(bus.response.data)
                    m.next = "answer"
                with m.Else():
                    m.next = "step"
            with m.State("answer"), m.If(self._reply(bus.data[:8])):
                m.d.sync += bus.data.eq(bus.data >> 8)
                self._count(WORD_BYTES, then="step")
            with m.State("step"):
                self._step(loads=~reads & ~fills)
            with m.State("skip"):
                m.d.comb += self._requests.tready.eq(~self._ended)
                with m.If(self._ended | self._requests.tvalid & self._requests.tlast):
                    m.next = "status"
            with m.State("status"), m.If(self._reply(self._status, last=True)):
                m.next = "tag"

    def check(self, checks: Checks) -> None:
        requests, replies, bus, status = self._requests, self._replies, self._bus, self._status
        check_word_bus(checks, bus)
        takes, replied = requests.tvalid & requests.tready, fires(replies) & replies.p.last
        unanswered = checks.count("unanswered", 1, up=takes & requests.tlast, down=replied)
        checks.guarantee(
            "a reply ends only when its whole request is taken", unanswered, when=replied
        )
        checks.guarantee("a request waits for the reply to the one before", ~unanswered, when=takes)
        checks.guarantee(
            "a request makes no access once it has failed",
            status == LinkStatus.OKAY,
            when=bus.request_valid,
        )

        for operation in Operation:
            for outcome in LinkStatus:
                checks.cover(
                    f"a {operation.name} ends as {outcome.name}",
                    replied & (self._request.operation == operation) & (status == outcome),
                )
        checks.cover(
            "an operation is unknown", replied & ~self._request.operation.matches(*Operation)
        )
        checks.cover("a request waits behind another", replied & requests.tvalid)

    def _step(self, *, loads: Value) -> None:
        m, request = self._m, self._request
        m.d.sync += [
            request.count.eq(request.count - 1),
            request.address.eq(request.address + WORD_BYTES),
        ]
        with m.If(request.count == 1):
            m.next = "status"
        with m.Elif(loads):
            m.next = "word"
        with m.Else():
            m.next = "ask"

    def _take(self, field: Value, *, then: str) -> None:
        """Fills `field` from the request, low byte first."""
        m, requests = self._m, self._requests
        with m.If(self._ended):
            self._fail(LinkStatus.MALFORMED)
        with m.Elif(requests.tvalid):
            m.d.comb += requests.tready.eq(1)
            m.d.sync += [field.eq(Cat(field[8:], requests.tdata)), self._ended.eq(requests.tlast)]
            self._count(len(field) // 8, then=then)

    def _count(self, length: int, *, then: str) -> None:
        m = self._m
        m.d.sync += self._index.eq(self._index + 1)
        with m.If(self._index == length - 1):
            m.d.sync += self._index.eq(0)
            m.next = then

    def _reply(self, byte: Value, *, last: bool = False) -> Value:
        """Offers a byte, and gives whether it is taken."""
        replies = self._replies
        self._m.d.comb += [replies.valid.eq(1), replies.p.data.eq(byte), replies.p.last.eq(last)]
        return replies.ready

    def _fail(self, status: LinkStatus) -> None:
        self._m.d.sync += self._status.eq(status)
        self._m.next = "skip"
