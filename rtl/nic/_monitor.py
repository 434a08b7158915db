"""Finds the first QP that fails, by watching the updates of the QP tables."""

from typing import Any

from amaranth import Module

from rtl.spec.nic_registers import QpState
from rtl.spec.work import Status


def report_health(m: Module, health: Any, completer: Any, finisher: Any) -> None:
    """Drives `health`, which is a `Health`."""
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

    m.d.sync += health.writing.eq(finisher.effects.valid)
    with m.If(health.status != Status.SUCCESS):
        # Every QP command drains the responder, after which that QP can fail no more.
        with m.If(finisher.drained & (receiving.p.index == health.qp)):
            m.d.sync += health.status.eq(Status.SUCCESS)
    for fails, update in ((responder_fails, receiving), (requester_fails, sending)):
        with m.Elif(fails):
            m.d.sync += [health.status.eq(update.p.row.cause), health.qp.eq(update.p.index)]
