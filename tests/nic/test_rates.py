"""Throughput and latency of the `mtia300` NIC, looped back through 800 Gb/s and 1 us."""

import os

import cocotb
import pytest

from rtl.spec.nic_registers import NicRegisters
from rtl.spec.work import Status, Verb
from sim.host import nic as host
from sim.testbench.launcher import parameters
from tests.nic import rig
from tests.nic.rig import INBOX, REGION, RKEY, SOURCE, statuses

MESSAGE_BYTES = 64 * 1024


async def start(dut, qps, **settings):
    """Each of the first `qps` QPs is its own peer."""
    nic = await rig.start(dut)
    rig.loop_back(nic, microseconds=1)
    await rig.join(nic, 0, 0, **settings)
    for qp in range(1, qps):  # the other settings stay in their registers
        await nic.registers.apply(NicRegisters.QP_PEER_QPN.writes(nic.qpn_base + qp))
        await nic.registers.apply(host.connect_qp(qp, peer_mac=0, peer_ipv4=0, peer_qpn=0)[-2:])
    return nic


def full_packets(nic):
    """The cycle and destination QP of each packet with a whole MTU."""
    return [
        (cycle, int.from_bytes(frame[47:50], "big") - nic.qpn_base)
        for cycle, frame in zip(nic.tx.cycles, nic.tx.frames, strict=True)
        if len(frame) > nic.config.mtu
    ]


def gb_per_s(nic, cycles):
    """Of full packets that ended in these cycles."""
    return (len(cycles) - 1) * nic.config.mtu / (cycles[-1] - cycles[0]) * nic.bench.clock_hz / 1e9


async def assert_undisturbed(nic):
    counters = await nic.counters()
    assert counters["retransmits"] == counters["timeouts"] == counters["pauses_sent"] == 0


@cocotb.test
@cocotb.parametrize((("verb", "qps"), [(Verb.SEND, 1), (Verb.WRITE, 1), (Verb.WRITE, 8)]))
async def long_messages_fill_the_link_both_ways(dut, verb, qps):
    nic = await start(dut, qps)
    messages, data = 8, nic.bench.random.randbytes(MESSAGE_BYTES)
    nic.memory.write(SOURCE + 3, data)
    base = INBOX if verb == Verb.SEND else REGION
    targets = [base + 1 + n * (MESSAGE_BYTES + 9) for n in range(messages)]
    for n, target in enumerate(targets):
        if verb == Verb.SEND:
            nic.post(Verb.RECV, n % qps, target, MESSAGE_BYTES)
        nic.post(verb, n % qps, SOURCE + 3, MESSAGE_BYTES, remote_address=target, rkey=RKEY)
    done = await nic.poll(messages * (2 if verb == Verb.SEND else 1))

    assert set(statuses(done)) == {Status.SUCCESS}
    assert all(nic.memory.read(target, MESSAGE_BYTES) == data for target in targets)
    sent = [cycle for cycle, _ in full_packets(nic)]
    dut._log.info(f"{verb.name}, {qps} QPs: {gb_per_s(nic, sent):.2f} GB/s")
    assert 97 <= gb_per_s(nic, sent) <= 98.04
    # Receiving kept up: the last packet was in memory a link's and a memory's latency later.
    assert nic.memory.last_write - sent[-1] < rig.cycles(nic.bench, 1.15) + 150
    await assert_undisturbed(nic)


@cocotb.test
async def all_1024_qps_share_a_full_link_fairly(dut):
    """A QP's packets are 43 us apart here, which is longer than the ACK timeout."""
    nic = await start(dut, 1024)
    to_the_end = parameters().get("to_the_end")
    packets = 1024 * 16 if to_the_end else 1024 + 128
    data = nic.bench.random.randbytes(MESSAGE_BYTES)
    nic.memory.write(SOURCE, data)
    await nic.register_region(RKEY, REGION, 1024 * MESSAGE_BYTES)
    targets = [REGION + qp * MESSAGE_BYTES for qp in range(1024)]
    for qp, target in enumerate(targets):
        nic.post(Verb.WRITE, qp, SOURCE, MESSAGE_BYTES, remote_address=target, rkey=RKEY)
    if to_the_end:
        assert set(statuses(await nic.poll(1024, timeout=packets * 90))) == {Status.SUCCESS}
        assert all(nic.memory.read(target, MESSAGE_BYTES) == data for target in targets)
    else:
        await nic.bench.until(lambda: len(nic.tx.frames) >= packets, timeout=packets * 90)

    sent, order = zip(*full_packets(nic), strict=True)
    dut._log.info(f"1024 QPs, {len(sent)} packets: {gb_per_s(nic, sent):.2f} GB/s")
    assert 97 <= gb_per_s(nic, sent) <= 98.04
    assert len(set(order[100 : 100 + 1024])) > 1024 - 100  # the first QPs had a head start
    counters = await nic.counters()
    under_way = counters["tx_payload_bytes"] - counters["rx_payload_bytes"]
    assert under_way < 120_000  # the link holds 100,000
    await assert_undisturbed(nic)


@cocotb.test
@cocotb.parametrize(qps=[1, 64])
async def small_writes_take_at_most_16_cycles_each(dut, qps):
    """The NIC is requester and responder at once, so it also sends and takes the ACKs."""
    nic = await start(dut, qps)
    count = 900
    data = nic.bench.random.randbytes(64 * count)
    nic.memory.write(SOURCE + 5, data)
    for n in range(count):
        target = REGION + 9 + 64 * n
        nic.post(Verb.WRITE, n % qps, SOURCE + 5 + 64 * n, 64, remote_address=target, rkey=RKEY)
    assert set(statuses(await nic.poll(count))) == {Status.SUCCESS}
    assert nic.memory.read(REGION + 9, len(data)) == data

    completed = nic.completions.cycles
    slowest = max(b - a for a, b in zip(completed, completed[300:], strict=False)) / 300
    dut._log.info(f"{qps} QPs: a 64-byte WRITE every {slowest:.1f} cycles, in the slowest 300")
    assert slowest <= 16


@cocotb.test
@cocotb.parametrize((("length", "limit"), [(64, 150), (4096, 330)]))
async def a_lone_send_waits_for_little_but_memory_and_link(dut, length, limit):
    nic = await start(dut, 1)
    nic.post(Verb.RECV, 0, INBOX, length)
    await rig.settle(nic, 20)
    posted = nic.bench.cycle
    nic.post(Verb.SEND, 0, SOURCE, length)
    await nic.poll(2)
    received, acknowledged = nic.completions.cycles
    link, memory = rig.cycles(nic.bench, 1), rig.cycles(nic.bench, 0.15)
    there, back = received - posted - link - 2 * memory, acknowledged - received - link
    dut._log.info(f"{length} bytes: the NICs add {there} cycles to the RECV, {back} to the ACK")
    assert there <= limit
    assert back <= 60


@pytest.mark.block
def test_rates():
    rig.run(__name__, "mtia300")


@pytest.mark.skipif("MTIA_LONG_TESTS" not in os.environ, reason="1.4 million cycles")
def test_1024_qps_to_the_end_of_their_messages():
    rig.run(__name__, "mtia300", "all_1024", to_the_end=True)
