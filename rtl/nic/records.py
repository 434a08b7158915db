"""What the NIC's units keep in their tables, and what they tell each other.

The context of a QP is split over several tables, each written by one unit, so that no unit ever
waits for a lock. The requester is the side of a QP that sends messages and receives ACKs. The
responder is the side that receives messages and sends ACKs.

A queue of work requests is a linked list in the pool. It ends in an unused entry, its tail, so it
is empty when its head is its tail, and an entry never changes while it is queued.
"""

from typing import Any

from amaranth import Module, Mux, Value
from amaranth.lib import data, enum, stream

from rtl.nic._released import alias
from rtl.nic.headers import MAX_HEADER_BYTES, PSN_BITS, RETH, SYNDROME, Kind
from rtl.spec.config import NicConfig
from rtl.spec.nic_registers import MIN_MTU, QpPolicy, QpState
from rtl.spec.work import ExtendedWorkRequest, Status, Tag, Verb, WorkRequest
from rtl.spec.wqe import MAX_LENGTH

MIN_MTU_BITS = MIN_MTU.bit_length() - 1
PACKET_INDEX_BITS = (MAX_LENGTH // MIN_MTU - 1).bit_length()
FLAG_BYTES = 4  # what a WRITE that signals sends after its data
TIME_BITS = 35  # holds the longest ACK timeout, and a sign

WINDOW = 4096
"""The most packets that a QP leaves unacknowledged: twice what the longest links hold."""

EPOCH_BITS = 8
"""A QP's epoch is a generation number. When the QP gets a command or goes back to resend, it takes
the one after that of its latest packet, and the packets that are still queued are then cancelled.
So it steps at most once for each packet, and too few are ever queued for it to come round."""


class Fault(enum.IntEnum, shape=2):
    """Why a packet cannot be sent."""

    NONE = 0
    MEMORY = 1
    LENGTH = 2
    VERB = 3


class Port(data.Struct):
    """The settings that all QPs share."""

    mac: 48
    ip: 32
    qpn_base: 24
    traffic_class: 8


class Connection(data.Struct):
    """A QP's peer and its settings. Written by `Control`."""

    mac: 48
    ip: 32
    qpn: 24
    mtu_shift: 3  # the MTU is MIN_MTU << mtu_shift
    policy: QpPolicy


class Region(data.Struct):
    """A memory region that peers may write. Written by `Control`."""

    key: 32
    start: 64
    end: 64  # the address after its last byte


class Sent(data.Struct):
    """What has left for the wire. Written by `HeaderBuilder`, and by `Control` at CONNECT."""

    next_psn: PSN_BITS  # the first that was never sent; after a fault, the one that failed
    fault: Fault
    epoch: EPOCH_BITS  # of the latest packet
    asked: 1  # a packet of that epoch had AckReq set
    asked_psn: PSN_BITS  # of the latest such packet
    resend_failed: 1  # the packet with the fault had been sent before


class Reply(data.Struct):
    """A QP's latest ACK, or in another table its latest NAK. Written by `Finisher`."""

    present: 1
    syndrome: SYNDROME
    psn: PSN_BITS
    msn: 24


class Failure(data.Struct):
    """Why a QP's responder has stopped. Written by `Finisher`."""

    cause: Status
    unreported: 1  # the next RECV to complete takes the cause as its status


class Records:
    """The layouts whose widths depend on the configuration.

    If they are `extended`, a WRITE may signal. Its flag is then one more packet of its request,
    which only `Sender` and `HeaderBuilder` tell from the others.
    """

    def __init__(self, config: NicConfig, *, extended: bool = False) -> None:
        self.config = config
        self.extended = extended
        self.queues = 2 * config.qps
        """The send queues, then the receive queues."""
        self.entries = config.work_requests + self.queues
        """The size of the pool, in which each queue's tail takes an entry too."""
        self.in_flight = min(max(config.tx_buffer_bytes // 512, 16), 64)
        """Packets that may wait for memory, in each direction."""
        self.qp = qp = range(config.qps)
        self.entry = entry = range(self.entries)
        self.size = size = range(2 * config.mtu)
        self.header_size = header_size = range(MAX_HEADER_BYTES + 1)
        self.index_bits = PACKET_INDEX_BITS + extended  # the longest message may have a flag too
        count = range(config.work_requests + 1)

        self.posted = ExtendedWorkRequest if extended else WorkRequest
        """A work request at the doorbell."""
        self.request = _struct(
            verb=Verb,
            fault=Fault,
            tag=Tag,
            length=32,
            last_index=self.index_bits,
            local_address=64,
            remote_address=64,
            rkey=32,
            immediate=32,
            next=entry,
            **({"signals": 1, "flag_address": 64, "flag_rkey": 32} if extended else {}),
        )
        """A work request in the pool. `last_index` numbers its last packet, counting from 0."""
        self.tail = _struct(entry=entry, posted=count)
        """The end of a queue. Written by `Doorbell`. `posted` wraps, as `completed` does."""
        self.place = _struct(entry=entry, index=self.index_bits, psn=PSN_BITS)
        """A packet in a send queue: which request, and which of its packets."""
        self.cursor = _struct(place=self.place, epoch=EPOCH_BITS)
        """The next packet to read from memory, and the latest one's epoch. Written by `Sender`."""
        self.progress = _struct(
            state=QpState,
            cause=Status,
            unacked=self.place,  # the oldest packet that has no ACK
            completed=count,
            epoch=EPOCH_BITS,
            retries=3,  # used so far, as are `rnr_retries`
            rnr_retries=3,
            timing=1,  # `deadline` is that of an ACK
            backing_off=1,  # `deadline` ends the wait after an RNR NAK
            deadline=TIME_BITS,
        )
        """The requester's context. Written by `Completer`."""
        self.reception = _struct(
            failed=1,
            head=entry,  # the oldest RECV
            completed=count,
            psn=PSN_BITS,  # the expected PSN
            msn=24,
            nak_sent=1,  # a NAK has named `psn`, so later packets get none
            in_message=1,  # between a First and a Last packet; the fields below describe it
            write=1,
            remaining=RETH,  # where the rest of the message may go
            received=32,
        )
        """The responder's context. Written by `Responder`."""

        self.outgoing = _struct(
            qp=qp,
            epoch=EPOCH_BITS,
            psn=PSN_BITS,
            kind=Kind,
            ack_request=1,
            size=size,
            has_payload=1,
            fault=Fault,
            reth=RETH,
            immediate=32,
            **({"is_flag": 1} if extended else {}),  # `immediate` is its payload
        )
        """A request packet on its way to the wire."""
        self.incoming = _struct(
            qp=qp,
            source_ip=32,
            psn=PSN_BITS,
            kind=Kind,
            unsupported=1,  # its opcode is not one of ours, so `kind` says nothing
            invalidates=1,  # that opcode is a SEND with invalidate
            ack_request=1,
            size=size,
            reth=RETH,
            immediate=32,
        )
        """A well-formed request packet from the wire."""
        self.response = _struct(qp=qp, source_ip=32, syndrome=SYNDROME, next_psn=PSN_BITS)
        """An ACK or NAK from the wire. It covers every PSN before `next_psn`."""
        self.extract = _struct(wanted=1, first_byte=header_size, last_byte=size)
        """The part of a stored request that goes to memory."""
        self.effects = _struct(
            qp=qp,
            reply=Reply,  # its PSN and MSN count even if it is not present
            completes=1,
            tag=Tag,
            status=Status,
            length=32,
            report_write_imm=1,  # the completion's verb is RECV_WRITE_IMM
            has_immediate=1,
            immediate=32,
            failure=Status,
            drained=1,  # the end of a host command
            clear=1,  # that command ends the connection, so replies and failure are forgotten
        )
        """What the responder does once all its earlier writes have reached memory."""
        self.command = _struct(qp=qp, state=QpState, psn=PSN_BITS)
        """A host command, from `Control`: flush this QP, then give it this state."""
        self.beat = _struct(data=8 * config.width, last=1)
        self.frame_beat = _struct(data=8 * config.width, last=1, last_lane=range(config.width))

    order = alias("command")


def _struct(**fields: Any) -> data.StructLayout:
    return data.StructLayout(fields)


def channel(**fields: Any) -> stream.Signature:
    """A stream whose payload has these fields."""
    return stream.Signature(_struct(**fields))


def counts(*events: str, **amounts: Any) -> data.StructLayout:
    """What a unit adds in this cycle to the counters of these names."""
    return _struct(**dict.fromkeys(events, 1), **amounts)


def psn_distance(later: Any, earlier: Any) -> Value:
    """`later - earlier` as a signed number, which stays right when PSNs wrap."""
    return (later - earlier)[:PSN_BITS].as_signed()


def flush_status(state: Any) -> Value:
    """The status of a work request that a QP in this state cannot serve."""
    return Mux(state == QpState.RESET, Status.LOCAL_QP_ERROR, Status.FLUSHED)


def clear_valid_when_ready(m: Module, *outputs: Any) -> None:
    """Ends a transfer on streams whose `valid` is a register. Later statements may set it again."""
    for output in outputs:
        with m.If(output.ready):
            m.d.sync += output.valid.eq(0)


withdraw_when_taken = clear_valid_when_ready  # its released name
