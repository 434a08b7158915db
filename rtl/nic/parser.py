"""Reads the transport headers of stored packets, and extracts their payload."""

from typing import Any

from amaranth import Module, Mux, Signal, signed
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.common.aligner import lane_bits
from rtl.common.streams import Fifo, Stage, chain, fires
from rtl.nic import headers
from rtl.nic._conditions import stalls
from rtl.nic.headers import ETHERNET_BYTES, ICRC_BYTES, MAX_HEADER_BYTES, ROCE_FRAME, Response
from rtl.nic.pipeline import capture, view
from rtl.nic.records import Port, Records, channel, counts

_LOOKAHEAD_BEATS = 32  # lets the responder check a packet while the one before still moves

# The opcodes of a reliable connection (RC) are those below 0x20. Linux's ib_pack.h lists them.
_SENDS_WITH_INVALIDATE = (0x16, 0x17)
_UNSUPPORTED_REQUESTS = (
    0x0C,  # READ
    *(0x13, 0x14),  # COMPARE SWAP and FETCH ADD
    *_SENDS_WITH_INVALIDATE,
    *(0x1C, 0x1D),  # FLUSH and ATOMIC WRITE
    *(0x15, 0x18, 0x19, 0x1A, 0x1B, 0x1E, 0x1F),  # reserved
)


