"""A request that the NIC cannot serve gets a NAK, and no later reply takes that NAK's place.

The right replies are those of Linux: `check_psn`, `check_op_valid` and `duplicate_request` in
Soft-RoCE's rxe_resp.c, and for reserved opcodes the hfi1 driver, which NAKs them as invalid.
"""

import cocotb
import pytest
from scapy.contrib.roce import AETH, BTH
from scapy.layers.l2 import Ether

from rtl.spec.nic_registers import QpState
from rtl.spec.work import Status, Verb
from sim.host import nic as host
from tests.nic import rig
from tests.nic.rig import (
    ACK,
    INBOX,
    NAK_ACCESS,
    NAK_INVALID,
    NAK_OPERATIONAL,
    NAK_SEQUENCE,
    READ_REQUEST,
    REGION,
    RNR_NAK,
    SEND_LAST_INVALIDATE,
    SEND_ONLY_INVALIDATE,
    SOURCE,
    WRITE_ONLY,
    Peer,
    pause_frame,
    reth,
    statuses,
)

UNSUPPORTED = {
    READ_REQUEST: reth(REGION, 22),
    0x13: bytes(28),  # COMPARE SWAP
    0x14: bytes(28),  # FETCH ADD
    SEND_LAST_INVALIDATE: bytes(4) + b"x",
    SEND_ONLY_INVALIDATE: bytes(4 + 256),
    0x1C: bytes(4) + reth(REGION, 8),  # FLUSH
    0x1D: reth(REGION, 8) + bytes(8),  # ATOMIC WRITE
} | {reserved: bytes(reserved - 0x15) for reserved in (0x15, 0x18, 0x19, 0x1A, 0x1B, 0x1E, 0x1F)}


@cocotb.test
@cocotb.parametrize(opcode=list(UNSUPPORTED))
async def an_unsupported_request_fails_the_qp_only_in_its_turn(dut, opcode):
    nic = await rig.start(dut)
    peer = await Peer(nic).connect(receive_psn=10)
    nic.post(Verb.RECV, peer.qp, INBOX, 1000)
    body = UNSUPPORTED[opcode]

    peer.send(opcode, 10, body, ip={"src": "192.0.2.3"})
    peer.send(opcode, 9, body)
    if opcode in (SEND_LAST_INVALIDATE, SEND_ONLY_INVALIDATE):
        assert await peer.reply() == (ACK, 9)
    await peer.expect_silence(150)
    for psn in (11, 12):
        peer.send(opcode, psn, body)
    assert await peer.reply() == (NAK_SEQUENCE, 10)
    peer.send(WRITE_ONLY, 10, reth(REGION, 4) + b"data")
    assert await peer.reply() == (ACK, 10)

    peer.send(opcode, 11, body, ackreq=0)
    peer.send(WRITE_ONLY, 11, reth(REGION, 4) + b"late")
    assert await peer.reply() == (NAK_INVALID, 11)
    assert statuses(await nic.poll()) == [Status.FLUSHED]
    await peer.expect_silence(150)
    report = await nic.read_qp(peer.qp)
    assert (report.state, report.cause) == (QpState.ERROR, Status.LOCAL_QP_ERROR)
    assert nic.write_port.written == [(REGION, 4)]
    assert (await nic.counters())["rx_unsupported"] == 5


@cocotb.test
async def a_send_with_invalidate_is_invalid_even_with_no_receive_to_take(dut):
    nic = await rig.start(dut)
    peer = await Peer(nic).connect()
    peer.send(SEND_ONLY_INVALIDATE, 0, bytes(8))
    assert await peer.reply() == (NAK_INVALID, 0)


