"""The assertions and cover points of a `Completer`, which passes its `_Step` as `steps`."""

from typing import Any

from amaranth import Value

from rtl.common._checks import Checks
from rtl.common.streams import fires
from rtl.nic.headers import NO_CREDITS, Nak, Response
from rtl.nic.records import EPOCH_BITS, WINDOW, Fault, psn_distance
from rtl.spec.nic_registers import ENDLESS_RNR_RETRIES, QpState
from rtl.spec.work import Status


def check_completer(checks: Checks, completer: Any, steps: Any, fsm: Any) -> None:
    _check_context(checks, completer, fsm.ongoing("read request"))
    _check_step(checks, completer, steps)


def _check_context(checks: Checks, completer: Any, has_request: Value) -> None:
    """What the tables say of the QP, which several units keep true between them."""
    facts, progress = completer._facts, completer.progress.row
    # A packet that fails when it is resent takes `next_psn` back, perhaps past an ACK.
    sending = has_request & facts.ready & (completer.sent.row.fault == Fault.NONE)
    checks.expect(
        "a QP has at most a window of packets in flight",
        facts.in_flight.as_unsigned() <= WINDOW,
        when=sending,
    )
    checks.expect(
        "an empty send queue has no packet in flight",
        facts.in_flight == 0,
        when=sending & facts.empty,
    )
    checks.expect(
        "a send queue is empty just when all that was posted has completed",
        facts.empty == (completer.tail.row.posted == progress.completed),
        when=has_request,
    )
    checks.expect(
        "a QP's epoch is that of its latest packet, or the next",
        (progress.epoch - completer.cursor.row.epoch)[:EPOCH_BITS] <= 1,
        when=has_request,
    )
    checks.expect(
        "the oldest packet with no ACK lies within its request",
        progress.unacked.index <= completer.fetch.request.last_index,
        when=has_request & ~facts.empty,
    )


def _check_step(checks: Checks, completer: Any, steps: Any) -> None:
    facts, old, new = completer._facts, completer.progress.row, completer.new_progress.p.row
    commits, step = completer.new_progress.valid, completer._step
    for name in ("response", "command"):
        checks.expect_stable(name, getattr(completer, name))
    for name in ("release", "wake", "completion"):
        checks.guarantee_stable(name, getattr(completer, name))

    gained = psn_distance(new.unacked.psn, old.unacked.psn)
    by_itself = commits & (step != steps.COMMAND)
    checks.guarantee(
        "only packets that were sent, and that the peer has answered, count as acknowledged",
        completer.response.valid
        & facts.from_peer
        & (gained > 0)
        & (psn_distance(completer.sent.row.next_psn, new.unacked.psn) >= 0)
        & (psn_distance(completer.response.p.next_psn, new.unacked.psn) >= 0),
        when=by_itself & (gained != 0),
    )
    checks.guarantee(
        "a request succeeds only with an ACK",
        checks.past(gained > 0),
        when=checks.past(commits)
        & completer.completion.valid
        & (completer.completion.p.status == Status.SUCCESS),
    )
    checks.guarantee(
        "with no command, a QP changes state only from READY to ERROR",
        (old.state == QpState.READY) & (new.state == QpState.ERROR),
        when=by_itself & (new.state != old.state),
    )
    checks.guarantee(
        "a QP has a cause just when it is in ERROR",
        (new.state == QpState.ERROR) == (new.cause != Status.SUCCESS),
        when=commits,
    )
    checks.guarantee(
        "a QP keeps to its limit of RNR retries",
        new.rnr_retries <= completer.connection.row.policy.rnr_retries,
        when=commits & (new.state == QpState.READY),
    )
    checks.guarantee(
        "a command ends only when every request is flushed",
        completer.tail.row.posted == old.completed,
        when=completer.command.ready,
    )


def cover_completer(checks: Checks, completer: Any, steps: Any, visit: Any) -> None:
    facts, old, new = completer._facts, completer.progress.row, completer.new_progress.p.row
    commits, step = completer.new_progress.valid, completer._step
    syndrome = completer.response.p.syndrome
    for status in (status for status in Status if status <= Status.BAD_WQE):  # the NIC's own
        checks.cover(
            f"a SEND or WRITE completes with {status.name}",
            fires(completer.completion) & (completer.completion.p.status == status),
        )

    hears, scans = commits & visit.packet, commits & visit.scan
    heeds = hears & ~completer.counts.rx_stray_responses
    is_ack, is_nak = syndrome.kind == Response.ACK, syndrome.kind == Response.NAK
    retires, goes_back = step == steps.RETIRE, step == steps.GO_BACK
    backs_off, ignores = step == steps.BACK_OFF, step == steps.NOTHING
    policy = completer.connection.row.policy
    for text, condition in {
        "an ACK covers several messages": heeds & is_ack & retires & ~completer._finished,
        "an ACK covers part of a message": heeds & is_ack & (step == steps.ADVANCE),
        "an ACK brings no news": heeds & is_ack & ignores,
        "an ACK has a credit code": heeds & is_ack & (syndrome.code != NO_CREDITS),
        "an ACK crosses the wrap of PSNs": heeds & (new.unacked.psn < old.unacked.psn),
        "a NAK acknowledges earlier messages": heeds & is_nak & retires,
        "a sequence NAK makes a QP go back": heeds & goes_back,
        "a repeated NAK costs no retry": heeds & is_nak & ignores & ~facts.has_sent,
        "a NAK has a reserved code": heeds & is_nak & (syndrome.code > Nak.OPERATIONAL),
        "an RNR NAK starts a wait": heeds & backs_off,
        "RNR retries have no limit": heeds & backs_off & (old.rnr_retries == ENDLESS_RNR_RETRIES),
        "a response is for a QP that is not READY": hears & ~facts.ready,
        "a response comes from the wrong peer": hears & facts.ready & ~facts.from_peer,
        "a response lies behind the window": hears & facts.ready & (facts.covered < 0),
        "a response lies ahead of the window": (
            hears & facts.ready & (facts.covered > facts.in_flight)
        ),
        "an RNR wait ends": scans & (step == steps.RESUME),
        "an ACK timeout makes a QP go back": scans & goes_back,
        "a QP retries past its limit": commits & goes_back & (old.retries == policy.retries),
        "the responder's failure stops the requester": (
            scans & facts.ready & facts.responder_failed
        ),
        "a command flushes a request": commits & visit.command & ~facts.empty,
    }.items():
        checks.cover(text, condition)
