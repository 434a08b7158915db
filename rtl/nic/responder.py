"""The responder's first half: decides the fate of each request packet."""

from typing import Any

from amaranth import Cat, Module, Mux, Signal, signed
from amaranth.lib import data, enum, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.nic._released import alias
from rtl.nic._responder_checks import check_responder, cover_responder
from rtl.nic._round_robin import RoundRobin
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
    clear_valid_when_ready,
    counts,
    flush_status,
    psn_distance,
)
from rtl.nic.region_check import RegionCheck
from rtl.nic.table import Lookup, look_up, update
from rtl.spec.nic_registers import MIN_MTU, QpState
from rtl.spec.work import Status, Tag
from rtl.spec.wqe import MAX_LENGTH


class _Verdict(enum.Enum, shape=4):
    """What a visit does. `Responder._decide` has the conditions."""

    STRAY = 0  # from the wrong peer, or for a QP that is not READY
    ACCEPT = 1
    DUPLICATE = 2
    OUT_OF_SEQUENCE = 3  # a packet before it is missing
    RECEIVER_NOT_READY = 4  # it needs a RECV, and there is none
    INVALID = 5  # its opcode is unsupported or out of sequence, or its length is wrong
    TOO_LONG = 6  # for the RECV's buffer
    ACCESS_ERROR = 7  # a wrong key, or outside the region
    FLUSH = 8  # the QP has failed or is being commanded, so its oldest RECV ends
    COMMAND = 9  # no RECV is left, so the host's command takes effect


