"""The responder's first half: decides the fate of each request packet."""

from typing import Any

from amaranth import Cat, Module, Mux, Signal, signed
from amaranth.lib import data, enum, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.nic.headers import (
    MAX_HEADER_BYTES,
    NO_CREDITS,
    PSN_BITS,
    RETH,
    Nak,
    Response,
    header_bytes,
)
from rtl.nic.pool import Fetch
from rtl.nic.records import (
    Connection,
    Failure,
    Records,
    Region,
    counts,
    flush_status,
    psn_distance,
    withdraw_when_taken,
)
from rtl.nic.region_check import RegionCheck
from rtl.nic.rota import Rota
from rtl.nic.table import Lookup, look_up, update
from rtl.spec.nic_registers import MIN_MTU, QpState
from rtl.spec.work import Status, Tag
from rtl.spec.wqe import MAX_LENGTH


class _Verdict(enum.Enum, shape=4):
    STRAY = 0
    ACCEPT = 1
    DUPLICATE = 2
    EARLY = 3  # a packet before it is missing
    NOT_READY = 4  # it needs a RECV, and there is none
    INVALID = 5
    TOO_LONG = 6  # for the RECV's buffer
    FORBIDDEN = 7
    FLUSH = 8
    OBEY = 9


class _Facts(data.Struct):
    """What a visit has worked out, a few fields a cycle."""

    alive: 1
    empty: 1
    from_peer: 1
    distance: signed(PSN_BITS)  # from the expected PSN
    in_order: 1  # the opcode may follow the one before
    needs_receive: 1
    mtu: range(4096 + 1)
    payload_start: range(MAX_HEADER_BYTES + 1)
    rest: RETH  # where this packet and the rest of its message may go

    expected: 1
    has_payload: 1
    within_mtu: 1
    fills_mtu: 1
    received: 32  # with this packet

    tag: Tag

    room: signed(33)  # after this packet
    length_is_legal: 1


