"""The responder's second half: completions and replies, which wait until data is in memory."""

from typing import Any

from amaranth import Module, Mux, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.common.streams import fires
from rtl.nic.headers import Nak, Response
from rtl.nic.records import Failure, Records, Reply
from rtl.nic.table import Lookup, look_up, update
from rtl.spec.work import Completion, Status, Verb


class Finisher(wiring.Component):
    """Carries out the responder's `effects` in order, each when its write is `done`.

    It completes RECVs, and leaves ACKs and NAKs in tables. So it never waits for the link, and two
    NICs that pause each other both keep draining their buffers. A failed write fails the QP: the
    peer gets a NAK, the next RECV gets MEMORY_ERROR, and nothing later is acknowledged.

    A reply replaces one that has not left yet only if it says all that the older one said. An ACK
    replaces an ACK, and a NAK replaces either, as it acknowledges all before its own PSN. But an
    ACK cannot tell the peer to send again, so NAKs have a table and a queue of their own.
    """

    def __init__(self, records: Records, *, write_done: Any) -> None:
        qps = records.config.qps
        super().__init__(
            {
                "effects": In(stream.Signature(records.effects)),
                "done": In(stream.Signature(write_done)),
                "failure": Out(Lookup(Failure, qps)),
                "new_failure": Out(update(Failure, qps)),
                "new_reply": Out(update(Reply, qps)),
                "wake": Out(stream.Signature(records.qp)),
                "new_nak": Out(update(Reply, qps)),
                "wake_nak": Out(stream.Signature(records.qp)),
                "completion": Out(stream.Signature(Completion)),
                "drained": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        effects, old = self.effects.p, self.failure.row
        had_failed = Signal()
        write_failed = Signal()  # the QP's first failure is this write
        acks, naks = Signal(), Signal()
        self._describe(m, had_failed, write_failed)

        with m.FSM():
            with m.State("wait"), m.If(self.effects.valid & self.done.valid):
                look_up(m, effects.qp, self.failure)
                m.next = "look up"
            with m.State("look up"):
                m.next = "decide"
            with m.State("decide"):
                healthy, error = old.cause == Status.SUCCESS, self.done.p.error
                reply = effects.reply
                is_ack = reply.syndrome.kind == Response.ACK
                m.d.sync += [
                    had_failed.eq(~healthy),
                    write_failed.eq(healthy & error),
                    acks.eq(healthy & ~error & reply.present & is_ack),
                    naks.eq(healthy & (error | reply.present & ~is_ack)),
                ]
                m.next = "record"
                with m.If(effects.completes):
                    m.next = "complete"
            # The completion that names a failure leaves before any that the failure flushes.
            with m.State("complete"):
                m.d.comb += self.completion.valid.eq(1)
                with m.If(self.completion.ready):
                    m.next = "record"
            with m.State("record"):
                m.d.comb += [self.wake.valid.eq(acks), self.wake_nak.valid.eq(naks)]
                with m.If((self.wake.ready | ~acks) & (self.wake_nak.ready | ~naks)):
                    m.d.comb += [
                        self.new_reply.valid.eq(acks | naks | effects.clear),
                        self.new_reply.p.row.present.eq(acks),
                        self.new_nak.valid.eq(naks | effects.clear),
                        self.new_nak.p.row.present.eq(naks),
                        self.new_failure.valid.eq(1),
                        self.effects.ready.eq(1),
                        self.done.ready.eq(1),
                        self.drained.eq(effects.drained),
                    ]
                    m.next = "wait"

        checks = Checks(m, platform)
        self._check(checks)
        self._cover(checks)
        return m

    def _describe(self, m: Module, had_failed: Any, write_failed: Any) -> None:
        effects, old, completion = self.effects.p, self.failure.row, self.completion.p
        ack, nak, failure = self.new_reply.p.row, self.new_nak.p.row, self.new_failure.p.row
        to_report = write_failed | old.unreported
        m.d.comb += [
            self.wake.p.eq(effects.qp),
            self.wake_nak.p.eq(effects.qp),
            self.new_reply.p.index.eq(effects.qp),
            self.new_nak.p.index.eq(effects.qp),
            self.new_failure.p.index.eq(effects.qp),
            ack.eq(effects.reply),
            nak.eq(effects.reply),
            failure.cause.eq(Mux(had_failed, old.cause, effects.failure)),
            failure.unreported.eq(to_report & ~effects.completes),
            completion.tag.eq(effects.tag),
            completion.qp.eq(effects.qp),
            completion.verb.eq(Verb.RECV),
        ]
        with m.If(write_failed):
            m.d.comb += [
                failure.cause.eq(Status.MEMORY_ERROR),
                nak.syndrome.kind.eq(Response.NAK),
                nak.syndrome.code.eq(Nak.OPERATIONAL),
            ]
        with m.If(effects.clear):
            m.d.comb += failure.eq(0)

        with m.If(had_failed | write_failed):
            m.d.comb += completion.status.eq(Mux(to_report, Status.MEMORY_ERROR, Status.FLUSHED))
        with m.Else():
            reported = ("status", "length", "has_immediate", "immediate")
            m.d.comb += [completion[name].eq(effects[name]) for name in reported]
            with m.If(effects.report_write_imm):
                m.d.comb += completion.verb.eq(Verb.RECV_WRITE_IMM)

    def _check(self, checks: Checks) -> None:
        old, new, completion = self.failure.row, self.new_failure, self.completion
        for name in ("effects", "done"):
            checks.expect_stable(name, getattr(self, name))
        for name in ("wake", "wake_nak", "completion"):
            checks.guarantee_stable(name, getattr(self, name))

        all_written = self.done.valid & ~self.done.p.error & (old.cause == Status.SUCCESS)
        acks = self.new_reply.valid & self.new_reply.p.row.present
        naks = self.new_nak.valid & self.new_nak.p.row.present
        checks.guarantee("an ACK waits until memory has confirmed all data", all_written, when=acks)
        checks.guarantee(
            "a RECV succeeds only when memory has confirmed all data",
            all_written,
            when=completion.valid & (completion.p.status == Status.SUCCESS),
        )
        checks.guarantee("each ACK that is left wakes its QP once", acks == fires(self.wake))
        checks.guarantee("each NAK that is left wakes its QP once", naks == fires(self.wake_nak))
        checks.guarantee(
            "a QP keeps the cause of its first failure until a command clears it",
            new.p.row.cause == old.cause,
            when=new.valid & (old.cause != Status.SUCCESS) & ~self.effects.p.clear,
        )
        checks.guarantee(
            "a write that fails always fails its QP",
            new.valid & (new.p.row.cause != Status.SUCCESS),
            when=fires(self.done) & self.done.p.error,
        )

    def _cover(self, checks: Checks) -> None:
        completes, completion = fires(self.completion), self.completion.p
        failures = (Status.LOCAL_LENGTH_ERROR, Status.LOCAL_QP_ERROR, Status.MEMORY_ERROR)
        for status in (Status.SUCCESS, *failures, Status.FLUSHED):
            checks.cover(
                f"a RECV completes with {status.name}", completes & (completion.status == status)
            )
        checks.cover("a RECV has an immediate", completes & completion.has_immediate)
        checks.cover(
            "a RECV completes as RECV_WRITE_IMM",
            completes & (completion.verb == Verb.RECV_WRITE_IMM),
        )
        checks.cover(
            "a later RECV reports a write that failed", completes & self.failure.row.unreported
        )
        checks.cover(
            "an ACK is withheld after a write has failed",
            fires(self.effects) & self.effects.p.reply.present & ~self.new_reply.valid,
        )
