"""The assertions and cover points of a `Responder`, which passes its `_Verdict` as `verdicts`."""

from typing import Any

from amaranth import Mux, Signal, Value

from rtl.common._checks import Checks
from rtl.nic._conditions import LAST_PSN, each_opcode
from rtl.nic.headers import Response
from rtl.nic.records import psn_distance
from rtl.spec.nic_registers import MIN_MTU, QpState


def check_responder(checks: Checks, responder: Any, verdicts: Any, fsm: Any) -> None:
    _check_sequence(checks, responder)
    _check_protection(checks, responder, verdicts, fsm.ongoing("read request"))


def _check_sequence(checks: Checks, responder: Any) -> None:
    old, new, packet = responder.reception.row, responder.new_reception.p.row, responder.packet.p
    commits, reply = responder.new_reception.valid, responder.effects.p.reply
    for name in ("packet", "command"):
        checks.expect_stable(name, getattr(responder, name))
    for name in ("release", "extract", "write", "effects"):
        checks.guarantee_stable(name, getattr(responder, name))

    none_posted = responder.tail.row.posted == old.completed
    checks.expect(
        "a receive queue is empty just when all that was posted has completed",
        responder._facts.empty == none_posted,
        when=commits,
    )
    checks.guarantee(
        "only a RECV that was posted completes",
        ~none_posted,
        when=commits & (new.completed != old.completed),
    )
    checks.guarantee(
        "a command ends only when every RECV is flushed",
        responder.command.valid & none_posted,
        when=responder.command.ready,
    )
    checks.guarantee(
        "the expected PSN steps only past the peer's packet with that PSN, on a READY QP",
        responder.packet.ready
        & (packet.psn == old.psn)
        & (psn_distance(new.psn, old.psn) == 1)
        & (packet.source_ip == responder.connection.row.ip)
        & (responder.progress.row.state == QpState.READY)
        & ~old.failed,
        when=commits & ~responder.command.ready & (new.psn != old.psn),
    )
    checks.guarantee(
        "an ACK names the last PSN that was accepted, and a NAK the one that is expected",
        psn_distance(checks.past(new.psn), reply.psn) == (reply.syndrome.kind == Response.ACK),
        when=checks.past(commits) & responder.effects.valid & reply.present,
    )


def _check_protection(checks: Checks, responder: Any, verdicts: Any, has_request: Value) -> None:
    """Each write is held against the region or the RECV itself, and not against `_facts`."""
    write, region, request = responder.write.p, responder.region.row, responder.fetch.request
    buffer = Signal.like(request.local_address, reset_less=True, name="recv_buffer")
    room = Signal.like(request.length, reset_less=True, name="recv_room")
    with checks.m.If(has_request):
        checks.m.d.sync += [buffer.eq(request.local_address), room.eq(request.length)]
    kind, old = responder.packet.p.kind, responder.reception.row
    key = Mux(kind.first, responder.packet.p.reth.rkey, old.remaining.rkey)

    committed = checks.past(responder.new_reception.valid)
    writes = committed & responder.write.valid & (write.length != 0)
    is_write = checks.past(kind.write)
    checks.guarantee(
        "only an accepted packet reaches memory, and at most an MTU of it",
        (responder._verdict == verdicts.ACCEPT)
        & (write.length <= MIN_MTU << responder.connection.row.mtu_shift),
        when=writes,
    )
    checks.guarantee(
        "a WRITE stays inside the region that has its key",
        checks.past(key == region.key)
        & (write.address >= region.start)
        & (write.address + write.length <= region.end),
        when=writes & is_write,
    )
    checks.guarantee(
        "a SEND stays inside the buffer of its RECV",
        (write.address - buffer)[: len(buffer)] + write.length <= room,
        when=writes & ~is_write,
    )


def cover_responder(checks: Checks, responder: Any, verdicts: Any) -> None:
    def rules(verdict: Any) -> Value:
        """High in the cycle that carries out this verdict."""
        return responder.new_reception.valid & (responder._verdict == verdict)

    facts, packet, old = responder._facts, responder.packet.p, responder.reception.row
    kind, region = packet.kind, responder.region.row
    accepts, repeats = rules(verdicts.ACCEPT), rules(verdicts.DUPLICATE)
    early, invalid = rules(verdicts.OUT_OF_SEQUENCE), rules(verdicts.INVALID)
    stray, denies = rules(verdicts.STRAY), rules(verdicts.ACCESS_ERROR)
    unready, flushes = rules(verdicts.RECEIVER_NOT_READY), rules(verdicts.FLUSH)
    for name, matches in each_opcode(kind):
        checks.cover(f"a {name} is accepted", accepts & matches)

    has_key = facts.remaining.rkey == region.key
    in_sequence = invalid & ~packet.unsupported & facts.opcode_in_sequence
    for text, condition in {
        "the expected PSN wraps": accepts & (old.psn == LAST_PSN),
        "a SEND fills its RECV exactly": accepts & ~kind.write & (facts.room == 0),
        "a WRITE reaches the last byte of its region": (
            accepts & kind.write & (responder.new_reception.p.row.remaining.address == region.end)
        ),
        "an empty WRITE needs no key": accepts & kind.write & ~has_key,
        "a request is for a QP that is not READY": stray & ~facts.ready,
        "a request comes from the wrong peer": stray & facts.ready,
        "a duplicate is acknowledged again": repeats & ~packet.unsupported,
        "a stale SEND with invalidate is acknowledged": repeats & packet.invalidates,
        "a stale unsupported request gets no answer": (
            repeats & packet.unsupported & ~packet.invalidates
        ),
        "a gap gets a NAK": early & ~old.nak_sent,
        "a gap gets no second NAK": early & old.nak_sent,
        "an unsupported request comes early": early & packet.unsupported,
        "a SEND finds no RECV": unready & ~kind.write,
        "a WRITE with immediate finds no RECV": unready & kind.write,
        "an unsupported request comes in its turn": invalid & packet.unsupported,
        "an opcode is out of sequence": invalid & ~packet.unsupported & ~facts.opcode_in_sequence,
        "a packet is longer than the MTU": in_sequence & ~facts.within_mtu,
        "a First or Middle packet is short": (
            in_sequence & ~kind.last & facts.within_mtu & ~facts.fills_mtu
        ),
        "a WRITE is longer than it announced": in_sequence & kind.write & (facts.room < 0),
        "a WRITE is shorter than it announced": (
            in_sequence & kind.write & kind.last & (facts.room > 0)
        ),
        "an invalid packet ends a RECV that was being filled": (
            invalid & old.in_message & ~old.write
        ),
        "a SEND is longer than its RECV": rules(verdicts.TOO_LONG),
        "a WRITE has a wrong key": denies & ~has_key,
        "a WRITE starts below its region": (
            denies & has_key & (facts.remaining.address < region.start)
        ),
        "a WRITE ends above its region": (
            denies & has_key & (facts.remaining.address >= region.start)
        ),
        "a key is withdrawn from a WRITE under way": denies & ~kind.first,
        "a RECV is posted to a QP in RESET": (
            flushes & (responder.progress.row.state == QpState.RESET)
        ),
        "a RECV is flushed": flushes & (responder.progress.row.state == QpState.ERROR),
    }.items():
        checks.cover(text, condition)
