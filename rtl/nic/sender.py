"""The requester's first half: segments work requests into packets."""

from typing import Any

from amaranth import Const, Module, Mux, Signal, Value, signed
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.common.streams import fires
from rtl.nic.headers import PSN_BITS, RETH, Kind, header_bytes, swap_bytes
from rtl.nic.pool import Fetch
from rtl.nic.records import (
    FLAG_BYTES,
    MIN_MTU_BITS,
    WINDOW,
    Connection,
    Fault,
    Records,
    clear_valid_when_ready,
    psn_distance,
)
from rtl.nic.table import Lookup, look_up, update
from rtl.spec.nic_registers import MIN_MTU, QpState
from rtl.spec.work import Verb

ACK_INTERVAL = 16
"""Within a message, one packet in this many asks for an ACK, so that the window keeps moving."""


class _Flag:
    """What a visit knows about the flag of its request, if that is a WRITE that signals."""

    def __init__(self, records: Records) -> None:
        self.next_index = Signal(records.index_bits, reset_less=True, name="next_index")
        self.follows = Signal(name="flag_follows")  # this visit starts the last packet of data
        self._is_due = Signal(name="flag_is_due")  # this visit starts the flag
        self._reth = Signal(RETH, reset_less=True, name="flag_reth")

    def find(self, m: Module, request: Any, place: Any) -> None:
        m.d.sync += [
            self.follows.eq(request.signals & (self.next_index == request.last_index)),
            self._is_due.eq(request.signals & (place.index == request.last_index)),
            self._reth.address.eq(request.flag_address),
            self._reth.rkey.eq(request.flag_rkey),
            self._reth.length.eq(FLAG_BYTES),
        ]

    def substitute(self, m: Module, packet: Any, read: Any) -> None:
        """If the flag is due, turns the packet that starts into it, and reads no memory."""
        m.d.sync += packet.is_flag.eq(self._is_due)
        with m.If(self._is_due):
            m.d.sync += [
                packet.kind.eq(Kind.const({"write": 1, "first": 1, "last": 1, "immediate": 1})),
                packet.size.eq(0),
                packet.has_payload.eq(0),
                packet.reth.eq(self._reth),
                packet.immediate.eq(swap_bytes(packet.immediate)),  # headers are big-endian
                read.valid.eq(0),
            ]


