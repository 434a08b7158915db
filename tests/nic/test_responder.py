"""The responder, against packets that scapy builds."""

import cocotb
import pytest
from scapy.contrib.roce import AETH
from scapy.layers.l2 import Ether

from rtl.spec.nic_registers import QpState
from rtl.spec.work import Status, Verb
from sim.testbench.memory import Tier
from tests.nic import rig
from tests.nic.rig import (
    ACK,
    INBOX,
    NAK_ACCESS,
    NAK_INVALID,
    NAK_OPERATIONAL,
    NAK_SEQUENCE,
    REGION,
    REGION_BYTES,
    RKEY,
    RNR_NAK,
    SEND_FIRST,
    SEND_LAST,
    SEND_MIDDLE,
    SEND_ONLY,
    SOURCE,
    WRITE_FIRST,
    WRITE_LAST,
    WRITE_LAST_IMM,
    WRITE_MIDDLE,
    WRITE_ONLY,
    Peer,
    reth,
    statuses,
)

FULL = bytes(range(256))
REGION_END = REGION + REGION_BYTES


def write_only(address, data=b"data", rkey=RKEY):
    return reth(address, len(data), rkey) + data


@cocotb.test
async def a_gap_gets_one_nak_and_a_duplicate_only_an_ack(dut):
    nic = await rig.start(dut)
    peer = await Peer(nic).connect(receive_psn=0xFF_FFFF)
    for psn in (0, 1, 0x7F_FFFE):
        peer.send(WRITE_ONLY, psn, write_only(REGION))
        await rig.settle(nic)
    assert await peer.reply() == (NAK_SEQUENCE, 0xFF_FFFF)
    await peer.expect_silence()

    peer.send(WRITE_ONLY, 0xFF_FFFF, write_only(REGION))
    assert await peer.reply() == (ACK, 0xFF_FFFF)
    for psn in (0xFF_FFFF, 0x80_0000):
        peer.send(WRITE_ONLY, psn, write_only(REGION + 8))
        assert await peer.reply() == (ACK, 0xFF_FFFF)
    peer.send(WRITE_ONLY, 1, write_only(REGION + 8))
    assert await peer.reply() == (NAK_SEQUENCE, 0)

    assert nic.write_port.written == [(REGION, 4)]
    assert [Ether(frame)[AETH].msn for frame in nic.tx.frames] == [0, 1, 1, 1, 1]
    counters = await nic.counters()
    assert (counters["rx_out_of_sequence"], counters["rx_duplicates"]) == (4, 2)
    assert (counters["sequence_naks_sent"], counters["acks_sent"]) == (2, 3)


@cocotb.test
async def it_acknowledges_when_asked_even_within_a_message(dut):
    nic = await rig.start(dut)
    peer = await Peer(nic).connect()
    nic.post(Verb.RECV, peer.qp, INBOX, 1000)
    await nic.posted()
    peer.send(SEND_FIRST, 0, FULL)
    assert await peer.reply() == (ACK, 0)
    peer.send(SEND_LAST, 1, b"x", ackreq=0)
    assert (await nic.poll())[0].length == 257
    await peer.expect_silence()


@cocotb.test
async def acks_and_completions_wait_for_the_write_response(dut):
    nic = await rig.start(dut, tiers=[Tier(latency=1000)])
    peer = await Peer(nic).connect()
    peer.send(WRITE_ONLY, 0, write_only(REGION), ackreq=0)
    peer.send(WRITE_ONLY, 0, write_only(REGION))  # a duplicate's ACK must wait too
    nic.post(Verb.RECV, peer.qp)
    peer.send(SEND_ONLY, 1)
    await nic.bench.until(lambda: nic.tx.frames or nic.completions.received)
    assert nic.memory.read(REGION, 4) == b"data"
    assert nic.bench.cycle - nic.memory.last_write < 50


