"""Chooses the next packet for the wire, and writes its headers."""

from typing import Any

from amaranth import Cat, Const, Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.nic import headers
from rtl.nic._conditions import LAST_PSN, each_opcode
from rtl.nic.headers import ETHERNET_BYTES, ICRC_BYTES, IPV4_BYTES, ROCE_FRAME, Nak, Response
from rtl.nic.records import (
    FLAG_BYTES,
    WINDOW,
    Connection,
    Fault,
    Port,
    Records,
    Reply,
    Sent,
    counts,
    psn_distance,
)
from rtl.nic.table import Lookup, look_up, update
from rtl.spec.nic_registers import QpState

_TIME_TO_LIVE = 64
_DONT_FRAGMENT = 0x4000
_FIRST_DYNAMIC_PORT = 0xC000


def frame_job(records: Records) -> data.StructLayout:
    """A frame for the serializer. The offsets count bytes from the start of the frame."""
    return data.StructLayout(
        {
            "headers": ROCE_FRAME,  # zero from `payload_start` on
            "has_payload": 1,
            "cancelled": 1,  # the payload is thrown away, and nothing is sent
            "payload_start": records.header_size,
            "payload_last": records.size,
            "icrc_start": records.size,
        }
    )


def _fold(total: Any) -> Any:
    """The end-around carry of a ones' complement sum."""
    return total[:16] + total[16:]