class Sender(wiring.Component):
    """Visits the QPs on `ready`, and starts one packet of each: a description, and a memory read.

    A QP with more to send goes to the back of the queue, so busy QPs share the link round-robin.
    A visit takes 9 cycles. It starts over from the oldest unacknowledged packet if the QP's epoch
    has changed, or if ACKs have overtaken its cursor. That check also keeps it from entries that
    have been freed. It must have the pool's first port, so that no entry can be reused between
    the check and the fetch.

    A QP whose next packet is the flag of the data that it has just started is visited again at
    once, so that no other QP's packet comes between the two.
    """

    def __init__(self, records: Records, *, read_command: Any) -> None:
        self._records = records
        qps = records.config.qps
        super().__init__(
            {
                "ready": In(stream.Signature(records.qp)),
                "again": Out(stream.Signature(records.qp)),
                "cursor": Out(Lookup(records.cursor, qps)),
                "new_cursor": Out(update(records.cursor, qps)),
                "progress": Out(Lookup(records.progress, qps)),
                "connection": Out(Lookup(Connection, qps)),
                "tail": Out(Lookup(records.tail, records.queues)),
                "fetch": Out(Fetch(records)),
                "packet": Out(stream.Signature(records.outgoing)),
                "read": Out(stream.Signature(read_command)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        cursor, progress = self.cursor.row, self.progress.row
        packet = Signal.like(self.packet.p, reset_less=True)
        place = Signal(self._records.place, reset_less=True)
        ahead = Signal(signed(PSN_BITS), reset_less=True)
        restarted = Signal()
        may_send = Signal()
        offset = Signal(32, reset_less=True)
        successor = Signal.like(place.entry, reset_less=True)
        m.d.comb += [
            self.packet.p.eq(packet),
            self.fetch.entry.eq(place.entry),
            self.new_cursor.p.index.eq(packet.qp),
            self.new_cursor.p.row.epoch.eq(progress.epoch),
            self.again.p.eq(packet.qp),
        ]
        clear_valid_when_ready(m, self.again, self.packet, self.read)
        lookups = (self.cursor, self.progress, self.connection, self.tail)
        outputs_free = ~(self.again.valid | self.packet.valid | self.read.valid)
        flag = _Flag(self._records) if self._records.extended else None

        with m.FSM() as fsm:
            with m.State("arbitrate"):
                m.d.comb += self.ready.ready.eq(outputs_free)
                with m.If(self.ready.ready & self.ready.valid):
                    look_up(m, self.ready.p, *lookups)
                    m.d.sync += packet.qp.eq(self.ready.p)
                    m.next = "look up"
            with m.State("look up"):
                m.next = "measure"
            with m.State("measure"):
                m.d.sync += [
                    ahead.eq(psn_distance(cursor.place.psn, progress.unacked.psn)),
                    restarted.eq(cursor.epoch != progress.epoch),
                    may_send.eq((progress.state == QpState.READY) & ~progress.backing_off),
                ]
                m.next = "resume"
            with m.State("resume"):
                with m.If(restarted | ahead[-1]):
                    m.d.sync += place.eq(progress.unacked)
                with m.Else():
                    window_full = ahead[WINDOW.bit_length() - 1 :].any()
                    m.d.sync += [place.eq(cursor.place), may_send.eq(may_send & ~window_full)]
                m.next = "fetch"
            with m.State("fetch"):
                m.d.comb += self.fetch.wanted.eq(1)
                m.d.sync += [
                    may_send.eq(may_send & (place.entry != self.tail.row.entry)),
                    offset.eq(place.index << self.connection.row.mtu_shift << MIN_MTU_BITS),
                ]
                if flag:
                    m.d.sync += flag.next_index.eq(place.index + 1)
                m.next = "wait"
            with m.State("wait"):
                m.next = "describe"
                with m.If(~may_send):
                    m.next = "arbitrate"
            with m.State("describe"):
                self._describe(m, packet, place, offset)
                m.d.sync += successor.eq(self.fetch.request.next)
                if flag:
                    flag.find(m, self.fetch.request, place)
                m.next = "start"
            with m.State("start"):
                self._start(m, packet, place, successor, flag.follows if flag else Const(0))
                m.next = "arbitrate"
                if flag:
                    flag.substitute(m, packet, self.read)
                    with m.If(flag.follows):
                        m.next = "stay"
            if flag:
                with m.State("stay"), m.If(outputs_free):
                    look_up(m, packet.qp, *lookups)
                    m.next = "look up"

        checks = Checks(m, platform)
        self._check(checks, fsm, place)
        self._cover(checks, fsm, restarted, ahead)
        return m

    def _describe(self, m: Module, packet: Any, place: Any, offset: Any) -> None:
        """Loads the packet as if it were its request's last, which is not known yet."""
        request = self.fetch.request
        remainder = request.length[: len(packet.size)] & ~(-MIN_MTU << self._mtu_shift)
        m.d.sync += [
            packet.epoch.eq(self.progress.row.epoch),
            packet.psn.eq(place.psn),
            packet.kind.write.eq(request.verb.matches(Verb.WRITE, Verb.WRITE_IMM)),
            packet.kind.immediate.eq(request.verb.matches(Verb.SEND_IMM, Verb.WRITE_IMM)),
            packet.kind.first.eq(place.index == 0),
            packet.kind.last.eq(place.index == request.last_index),
            packet.size.eq(remainder),
            packet.has_payload.eq(request.length.any() & (request.fault == Fault.NONE)),
            packet.fault.eq(request.fault),
            packet.reth.address.eq(request.remote_address),
            packet.reth.rkey.eq(request.rkey),
            packet.reth.length.eq(request.length),
            packet.immediate.eq(request.immediate),
            self.read.p.address.eq(request.local_address + offset),
        ]

    def _start(self, m: Module, packet: Any, place: Any, successor: Any, flag_follows: Any) -> None:
        ends_request = packet.kind.last
        kind = Signal.like(packet.kind)
        following = self.new_cursor.p.row.place
        m.d.comb += [
            kind.eq(packet.kind),
            kind.last.eq(ends_request | flag_follows),
            kind.immediate.eq(packet.kind.immediate & ends_request),
            self.new_cursor.valid.eq(1),
            following.psn.eq(place.psn + 1),
            following.index.eq(Mux(ends_request, 0, place.index + 1)),
            following.entry.eq(Mux(ends_request, successor, place.entry)),
        ]
        size = Signal.like(packet.size)
        is_short = ~packet.has_payload | kind.last & packet.size.any()
        m.d.comb += size.eq(Mux(is_short, packet.size, MIN_MTU << self._mtu_shift))
        interval_ends = place.index[: ACK_INTERVAL.bit_length() - 1].all()
        m.d.sync += [
            self.packet.valid.eq(1),
            packet.kind.eq(kind),
            packet.size.eq(size),
            packet.ack_request.eq(ends_request | interval_ends & ~flag_follows),
            self.read.valid.eq(packet.has_payload),
            self.read.p.length.eq(size),
            self.read.p.lane.eq(header_bytes(kind)),  # modulo the width
            self.again.valid.eq(Mux(ends_request, successor != self.tail.row.entry, ~flag_follows)),
        ]

    def _check(self, checks: Checks, fsm: Any, place: Any) -> None:
        progress, packet, read = self.progress.row, self.packet, self.read
        for name in ("again", "packet", "read"):
            checks.guarantee_stable(name, getattr(self, name))
        for name in ("cursor", "progress", "connection"):
            lookup = getattr(self, name)
            checks.expect(
                f"the {name} row holds until the next lookup",
                Value.cast(lookup.row) == checks.past(lookup.row),
                when=checks.past(1) & ~checks.past(checks.past(lookup.enable)),
            )
        mtu = MIN_MTU << self._mtu_shift
        checks.expect(
            "a READY QP has an MTU that the NIC has",
            mtu <= self._records.config.mtu,
            when=fsm.ongoing("start"),
        )
        checks.expect(
            "the pool never makes the sender wait", self.fetch.granted == self.fetch.wanted
        )
        checks.expect(
            "the cursor lies within its request",
            place.index <= self.fetch.request.last_index,
            when=fsm.ongoing("describe"),
        )
        checks.guarantee(
            "a packet starts only inside its QP's window of PSNs",
            psn_distance(place.psn, progress.unacked.psn).as_unsigned() < WINDOW,
            when=fsm.ongoing("start"),
        )
        checks.guarantee(
            "only a READY QP that is not waiting out an RNR NAK starts a packet",
            (progress.state == QpState.READY) & ~progress.backing_off,
            when=fsm.ongoing("start"),
        )
        checks.guarantee("a read has at least one byte", read.p.length != 0, when=read.valid)
        checks.guarantee(
            "a read is of the packet's payload, which is at most an MTU",
            (read.p.length == packet.p.size) & (read.p.length <= mtu),
            when=read.valid,
        )

    def _cover(self, checks: Checks, fsm: Any, restarted: Any, ahead: Any) -> None:
        resumes = fsm.ongoing("resume") & (self.progress.row.state == QpState.READY)
        starts, packet = fires(self.packet), self.packet.p
        checks.cover("a QP goes back to resend", resumes & restarted & (ahead > 0))
        checks.cover("ACKs overtake a QP that is resending", resumes & ~restarted & (ahead < 0))
        checks.cover("a QP's window is full", resumes & ~restarted & (ahead == WINDOW))
        checks.cover(
            "a packet within a message asks for an ACK",
            starts & packet.ack_request & ~packet.kind.last,
        )
        checks.cover(
            "a packet has the largest MTU", starts & (packet.size == self._records.config.mtu)
        )
        if self._records.extended:
            flag_starts = fsm.ongoing("describe") & self.fetch.request.signals
            checks.cover("a flag follows its data", fsm.ongoing("stay"))
            checks.cover("a flag has no data", flag_starts & (self.fetch.request.length == 0))

    @property
    def _mtu_shift(self) -> Any:
        return self.connection.row.mtu_shift
