"""The NIC moves data rightly, in frames that scapy agrees with."""

import os

import cocotb
import pytest
from scapy.contrib.roce import BTH
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether

from rtl.spec.nic_registers import QpState
from rtl.spec.work import Status, Verb
from sim.host import nic as host
from tests.nic import rig
from tests.nic.rig import INBOX, MESSAGE_VERBS, REGION, SOURCE, Peer, Traffic, statuses


def assert_scapy_agrees(frame):
    """scapy fills in every length and checksum again, and must get the same bytes."""
    end = 14 + Ether(frame)[IP].len
    assert frame[end:] == bytes(max(60 - end, 0))
    packet = Ether(frame[:end])
    del packet[IP].len, packet[IP].chksum, packet[UDP].len, packet[BTH].icrc
    assert bytes(packet) == frame[:end]


@cocotb.test
@cocotb.parametrize(stall=[0, 0.3])
async def messages_of_every_verb_length_and_alignment_arrive(dut, stall):
    nic = await rig.start(dut, stall=stall)
    rig.loop_back(nic)
    mtu, rng = nic.config.mtu, nic.bench.random
    await rig.join(nic, 0, nic.config.qps - 1, timeout=6)
    await rig.join(nic, 2, 5, mtu=256, psn=0xFF_FFE0, timeout=6)
    traffic = Traffic(nic)
    pairs = [(0, nic.config.qps - 1), (nic.config.qps - 1, 0), (2, 5), (5, 2)]
    for length in range(70):
        traffic.add(rng.choice(MESSAGE_VERBS), *rng.choice(pairs), length)
    for verb in MESSAGE_VERBS:
        for length in (0, mtu - 1, mtu, mtu + 1, 2 * mtu):
            traffic.add(verb, *rng.choice(pairs[:2]), length)
        for length in (255, 256, 257, 512, rng.randrange(4096, 5000)):
            traffic.add(verb, *rng.choice(pairs[2:]), length)
    await traffic.check()

    for frame in nic.tx.frames:
        if rig.opcode_of(frame) is not None:
            assert_scapy_agrees(frame)
    counters = await nic.counters()
    assert counters["tx_payload_bytes"] == counters["rx_payload_bytes"] > 0
    assert counters["retransmits"] == counters["rnr_naks_sent"] == counters["rx_overflows"] == 0


@cocotb.test
@cocotb.parametrize(mtu=[256, 512, 1024, 2048, 4096])
async def packets_are_cut_at_the_mtu_unless_the_nic_lacks_it(dut, mtu):
    nic = await rig.start(dut)
    peer = await Peer(nic).connect(mtu=mtu)
    nic.post(Verb.SEND, peer.qp, SOURCE, 2 * mtu + 1)
    if mtu > nic.config.mtu:
        assert statuses(await nic.poll()) == [Status.LOCAL_QP_ERROR]
        assert (await nic.counters())["refused_commands"] == 1
    else:
        assert [len(frame) - 58 for frame in await peer.frames(3)] == [mtu, mtu, 4]


@cocotb.test
async def requests_for_a_qp_that_cannot_serve_them_complete_with_errors(dut):
    nic = await rig.start(dut)
    await nic.registers.apply(host.fail_qp(2))
    expected = {1: Status.LOCAL_QP_ERROR, 2: Status.FLUSHED}
    expected |= dict.fromkeys([nic.config.qps, 0xFFFF], Status.LOCAL_QP_ERROR)
    posted = {
        (nic.post(verb, qp, SOURCE, 10), qp, verb, status)
        for qp, status in expected.items()
        for verb in (Verb.SEND, Verb.RECV)
    }
    assert {(c.tag.entry, c.qp, c.verb, c.status) for c in await nic.poll(8)} == posted
    assert not nic.tx.frames