@cocotb.test
async def a_write_with_immediate_needs_a_receive_only_at_its_end(dut):
    nic = await rig.start(dut)
    peer = await Peer(nic).connect(rnr_timer=9)
    peer.send(WRITE_FIRST, 0, reth(REGION, 259) + FULL, ackreq=0)
    peer.send(WRITE_LAST_IMM, 1, b"\1\2\3\4end")
    peer.send(WRITE_ONLY, 2, write_only(REGION + 1000))
    assert await peer.reply() == (RNR_NAK | 9, 1)
    await peer.expect_silence()
    assert nic.write_port.written == [(REGION, 256)]

    nic.post(Verb.RECV, peer.qp, INBOX, 0)
    await nic.posted()
    peer.send(WRITE_LAST_IMM, 1, b"\1\2\3\4end")
    assert await peer.reply() == (ACK, 1)
    [done] = await nic.poll()
    assert (done.status, done.length, done.immediate) == (Status.SUCCESS, 259, 0x01020304)
    assert nic.memory.read(REGION, 259) == FULL + b"end"


@cocotb.test
@cocotb.parametrize(report=[False, True])
async def a_qp_may_ask_to_tell_a_write_with_immediate_from_a_send(dut, report):
    nic = await rig.start(dut)
    peer = await Peer(nic).connect(report_write_imm=report)
    for _ in range(6):
        nic.post(Verb.RECV, peer.qp, INBOX, 4)
    await nic.posted()
    nic.memory.broken.append(range(REGION + 1000, REGION + 1001))
    packets = [
        (rig.SEND_ONLY_IMM, b"\0\0\0\7data"),
        (rig.WRITE_ONLY_IMM, reth(REGION, 4) + b"\0\0\0\7data"),
        (SEND_ONLY, b"data"),
        (WRITE_FIRST, reth(REGION, 257) + FULL),
        (WRITE_LAST_IMM, b"\0\0\0\7x"),
        (rig.WRITE_ONLY_IMM, reth(REGION + 1000, 4) + b"\0\0\0\7data"),
    ]
    for psn, (opcode, body) in enumerate(packets):
        peer.send(opcode, psn, body)
    by_write = Verb.RECV_WRITE_IMM if report else Verb.RECV
    assert [(c.verb, c.status, c.length, c.immediate) for c in await nic.poll(6)] == [
        (Verb.RECV, Status.SUCCESS, 4, 7),
        (by_write, Status.SUCCESS, 4, 7),
        (Verb.RECV, Status.SUCCESS, 4, 0),
        (by_write, Status.SUCCESS, 257, 7),
        (Verb.RECV, Status.MEMORY_ERROR, 0, 0),
        (Verb.RECV, Status.FLUSHED, 0, 0),
    ]


