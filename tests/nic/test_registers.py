"""The register bus: settings, refusals, QP commands and counters."""

from itertools import product

import cocotb
import pytest

from rtl.spec.nic_registers import NicRegisters, QpCommand, QpState
from rtl.spec.registers import BLOCK_BYTES, BUSY_TIMEOUT_CYCLES, Access
from rtl.spec.work import Status, Verb
from sim.host import nic as host
from sim.host.bus import BusError
from sim.testbench.memory import Tier
from tests.nic import rig
from tests.nic.rig import (
    ACK,
    INBOX,
    NAK_ACCESS,
    NAK_SEQUENCE,
    REGION,
    SEND_ONLY,
    SOURCE,
    WRITE_ONLY,
    Peer,
    reth,
    statuses,
)

WRITE = reth(REGION, 4) + b"data"
QP_READINGS = [
    register
    for register in NicRegisters.registers()
    if register.name.startswith("QP_") and register.access is Access.READ
]


async def assert_refused(access):
    with pytest.raises(BusError):
        await access


@cocotb.test
async def it_tells_its_sizes(dut):
    nic = await rig.start(dut)
    sizes = [
        NicRegisters.QPS,
        NicRegisters.WORK_REQUESTS,
        NicRegisters.REGIONS,
        NicRegisters.MAX_MTU,
    ]
    config = nic.config
    expected = [config.qps, config.work_requests, config.regions, config.mtu]
    assert [await nic.registers.read(register) for register in sizes] == expected


@cocotb.test
async def every_setting_keeps_all_its_bits_and_no_others(dut):
    nic = await rig.start(dut)
    for _ in range(3):
        drawn = {each: nic.bench.random.getrandbits(each.width) for each in rig.SETTINGS}
        inverted = {each: value ^ 2**each.width - 1 for each, value in drawn.items()}
        for values in (drawn, inverted):
            for register, value in values.items():
                await nic.registers.apply(register.writes(value))
            assert await rig.read_settings(nic) == values

    for register in rig.SETTINGS:
        if register is not NicRegisters.QP_INDEX:
            await nic.registers.apply((address, 2**32 - 1) for address in register.addresses)
            assert await nic.registers.read(register) == 2**register.width - 1
    for key in (0x9E37_79B9, 0x61C8_8646):
        await nic.registers.apply(NicRegisters.REGION_KEY.writes(key))
        assert await nic.registers.read(NicRegisters.REGION_KEY) == key