class _Facts(data.Struct):
    """What a visit has worked out, a few fields in each cycle to keep the paths short."""

    ready: 1
    empty: 1
    from_peer: 1
    distance: signed(PSN_BITS)  # from the expected PSN
    opcode_in_sequence: 1  # the opcode may follow the one before
    needs_receive: 1
    mtu: range(4096 + 1)
    payload_start: range(MAX_HEADER_BYTES + 1)
    remaining: RETH  # where this packet and the rest of its message may go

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

    A packet takes 8 cycles, and gives one `extract`, which tells the parser what to do with its
    payload. Whatever must wait for memory goes to `effects`, paired with a `write` command, which
    may be empty. The rest of a WRITE is checked against its region at every packet, so that
    withdrawing a key also stops messages under way. Between packets, a scan over all QPs flushes
    the RECVs of those that are not READY.
    """

    def __init__(self, records: Records, *, write_command: Any) -> None:
        self._records = records
        qps = records.config.qps
        super().__init__(
            {
                "run": In(1),
                "idle": Out(1),  # between visits
                "skipped_scans": In(records.qp),
                "packet": In(stream.Signature(records.incoming)),
                "command": In(stream.Signature(records.command)),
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

    order = alias("command")

    def elaborate(self, platform: object) -> Module:
        m = Module()
        facts = self._facts
        m.submodules.arbiter = arbiter = RoundRobin(self._records.config.qps)
        m.submodules.check = check = RegionCheck()
        m.d.comb += [
            arbiter.skipped_scans.eq(self.skipped_scans),
            arbiter.packet_waits.eq(self.packet.valid),
            arbiter.packet_qp.eq(self.packet.p.qp),
            arbiter.command_waits.eq(self.command.valid),
            arbiter.command_qp.eq(self.command.p.qp),
            check.access.eq(facts.remaining),
            check.region.eq(self.region.row),
            self.fetch.entry.eq(self.reception.row.head),
            self.new_reception.p.index.eq(arbiter.qp),
            self.new_reception.p.row.eq(self.reception.row),
        ]
        outputs = (self.release, self.extract, self.write, self.effects)
        clear_valid_when_ready(m, *outputs)

        with m.FSM() as fsm:
            with m.State("arbitrate"), m.If(self.run):
                m.d.comb += arbiter.begin.eq(1)
                look_up(m, arbiter.next_qp, self.reception, self.progress, self.connection)
                look_up(m, arbiter.next_qp, self.failure)
                look_up(m, Cat(arbiter.next_qp, 1), self.tail)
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
                with m.If(arbiter.visit.scan & (facts.ready | facts.empty)):
                    m.d.comb += arbiter.move_on.eq(1)
                    m.next = "arbitrate"
            with m.State("read request"):
                self._read_request(m)
                m.next = "subtract"
            with m.State("subtract"):
                m.d.sync += [
                    facts.room.eq(facts.remaining.length - self.packet.p.size),
                    facts.length_is_legal.eq(facts.remaining.length <= MAX_LENGTH),
                ]
                m.next = "decide"
            with m.State("decide"):
                self._decide(m, arbiter.visit, check.admitted)
                with m.If(~Cat(output.valid for output in outputs).any()):
                    m.next = "commit"
            with m.State("commit"):
                self._commit(m, arbiter)
                m.next = "arbitrate"
        m.d.comb += self.idle.eq(fsm.ongoing("arbitrate"))

        checks = Checks(m, platform)
        check_responder(checks, self, _Verdict, fsm)
        cover_responder(checks, self, _Verdict)
        return m

    def _measure(self, m: Module) -> None:
        facts, packet, old = self._facts, self.packet.p, self.reception.row
        kind = packet.kind
        remaining = Signal(RETH)
        m.d.comb += remaining.eq(Mux(kind.first, packet.reth, old.remaining))
        look_up(m, remaining.rkey, self.region)  # by its low bits
        m.d.sync += [
            facts.ready.eq(
                (self.progress.row.state == QpState.READY)
                & (self.failure.row.cause == Status.SUCCESS)
                & ~old.failed
            ),
            facts.empty.eq(old.head == self.tail.row.entry),
            facts.from_peer.eq(packet.source_ip == self.connection.row.ip),
            facts.distance.eq(psn_distance(packet.psn, old.psn)),
            facts.opcode_in_sequence.eq(
                Mux(kind.first, ~old.in_message, old.in_message & (old.write == kind.write))
            ),
            facts.needs_receive.eq(~kind.write | kind.immediate),
            facts.mtu.eq(MIN_MTU << self.connection.row.mtu_shift),
            facts.payload_start.eq(header_bytes(kind)),
            facts.remaining.eq(remaining),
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
                facts.remaining.address.eq(request.local_address),
                facts.remaining.length.eq(request.length),
            ]

    def _decide(self, m: Module, visit: Any, admitted: Any) -> None:
        """The first condition that applies gives the verdict.

        The checks come in the order of Linux's Soft-RoCE (rxe_resp.c): the PSN, the opcode, a RECV
        to use, and the key. So a duplicate or a packet after a gap can never fail the QP.
        """
        facts, kind, verdict = self._facts, self.packet.p.kind, self._verdict
        overruns = facts.room[-1]
        # First and Middle carry exactly one MTU, Last at least a byte, and Only may be empty.
        fits_mtu = Mux(
            kind.last, facts.within_mtu & (kind.first | facts.has_payload), facts.fills_mtu
        )
        matches_reth = facts.length_is_legal & ~overruns & (kind.last == (facts.room == 0))
        with m.If(~visit.packet):
            m.d.sync += verdict.eq(Mux(facts.empty, _Verdict.COMMAND, _Verdict.FLUSH))
        for applies, outcome in (
            (~(facts.ready & facts.from_peer), _Verdict.STRAY),
            (facts.distance[-1], _Verdict.DUPLICATE),
            (~facts.expected, _Verdict.OUT_OF_SEQUENCE),
            (self.packet.p.unsupported, _Verdict.INVALID),
            (~(facts.opcode_in_sequence & fits_mtu), _Verdict.INVALID),
            (facts.needs_receive & facts.empty, _Verdict.RECEIVER_NOT_READY),
            (~kind.write & overruns, _Verdict.TOO_LONG),
            (kind.write & ~matches_reth, _Verdict.INVALID),
            (kind.write & facts.has_payload & ~admitted, _Verdict.ACCESS_ERROR),
        ):
            with m.Elif(applies):
                m.d.sync += verdict.eq(outcome)
        with m.Else():
            m.d.sync += verdict.eq(_Verdict.ACCEPT)

    def _commit(self, m: Module, arbiter: Any) -> None:
        facts, packet, effects = self._facts, self.packet.p, self.effects.p
        old, new = self.reception.row, self.new_reception.p.row
        m.d.comb += [self.new_reception.valid.eq(1), self.packet.ready.eq(arbiter.visit.packet)]
        m.d.sync += [
            self.extract.valid.eq(arbiter.visit.packet),
            self.extract.p.wanted.eq(0),
            self.extract.p.first_byte.eq(facts.payload_start),
            self.extract.p.last_byte.eq(facts.payload_start + packet.size - 1),
            self.write.valid.eq(1),
            self.write.p.address.eq(facts.remaining.address),
            self.write.p.length.eq(0),
            self.write.p.lane.eq(facts.payload_start),  # modulo the width
            self.effects.valid.eq(1),
            effects.eq(0),
            effects.qp.eq(arbiter.qp),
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
                # The first ACK may have been lost, so all that has arrived is acknowledged again.
                m.d.comb += self.counts.rx_duplicates.eq(1)
                self._reply(m, Response.ACK, NO_CREDITS)
                m.d.sync += effects.reply.psn.eq(old.psn - 1)
                # Only a SEND or WRITE is answered by an ACK. Any other needs its first result
                # again, and rxe_resp.c's `duplicate_request` drops it if there is none.
                with m.If(packet.unsupported & ~packet.invalidates):
                    m.d.sync += no_effects
            with m.Case(_Verdict.OUT_OF_SEQUENCE):
                m.d.comb += [self.counts.rx_out_of_sequence.eq(1), new.nak_sent.eq(1)]
                self._reply(m, Response.NAK, Nak.SEQUENCE)
                with m.If(old.nak_sent):  # each NAK makes the peer resend its whole window
                    m.d.sync += no_effects
            with m.Case(_Verdict.RECEIVER_NOT_READY):
                m.d.comb += new.nak_sent.eq(1)  # a sequence NAK could cut the peer's wait short
                self._reply(m, Response.RNR_NAK, self.connection.row.policy.rnr_timer)
            with m.Case(_Verdict.INVALID):
                self._fail(m, Nak.INVALID_REQUEST, Status.LOCAL_QP_ERROR)
                with m.If(old.in_message & ~old.write):  # a SEND has begun to fill that RECV
                    self._complete_oldest(m, Status.LOCAL_QP_ERROR)
            with m.Case(_Verdict.TOO_LONG):
                self._fail(m, Nak.INVALID_REQUEST, Status.LOCAL_LENGTH_ERROR)
                self._complete_oldest(m, Status.LOCAL_LENGTH_ERROR)
            with m.Case(_Verdict.ACCESS_ERROR):
                self._fail(m, Nak.ACCESS, Status.REMOTE_ACCESS_ERROR)
            with m.Case(_Verdict.FLUSH):
                self._complete_oldest(m, flush_status(self.progress.row.state))
            with m.Case(_Verdict.COMMAND):
                self._apply_command(m)

    def _accept(self, m: Module) -> None:
        facts, packet, effects = self._facts, self.packet.p, self.effects.p
        old, new = self.reception.row, self.new_reception.p.row
        policy = self.connection.row.policy
        m.d.comb += [
            self.counts.rx_payload_bytes.eq(packet.size),
            new.psn.eq(old.psn + 1),
            new.msn.eq(old.msn + packet.kind.last),
            new.nak_sent.eq(0),
            new.in_message.eq(~packet.kind.last),
            new.write.eq(packet.kind.write),
            new.remaining.address.eq(facts.remaining.address + packet.size),
            new.remaining.rkey.eq(facts.remaining.rkey),
            new.remaining.length.eq(facts.room),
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
                effects.report_write_imm.eq(packet.kind.write & policy.report_write_imm),
                effects.has_immediate.eq(packet.kind.immediate),
                effects.immediate.eq(Mux(packet.kind.immediate, packet.immediate, 0)),
            ]

    def _apply_command(self, m: Module) -> None:
        new, command, effects = self.new_reception.p.row, self.command.p, self.effects.p
        m.d.comb += self.command.ready.eq(1)
        m.d.sync += effects.drained.eq(1)
        with m.If(command.state != QpState.ERROR):
            m.d.comb += [new[name].eq(0) for name in ("failed", "msn", "nak_sent", "in_message")]
            m.d.comb += new.psn.eq(command.psn)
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