class Parser(wiring.Component):
    """Turns packets into `request`s and `response`s; drops and counts those that are neither.

    An RC request that the NIC does not support is counted too, but goes on, because the peer needs
    a NAK for it. Each request is answered on `extract`, which says which of its beats go to
    `payload`. A packet takes a cycle a beat, and at least four.
    """

    def __init__(self, records: Records) -> None:
        self._records = records
        super().__init__(
            {
                "port": In(Port),
                "i": In(stream.Signature(records.beat)),
                "request": Out(stream.Signature(records.incoming)),
                "response": Out(stream.Signature(records.response)),
                "extract": In(stream.Signature(records.extract)),
                "payload": Out(channel(data=8 * records.config.width)),
                "counts": Out(counts("rx_unsupported")),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        records = self._records
        m.submodules.beats = beats = Fifo(records.beat, depth=_LOOKAHEAD_BEATS)
        m.submodules.head = head = Stage(records.beat)
        m.submodules.routes = routes = Fifo(1, depth=_LOOKAHEAD_BEATS)  # is it a request?
        chain(m, beats.o, head.i)

        header_beats = -(-MAX_HEADER_BYTES // records.config.width)
        number = Signal(range(header_beats + 1))
        in_header = Signal(init=1)
        parsing = Signal()
        admitting = ~(parsing & in_header)
        m.d.comb += [
            self.i.ready.eq(beats.i.ready & admitting),
            beats.i.valid.eq(self.i.valid & admitting),
            beats.i.p.eq(self.i.p),
        ]
        header = capture(m, fires(self.i), number, self.i.p.data, MAX_HEADER_BYTES)
        with m.If(fires(self.i)):
            m.d.sync += number.eq(Mux(self.i.p.last, 0, number + in_header))
            with m.If(in_header & (self.i.p.last | (number == header_beats - 1))):
                m.d.sync += [parsing.eq(1), in_header.eq(0)]
            with m.If(self.i.p.last):
                m.d.sync += in_header.eq(1)

        frame = view(m, ROCE_FRAME, header)
        self._parse(m, frame, parsing, routes.i)
        self._extract_payload(m, head.o, routes.o)

        checks = Checks(m, platform)
        self._check(checks, head.o)
        self._cover(checks, frame, routes.i, beats.i)
        return m

    def _parse(self, m: Module, frame: Any, parsing: Any, route: Any) -> None:
        bth, request, response = frame.bth, self.request.p, self.response.p
        kind = Signal.like(request.kind)
        qp = Signal.like(bth.qpn, reset_less=True)
        unpadded = Signal.like(request.size, reset_less=True)  # the headers and the payload
        size = Signal(signed(len(unpadded) + 1), reset_less=True)
        next_psn = Signal.like(bth.psn, reset_less=True)
        is_request, is_response, header_is_valid = Signal(), Signal(), Signal()
        unsupported, invalidates, dropped = Signal(), Signal(), Signal()
        syndrome = frame.extensions.response.syndrome
        has_reth = kind.write & kind.first
        m.d.comb += [
            request.qp.eq(qp),
            request.source_ip.eq(frame.ip.source),
            request.psn.eq(bth.psn),
            request.kind.eq(kind),
            request.unsupported.eq(unsupported),
            request.invalidates.eq(invalidates),
            request.ack_request.eq(bth.ack_request),
            request.size.eq(size),
            request.reth.eq(frame.extensions.write.reth),
            request.immediate.eq(
                Mux(has_reth, frame.extensions.write.immediate, frame.extensions.plain.immediate)
            ),
            response.qp.eq(qp),
            response.source_ip.eq(frame.ip.source),
            response.syndrome.eq(syndrome),
            response.next_psn.eq(next_psn),
        ]

        with m.FSM():
            with m.State("decode"), m.If(parsing):
                headers.decode_opcode(m, bth.opcode, kind, is_request)
                m.d.sync += [
                    unsupported.eq(bth.opcode.matches(*_UNSUPPORTED_REQUESTS)),
                    invalidates.eq(bth.opcode.matches(*_SENDS_WITH_INVALIDATE)),
                    is_response.eq(
                        (bth.opcode == headers.ACKNOWLEDGE) & syndrome.kind.matches(*Response)
                    ),
                    header_is_valid.eq(
                        (bth.version == 0)
                        & (bth.pkey[:-1].all())  # the top bit tells full from limited members
                        & (frame.udp.length + headers.IPV4_BYTES == frame.ip.length)
                    ),
                    qp.eq(bth.qpn - self.port.qpn_base),
                    unpadded.eq(frame.ip.length + (ETHERNET_BYTES - ICRC_BYTES - bth.pad)),
                    # An ACK covers the PSN that it names, and a NAK only those before it.
                    next_psn.eq(bth.psn + (syndrome.kind == Response.ACK)),
                ]
                m.next = "measure"
            with m.State("measure"):
                is_for_a_qp = header_is_valid & ~qp[len(request.qp) :].any()
                m.d.sync += [
                    size.eq(unpadded - headers.header_bytes(kind)),
                    is_request.eq((is_request | unsupported) & is_for_a_qp),
                    is_response.eq(
                        is_response & is_for_a_qp & (unpadded == headers.RESPONSE_HEADER_BYTES)
                    ),
                ]
                m.next = "deliver"
            with m.State("deliver"), m.If(route.ready):
                m.d.comb += [
                    route.p.eq(is_request & ~size[-1]),
                    self.request.valid.eq(route.p),
                    self.response.valid.eq(is_response),
                    dropped.eq(~route.p & ~is_response),
                ]
                with m.If(fires(self.request) | fires(self.response) | dropped):
                    m.d.comb += [
                        route.valid.eq(1),
                        self.counts.rx_unsupported.eq(dropped | unsupported),
                    ]
                    m.d.sync += parsing.eq(0)
                    m.next = "decode"

    def _extract_payload(self, m: Module, beats: Any, route: Any) -> None:
        """Passes on the beats that hold wanted payload, and discards all the others."""
        lane, extract = lane_bits(self._records.config.width), self.extract.p
        header_beats = Signal(len(extract.first_byte) - lane, reset_less=True)
        further_beats = Signal(len(extract.last_byte) - lane, reset_less=True)
        payload_follows = Signal()
        in_payload = Signal()
        m.d.comb += self.payload.p.data.eq(beats.p.data)

        with m.FSM():
            with m.State("wait"), m.If(route.valid & (self.extract.valid | ~route.p)):
                wanted = route.p & extract.wanted
                in_first_beat = extract.first_byte[lane:] == 0
                m.d.comb += [route.ready.eq(1), self.extract.ready.eq(route.p)]
                m.d.sync += [
                    header_beats.eq(extract.first_byte[lane:]),
                    further_beats.eq(extract.last_byte[lane:]),
                    in_payload.eq(wanted & in_first_beat),
                    payload_follows.eq(wanted & ~in_first_beat),
                ]
                m.next = "move"
            with m.State("move"):
                m.d.comb += [
                    self.payload.valid.eq(beats.valid & in_payload),
                    beats.ready.eq(self.payload.ready | ~in_payload),
                ]
                with m.If(fires(beats)):
                    m.d.sync += [
                        header_beats.eq(header_beats - 1),
                        further_beats.eq(further_beats - 1),
                    ]
                    with m.If(payload_follows & (header_beats == 1)):
                        m.d.sync += [payload_follows.eq(0), in_payload.eq(1)]
                    with m.If(further_beats == 0):
                        m.d.sync += in_payload.eq(0)
                    with m.If(beats.p.last):
                        m.next = "wait"

    def _check(self, checks: Checks, beats: Any) -> None:
        lane, extract = lane_bits(self._records.config.width), self.extract
        checks.expect_stable("extract", extract)
        for name in ("request", "response", "payload"):
            checks.guarantee_stable(name, getattr(self, name))
        checks.guarantee(
            "no packet is both a request and a response",
            ~(self.request.valid & self.response.valid),
        )
        unanswered = checks.count(
            "unanswered",
            _LOOKAHEAD_BEATS.bit_length() + 1,
            up=fires(self.request),
            down=fires(extract),
        )
        checks.expect("each extract answers a request", unanswered != 0, when=extract.valid)

        wanted_beats = extract.p.last_byte[lane:] - extract.p.first_byte[lane:] + 1
        owed = checks.count(
            "owed",
            len(extract.p.last_byte),
            up=Mux(fires(extract) & extract.p.wanted, wanted_beats, 0),
            down=fires(self.payload),
        )
        checks.guarantee(
            "a packet gives just the beats that its extract asks for",
            owed == fires(self.payload),
            when=fires(beats) & beats.p.last,
        )

    def _cover(self, checks: Checks, frame: Any, route: Any, lookahead: Any) -> None:
        bth, syndrome = frame.bth, frame.extensions.response.syndrome
        drops = route.valid & ~self.request.valid & ~self.response.valid
        is_response = bth.opcode == headers.ACKNOWLEDGE
        qp = (bth.qpn - self.port.qpn_base)[: len(bth.qpn)]
        for reason, condition in {
            "its transport": bth.opcode >= 0x20,
            "answering a READ or an atomic": bth.opcode.matches(0x0D, 0x0E, 0x0F, 0x10, 0x12),
            "a reserved type of acknowledgement": is_response & ~syndrome.kind.matches(*Response),
            "its version": bth.version != 0,
            "its partition key": ~bth.pkey[:-1].all(),
            "its UDP length": frame.udp.length + headers.IPV4_BYTES != frame.ip.length,
            "its QP number": qp >= self._records.config.qps,
        }.items():
            checks.cover(f"a packet is dropped for {reason}", drops & condition)
        checks.cover("the parser has looked as far ahead as it can", stalls(lookahead))