class HeaderBuilder(wiring.Component):
    """Makes a frame's headers every 7 cycles: for a NAK, or else an ACK, or else the next request.

    NAKs go first because an ACK that waits beside its QP's NAK is always the younger of the two.

    A request waits until `loaded` says that its whole payload has come from memory. The sender
    runs far ahead of the wire, so a request is cancelled here if its QP has since failed, gone back
    or had it acknowledged. One that cannot be sent is noted in the `Sent` table, and cancels all
    that follow it.
    """

    def __init__(self, records: Records) -> None:
        self._records = records
        qps = records.config.qps
        super().__init__(
            {
                "port": In(Port),
                "packet": In(stream.Signature(records.outgoing)),
                "loaded": In(stream.Signature(1)),  # whether memory failed
                "replying": In(stream.Signature(records.qp)),  # the QPs with an ACK in `reply`
                "naking": In(stream.Signature(records.qp)),  # those with a NAK in `nak`
                "connection": Out(Lookup(Connection, qps)),
                "reply": Out(Lookup(Reply, qps)),
                "nak": Out(Lookup(Reply, qps)),
                "progress": Out(Lookup(records.progress, qps)),
                "sent": Out(Lookup(Sent, qps)),
                "new_sent": Out(update(Sent, qps)),
                "job": Out(stream.Signature(frame_job(records))),
                "counts": Out(
                    counts(
                        "tx_packets",
                        "retransmits",
                        "acks_sent",
                        "sequence_naks_sent",
                        "rnr_naks_sent",
                        "fatal_naks_sent",
                        tx_payload_bytes=records.size,
                    )
                ),
            }
        )
        self._job = Signal(frame_job(records), reset_less=True, name="job")
        self._is_reply = Signal(name="is_reply")
        self._reply = Signal(Reply, name="chosen_reply")

    def elaborate(self, platform: object) -> Module:
        m = Module()
        job, packet, is_reply = self._job, self.packet.p, self._is_reply
        frame = job.headers
        qp = Signal(self._records.qp)
        padded = Signal(self._records.size, reset_less=True)
        is_nak = Signal()
        replying_qp = Signal.like(qp)
        m.d.comb += [
            self.job.p.eq(job),
            replying_qp.eq(Mux(self.naking.valid, self.naking.p, self.replying.p)),
            self._reply.eq(Mux(is_nak, self.nak.row, self.reply.row)),
        ]
        self._fill_constants(m)

        with m.FSM() as fsm:
            with m.State("arbitrate"):
                reply_waits = self.naking.valid | self.replying.valid
                m.d.comb += [self.naking.ready.eq(1), self.replying.ready.eq(~self.naking.valid)]
                m.d.sync += [is_reply.eq(reply_waits), is_nak.eq(self.naking.valid)]
                with m.If(reply_waits):
                    look_up(m, replying_qp, self.connection, self.reply, self.nak)
                    m.d.sync += [qp.eq(replying_qp), job.has_payload.eq(0), padded.eq(0)]
                    m.d.sync += job.payload_start.eq(headers.RESPONSE_HEADER_BYTES)
                    m.next = "measure"
                with m.Elif(self.packet.valid & (self.loaded.valid | ~packet.has_payload)):
                    look_up(m, packet.qp, self.connection, self.progress, self.sent)
                    m.d.sync += [
                        qp.eq(packet.qp),
                        job.has_payload.eq(packet.has_payload),
                        job.payload_start.eq(headers.header_bytes(packet.kind)),
                        padded.eq(packet.size + 3 & ~3),  # up to a whole 32-bit word
                    ]
                    m.next = "measure"
            with m.State("measure"):
                m.d.sync += [
                    job.icrc_start.eq(job.payload_start + padded),
                    job.payload_last.eq(job.payload_start + packet.size - 1),
                    # Switches choose a path by this port, so one for each QP keeps it in order.
                    frame.udp.source.eq(_FIRST_DYNAMIC_PORT | qp),
                ]
                m.next = "fill"
            with m.State("fill"):
                self._fill(m)
                m.next = "check"
            for state, following in (("check", "record"), ("record", "sum"), ("sum", "offer")):
                with m.State(state):
                    m.next = following
            with m.State("offer"):
                m.d.comb += self.job.valid.eq(1)
                with m.If(self.job.ready):
                    m.next = "arbitrate"

        self._update_sent(m, fsm)
        self._sum_ip_header(m, fsm)

        checks = Checks(m, platform)
        self._check(checks)
        self._cover_requests(checks)
        self._cover_replies(checks, fsm)
        return m

    def _fill_constants(self, m: Module) -> None:
        """Drives every field that `_job` never loads: it has no reset, so they would be junk."""
        frame = self.job.p.headers
        m.d.comb += [
            frame.ethernet.source.eq(self.port.mac),
            frame.ethernet.type.eq(headers.ETHERTYPE_IPV4),
            frame.ip.version.eq(headers.IPV4_WITHOUT_OPTIONS),
            frame.ip.traffic_class.eq(self.port.traffic_class),
            frame.ip.identification.eq(0),  # only fragments need one
            frame.ip.reserved.eq(0),
            frame.ip.dont_fragment.eq(1),
            frame.ip.fragment.eq(0),
            frame.ip.time_to_live.eq(_TIME_TO_LIVE),
            frame.ip.protocol.eq(headers.PROTOCOL_UDP),
            frame.ip.source.eq(self.port.ip),
            frame.udp.destination.eq(headers.ROCE_PORT),
            frame.udp.checksum.eq(0),  # none, as the ICRC covers the same bytes
            frame.bth.solicited.eq(0),
            frame.bth.migration.eq(1),  # as hardware NICs send it
            frame.bth.version.eq(0),
            frame.bth.pkey.eq(headers.DEFAULT_PKEY),
            frame.bth.congestion.eq(0),
            frame.bth.reserved.eq(0),
            frame.ethernet.destination.eq(self.connection.row.mac),
            frame.ip.destination.eq(self.connection.row.ip),
            frame.bth.qpn.eq(self.connection.row.qpn),
        ]

    def _fill(self, m: Module) -> None:
        job, packet, reply = self._job, self.packet.p, self._reply
        frame, kind = job.headers, packet.kind
        bth, extensions = frame.bth, frame.extensions
        m.d.sync += [
            frame.ip.length.eq(job.icrc_start + (ICRC_BYTES - ETHERNET_BYTES)),
            frame.udp.length.eq(job.icrc_start + (ICRC_BYTES - ETHERNET_BYTES - IPV4_BYTES)),
            extensions.eq(0),
        ]
        with m.If(self._is_reply):
            m.d.sync += [
                bth.opcode.eq(headers.ACKNOWLEDGE),
                bth.pad.eq(0),
                bth.ack_request.eq(0),
                bth.psn.eq(reply.psn),
                extensions.response.syndrome.eq(reply.syndrome),
                extensions.response.msn.eq(reply.msn),
            ]
        with m.Else():
            headers.encode_opcode(m, kind, bth.opcode)
            m.d.sync += [
                bth.pad.eq(-packet.size),  # modulo 4
                bth.ack_request.eq(packet.ack_request),
                bth.psn.eq(packet.psn),
            ]
            with m.If(kind.write & kind.first):
                m.d.sync += extensions.write.reth.eq(packet.reth)
                with m.If(kind.immediate):
                    m.d.sync += extensions.write.immediate.eq(packet.immediate)
            with m.Elif(kind.immediate):
                m.d.sync += extensions.plain.immediate.eq(packet.immediate)
            if self._records.extended:
                # A flag lies where the immediate of an empty WRITE would, so it needs no payload.
                with m.If(packet.is_flag):
                    m.d.sync += bth.opcode.eq(headers.WRITE_ONLY)

    def _update_sent(self, m: Module, fsm: Any) -> None:
        """Decides whether the frame is still wanted, and notes in `Sent` that it leaves."""
        job, packet, progress = self._job, self.packet.p, self.progress.row
        old, new = self.sent.row, self.new_sent.p.row
        current = Signal()
        acknowledged = Signal()
        retransmitted = Signal()
        wanted = Signal()
        fault = Signal(Fault)

        with m.If(fsm.ongoing("fill")):
            m.d.sync += [
                current.eq((progress.state == QpState.READY) & (progress.epoch == packet.epoch)),
                acknowledged.eq(psn_distance(packet.psn, progress.unacked.psn)[-1]),
                retransmitted.eq(psn_distance(packet.psn, old.next_psn)[-1]),
                fault.eq(packet.fault),
            ]
            with m.If(packet.has_payload & self.loaded.p):
                m.d.sync += fault.eq(Fault.MEMORY)
        with m.If(fsm.ongoing("check")):
            m.d.sync += wanted.eq(
                current & ~acknowledged & (retransmitted | (old.fault == Fault.NONE))
            )

        m.d.comb += [self.new_sent.p.index.eq(packet.qp), new.eq(old)]
        with m.If(fsm.ongoing("record") & self._is_reply):
            m.d.sync += job.cancelled.eq(~self._reply.present)
            with m.If(self._reply.present):
                self._count_reply(m)
        with m.Elif(fsm.ongoing("record")):
            m.d.comb += [
                self.packet.ready.eq(1),
                self.loaded.ready.eq(packet.has_payload),
                self.new_sent.valid.eq(wanted),
            ]
            m.d.sync += job.cancelled.eq(~wanted | (fault != Fault.NONE))
            with m.If(fault != Fault.NONE):
                m.d.comb += [new.fault.eq(fault), new.next_psn.eq(packet.psn)]
                m.d.comb += new.resend_failed.eq(retransmitted)
            with m.Elif(wanted):
                self._record_transmission(m, retransmitted)

    def _record_transmission(self, m: Module, retransmitted: Any) -> None:
        packet, old, new = self.packet.p, self.sent.row, self.new_sent.p.row
        m.d.comb += [
            self.counts.tx_packets.eq(1),
            self.counts.retransmits.eq(retransmitted),
            new.epoch.eq(packet.epoch),
            new.asked.eq(packet.ack_request | old.asked & (old.epoch == packet.epoch)),
        ]
        with m.If(packet.ack_request):
            m.d.comb += new.asked_psn.eq(packet.psn)
        with m.If(~retransmitted):
            m.d.comb += [
                new.next_psn.eq(packet.psn + 1),
                self.counts.tx_payload_bytes.eq(packet.size),
            ]
            if self._records.extended:
                with m.If(packet.is_flag):
                    m.d.comb += self.counts.tx_payload_bytes.eq(FLAG_BYTES)

    def _count_reply(self, m: Module) -> None:
        syndrome = self._reply.syndrome
        with m.If(syndrome.kind == Response.ACK):
            m.d.comb += self.counts.acks_sent.eq(1)
        with m.Elif(syndrome.kind == Response.RNR_NAK):
            m.d.comb += self.counts.rnr_naks_sent.eq(1)
        with m.Elif(syndrome.code == Nak.SEQUENCE):
            m.d.comb += self.counts.sequence_naks_sent.eq(1)
        with m.Else():
            m.d.comb += self.counts.fatal_naks_sent.eq(1)

    def _sum_ip_header(self, m: Module, fsm: Any) -> None:
        """The IPv4 checksum, one addition a cycle. The port's own share is summed all the time."""
        ip, port, peer = self._job.headers.ip, self.port, self.connection.row.ip
        fixed = (headers.IPV4_WITHOUT_OPTIONS << 8) + _DONT_FRAGMENT
        fixed += (_TIME_TO_LIVE << 8) + headers.PROTOCOL_UDP
        address_sum, port_sum, peer_sum, other_sum, total = (
            Signal(17, reset_less=True, name=name)
            for name in ("address_sum", "port_sum", "peer_sum", "other_sum", "total")
        )

        def add(a: Any, b: Any) -> Any:
            """`a` and the result carry their overflow in bit 16, which goes in as a carry."""
            return (Cat(1, a[:16]) + Cat(a[16], b[:16]))[1:]

        class_sum = Signal(16, reset_less=True)
        m.d.sync += [
            class_sum.eq(fixed + port.traffic_class),
            address_sum.eq(port.ip[:16] + port.ip[16:]),
            port_sum.eq(add(address_sum, class_sum)),
        ]
        with m.If(fsm.ongoing("fill")):
            m.d.sync += peer_sum.eq(peer[:16] + peer[16:])
        with m.If(fsm.ongoing("check")):
            m.d.sync += [other_sum.eq(add(port_sum, ip.length)), peer_sum.eq(_fold(peer_sum))]
        with m.If(fsm.ongoing("record")):
            m.d.sync += total.eq(add(other_sum, peer_sum))
        with m.If(fsm.ongoing("sum")):
            m.d.sync += ip.checksum.eq(~_fold(total))

    def _check(self, checks: Checks) -> None:
        packet, progress, sent = self.packet.p, self.progress.row, self.sent.row
        leaves, job = self.counts.tx_packets, self.job.p
        for name in ("packet", "loaded"):
            checks.expect_stable(name, getattr(self, name))
        checks.expect(
            "no PSN is skipped",
            psn_distance(packet.psn, sent.next_psn) <= 0,
            when=self.new_sent.valid,
        )
        checks.guarantee(
            "a request leaves only inside its QP's window of PSNs",
            psn_distance(packet.psn, progress.unacked.psn).as_unsigned() < WINDOW,
            when=leaves,
        )
        checks.guarantee(
            "a request leaves only if all its payload was read without error",
            self.loaded.valid & ~self.loaded.p,
            when=leaves & packet.has_payload,
        )
        checks.guarantee(
            "nothing new leaves after a packet that could not be sent",
            self.counts.retransmits,
            when=leaves & (sent.fault != Fault.NONE),
        )
        checks.guarantee(
            "a frame is whole words, and no longer than the largest MTU allows",
            (job.headers.ip.length[:2] == 0)
            & (job.icrc_start <= job.payload_start + self._records.config.mtu),
            when=self.job.valid & ~job.cancelled,
        )

    def _cover_requests(self, checks: Checks) -> None:
        packet, progress, sent = self.packet.p, self.progress.row, self.sent.row
        leaves, resends = self.counts.tx_packets, self.counts.retransmits
        is_flag = packet.is_flag if self._records.extended else Const(0)
        for name, matches in each_opcode(packet.kind):
            checks.cover(f"a {name} is sent", leaves & ~is_flag & matches)
        for pad in range(4):
            checks.cover(
                f"a packet has a pad of {pad}", leaves & (self.job.p.headers.bth.pad == pad)
            )
        checks.cover("the PSN that is sent wraps", leaves & (packet.psn == LAST_PSN))
        checks.cover("a message is resent from its middle", resends & ~packet.kind.first)
        if self._records.extended:
            checks.cover("a flag is resent", resends & is_flag)

        cancels = self.packet.ready & ~self.new_sent.valid
        ready, same_epoch = progress.state == QpState.READY, progress.epoch == packet.epoch
        acknowledged = psn_distance(packet.psn, progress.unacked.psn) < 0
        for reason, condition in {
            "its QP is no longer READY": ~ready,
            "its QP has gone back": ready & ~same_epoch,
            "its ACK has come": ready & same_epoch & acknowledged,
            "an earlier one could not be sent": ready & same_epoch & ~acknowledged,
        }.items():
            checks.cover(f"a packet is cancelled because {reason}", cancels & condition)
        unreadable = self.new_sent.valid & self.loaded.ready & self.loaded.p
        checks.cover("memory fails a new packet", unreadable & (packet.psn == sent.next_psn))
        checks.cover("memory fails a resent packet", unreadable & (packet.psn != sent.next_psn))

    def _cover_replies(self, checks: Checks, fsm: Any) -> None:
        reply, syndrome = self._reply, self._reply.syndrome
        records = fsm.ongoing("record") & self._is_reply
        checks.cover("an ACK is sent", self.counts.acks_sent)
        checks.cover("an RNR NAK is sent", self.counts.rnr_naks_sent)
        for code in Nak:
            checks.cover(
                f"a NAK with the code {code.name} is sent",
                records & reply.present & (syndrome.kind == Response.NAK) & (syndrome.code == code),
            )
        checks.cover("a reply that was waiting is discarded", records & ~reply.present)
        checks.cover(
            "a NAK goes ahead of an ACK",
            self.naking.ready & self.naking.valid & self.replying.valid,
        )
        checks.cover(
            "an ACK goes ahead of data",
            self.replying.ready & self.replying.valid & self.packet.valid & self.loaded.valid,
        )
