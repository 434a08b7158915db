"""Priority flow control: pauses that the NIC obeys, and those that it sends."""

from itertools import pairwise

import cocotb
import pytest
from scapy.contrib.mac_control import MACControlClassBasedFlowControl as ClassPause
from scapy.contrib.roce import AETH
from scapy.layers.l2 import Ether

from rtl.spec.nic_registers import NicRegisters
from rtl.spec.work import Status, Verb
from sim.testbench.ethernet import bytes_per_cycle, wire_bytes
from sim.testbench.memory import Bandwidth, Tier
from tests.nic import rig
from tests.nic.rig import (
    REGION,
    SEND_ONLY,
    SOURCE,
    WRITE_ONLY,
    Gate,
    Peer,
    pause_frame,
    reth,
    statuses,
)

WRITE = reth(REGION, 4) + b"data"


def pause_time(frame):
    """Of a PFC frame from the NIC, for priority 3; None for any other frame."""
    if frame[12:14] != b"\x88\x08":
        return None
    quanta = Ether(frame)[ClassPause].c3_pause_time
    assert frame == pause_frame(quanta, source=frame[6:12].hex(":"))
    return quanta


def quantum_cycles(nic):
    return 64 / bytes_per_cycle(nic.bench, nic.gbit_per_s)


@cocotb.test
async def a_pause_lasts_its_quanta_or_until_released(dut):
    nic = await rig.start(dut)
    peer = await Peer(nic).connect()
    for quanta in (round(1000 / quantum_cycles(nic)), 0xFFFF):
        nic.rx.send(pause_frame(quanta))
        paused = nic.bench.cycle
        nic.post(Verb.SEND, peer.qp, SOURCE, 1)
        if quanta == 0xFFFF:
            await nic.bench.cycles(1000)
            nic.rx.send(pause_frame(0))
        await peer.frames(1)
        assert 1000 <= nic.tx.cycles[-1] - paused < 1050


@cocotb.test
async def a_new_pause_replaces_what_is_left_of_the_old_one(dut):
    nic = await rig.start(dut)
    peer = await Peer(nic).connect()
    for first, second in ((20, 40), (0xFFFF, 10)):
        nic.rx.send(pause_frame(first))
        nic.post(Verb.SEND, peer.qp)
        await nic.bench.cycles(100)
        nic.rx.send(pause_frame(second))
        renewed = nic.bench.cycle
        await peer.frames(1)
        assert 0 < nic.tx.cycles[-1] - renewed - second * quantum_cycles(nic) < 50


@cocotb.test
async def the_ack_timer_holds_during_a_pause(dut):
    nic = await rig.start(dut)
    peer = await Peer(nic).connect(timeout=1, retries=0)
    nic.post(Verb.SEND, peer.qp, SOURCE, 1)
    await peer.frames(1)
    nic.rx.send(pause_frame(0xFFFF))
    await nic.bench.cycles(rig.cycles(nic.bench, 40))
    assert not nic.completions.received
    nic.rx.send(pause_frame(0))
    assert statuses(await nic.poll()) == [Status.RETRY_EXCEEDED]


@cocotb.test
async def it_keeps_receiving_while_its_acks_are_paused(dut):
    """Otherwise two NICs that paused each other would wait for ever."""
    nic = await rig.start(dut)
    peer = await Peer(nic).connect()
    nic.rx.send(pause_frame(0xFFFF))
    for psn in range(150):
        peer.send(WRITE_ONLY, psn, WRITE)
    await nic.bench.until(lambda: len(nic.write_port.written) == 150)
    nic.rx.send(pause_frame(0))
    await rig.settle(nic)
    assert len(nic.tx.frames) < 40
    assert rig.psn_of(nic.tx.frames[-1]) == 149
    assert Ether(nic.tx.frames[-1])[AETH].msn == 150