@cocotb.test
@cocotb.parametrize(state=[QpState.ERROR, QpState.RESET])
async def a_command_flushes_a_busy_qp_in_order_before_it_answers(dut, state):
    nic = await rig.start(dut)
    peer = await Peer(nic).connect(send_psn=40, receive_psn=50)
    sends = [nic.post(Verb.WRITE, peer.qp, SOURCE, 100_000) for _ in range(5)]
    receives = [nic.post(Verb.RECV, peer.qp, INBOX, 8) for _ in range(3)]
    await peer.frames(3)
    report = await nic.read_qp(peer.qp)
    assert (report.state, report.sends, report.receives) == (QpState.READY, 5, 3)
    assert (report.unacked_psn, report.expected_psn) == (40, 50)
    assert report.next_psn >= 43

    await nic.registers.apply((host.fail_qp if state == QpState.ERROR else host.reset_qp)(peer.qp))
    done = nic.completions.received
    assert statuses(done) == [Status.FLUSHED] * 8
    assert [c.tag.entry for c in done if c.verb == Verb.WRITE] == sends
    assert [c.tag.entry for c in done if c.verb == Verb.RECV] == receives
    sent = len(nic.tx.frames)
    report = await nic.read_qp(peer.qp)
    assert (report.state, report.sends, report.receives) == (state, 0, 0)
    await rig.settle(nic, 1000)
    assert len(nic.tx.frames) <= sent + 2  # those whose headers had been made


@cocotb.test
async def a_stalled_qp_blocks_no_other(dut):
    nic = await rig.start(dut)
    rig.loop_back(nic)
    await Peer(nic, 4).connect()  # never answers
    await rig.join(nic, 2, 3, rnr_timer=20)  # has no RECVs
    await rig.join(nic, 0, 1)
    for _ in range(20):
        nic.post(Verb.SEND, 4, SOURCE, 100)
        nic.post(Verb.SEND, 2, SOURCE, 100)
    traffic = Traffic(nic)
    for verb in MESSAGE_VERBS:
        traffic.add(verb, 0, 1, 3000)
    await traffic.check(timeout=6000)
    assert [(await nic.read_qp(qp)).sends for qp in (0, 2, 4)] == [0, 20, 20]


@cocotb.test
async def the_pool_holds_its_capacity_and_frees_an_entry_with_its_completion(dut):
    nic = await rig.start(dut)
    peer = await Peer(nic).connect()
    capacity = nic.config.work_requests
    began = nic.bench.cycle
    for _ in range(capacity + 3):
        nic.post(Verb.RECV, peer.qp, INBOX, 8)
    await nic.bench.until(lambda: len(nic.doorbell.queue) == 1, timeout=6 * capacity)
    assert nic.bench.cycle - began <= 5 * capacity + 10
    await nic.bench.cycles(100)
    assert (await nic.read_qp(peer.qp)).receives == capacity
    assert len(nic.doorbell.queue) == 1  # one more waits at the port, and one inside it

    peer.send(rig.SEND_ONLY, 0)
    await nic.poll()
    await nic.bench.cycles(5)
    assert not nic.doorbell.queue


@cocotb.test
async def acks_go_ahead_of_data(dut):
    nic = await rig.start(dut)
    peer = await Peer(nic).connect(mtu=None)
    nic.post(Verb.WRITE, peer.qp, SOURCE, 100 * nic.config.mtu)
    await peer.frames(3)
    peer.send(rig.WRITE_ONLY, 0, rig.reth(REGION, 1) + b"x")
    await nic.bench.until(lambda: nic.write_port.written)
    ahead = [rig.opcode_of(frame) for frame in await Peer(nic).frames(5)].index(rig.ACKNOWLEDGE)
    assert ahead <= 3


@pytest.mark.block
@pytest.mark.parametrize("build", ["fpga", "mtia300"])
def test_nic(build):
    rig.run(__name__, build)


@pytest.mark.block
def test_a_nic_that_is_not_extended():
    rig.run(f"{__name__},tests.nic.test_port", "width16")


@pytest.mark.skipif("MTIA_LONG_TESTS" not in os.environ, reason="one more build")
def test_the_remaining_width():
    rig.run(f"{__name__},tests.nic.test_port", "width32")
