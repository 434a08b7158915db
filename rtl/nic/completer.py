"""The requester's second half: ACKs, NAKs, timers, and the completion of SENDs and WRITEs."""

from typing import Any

from amaranth import Cat, Module, Mux, Signal, Value, signed
from amaranth.lib import data, enum, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.nic._completer_checks import check_completer, cover_completer
from rtl.nic._released import alias
from rtl.nic._round_robin import RoundRobin
from rtl.nic.headers import PSN_BITS, Nak, Response
from rtl.nic.pool import Fetch
from rtl.nic.records import (
    TIME_BITS,
    WINDOW,
    Connection,
    Failure,
    Fault,
    Records,
    Sent,
    clear_valid_when_ready,
    counts,
    flush_status,
    psn_distance,
)
from rtl.nic.table import Lookup, look_up, update
from rtl.nic.timers import load_ack_timeout, load_rnr_wait
from rtl.spec.nic_registers import ENDLESS_RNR_RETRIES, QpState
from rtl.spec.work import Completion, Status, Tag, Verb

_NAK_STATUS = {
    Nak.INVALID_REQUEST: Status.REMOTE_INVALID_REQUEST,
    Nak.ACCESS: Status.REMOTE_ACCESS_ERROR,
}


def _fault_status(fault: Any) -> Value:
    refusal = Mux(fault == Fault.LENGTH, Status.LOCAL_LENGTH_ERROR, Status.BAD_WQE)
    return Mux(fault == Fault.MEMORY, Status.MEMORY_ERROR, refusal)


class _Step(enum.Enum, shape=4):
    """The one change that a visit makes to its QP."""

    NOTHING = 0
    RETIRE = 1  # the oldest request is acknowledged to its end
    ADVANCE = 2  # a part of it is
    GO_BACK = 3  # go-back-N: send again from the oldest packet that has no ACK
    BACK_OFF = 4  # the same, after the wait that an RNR NAK asks for
    RESUME = 5  # that wait is over
    START_TIMER = 6
    STOP_TIMER = 7
    ABORT = 8  # the QP fails, if it has not yet, and its oldest request with it
    COMMAND = 9  # the queue is empty, so the host's command takes effect


class _Facts(data.Struct):
    """What a visit has worked out, a few fields in each cycle to keep the paths short.

    Distances count packets from the oldest PSN that has no ACK.
    """

    ready: 1
    empty: 1
    from_peer: 1
    responder_failed: 1
    has_sent: 1  # in this epoch: until then there is nothing to go back for
    awaits_ack: 1  # the latest packet that asked for an ACK has none
    expired: 1
    may_retry: 1
    may_back_off: 1
    in_flight: signed(PSN_BITS)
    covered: signed(PSN_BITS)  # by the response
    wait: TIME_BITS  # the ticks of the timer that this visit may start

    in_window: 1
    advances: 1
    deadline: TIME_BITS

    verb: Verb  # of the oldest request
    tag: Tag
    length: 32

    excess: signed(PSN_BITS + 1)  # packets covered beyond that request's last
    unsendable: 1  # the oldest request includes a packet that cannot be sent


