"""Queues that fill up, counts that wrap, and backlogs: nothing is lost, and nothing starves."""

import cocotb
import pytest

from rtl.nic.records import EPOCH_BITS
from rtl.spec.nic_registers import NicRegisters, QpCommand
from rtl.spec.work import Status, Verb
from sim.host import nic as host
from sim.testbench.memory import Bandwidth, Tier
from tests.nic import rig
from tests.nic.rig import ACK, REGION, RKEY, SOURCE, WRITE_ONLY, Gate, Peer, Traffic, reth, statuses

PORTS = ("completions", "tx", "reads", "writes")


@cocotb.test
@cocotb.parametrize(port=[cocotb.Param(port, port) for port in PORTS], longest=[1, 300])
async def a_port_may_stop_until_every_queue_behind_it_is_full(dut, port, longest):
    memory = Tier(latency=20, reads=Gate(open=True), writes=Gate(open=True))
    nic = await rig.start(dut, tiers=[memory])
    rig.loop_back(nic, microseconds=0.1)
    for qp in range(0, 16, 2):
        await rig.join(nic, qp, qp + 1, mtu=256, timeout=0)

    def stop(stopped):
        nic.completions.channel.stall = int(stopped and port == "completions")
        nic.tx.stall = int(stopped and port == "tx")
        memory.reads.open = not (stopped and port == "reads")
        memory.writes.open = not (stopped and port == "writes")

    began, rng = nic.bench.cycle, nic.bench.random
    nic.bench.each_cycle(lambda: stop(nic.bench.cycle - began in range(700, 3200)))
    traffic = Traffic(nic)
    for _ in range(140):
        qp = rng.randrange(16)
        traffic.add(rng.choice(rig.MESSAGE_VERBS), qp, qp ^ 1, rng.randint(0, longest))
    await traffic.check()
    counters = await nic.counters()
    assert counters["retransmits"] == counters["rx_overflows"] == 0


@cocotb.test
async def completions_of_all_kinds_wait_their_turn(dut):
    """The sending side, the receiving side and the doorbell each have some."""
    nic = await rig.start(dut, stall=0.7)
    await nic.registers.apply(host.fail_qp(1))
    kinds = [(Verb.SEND, 1), (Verb.RECV, 1), (Verb.SEND, nic.config.qps)]
    posted = {kind: [] for kind in kinds}
    nic.completions.channel.stall = 1
    for kind in kinds[:2] * 30 + kinds * 30:
        posted[kind].append(nic.post(*kind))
    await nic.bench.cycles(800)
    nic.completions.channel.stall = 0.7
    completed = {kind: [] for kind in kinds}
    for done in await nic.poll(150):
        completed[done.verb, done.qp].append(done.tag.entry)
    assert completed == posted


@cocotb.test
@cocotb.parametrize(verb=[Verb.SEND, Verb.RECV])
async def the_whole_pool_serves_again_and_again(dut, verb):
    """A QP's counts of requests wrap in the second round."""
    nic = await rig.start(dut)
    peer = Peer(nic, nic.config.qps - 1)
    capacity = nic.config.work_requests
    for _ in range(3):
        await peer.connect()
        tags = [nic.post(verb, peer.qp) for _ in range(capacity)]
        await rig.settle(nic, 20)
        report = await nic.read_qp(peer.qp)
        assert (report.sends, report.receives)[verb == Verb.RECV] == capacity
        assert report.sends + report.receives == capacity
        await nic.registers.apply(host.fail_qp(peer.qp))
        assert [done.tag.entry for done in await nic.poll(capacity)] == tags
    assert (await nic.counters())["requests_posted"] == 3 * capacity


@cocotb.test
async def a_backlog_of_acks_loses_none_and_starves_no_other_qp(dut):
    """Only the timer scan finds a request that cannot be sent."""
    nic = await rig.start(dut)
    busy, failing = await Peer(nic, 0).connect(), await Peer(nic, 1).connect()
    tags = [nic.post(Verb.SEND, busy.qp) for _ in range(240)]
    await busy.frames(len(tags))
    nic.completions.channel.stall = 1
    for psn in range(3, len(tags), 4):
        busy.answer(ACK, psn)
    await rig.settle(nic, 20)
    unsendable = nic.post(Verb.RECV_WRITE_IMM, failing.qp)
    await rig.settle(nic, 50)

    nic.completions.channel.stall = 0
    await nic.registers.apply(host.reset_qp(2))
    assert len(nic.completions.received) < 40
    completed = [done.tag.entry for done in await nic.poll(len(tags) + 1)]
    assert completed[-1] != unsendable
    assert [tag for tag in completed if tag != unsendable] == tags


@cocotb.test
async def a_backlog_of_packets_loses_none_and_starves_no_other_qp(dut):
    """Only the scan finds a RECV on a QP that is not READY."""
    slow = Tier(latency=5, writes=Bandwidth(0.4))
    nic = await rig.start(dut, tiers=[slow], port={"pause_round_trip_ns": None})
    busy = await Peer(nic, 0).connect()
    count = 220
    for psn in range(count):
        busy.send(WRITE_ONLY, psn, reth(REGION + psn, 1) + b"x", ackreq=0)
    await nic.bench.cycles(800)
    await nic.registers.apply(host.reset_qp(2))
    assert len(nic.write_port.written) < 100
    nic.post(Verb.RECV, 2)
    assert statuses(await nic.poll()) == [Status.LOCAL_QP_ERROR]
    assert len(nic.write_port.written) < count
    await nic.bench.until(lambda: len(nic.write_port.written) == count)
    assert nic.write_port.written == [(REGION + psn, 1) for psn in range(count)]