# The packets, of which the last is refused; its NAK; and the status of the first RECV.
REFUSALS = {
    "wrong_key": ([(WRITE_ONLY, write_only(REGION, rkey=RKEY ^ 1 << 31))], NAK_ACCESS, 5),
    "unused_slot": ([(WRITE_ONLY, write_only(0, rkey=0))], NAK_ACCESS, 5),
    "before_region": ([(WRITE_ONLY, write_only(REGION - 1))], NAK_ACCESS, 5),
    "past_region": ([(WRITE_ONLY, write_only(REGION_END - 3))], NAK_ACCESS, 5),
    "later_past_region": ([(WRITE_FIRST, reth(REGION_END - 256, 257) + FULL)], NAK_ACCESS, 5),
    "address_wraps": ([(WRITE_ONLY, write_only(2**64 - 2))], NAK_ACCESS, 5),
    "more_than_announced": ([(WRITE_ONLY, reth(REGION_END - 1, 1) + b"data")], NAK_INVALID, 5),
    "data_in_empty_write": ([(WRITE_ONLY, reth(INBOX, 0, 0) + b"data")], NAK_INVALID, 5),
    "less_than_announced": ([(WRITE_ONLY, reth(REGION, 5) + b"data")], NAK_INVALID, 5),
    "first_is_all": ([(WRITE_FIRST, reth(REGION, 256) + FULL)], NAK_INVALID, 5),
    "over_2_gib": ([(WRITE_FIRST, reth(REGION, 2**31 + 1) + FULL)], NAK_INVALID, 5),
    "middle_overruns": (
        [(WRITE_FIRST, reth(REGION_END - 300, 300) + FULL), (WRITE_MIDDLE, FULL)],
        NAK_INVALID,
        5,
    ),
    "short_first": ([(SEND_FIRST, FULL[:252])], NAK_INVALID, 5),
    "over_the_mtu": ([(SEND_ONLY, FULL + b"x")], NAK_INVALID, 5),
    "last_without_first": ([(SEND_LAST, b"x")], NAK_INVALID, 5),
    "empty_last": ([(SEND_FIRST, FULL), (SEND_LAST, b"")], NAK_INVALID, 2),
    "first_twice": ([(SEND_FIRST, FULL), (SEND_FIRST, FULL)], NAK_INVALID, 2),
    "write_ends_send": ([(SEND_FIRST, FULL), (WRITE_LAST, b"x")], NAK_INVALID, 2),
    "invalidating_last": ([(SEND_FIRST, FULL), (rig.SEND_LAST_INVALIDATE, FULL)], NAK_INVALID, 2),
    "read_in_write": (
        [(WRITE_FIRST, reth(REGION, 600) + FULL), (rig.READ_REQUEST, FULL)],
        NAK_INVALID,
        5,
    ),
    "past_receive": ([(SEND_FIRST, FULL), (SEND_MIDDLE, FULL)], NAK_INVALID, 1),
}


@cocotb.test
@cocotb.parametrize(case=[cocotb.Param(case, name) for name, case in REFUSALS.items()])
async def a_refused_packet_writes_nothing_and_fails_the_qp(dut, case):
    packets, syndrome, status = case
    nic = await rig.start(dut)
    peer = await Peer(nic).connect()
    nic.post(Verb.SEND, peer.qp, SOURCE, 1)
    nic.post(Verb.RECV, peer.qp, INBOX, 511)
    nic.post(Verb.RECV, peer.qp, INBOX, 511)
    await peer.frames(1)
    for psn, (opcode, body) in enumerate(packets):
        peer.send(opcode, psn, body, ackreq=0)
    refused = len(packets) - 1
    peer.send(WRITE_ONLY, refused, write_only(REGION))

    assert await peer.reply() == (syndrome, refused)
    done = await nic.poll(3)
    assert statuses(c for c in done if c.verb == Verb.RECV) == [status, Status.FLUSHED]
    assert statuses(done) == [status, Status.FLUSHED, Status.FLUSHED]  # the cause comes first
    await peer.expect_silence()
    assert sum(length for _, length in nic.write_port.written) == 256 * refused
    assert (await nic.read_qp(peer.qp)).state == QpState.ERROR


@cocotb.test
async def a_region_is_open_to_its_last_byte_until_its_key_is_withdrawn(dut):
    nic = await rig.start(dut)
    peer = await Peer(nic).connect()
    peer.send(WRITE_ONLY, 0, write_only(REGION_END - 4))
    assert await peer.reply() == (ACK, 0)
    peer.send(WRITE_FIRST, 1, reth(REGION, 300) + FULL)
    assert await peer.reply() == (ACK, 1)
    await nic.register_region(RKEY, 0, 0)
    peer.send(WRITE_LAST, 2, bytes(44))
    assert await peer.reply() == (NAK_ACCESS, 2)
    assert nic.write_port.written == [(REGION_END - 4, 4), (REGION, 256)]
    assert (await nic.read_qp(peer.qp)).cause == Status.REMOTE_ACCESS_ERROR


@cocotb.test
async def an_empty_write_needs_no_key(dut):
    nic = await rig.start(dut)
    peer = await Peer(nic).connect()
    peer.send(WRITE_ONLY, 0, reth(INBOX, 0, rkey=RKEY + 1))
    assert await peer.reply() == (ACK, 0)
    assert not nic.write_port.written


