"""Tells the control block of the first QP that fails, and of writes that may yet fail."""

from typing import Any

from amaranth import Module, Signal

from rtl.common._checks import Checks
from rtl.common.streams import fires
from rtl.spec.nic_registers import QpState
from rtl.spec.work import Status


def report_health(m: Module, checks: Checks, health: Any, units: Any) -> None:
    """Drives `health`, which is a `Health`."""
    _report_failure(m, health, units.completer, units.finisher)

    # Writes are answered in order, so those that came before the end are simply the oldest.
    queued, answered = fires(units.responder.effects), fires(units.finisher.effects)
    pending = Signal(range(units.records.in_flight + 2), name="writes_pending")
    awaited = Signal.like(pending, name="writes_awaited")
    m.d.sync += [
        pending.eq(pending + queued - answered),
        health.writing.eq(units.finisher.effects.valid & awaited.any()),
    ]
    with m.If(~health.ending):
        m.d.sync += awaited.eq(pending + queued - answered)
    with m.Elif(answered & awaited.any()):
        m.d.sync += awaited.eq(awaited - 1)

    checks.guarantee("every write that is awaited is still pending", awaited <= pending)
    checks.guarantee("only a pending write is answered", pending != 0, when=answered)


def _report_failure(m: Module, health: Any, completer: Any, finisher: Any) -> None:
    sending, receiving = completer.new_progress, finisher.new_failure
    requester_fails = (
        sending.valid
        & (completer.progress.row.state == QpState.READY)
        & (sending.p.row.state == QpState.ERROR)
        & (sending.p.row.cause != Status.FLUSHED)  # the responder or the host was first
    )
    responder_fails = (
        receiving.valid
        & (finisher.failure.row.cause == Status.SUCCESS)
        & (receiving.p.row.cause != Status.SUCCESS)
    )

    with m.If(health.status != Status.SUCCESS):
        # Every QP command drains the responder, after which that QP can fail no more.
        with m.If(finisher.drained & (receiving.p.index == health.qp)):
            m.d.sync += health.status.eq(Status.SUCCESS)
    for fails, update in ((responder_fails, receiving), (requester_fails, sending)):
        with m.Elif(fails):
            m.d.sync += [health.status.eq(update.p.row.cause), health.qp.eq(update.p.index)]