@cocotb.test
@cocotb.parametrize(length=[0, 1])
async def short_writes_wait_behind_as_many_bursts_as_memory_may_owe(dut, length):
    nic = await rig.start(dut, tiers=[Tier(latency=1200)])
    peer = await Peer(nic).connect(mtu=None)
    lengths = [nic.config.mtu] * 4 + [length] * 20
    packets = [nic.bench.random.randbytes(length) for length in lengths]
    address = REGION
    for psn, data in enumerate(packets):
        peer.send(WRITE_ONLY, psn, reth(address, len(data)) + data, ackreq=psn == len(packets) - 1)
        address += len(data)
    assert await peer.reply() == (ACK, len(packets) - 1)
    assert nic.memory.read(REGION, sum(lengths)) == b"".join(packets)


@cocotb.test
async def packets_of_one_beat_queue_behind_a_request_that_waits(dut):
    """Wherever the responder comes to a stop, more follow than the parser can look ahead."""
    writes = Gate()
    nic = await rig.start(dut, tiers=[Tier(latency=5, writes=writes)])
    peer = await Peer(nic).connect()
    peer.send(WRITE_ONLY, 0, reth(REGION, 1) + b"x")
    duplicate, junk = (bytes(peer.packet(rig.SEND_ONLY, 0, pkey=key)) for key in (0xFFFF, 0))
    for frame in [duplicate] * 55 + [duplicate, *[junk] * 35] * 20:
        nic.rx.send(frame)
    await rig.settle(nic, 2500)
    assert await nic.registers.read(NicRegisters.RX_DUPLICATES) in range(56, 75)
    writes.open = True
    await nic.bench.cycles(3000)
    counters = await nic.counters()
    assert (counters["rx_duplicates"], counters["rx_unsupported"]) == (75, 700)


@cocotb.test
async def commands_disturb_no_other_qp(dut):
    """A CONNECT shares a table's write port with every packet that leaves."""
    nic = await rig.start(dut)
    rig.loop_back(nic, microseconds=0.1)
    await rig.join(nic, 0, 1, timeout=0)
    rng, traffic = nic.bench.random, Traffic(nic)
    for _ in range(600):
        qp = rng.randrange(2)
        traffic.add(Verb.WRITE, qp, qp ^ 1, 0)
    await Peer(nic, 2).connect()
    checking = cocotb.start_soon(traffic.check())
    while not checking.done():
        await nic.bench.cycles(rng.randint(1, 8))
        psn = rng.getrandbits(24)
        await nic.registers.apply(NicRegisters.QP_SEND_PSN.writes(psn))
        await nic.registers.apply(NicRegisters.QP_COMMAND.writes(QpCommand.CONNECT))
        assert await nic.registers.read(NicRegisters.QP_NEXT_PSN) == psn
    await checking


@cocotb.test
@cocotb.parametrize(posts_each_time=[False, True])
async def a_flushed_request_is_never_sent_on_a_later_connection(dut, posts_each_time):
    """If each of a command's two steps took an epoch, these would bring the first one round."""
    nic = await rig.start(dut)
    peer = await Peer(nic).connect()
    nic.tx.stall = 1
    nic.post(Verb.SEND, peer.qp, SOURCE, 8 * 256)
    await rig.settle(nic)
    for _ in range(1 << EPOCH_BITS - 1):
        if posts_each_time:
            nic.post(Verb.SEND, peer.qp, SOURCE, 1)
            await rig.settle(nic, 20)
        await nic.registers.apply(NicRegisters.QP_COMMAND.writes(QpCommand.CONNECT))
    assert set(statuses(nic.completions.received)) == {Status.FLUSHED}

    nic.tx.stall = 0
    assert await peer.psns(2) == [0, 1]  # their headers had been built
    await peer.expect_silence(1000)
    nic.memory.write(SOURCE, b"new")
    nic.post(Verb.SEND, peer.qp, SOURCE, 3)
    assert await peer.frames(1) == [peer.expected(rig.SEND_ONLY, 0, b"new")]


@cocotb.test
async def every_qp_may_be_busy_at_once_and_they_take_turns(dut):
    nic = await rig.start(dut)
    qps = range(nic.config.qps)
    for qp in qps:
        await Peer(nic, qp).connect()
    peer = Peer(nic)
    for qp in qps:
        nic.post(Verb.WRITE, qp, SOURCE, 5 * 256, remote_address=REGION, rkey=RKEY)
    order = [rig.qp_of(frame) for frame in await peer.frames(5 * len(qps))]
    assert sorted(order) == sorted([*qps] * 5)
    assert sorted(order[2 * len(qps) :][: len(qps)]) == [*qps]


@pytest.mark.block
def test_stalls():
    rig.run(__name__, "fpga", "^(?!.*of_one_beat)")


@pytest.mark.block
def test_stalls_at_full_width():
    rig.run(
        __name__,
        "mtia300",
        "a_port_may_stop.*(completions|writes).*longest=1$|short_writes|of_one_beat",
    )