class Completer(wiring.Component):
    """Owns each QP's state, and the head of its send queue.

    A visit takes 8 cycles and makes one `_Step`. A response or a command that needs several steps
    stays on its stream, and gets more visits. The QPs have no timer hardware of their own: each
    keeps a deadline, and a timer scan over all QPs compares it with `now`.
    """

    def __init__(self, records: Records) -> None:
        self._records = records
        qps = records.config.qps
        super().__init__(
            {
                "run": In(1),
                "idle": Out(1),  # between visits
                "skipped_scans": In(records.qp),
                "now": In(TIME_BITS),
                "retry_forever": In(1),
                "response": In(stream.Signature(records.response)),
                "command": In(stream.Signature(records.command)),
                "progress": Out(Lookup(records.progress, qps)),
                "new_progress": Out(update(records.progress, qps)),
                "cursor": Out(Lookup(records.cursor, qps)),
                "sent": Out(Lookup(Sent, qps)),
                "connection": Out(Lookup(Connection, qps)),
                "failure": Out(Lookup(Failure, qps)),
                "tail": Out(Lookup(records.tail, records.queues)),
                "fetch": Out(Fetch(records)),
                "release": Out(stream.Signature(records.entry)),
                "wake": Out(stream.Signature(records.qp)),
                "completion": Out(stream.Signature(Completion)),
                "counts": Out(counts("timeouts", "rx_stray_responses")),
            }
        )
        self._facts = Signal(_Facts, reset_less=True, name="facts")
        # The distance to the oldest request's last packet, which is its flag if it signals.
        self._last = Signal(records.index_bits, reset_less=True, name="last")
        self._successor = Signal(records.entry, reset_less=True, name="successor")
        self._step = Signal(_Step, name="step")
        self._status = Signal(Status, name="status")
        self._finished = Signal(name="finished")  # the cause of this visit needs no further one

    order = alias("command")

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.arbiter = arbiter = RoundRobin(self._records.config.qps)
        m.d.comb += [
            arbiter.skipped_scans.eq(self.skipped_scans),
            arbiter.packet_waits.eq(self.response.valid),
            arbiter.packet_qp.eq(self.response.p.qp),
            arbiter.command_waits.eq(self.command.valid),
            arbiter.command_qp.eq(self.command.p.qp),
            self.fetch.entry.eq(self.progress.row.unacked.entry),
            self.new_progress.p.index.eq(arbiter.qp),
            self.new_progress.p.row.eq(self.progress.row),
        ]
        clear_valid_when_ready(m, self.release, self.wake, self.completion)
        lookups = (self.progress, self.cursor, self.sent, self.connection, self.failure, self.tail)

        with m.FSM() as fsm:
            with m.State("arbitrate"), m.If(self.run):
                m.d.comb += arbiter.begin.eq(1)
                look_up(m, arbiter.next_qp, *lookups)
                m.next = "look up"
            with m.State("look up"):
                m.next = "measure"
            with m.State("measure"):
                m.d.comb += self.fetch.wanted.eq(1)
                self._measure(m, arbiter.visit)
                with m.If(self.fetch.granted):
                    m.next = "compare"
            with m.State("compare"):
                self._compare(m)
                m.next = "read request"
            with m.State("read request"):
                self._read_request(m)
                m.next = "subtract"
            with m.State("subtract"):
                self._subtract(m)
                m.next = "decide"
            with m.State("decide"):
                self._decide(m, arbiter.visit)
                with m.If(~(self.release.valid | self.wake.valid | self.completion.valid)):
                    m.next = "commit"
            with m.State("commit"):
                self._commit(m, arbiter)
                m.next = "arbitrate"
        m.d.comb += self.idle.eq(fsm.ongoing("arbitrate"))

        checks = Checks(m, platform)
        check_completer(checks, self, _Step, fsm)
        cover_completer(checks, self, _Step, arbiter.visit)
        return m

    def _measure(self, m: Module, visit: Any) -> None:
        facts, progress, sent = self._facts, self.progress.row, self.sent.row
        policy, unacked = self.connection.row.policy, progress.unacked.psn
        m.d.sync += [
            facts.ready.eq(progress.state == QpState.READY),
            facts.empty.eq(progress.unacked.entry == self.tail.row.entry),
            facts.from_peer.eq(self.response.p.source_ip == self.connection.row.ip),
            facts.responder_failed.eq(self.failure.row.cause != Status.SUCCESS),
            facts.has_sent.eq(sent.epoch == progress.epoch),
            facts.awaits_ack.eq(sent.asked & ~psn_distance(sent.asked_psn, unacked)[-1]),
            facts.expired.eq(~(self.now - progress.deadline)[TIME_BITS - 1]),
            # The count wraps meanwhile, so it meets its limit soon after `retry_forever` falls.
            facts.may_retry.eq((progress.retries != policy.retries) | self.retry_forever),
            facts.may_back_off.eq(
                (progress.rnr_retries != policy.rnr_retries)
                | (policy.rnr_retries == ENDLESS_RNR_RETRIES)
            ),
            facts.in_flight.eq(psn_distance(sent.next_psn, unacked)),
            facts.covered.eq(psn_distance(self.response.p.next_psn, unacked)),
        ]
        with m.If(visit.packet):
            load_rnr_wait(m, facts.wait, self.response.p.syndrome.code)
        with m.Else():
            load_ack_timeout(m, facts.wait, policy.timeout)

    def _compare(self, m: Module) -> None:
        facts = self._facts
        m.d.sync += [
            facts.in_window.eq(~facts.covered[-1] & (facts.covered <= facts.in_flight)),
            facts.advances.eq(facts.covered != 0),
            facts.deadline.eq(self.now + facts.wait),
        ]

    def _read_request(self, m: Module) -> None:
        facts, request = self._facts, self.fetch.request
        m.d.sync += [
            self._last.eq(request.last_index - self.progress.row.unacked.index),
            facts.verb.eq(request.verb),
            facts.tag.eq(request.tag),
            facts.length.eq(request.length),
            self._successor.eq(request.next),
        ]

    def _subtract(self, m: Module) -> None:
        facts = self._facts
        faulted = self.sent.row.fault != Fault.NONE
        m.d.sync += [
            # This is covered - (last + 1) in one adder, since ~x is -x - 1.
            facts.excess.eq(facts.covered + ~Cat(self._last, 0).as_signed()),
            facts.unsendable.eq(faulted & ~facts.empty & (facts.in_flight <= self._last)),
        ]

    def _decide(self, m: Module, visit: Any) -> None:
        facts = self._facts
        m.d.sync += [self._step.eq(_Step.NOTHING), self._finished.eq(1)]
        with m.If(visit.packet):
            with m.If(facts.ready & facts.from_peer & facts.in_window & ~facts.empty):
                self._decide_on_response(m)
        with m.Elif(visit.command & facts.empty):
            m.d.sync += self._step.eq(_Step.COMMAND)
        with m.Elif(visit.command | ~facts.ready | facts.responder_failed):
            with m.If(facts.ready | ~facts.empty):
                self._abort(m, flush_status(self.progress.row.state))
                m.d.sync += self._finished.eq(0)
        with m.Else():
            self._decide_on_timer_scan(m)

    def _decide_on_response(self, m: Module) -> None:
        """A NAK first acknowledges what came before it, and is acted on in a later visit."""
        facts, syndrome = self._facts, self.response.p.syndrome
        is_ack = syndrome.kind == Response.ACK
        with m.If(~facts.excess[-1]):
            m.d.sync += [
                self._step.eq(_Step.RETIRE),
                self._status.eq(Status.SUCCESS),
                self._finished.eq(is_ack & (facts.excess == 0)),
            ]
        with m.Elif(facts.advances):
            m.d.sync += [self._step.eq(_Step.ADVANCE), self._finished.eq(is_ack)]
        with m.Elif(is_ack | (facts.in_flight == 0)):
            pass  # an ACK with no news, or a NAK for a packet that was never sent
        # Without `has_sent` the QP is going back already, so a repeated NAK costs no retry.
        with m.Elif(syndrome.kind == Response.RNR_NAK):
            with m.If(facts.has_sent & facts.may_back_off):
                m.d.sync += self._step.eq(_Step.BACK_OFF)
            with m.Elif(facts.has_sent):
                self._abort(m, Status.RNR_RETRY_EXCEEDED)
        with m.Else(), m.Switch(syndrome.code):
            with m.Case(Nak.SEQUENCE), m.If(facts.has_sent):
                self._retry(m)
            for code, status in _NAK_STATUS.items():
                with m.Case(code):
                    self._abort(m, status)
            with m.Default():  # OPERATIONAL, and the reserved codes too, as in rxe_comp.c
                self._abort(m, Status.REMOTE_OPERATION_ERROR)

    def _decide_on_timer_scan(self, m: Module) -> None:
        facts, progress = self._facts, self.progress.row
        with m.If(facts.unsendable):
            self._abort(m, _fault_status(self.sent.row.fault))
        with m.Elif(progress.backing_off):
            with m.If(facts.expired):
                m.d.sync += self._step.eq(_Step.RESUME)
        with m.Elif(
            ~(facts.has_sent & facts.awaits_ack & self.connection.row.policy.timeout.any())
        ):
            m.d.sync += self._step.eq(_Step.STOP_TIMER)
        with m.Elif(~progress.timing):
            m.d.sync += self._step.eq(_Step.START_TIMER)
        with m.Elif(facts.expired):
            self._retry(m)

    def _retry(self, m: Module) -> None:
        with m.If(self._facts.may_retry):
            m.d.sync += self._step.eq(_Step.GO_BACK)
        with m.Else():
            # A resend that fails takes `next_psn` back, so the peer's ACKs may lie past the window.
            resend_failed = self.sent.row.resend_failed
            self._abort(m, Mux(resend_failed, Status.MEMORY_ERROR, Status.RETRY_EXCEEDED))

    def _abort(self, m: Module, status: Any) -> None:
        m.d.sync += [self._step.eq(_Step.ABORT), self._status.eq(status)]

    def _commit(self, m: Module, arbiter: Any) -> None:
        facts, old, new = self._facts, self.progress.row, self.new_progress.p.row
        visit, step = arbiter.visit, self._step
        is_for_us = facts.ready & facts.from_peer & facts.in_window
        m.d.comb += [
            self.new_progress.valid.eq(1),
            self.response.ready.eq(visit.packet & self._finished),
            self.command.ready.eq(visit.command & self._finished),
            arbiter.move_on.eq(visit.scan & self._finished),
            self.counts.rx_stray_responses.eq(visit.packet & ~is_for_us),
            self.counts.timeouts.eq(visit.scan & (step == _Step.GO_BACK)),
        ]
        m.d.sync += self.wake.p.eq(arbiter.qp)
        wake = self.wake.valid.eq(1)
        restart = [new.epoch.eq(self.cursor.row.epoch + 1), new.timing.eq(0)]

        with m.If((step == _Step.RETIRE) | (step == _Step.ADVANCE)):
            m.d.comb += [new.retries.eq(0), new.rnr_retries.eq(0), new.timing.eq(0)]
            # The sender stops at a full window, and runs less than half of one ahead of the wire.
            with m.If(facts.in_flight[(WINDOW // 2).bit_length() - 1 :].any()):
                m.d.sync += wake
        with m.If((step == _Step.RETIRE) | (step == _Step.ABORT) & ~facts.empty):
            self._complete_oldest(m, arbiter.qp)

        with m.Switch(step):
            with m.Case(_Step.RETIRE):
                m.d.comb += new.unacked.psn.eq(old.unacked.psn + self._last + 1)
            with m.Case(_Step.ADVANCE):
                m.d.comb += [
                    new.unacked.psn.eq(self.response.p.next_psn),
                    new.unacked.index.eq(old.unacked.index + facts.covered),
                ]
            with m.Case(_Step.GO_BACK):
                m.d.comb += [*restart, new.retries.eq(old.retries + 1)]
                m.d.sync += wake
            with m.Case(_Step.BACK_OFF):
                # The peer has answered, so earlier losses no longer count against it.
                m.d.comb += [*restart, new.retries.eq(0), new.rnr_retries.eq(old.rnr_retries + 1)]
                m.d.comb += [new.backing_off.eq(1), new.deadline.eq(facts.deadline)]
            with m.Case(_Step.RESUME):
                m.d.comb += new.backing_off.eq(0)
                m.d.sync += wake
            with m.Case(_Step.START_TIMER):
                m.d.comb += [new.timing.eq(1), new.deadline.eq(facts.deadline)]
            with m.Case(_Step.STOP_TIMER):
                m.d.comb += new.timing.eq(0)
            with m.Case(_Step.ABORT), m.If(facts.ready):
                m.d.comb += [new.state.eq(QpState.ERROR), new.cause.eq(self._status)]
            with m.Case(_Step.COMMAND):
                m.d.comb += restart
                self._apply_command(m)
                m.d.sync += wake  # for a request that was posted during this visit

    def _apply_command(self, m: Module) -> None:
        old, new, command = self.progress.row, self.new_progress.p.row, self.command.p
        m.d.comb += [
            new.state.eq(command.state),
            new.retries.eq(0),
            new.rnr_retries.eq(0),
            new.backing_off.eq(0),
        ]
        with m.If(command.state == QpState.ERROR):
            m.d.comb += new.cause.eq(Mux(old.state == QpState.ERROR, old.cause, Status.FLUSHED))
        with m.Else():
            m.d.comb += [new.cause.eq(Status.SUCCESS), new.unacked.psn.eq(command.psn)]

    def _complete_oldest(self, m: Module, qp: Any) -> None:
        facts, old, new = self._facts, self.progress.row, self.new_progress.p.row
        completion = self.completion.p
        m.d.comb += [
            new.unacked.entry.eq(self._successor),
            new.unacked.index.eq(0),
            new.completed.eq(old.completed + 1),
        ]
        m.d.sync += [
            self.release.valid.eq(1),
            self.release.p.eq(old.unacked.entry),
            self.completion.valid.eq(1),
            completion.tag.eq(facts.tag),
            completion.status.eq(self._status),
            completion.verb.eq(facts.verb),
            completion.qp.eq(qp),
            completion.length.eq(facts.length),
        ]