class Responder(wiring.Component):
    """Owns the PSN that each QP expects, and the head of its receive queue.

    A packet takes 8 cycles, and gives one `extract`. Whatever must wait for memory goes to
    `effects`, paired with a `write` command, which may be empty. The rest of a WRITE is checked
    against its region at every packet, so that withdrawing a key also stops messages under way.
    """

    def __init__(self, records: Records, *, write_command: Any) -> None:
        self._records = records
        qps = records.config.qps
        super().__init__(
            {
                "run": In(1),
                "packet": In(stream.Signature(records.incoming)),
                "order": In(stream.Signature(records.order)),
                "reception": Out(Lookup(records.reception, qps)),
                "new_reception": Out(update(records.reception, qps)),
                "progress": Out(Lookup(records.progress, qps)),
                "connection": Out(Lookup(Connection, qps)),
                "failure": Out(Lookup(Failure, qps)),
                "tail": Out(Lookup(records.tail, records.queues)),
                "region": Out(Lookup(Region, records.config.regions)),
                "fetch": Out(Fetch(records)),
                "release": Out(stream.Signature(records.entry)),
                "extract": Out(stream.Signature(records.extract)),
                "write": Out(stream.Signature(write_command)),
                "effects": Out(stream.Signature(records.effects)),
                "counts": Out(
                    counts(
                        "rx_stray_requests",
                        "rx_duplicates",
                        "rx_out_of_sequence",
                        rx_payload_bytes=records.size,
                    )
                ),
            }
        )
        self._facts = Signal(_Facts, reset_less=True, name="facts")
        self._successor = Signal(records.entry, reset_less=True, name="successor")
        self._verdict = Signal(_Verdict, name="verdict")

    def elaborate(self, platform: object) -> Module:
        m = Module()
        facts = self._facts
        m.submodules.rota = rota = Rota(self._records.config.qps)
        m.submodules.check = check = RegionCheck()
        m.d.comb += [
            rota.packet_waits.eq(self.packet.valid),
            rota.packet_qp.eq(self.packet.p.qp),
            rota.order_waits.eq(self.order.valid),
            rota.order_qp.eq(self.order.p.qp),
            check.access.eq(facts.rest),
            check.region.eq(self.region.row),
            self.fetch.entry.eq(self.reception.row.head),
            self.new_reception.p.index.eq(rota.qp),
            self.new_reception.p.row.eq(self.reception.row),
        ]
        outputs = (self.release, self.extract, self.write, self.effects)
        withdraw_when_taken(m, *outputs)

        with m.FSM():
            with m.State("choose"), m.If(self.run):
                m.d.comb += rota.begin.eq(1)
                look_up(m, rota.next_qp, self.reception, self.progress, self.connection)
                look_up(m, rota.next_qp, self.failure)
                look_up(m, Cat(rota.next_qp, 1), self.tail)
                m.next = "look up"
            with m.State("look up"):
                m.next = "measure"
            with m.State("measure"):
                m.d.comb += self.fetch.wanted.eq(1)
                self._measure(m)
                with m.If(self.fetch.granted):
                    m.next = "compare"
            with m.State("compare"):
                self._compare(m)
                m.next = "read request"
                with m.If(rota.visit.patrol & (facts.alive | facts.empty)):
                    m.d.comb += rota.move_on.eq(1)
                    m.next = "choose"
            with m.State("read request"):
                self._read_request(m)
                m.next = "weigh"
            with m.State("weigh"):
                m.d.sync += [
                    facts.room.eq(facts.rest.length - self.packet.p.size),
                    facts.length_is_legal.eq(facts.rest.length <= MAX_LENGTH),
                ]
                m.next = "decide"
            with m.State("decide"):
                self._decide(m, rota.visit, check.admitted)
                with m.If(~Cat(output.valid for output in outputs).any()):
                    m.next = "commit"
            with m.State("commit"):
                self._commit(m, rota)
                m.next = "choose"
        return m

    def _measure(self, m: Module) -> None:
        facts, packet, old = self._facts, self.packet.p, self.reception.row
        kind = packet.kind
        rest = Signal(RETH)
        m.d.comb += rest.eq(Mux(kind.first, packet.reth, old.rest))
        look_up(m, rest.rkey, self.region)  # by its low bits
        m.d.sync += [
            facts.alive.eq(
                (self.progress.row.state == QpState.READY)
                & (self.failure.row.cause == Status.SUCCESS)
                & ~old.failed
            ),
            facts.empty.eq(old.head == self.tail.row.entry),
            facts.from_peer.eq(packet.source_ip == self.connection.row.ip),
            facts.distance.eq(psn_distance(packet.psn, old.psn)),
            facts.in_order.eq(Mux(kind.first, ~old.open, old.open & (old.write == kind.write))),
            facts.needs_receive.eq(~kind.write | kind.immediate),
            facts.mtu.eq(MIN_MTU << self.connection.row.mtu_shift),
            facts.payload_start.eq(header_bytes(kind)),
            facts.rest.eq(rest),
        ]

    def _compare(self, m: Module) -> None:
        facts, packet = self._facts, self.packet.p
        m.d.sync += [
            facts.expected.eq(facts.distance == 0),
            facts.has_payload.eq(packet.size != 0),
            facts.within_mtu.eq(packet.size <= facts.mtu),
            facts.fills_mtu.eq(packet.size == facts.mtu),
            facts.received.eq(Mux(packet.kind.first, 0, self.reception.row.received) + packet.size),
        ]

    def _read_request(self, m: Module) -> None:
        facts, request, kind = self._facts, self.fetch.request, self.packet.p.kind
        m.d.sync += [facts.tag.eq(request.tag), self._successor.eq(request.next)]
        with m.If(kind.first & ~kind.write):
            m.d.sync += [
                facts.rest.address.eq(request.local_address),
                facts.rest.length.eq(request.length),
            ]

    def _decide(self, m: Module, visit: Any, admitted: Any) -> None:
        facts, kind, verdict = self._facts, self.packet.p.kind, self._verdict
        overruns = facts.room[-1]
        well_cut = Mux(
            kind.last, facts.within_mtu & (kind.first | facts.has_payload), facts.fills_mtu
        )
        as_announced = facts.length_is_legal & ~overruns & (kind.last == (facts.room == 0))
        with m.If(~visit.packet):
            m.d.sync += verdict.eq(Mux(facts.empty, _Verdict.OBEY, _Verdict.FLUSH))
        for applies, outcome in (
            (~(facts.alive & facts.from_peer), _Verdict.STRAY),
            (facts.distance[-1], _Verdict.DUPLICATE),
            (~facts.expected, _Verdict.EARLY),
            (~(facts.in_order & well_cut), _Verdict.INVALID),
            (facts.needs_receive & facts.empty, _Verdict.NOT_READY),
            (~kind.write & overruns, _Verdict.TOO_LONG),
            (kind.write & ~as_announced, _Verdict.INVALID),
            (kind.write & facts.has_payload & ~admitted, _Verdict.FORBIDDEN),
        ):
            with m.Elif(applies):
                m.d.sync += verdict.eq(outcome)
        with m.Else():
            m.d.sync += verdict.eq(_Verdict.ACCEPT)

    def _commit(self, m: Module, rota: Any) -> None:
        facts, packet, effects = self._facts, self.packet.p, self.effects.p
        old, new = self.reception.row, self.new_reception.p.row
        m.d.comb += [self.new_reception.valid.eq(1), self.packet.ready.eq(rota.visit.packet)]
        m.d.sync += [
            self.extract.valid.eq(rota.visit.packet),
            self.extract.p.wanted.eq(0),
            self.extract.p.first_byte.eq(facts.payload_start),
            self.extract.p.last_byte.eq(facts.payload_start + packet.size - 1),
            self.write.valid.eq(1),
            self.write.p.address.eq(facts.rest.address),
            self.write.p.length.eq(0),
            self.write.p.lane.eq(facts.payload_start),  # modulo the width
            self.effects.valid.eq(1),
            effects.eq(0),
            effects.qp.eq(rota.qp),
            effects.reply.psn.eq(old.psn),
            effects.reply.msn.eq(old.msn),
            effects.tag.eq(facts.tag),
        ]
        no_effects = [self.write.valid.eq(0), self.effects.valid.eq(0)]

        with m.Switch(self._verdict):
            with m.Case(_Verdict.STRAY):
                m.d.comb += self.counts.rx_stray_requests.eq(1)
                m.d.sync += no_effects
            with m.Case(_Verdict.ACCEPT):
                self._accept(m)
            with m.Case(_Verdict.DUPLICATE):
                m.d.comb += self.counts.rx_duplicates.eq(1)
                self._reply(m, Response.ACK, NO_CREDITS)
                m.d.sync += effects.reply.psn.eq(old.psn - 1)
            with m.Case(_Verdict.EARLY):
                m.d.comb += [self.counts.rx_out_of_sequence.eq(1), new.refused.eq(1)]
                self._reply(m, Response.NAK, Nak.SEQUENCE)
                with m.If(old.refused):
                    m.d.sync += no_effects
            with m.Case(_Verdict.NOT_READY):
                m.d.comb += new.refused.eq(1)
                self._reply(m, Response.RNR_NAK, self.connection.row.policy.rnr_timer)
            with m.Case(_Verdict.INVALID):
                self._fail(m, Nak.INVALID_REQUEST, Status.LOCAL_QP_ERROR)
                with m.If(old.open & ~old.write):
                    self._complete_oldest(m, Status.LOCAL_QP_ERROR)
            with m.Case(_Verdict.TOO_LONG):
                self._fail(m, Nak.INVALID_REQUEST, Status.LOCAL_LENGTH_ERROR)
                self._complete_oldest(m, Status.LOCAL_LENGTH_ERROR)
            with m.Case(_Verdict.FORBIDDEN):
                self._fail(m, Nak.ACCESS, Status.REMOTE_ACCESS_ERROR)
            with m.Case(_Verdict.FLUSH):
                self._complete_oldest(m, flush_status(self.progress.row.state))
            with m.Case(_Verdict.OBEY):
                self._obey(m)

    def _accept(self, m: Module) -> None:
        facts, packet, effects = self._facts, self.packet.p, self.effects.p
        old, new = self.reception.row, self.new_reception.p.row
        m.d.comb += [
            self.counts.rx_payload_bytes.eq(packet.size),
            new.psn.eq(old.psn + 1),
            new.msn.eq(old.msn + packet.kind.last),
            new.refused.eq(0),
            new.open.eq(~packet.kind.last),
            new.write.eq(packet.kind.write),
            new.rest.address.eq(facts.rest.address + packet.size),
            new.rest.rkey.eq(facts.rest.rkey),
            new.rest.length.eq(facts.room),
            new.received.eq(facts.received),
        ]
        m.d.sync += [
            self.extract.p.wanted.eq(facts.has_payload),
            self.write.p.length.eq(packet.size),
            effects.reply.msn.eq(new.msn),
        ]
        with m.If(packet.ack_request):
            self._reply(m, Response.ACK, NO_CREDITS)
        with m.If(packet.kind.last & facts.needs_receive):
            self._complete_oldest(m, Status.SUCCESS)
            m.d.sync += [
                effects.length.eq(facts.received),
                effects.has_immediate.eq(packet.kind.immediate),
                effects.immediate.eq(Mux(packet.kind.immediate, packet.immediate, 0)),
            ]

    def _obey(self, m: Module) -> None:
        new, order, effects = self.new_reception.p.row, self.order.p, self.effects.p
        m.d.comb += self.order.ready.eq(1)
        m.d.sync += effects.drained.eq(1)
        with m.If(order.state != QpState.ERROR):
            m.d.comb += [new[name].eq(0) for name in ("failed", "msn", "refused", "open")]
            m.d.comb += new.psn.eq(order.psn)
            m.d.sync += effects.clear.eq(1)

    def _reply(self, m: Module, kind: Response, code: Any) -> None:
        reply = self.effects.p.reply
        m.d.sync += [
            reply.present.eq(1),
            reply.syndrome.kind.eq(kind),
            reply.syndrome.code.eq(code),
        ]

    def _fail(self, m: Module, code: Nak, cause: Status) -> None:
        self._reply(m, Response.NAK, code)
        m.d.comb += self.new_reception.p.row.failed.eq(1)
        m.d.sync += self.effects.p.failure.eq(cause)

    def _complete_oldest(self, m: Module, status: Any) -> None:
        old, new = self.reception.row, self.new_reception.p.row
        m.d.comb += [new.head.eq(self._successor), new.completed.eq(old.completed + 1)]
        m.d.sync += [
            self.release.valid.eq(1),
            self.release.p.eq(old.head),
            self.effects.p.completes.eq(1),
            self.effects.p.status.eq(status),
        ]