PACKETS = {
    "write": (WRITE_ONLY, reth(REGION, 4) + b"data"),
    "send": (rig.SEND_ONLY, b"no RECV"),
    "read": (READ_REQUEST, reth(REGION, 4)),
    "wrong key": (WRITE_ONLY, reth(REGION, 4, rkey=0) + b"data"),
    "broken": (WRITE_ONLY, reth(REGION + 64, 4) + b"data"),
}
# What arrives while the link is blocked, when PSN 10 is expected; and what leaves afterwards.
BACKLOGS = {
    "gap_then_duplicate": ([("write", 11), ("write", 9)], [(NAK_SEQUENCE, 10), (ACK, 9)]),
    "gap_then_late_packet": ([("write", 11), ("write", 10)], [(NAK_SEQUENCE, 10), (ACK, 10)]),
    "ack_gap_late_packet": (
        [("write", 10), ("write", 12), ("write", 11)],
        [(NAK_SEQUENCE, 11), (ACK, 11)],
    ),
    "rnr_then_duplicate": ([("send", 10), ("write", 9)], [(RNR_NAK | 1, 10), (ACK, 9)]),
    "rnr_then_gap": ([("send", 10), ("write", 11)], [(RNR_NAK | 1, 10)]),
    "access_then_duplicate": ([("wrong key", 10), ("write", 9)], [(NAK_ACCESS, 10)]),
    "invalid_then_gap": ([("read", 10), ("write", 11), ("send", 10)], [(NAK_INVALID, 10)]),
    "operational_then_more": (
        [("broken", 10), ("write", 11), ("write", 13)],
        [(NAK_OPERATIONAL, 10)],
    ),
    # In these a later NAK says all that the earlier replies would have said.
    "ack_then_gap": ([("write", 10), ("write", 12)], [(NAK_SEQUENCE, 11)]),
    "two_gaps": ([("write", 11), ("write", 10), ("write", 12)], [(NAK_SEQUENCE, 11)]),
    "gap_then_rnr": ([("write", 11), ("send", 10)], [(RNR_NAK | 1, 10)]),
    "gap_then_invalid": ([("write", 11), ("write", 9), ("read", 10)], [(NAK_INVALID, 10)]),
}


async def blocked(dut, packets):
    """A NIC that has received these, while a pause keeps its transmit queue full of SENDs."""
    nic = await rig.start(dut)
    nic.memory.broken.append(range(REGION + 64, REGION + 65))
    busy = await Peer(nic, 0).connect()
    peer = await Peer(nic).connect(receive_psn=10)
    nic.rx.send(pause_frame(0xFFFF))
    for _ in range(4):
        nic.post(Verb.SEND, busy.qp, SOURCE, 200)
    await rig.settle(nic, 200)
    for name, psn in packets:
        opcode, body = PACKETS[name]
        peer.send(opcode, psn, body)
    await rig.settle(nic, 200)
    assert not nic.tx.frames
    return nic, peer


async def replies_once_released(nic):
    nic.rx.send(pause_frame(0))
    await rig.settle(nic)
    packets = [Ether(frame) for frame in nic.tx.frames]
    assert sum(AETH not in packet for packet in packets) == 4
    return [(packet[AETH].syndrome, packet[BTH].psn) for packet in packets if AETH in packet]


@cocotb.test
@cocotb.parametrize(case=[cocotb.Param(case, name) for name, case in BACKLOGS.items()])
async def no_nak_is_lost_while_the_transmit_queue_is_full(dut, case):
    packets, replies = case
    nic, _ = await blocked(dut, packets)
    assert await replies_once_released(nic) == replies


@cocotb.test
async def a_new_connection_gets_no_reply_that_was_meant_for_the_old_one(dut):
    nic, peer = await blocked(dut, [("write", 11), ("write", 9)])
    await peer.connect(receive_psn=5000)
    assert await replies_once_released(nic) == []


@cocotb.test
async def a_qp_that_the_host_fails_still_sends_the_replies_that_wait(dut):
    nic, peer = await blocked(dut, [("write", 11), ("write", 9)])
    await nic.registers.apply(host.fail_qp(peer.qp))
    assert await replies_once_released(nic) == [(NAK_SEQUENCE, 10), (ACK, 9)]


@pytest.mark.block
def test_naks():
    rig.run(__name__, "fpga")