@cocotb.test
async def a_failed_write_is_never_acknowledged(dut):
    nic = await rig.start(dut)
    peer = await Peer(nic).connect()
    nic.memory.broken.append(range(INBOX + 0x1000, INBOX + 0x1001))
    for n in range(4):
        nic.post(Verb.RECV, peer.qp, INBOX + 0x1000 * n, 300)
    await nic.posted()
    peer.send(SEND_ONLY, 0, b"good", ackreq=0)
    peer.send(SEND_FIRST, 1, FULL, ackreq=0)
    peer.send(SEND_LAST, 2, b"x")
    peer.send(SEND_ONLY, 3, b"late")
    assert await peer.reply() == (NAK_OPERATIONAL, 1)
    assert statuses(await nic.poll(4)) == [0, Status.MEMORY_ERROR, Status.FLUSHED, Status.FLUSHED]
    await peer.expect_silence()
    assert (await nic.read_qp(peer.qp)).cause == Status.MEMORY_ERROR


@cocotb.test
@cocotb.parametrize(address=[REGION + 0xFFF, REGION + 0x1FFF])
async def a_write_that_memory_fails_is_reported_by_the_next_receive(dut, address):
    """Of its two bursts, the first is broken, or else the second is in no memory."""
    nic = await rig.start(dut, tiers=[Tier(range(REGION, REGION + 0x2000), latency=10)])
    nic.memory.broken.append(range(REGION + 0xFFF, REGION + 0x1000))
    peer = await Peer(nic).connect()
    peer.send(WRITE_ONLY, 0, write_only(address), ackreq=0)
    assert await peer.reply() == (NAK_OPERATIONAL, 0)
    for _ in range(2):
        nic.post(Verb.RECV, peer.qp)
    assert statuses(await nic.poll(2)) == [Status.MEMORY_ERROR, Status.FLUSHED]

    await peer.connect()
    peer.send(WRITE_ONLY, 0, write_only(REGION))
    assert await peer.reply() == (ACK, 0)


@cocotb.test
async def a_new_connection_starts_with_no_message_no_nak_and_no_count_of_messages(dut):
    nic = await rig.start(dut)
    peer = Peer(nic)
    for _ in range(2):
        await peer.connect()
        peer.send(WRITE_ONLY, 1, write_only(REGION))
        assert await peer.reply() == (NAK_SEQUENCE, 0)
        peer.send(WRITE_ONLY, 0, write_only(REGION), ackreq=0)
        peer.send(WRITE_FIRST, 1, reth(REGION, 300) + FULL, ackreq=0)
        peer.send(WRITE_LAST, 3, bytes(44))
        assert await peer.reply() == (NAK_SEQUENCE, 2)
    assert [Ether(frame)[AETH].msn for frame in nic.tx.frames] == [0, 1, 0, 1]


@cocotb.test
async def a_reused_qp_ignores_its_former_connection(dut):
    nic = await rig.start(dut)
    peer = await Peer(nic).connect(receive_psn=100)
    nic.post(Verb.RECV, peer.qp, INBOX, 1000)
    await nic.posted()
    peer.send(SEND_FIRST, 100, FULL, ackreq=0)
    await rig.settle(nic)
    for psn in range(101, 130):  # these arrive before, during and after the command
        peer.send(WRITE_ONLY, psn + 1, write_only(REGION))
    await peer.connect(receive_psn=5000)
    assert statuses(await nic.poll()) == [Status.FLUSHED]
    await rig.settle(nic)

    peer = Peer(nic)
    nic.post(Verb.RECV, peer.qp, INBOX + 1000, 1000)
    await nic.posted()
    peer.send(SEND_ONLY, 5000, b"new")
    assert await peer.reply() == (ACK, 5000)
    assert (await nic.poll())[0].length == 3
    assert nic.write_port.written == [(INBOX, 256), (INBOX + 1000, 3)]


@pytest.mark.block
def test_responder():
    rig.run(__name__, "fpga")