async def flood(nic, frame, *, pauses):
    """Repeats a frame as fast as link and port allow, as a switch 0.5 us away."""
    delay, rate = rig.cycles(nic.bench, 0.5), bytes_per_cycle(nic.bench, nic.gbit_per_s)
    now, sent = nic.bench.cycle, 0
    heard, paused_until = 0, 0
    while heard < pauses or not nic.rx.idle:
        assert nic.bench.cycle < 30_000
        while heard < len(nic.tx.frames) and nic.tx.cycles[heard] + delay <= nic.bench.cycle:
            if (quanta := pause_time(nic.tx.frames[heard])) is not None:
                paused_until = nic.bench.cycle + quanta * quantum_cycles(nic)
            heard += 1
        if nic.bench.cycle < paused_until:
            now = max(now, nic.bench.cycle)
        elif now <= nic.bench.cycle + 1:
            now += max(wire_bytes(frame) / rate, -(-len(frame) // nic.config.width))
            nic.rx.send(frame, now + delay)
            sent += 1
        await nic.bench.cycles(1)
    return sent


@cocotb.test
@cocotb.parametrize(payload=[8, 1024])
async def pfc_loses_nothing_when_memory_stops(dut, payload):
    """8 bytes make a frame of 66, which wastes the most of a wide buffer."""
    gate = Gate()
    nic = await rig.start(dut, tiers=[Tier(latency=20, writes=gate)])
    await nic.registers.apply(NicRegisters.PFC_PAUSE_TIME.writes(round(600 / quantum_cycles(nic))))
    peer = await Peer(nic).connect(mtu=1024)
    for psn in range(2):  # all else queues behind these
        peer.send(WRITE_ONLY, psn, WRITE, ackreq=0)
    await rig.settle(nic)
    duplicate = bytes(peer.packet(SEND_ONLY, 0, bytes(payload)))
    sent = await flood(nic, duplicate, pauses=8)

    times = [(pause_time(f), cycle) for f, cycle in zip(nic.tx.frames, nic.tx.cycles, strict=True)]
    assert all(quanta for quanta, _ in times)
    assert all(200 < b - a < 400 for (_, a), (_, b) in pairwise(times))
    counters = await nic.counters()
    assert counters["rx_pausing_cycles"] > 2000
    assert (counters["rx_overflows"], counters["rx_packets"]) == (0, sent + 2)

    gate.open = True
    await nic.bench.until(lambda: pause_time(nic.tx.frames[-1]) == 0)


@cocotb.test
async def without_pfc_an_overflow_drops_whole_packets_and_is_recovered(dut):
    slow = Tier(latency=20, writes=Bandwidth(2))
    nic = await rig.start(dut, tiers=[slow], port={"pause_round_trip_ns": None})
    rig.loop_back(nic)
    await rig.join(nic, 0, 1, timeout=5)
    traffic = rig.Traffic(nic)
    traffic.add(Verb.WRITE, 0, 1, 2 * nic.config.rx_buffer_bytes)
    await traffic.check(timeout=200_000)
    assert (await nic.counters())["rx_overflows"] > 0


@cocotb.test
@cocotb.parametrize(priority=range(8))
async def it_obeys_and_sends_pauses_on_its_own_priority_alone(dut, priority):
    nic = await rig.start(dut, port={"priority": priority}, mac="fd:ff:ff:ff:ff:fe")
    peer = await Peer(nic).connect()
    for other in set(range(8)) - {priority}:
        nic.rx.send(pause_frame(0xFFFF, other))
    nic.rx.send(pause_frame(10 + priority, priority, others=0xFFFF))
    await rig.settle(nic, 200)
    paused = await nic.registers.read(NicRegisters.TX_PAUSED_CYCLES)
    assert 0 < paused / quantum_cycles(nic) - (10 + priority) <= 1

    for quanta in (0x5A96, 0xA569):
        await nic.registers.apply(NicRegisters.PFC_PAUSE_TIME.writes(quanta))
        for congested in (1, 0):
            dut.rx_pause.value = congested
            expected = pause_frame(quanta * congested, priority, source=nic.mac)
            assert await peer.frames(1, timeout=30) == [expected]


@cocotb.test
async def no_bit_of_a_pause_or_of_a_quantum_is_lost(dut):
    nic = await rig.start(dut)

    async def paused_cycles(quanta, quantum):
        """Of a pause that is ended after 200 cycles, if it lasts so long."""
        before = await nic.registers.read(NicRegisters.TX_PAUSED_CYCLES)
        await nic.registers.apply(NicRegisters.PFC_QUANTUM.writes(round(quantum * 256)))
        await nic.bench.cycles(30)
        nic.rx.send(pause_frame(quanta), nic.bench.cycle + 10)
        nic.rx.send(pause_frame(0), nic.bench.cycle + 210)
        await rig.settle(nic, 20)
        return await nic.registers.read(NicRegisters.TX_PAUSED_CYCLES) - before

    for quanta in (2**bit for bit in range(16)):
        assert await paused_cycles(quanta, 1) == min(quanta + 1, 200)
    assert await paused_cycles(50, 0) == 51  # a quantum takes at least a cycle
    for quanta, quantum in ((100, 1.21875), (100, 1.78125), (30, 5.5), (6, 26)):
        assert 0 <= await paused_cycles(quanta, quantum) - quanta * quantum <= quantum + 1
    assert await paused_cycles(1, 2**15) == 200


@cocotb.test
@cocotb.parametrize(obey=[0, 1], send=[0, 1])
async def obeying_and_sending_are_switched_apart(dut, obey, send):
    nic = await rig.start(dut)
    await nic.registers.apply(NicRegisters.PFC_CONTROL.writes(priority=3, obey=obey, send=send))
    peer = await Peer(nic).connect()
    nic.rx.send(pause_frame(0xFFFF))
    nic.post(Verb.SEND, peer.qp)
    await rig.settle(nic, 100)
    assert len(nic.tx.frames) == 1 - obey

    dut.rx_pause.value = 1
    await nic.bench.cycles(100)
    await nic.registers.apply(NicRegisters.PFC_CONTROL.writes(priority=3, obey=obey))
    await nic.bench.cycles(30)
    assert [pause_time(frame) for frame in nic.tx.frames[1 - obey :]] == [0xFFFF, 0] * send


@cocotb.test
async def a_fifo_in_front_of_it_may_hold_the_link_paused(dut):
    nic = await rig.start(dut)
    await nic.registers.apply(NicRegisters.PFC_PAUSE_TIME.writes(54))
    peer = await Peer(nic).connect(timeout=1, retries=0)
    nic.post(Verb.SEND, peer.qp)
    await peer.frames(1)
    dut.rx_pause.value = 1
    await nic.bench.cycles(2000)
    dut.rx_pause.value = 0
    assert not nic.completions.received, "the ACK timer ran while the peer could not answer"
    assert statuses(await nic.poll()) == [Status.RETRY_EXCEEDED]

    assert [pause_time(frame) for frame in nic.tx.frames[1:]] == [54] * 10 + [0]
    assert {b - a for a, b in pairwise(nic.tx.cycles[2:-1])} == {27 * quantum_cycles(nic)}
    counters = await nic.counters()
    assert (counters["pauses_sent"], counters["rx_pausing_cycles"]) == (11, 2000)


@cocotb.test
async def pauses_and_arp_replies_go_between_frames_and_ahead_of_data(dut):
    nic = await rig.start(dut)
    peer = await Peer(nic).connect(mtu=None)
    nic.post(Verb.SEND, peer.qp, SOURCE, 3 * nic.config.mtu)
    await nic.bench.until(lambda: dut.m_axis_tx_tvalid.value)
    nic.tx.stall = 1
    for _ in range(2):  # the second finds the first still waiting, and is dropped
        nic.rx.send(bytes(rig.arp_request(nic.ipv4)))
    nic.rx.send(pause_frame(0xFFFF))
    dut.rx_pause.value = 1
    await rig.settle(nic, 100)
    nic.tx.stall = 0.5
    data, pause, arp = await peer.frames(3)
    assert (len(data), pause_time(pause), arp[12:14]) == (58 + nic.config.mtu, 0xFFFF, b"\x08\x06")
    await peer.expect_silence()
    assert (await nic.counters())["rx_other_frames"] == 1


@cocotb.test
async def it_pauses_at_xoff_and_releases_at_xon(dut):
    """The buffer's level is found by moving the thresholds past it, before and after a packet."""
    nic = await rig.start(dut, tiers=[Tier(latency=20, writes=Gate())])
    peer = await Peer(nic).connect()
    frames = nic.tx.frames

    async def pauses_with(xoff, xon):
        await nic.registers.apply(NicRegisters.PFC_XOFF.writes(2**23 - 1))
        await nic.registers.apply(NicRegisters.PFC_XON.writes(xon))
        await nic.registers.apply(NicRegisters.PFC_XOFF.writes(xoff))
        await nic.bench.cycles(30)
        return bool(frames and pause_time(frames[-1]))

    async def level():
        found = 0
        for bit in reversed(range(23)):
            found += await pauses_with(found + 2**bit, 2**23 - 1) << bit
        return found

    psn, levels = 0, []
    for count in (12, 17):
        for _ in range(count):
            peer.send(WRITE_ONLY, psn, reth(REGION, 256) + bytes(256))
            psn += 1
        await rig.settle(nic, 100)
        levels.append(await level())
    stored = -(-(74 + 256) // nic.config.width) * nic.config.width
    assert levels[0] > 0
    assert levels[1] - levels[0] == 17 * stored

    assert await pauses_with(levels[1], levels[1] - 1)
    assert await pauses_with(2**23 - 1, levels[1] - 1)
    assert not await pauses_with(2**23 - 1, levels[1])


@pytest.mark.block
def test_pfc():
    rig.run(__name__, "fpga")


@pytest.mark.block
def test_pfc_at_full_width():
    rig.run(__name__, "mtia300", "pause_lasts|pfc_loses")