@cocotb.test
async def a_wrong_access_is_refused_and_changes_nothing(dut):
    nic = await rig.start(dut)
    await Peer(nic).connect()
    bus, before = nic.registers.bus, await rig.read_settings(nic)
    owners = {at: register for register in NicRegisters.registers() for at in register.addresses}
    mac = NicRegisters.MAC.offset
    for address in (*range(0, 0x200, 4), mac + 1, mac + 2, mac + 0x200, mac + BLOCK_BYTES // 2):
        if address not in owners:
            await assert_refused(bus.read(address))
        if address not in owners or owners[address].access is Access.READ:
            await assert_refused(bus.write(address, 2**32 - 1))
    for register in (NicRegisters.QP_INDEX, NicRegisters.QP_COMMAND):
        for bit in range(register.width, 32):
            await assert_refused(bus.write(register.offset, 1 << bit))

    assert await rig.read_settings(nic) == before
    assert await nic.registers.read(NicRegisters.QP_COMMAND) == QpCommand.CONNECT
    assert (await nic.read_qp(1)).state == QpState.READY
    assert not any((await nic.counters()).values())


@cocotb.test
async def a_qp_or_a_command_that_does_not_exist_is_no_alias_of_another(dut):
    nic = await rig.start(dut)
    await Peer(nic, 0).connect()
    absent = [1 << bit for bit in range(16) if 1 << bit >= nic.config.qps]
    for qp in absent:
        await nic.registers.apply(host.fail_qp(qp))
        for register in QP_READINGS:
            await assert_refused(nic.registers.read(register))
        nic.post(Verb.RECV, qp)
        assert [(c.qp, c.status) for c in await nic.poll()] == [(qp, Status.LOCAL_QP_ERROR)]

    await nic.registers.apply(NicRegisters.QP_INDEX.writes(0) + NicRegisters.QP_COMMAND.writes(3))
    for code in (6, 7):
        await nic.registers.apply(NicRegisters.QP_POLICY.writes(mtu=code))
        await nic.registers.apply(NicRegisters.QP_SEND_PSN.writes(9))
        await nic.registers.apply(NicRegisters.QP_COMMAND.writes(QpCommand.CONNECT))
    report = await nic.read_qp(0)
    assert (report.state, report.next_psn, report.receives) == (QpState.READY, 0, 0)
    assert await nic.registers.read(NicRegisters.REFUSED_COMMANDS) == len(absent) + 3

    await nic.registers.apply(host.reset_qp(0))  # which has no use for the MTU
    assert (await nic.read_qp(0)).state == QpState.RESET


@cocotb.test
async def each_command_works_from_each_state(dut):
    nic = await rig.start(dut)
    peer = await Peer(nic).connect()
    goals = {
        QpCommand.RESET: QpState.RESET,
        QpCommand.CONNECT: QpState.READY,
        QpCommand.FAIL: QpState.ERROR,
    }
    for commands in product(QpCommand, repeat=2):
        for command in commands:
            await nic.registers.apply(NicRegisters.QP_COMMAND.writes(command))
        assert (await nic.read_qp(peer.qp)).state == goals[commands[-1]]


@cocotb.test
async def failing_a_qp_keeps_what_it_knew_and_resetting_it_does_not(dut):
    nic = await rig.start(dut)
    for cause in (Status.FLUSHED, Status.REMOTE_ACCESS_ERROR, Status.LOCAL_QP_ERROR):
        peer = await Peer(nic).connect(send_psn=40, receive_psn=50)
        nic.post(Verb.SEND, peer.qp)
        await peer.frames(1)
        if cause == Status.REMOTE_ACCESS_ERROR:
            peer.answer(NAK_ACCESS, 40)
        elif cause == Status.LOCAL_QP_ERROR:
            peer.send(rig.SEND_LAST, 50, b"x")
        await rig.settle(nic)
        await nic.registers.apply(NicRegisters.QP_SEND_PSN.writes(7))
        await nic.registers.apply(NicRegisters.QP_RECEIVE_PSN.writes(7))

        await nic.registers.apply(host.fail_qp(peer.qp))
        report = await nic.read_qp(peer.qp)
        assert (report.state, report.cause) == (QpState.ERROR, cause)
        assert (report.unacked_psn, report.next_psn, report.expected_psn) == (40, 41, 50)
        await nic.registers.apply(host.reset_qp(peer.qp))
        assert not any(vars(await nic.read_qp(peer.qp)).values())


@cocotb.test
async def a_command_waits_for_memory_to_answer(dut):
    nic = await rig.start(dut, tiers=[Tier(latency=600)])
    peer = await Peer(nic).connect()
    peer.send(WRITE_ONLY, 0, WRITE)
    await rig.settle(nic, 100)
    assert not nic.write_port.written
    await nic.registers.apply(host.reset_qp(peer.qp))
    assert nic.write_port.written == [(REGION, 4)]


@cocotb.test
async def a_command_that_outlasts_the_bus_goes_on_and_cannot_be_altered(dut):
    nic = await rig.start(dut)
    peer = await Peer(nic).connect()
    nic.completions.channel.stall = 1
    for _ in range(8):
        nic.post(Verb.RECV, peer.qp)
    await nic.posted()
    began = nic.bench.cycle
    await assert_refused(peer.connect(send_psn=77))
    assert 0 < nic.bench.cycle - began - BUSY_TIMEOUT_CYCLES < 100

    began = nic.bench.cycle
    await assert_refused(nic.registers.apply(NicRegisters.QP_SEND_PSN.writes(5)))
    for register in (*rig.SETTINGS, NicRegisters.REGION_KEY, NicRegisters.QP_COMMAND):
        for address in register.addresses:
            await assert_refused(nic.registers.bus.write(address, 0))
    assert await nic.registers.read(NicRegisters.QP_STATUS) == QpState.ERROR | Status.FLUSHED << 8
    assert nic.bench.cycle - began < 400

    nic.completions.channel.stall = 0
    assert statuses(await nic.poll(8)) == [Status.FLUSHED] * 8
    await nic.bench.cycles(100)
    report = await nic.read_qp(peer.qp)
    assert (report.state, report.next_psn) == (QpState.READY, 77)


@cocotb.test
async def each_event_steps_its_own_counters_and_no_others(dut):
    nic = await rig.start(dut, stall=0.2)
    peer = await Peer(nic).connect(timeout=2)
    totals = dict.fromkeys(await nic.counters(), 0)

    def count_offer():
        totals["tx_busy_cycles"] += int(dut.m_axis_tx_tvalid.value)

    async def expect(**steps):
        await rig.settle(nic, 250)
        for name, step in steps.items():
            totals[name] += step
        assert await nic.counters() | {"tx_memory_cycles": 0} == totals

    nic.bench.each_cycle(count_offer)
    nic.post(Verb.SEND, peer.qp, SOURCE, 301)
    await peer.frames(4)
    peer.answer(NAK_SEQUENCE, 1)
    await peer.frames(1)
    peer.answer(ACK, 1)
    await expect(
        requests_posted=1,
        tx_packets=5,
        tx_payload_bytes=301,
        timeouts=1,
        retransmits=3,
        rx_packets=2,
    )
    peer.answer(ACK, 2)
    await expect(rx_packets=1, rx_stray_responses=1)
    peer.answer(ACK, 1)
    await expect(rx_packets=1)
    peer.send(WRITE_ONLY, 0, reth(REGION, 7) + bytes(7))
    await expect(rx_packets=1, rx_payload_bytes=7, acks_sent=1)
    peer.send(WRITE_ONLY, 0, WRITE)
    await expect(rx_packets=1, rx_duplicates=1, acks_sent=1)
    peer.send(WRITE_ONLY, 2, WRITE)
    await expect(rx_packets=1, rx_out_of_sequence=1, sequence_naks_sent=1)
    peer.send(SEND_ONLY, 1, b"no RECV")
    await expect(rx_packets=1, rnr_naks_sent=1)
    nic.post(Verb.RECV, peer.qp, INBOX, 1)
    nic.rx.send(bytes(rig.arp_request(nic.ipv4)))
    await expect(requests_posted=1, arp_replies_sent=1)
    peer.send(SEND_ONLY, 1, b"too long")
    await expect(rx_packets=1, fatal_naks_sent=1)
    peer.send(SEND_ONLY, 1)
    peer.answer(ACK, 1)
    await expect(rx_packets=2, rx_stray_requests=1, rx_stray_responses=1)


@cocotb.test
async def waiting_for_memory_counts_only_while_the_link_could_be_used(dut):
    latency = 300
    nic = await rig.start(dut, tiers=[Tier(latency=latency)])
    peer = await Peer(nic).connect()
    nic.post(Verb.SEND, peer.qp, SOURCE, 1)
    await peer.frames(1)
    waited = await nic.registers.read(NicRegisters.TX_MEMORY_CYCLES)
    assert latency <= waited < latency + 25

    nic.rx.send(rig.pause_frame(0xFFFF))
    await rig.settle(nic, 20)
    nic.post(Verb.SEND, peer.qp, SOURCE, 1)
    await rig.settle(nic, latency + 50)
    assert await nic.registers.read(NicRegisters.TX_MEMORY_CYCLES) == waited

    nic.tx.stall = 1  # so that SEND stays on offer
    nic.rx.send(rig.pause_frame(0))
    await rig.settle(nic, 20)
    nic.post(Verb.SEND, peer.qp, SOURCE, 1)
    await rig.settle(nic, latency + 50)
    assert await nic.registers.read(NicRegisters.TX_MEMORY_CYCLES) == waited


@cocotb.test
async def a_packet_with_nothing_to_read_does_not_wait_for_memory(dut):
    nic = await rig.start(dut)
    peer = await Peer(nic).connect()
    for verb in rig.MESSAGE_VERBS:
        nic.post(verb, peer.qp, SOURCE, 0)
    nic.post(Verb.WRITE, peer.qp, SOURCE, 0, signals=1)  # its flag comes from the request
    await peer.frames(len(rig.MESSAGE_VERBS) + 1)
    await peer.expect_silence()
    assert await nic.registers.read(NicRegisters.TX_MEMORY_CYCLES) == 0


@pytest.mark.block
def test_registers():
    rig.run(__name__, "fpga")
