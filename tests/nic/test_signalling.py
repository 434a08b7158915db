"""The WRITE that signals: its data, then its flag, and one completion for the two."""

import cocotb
import pytest
from scapy.contrib.roce import BTH
from scapy.layers.l2 import Ether

from rtl.nic.records import WINDOW
from rtl.spec.work import Status, Verb
from sim.testbench.memory import Tier
from tests.nic import rig
from tests.nic.rig import (
    ACK,
    INBOX,
    NAK_ACCESS,
    NAK_SEQUENCE,
    PSN_MASK,
    REGION,
    RKEY,
    RNR_NAK,
    SOURCE,
    WRITE_FIRST,
    WRITE_LAST,
    WRITE_MIDDLE,
    WRITE_ONLY,
    Peer,
    Traffic,
    reth,
    statuses,
)

MTU = 256
FLAG, FLAG_RKEY = 0xF123_4567_89AB_CDE0, 0x8765_4302
VALUE, VALUE_IN_MEMORY = 0x0102_0304, b"\4\3\2\1"


def signal(nic, qp, length, *, verb=Verb.WRITE, source=SOURCE, **fields):
    target = {"remote_address": REGION, "rkey": RKEY}
    flag = {"flag_address": FLAG, "flag_rkey": FLAG_RKEY, "immediate": VALUE}
    return nic.post(verb, qp, source, length, signals=1, **target | flag | fields)


async def start(dut, lengths, **settings):
    """A NIC that has been given WRITEs of these lengths, which all signal."""
    nic = await rig.start(dut)
    peer = await Peer(nic).connect(**settings)
    nic.memory.write(SOURCE, nic.bench.random.randbytes(10_000))
    for length in lengths:
        signal(nic, peer.qp, length)
    return nic, peer


async def start_looped_back(dut, qps=1, **settings):
    """Each of the first `qps` QPs is its own peer, and flags have a region of their own."""
    nic = await rig.start(dut, **settings)
    rig.loop_back(nic, microseconds=1)
    await nic.register_region(FLAG_RKEY, FLAG, 4)
    for qp in range(qps):
        await rig.join(nic, qp, qp)
    return nic


def packets_of(data):
    """The opcode and the body of each packet of a WRITE that signals."""
    packets = [[WRITE_MIDDLE, data[at : at + MTU]] for at in range(0, len(data), MTU)]
    if packets:
        packets[-1][0] = WRITE_LAST
        packets[0][0] = WRITE_FIRST if len(packets) > 1 else WRITE_ONLY
        packets[0][1] = reth(REGION, len(data)) + packets[0][1]
    return [*packets, [WRITE_ONLY, reth(FLAG, 4, FLAG_RKEY) + VALUE_IN_MEMORY]]


def is_flag(frame):
    return rig.opcode_of(frame) == WRITE_ONLY and frame[54:70] == reth(FLAG, 4, FLAG_RKEY)


@cocotb.test
async def the_flag_is_a_plain_write_that_follows_the_data(dut):
    lengths = [1, 0, 4, MTU - 1, MTU, 0, 0, MTU + 1, 2 * MTU, 3 * MTU + 2]
    psn = PSN_MASK - 5
    nic, peer = await start(dut, lengths, send_psn=psn)
    for tag, length in enumerate(lengths):
        *data, flag = packets_of(nic.memory.read(SOURCE, length))
        for packet in (*data, flag):
            opcode, body = packet
            expected = peer.expected(opcode, psn, body, ackreq=packet is flag)
            assert await peer.frames(1) == [expected]
            psn += 1
        peer.answer(ACK, psn - 2)
        await rig.settle(nic, 100)
        assert len(nic.completions.received) == tag, "it completed before its flag had an ACK"
        peer.answer(ACK, psn - 1)
        [done] = await nic.poll()
        assert (done.tag.entry, done.status, done.verb, done.length) == (tag, 0, Verb.WRITE, length)
    await peer.expect_silence()
    assert len(nic.completions.received) == len(lengths)
    assert (await nic.counters())["tx_payload_bytes"] == sum(lengths) + 4 * len(lengths)


@cocotb.test
async def the_flag_asks_for_the_ack_in_place_of_the_last_data(dut):
    _, peer = await start(dut, [35 * MTU, 16 * MTU, 15 * MTU])
    asking = [Ether(frame)[BTH].ackreq for frame in await peer.frames(69)]
    assert [psn for psn, asks in enumerate(asking) if asks] == [15, 31, 35, 52, 68]


@cocotb.test
@cocotb.parametrize(nak=[NAK_SEQUENCE, RNR_NAK | 1])
async def it_goes_back_to_any_packet(dut, nak):
    first = PSN_MASK - 2
    nic, peer = await start(dut, [2 * MTU + 1, 0, 7], send_psn=first, retries=1)
    originals = await peer.frames(7)
    for number, completed in enumerate([0, 0, 0, 0, 1, 2, 2]):
        peer.answer(nak, first + number)
        assert await peer.frames(7 - number) == originals[number:]
        assert len(nic.completions.received) == completed
    peer.answer(ACK, first + 6)
    assert statuses(await nic.poll(3)) == [Status.SUCCESS] * 3
    await peer.expect_silence()


@cocotb.test
async def the_timer_runs_until_the_flag_has_its_ack(dut):
    nic, peer = await start(dut, [MTU + 1, 1], timeout=1, retries=1)
    originals = await peer.frames(5)
    peer.answer(ACK, 3)
    assert await peer.frames(1) == originals[4:]
    assert statuses(await nic.poll(2)) == [Status.SUCCESS, Status.RETRY_EXCEEDED]


@cocotb.test
@cocotb.parametrize(bad_packet=[0, 1, 2], resending=[False, True])
async def no_flag_follows_data_that_could_not_be_read(dut, bad_packet, resending):
    nic, peer = await start(dut, [1])
    broken = range(INBOX + bad_packet * MTU, INBOX + bad_packet * MTU + 1)
    if not resending:
        nic.memory.broken.append(broken)
    signal(nic, peer.qp, 3 * MTU, source=INBOX)
    signal(nic, peer.qp, 0)
    if resending:
        await peer.frames(7)
        nic.memory.broken.append(broken)
        peer.answer(NAK_SEQUENCE, 0)
    assert await peer.psns(2 + bad_packet) == list(range(2 + bad_packet))
    await peer.expect_silence(1000)
    peer.answer(ACK, 1)
    assert statuses(await nic.poll(3)) == [Status.SUCCESS, Status.MEMORY_ERROR, Status.FLUSHED]
    await peer.expect_silence()


@cocotb.test
async def a_request_that_cannot_be_sent_raises_no_flag(dut):
    nic, peer = await start(dut, [])
    cases = [(verb, 8, Status.BAD_WQE) for verb in range(8) if verb != Verb.WRITE]
    cases += [(Verb.SEND, 0, Status.BAD_WQE)]
    cases += [(Verb.WRITE, length, Status.LOCAL_LENGTH_ERROR) for length in (2**31 + 1, 2**32 - 1)]
    for verb, length, status in cases:
        await peer.connect()
        signal(nic, peer.qp, length, verb=verb)
        signal(nic, peer.qp, 0)
        assert statuses(await nic.poll(2)) == [status, Status.FLUSHED]
        assert (await nic.read_qp(peer.qp)).cause == status
    await peer.expect_silence()


@cocotb.test
@cocotb.parametrize(refused=[2, 3, 4])
async def a_fatal_nak_of_the_data_or_the_flag_fails_the_request(dut, refused):
    nic, peer = await start(dut, [1, MTU + 1, 0])
    await peer.frames(6)
    peer.answer(NAK_ACCESS, refused)
    expected = [Status.SUCCESS, Status.REMOTE_ACCESS_ERROR, Status.FLUSHED]
    assert statuses(await nic.poll(3)) == expected


@cocotb.test
async def no_flag_lands_after_data_that_was_refused(dut):
    nic = await start_looped_back(dut)
    await rig.join(nic, 0, 1)
    signal(nic, 0, 100, rkey=RKEY ^ 0x100)
    assert statuses(await nic.poll()) == [Status.REMOTE_ACCESS_ERROR]
    await rig.settle(nic)
    assert any(map(is_flag, nic.tx.frames))
    assert nic.write_port.written == []


@cocotb.test
async def a_command_at_any_moment_flushes_each_request_once(dut):
    nic, peer = await start(dut, [])
    flags_sent = set()
    for delay in range(0, 200, 3):
        await peer.connect()
        before = len(nic.tx.frames)
        tags = [signal(nic, peer.qp, length) for length in (MTU + 1, 0, 1)]
        await nic.posted()
        await nic.bench.cycles(delay + 1)
        await peer.connect(send_psn=100)
        done = await nic.poll(3)
        assert [(c.tag.entry, c.status) for c in done] == [(tag, Status.FLUSHED) for tag in tags]
        await rig.settle(nic, 150)
        sent = nic.tx.frames[before:]
        assert [rig.psn_of(frame) for frame in sent] == list(range(len(sent)))
        flags_sent.add(sum(map(is_flag, sent)))
    assert {0, 3} <= flags_sent


@cocotb.test
async def the_longest_message_may_signal(dut):
    """Its flag is packet 2^23, which takes one bit more than any other packet's number."""
    nic, peer = await start(dut, [2**31])
    first, second = await peer.frames(2)
    body = reth(REGION, 2**31) + nic.memory.read(SOURCE, MTU)
    assert first == peer.expected(WRITE_FIRST, 0, body, ackreq=False)
    assert rig.opcode_of(second) == WRITE_MIDDLE
    peer.answer(ACK, 1)
    await rig.settle(nic, 100)
    assert not nic.completions.received


@cocotb.test
async def a_flag_beyond_the_window_waits_for_an_ack(dut):
    _, peer = await start(dut, [WINDOW * MTU])
    assert not any(map(is_flag, await peer.frames(WINDOW, timeout=50 * WINDOW)))
    await peer.expect_silence()
    peer.answer(ACK, 15)
    assert is_flag(*await peer.frames(1))


@cocotb.test
async def losing_any_one_frame_changes_nothing(dut):
    nic = await rig.start(dut)
    cable = rig.loop_back(nic)

    async def exchange(lost):
        await rig.join(nic, 0, 1, psn=PSN_MASK - 2, mtu=MTU, timeout=1)
        before = len(nic.tx.frames)
        cable.impair = lambda frame: [] if len(nic.tx.frames) - 1 - before == lost else [frame]
        traffic = Traffic(nic)
        for length, signals in ((2 * MTU + 3, True), (0, True), (9, False), (30, True)):
            traffic.add(Verb.WRITE, 0, 1, length, signals=signals)
        await traffic.check()
        await rig.settle(nic)
        return len(nic.tx.frames) - before

    frames = await exchange(None)
    assert frames > 8  # the requests, and their ACKs
    for lost in range(frames):
        await exchange(lost)
    assert len(nic.completions.received) == 4 * (frames + 1)
    counters = await nic.counters()
    assert counters["timeouts"] > 0
    assert counters["sequence_naks_sent"] > 0


@cocotb.test
@cocotb.parametrize(stall=[0, 0.2])
async def flags_among_other_verbs_survive_random_loss(dut, stall):
    nic = await rig.start(dut, stall=stall)
    rng = nic.bench.random

    def impair(frame):
        is_pfc = rig.opcode_of(frame) is None  # which crosses no switch
        return [frame] * (1 if is_pfc else rng.choices([0, 1, 2], [6, 92, 2])[0])

    rig.loop_back(nic, impair=impair)
    for qp in (0, 2):
        await rig.join(nic, qp, qp + 1, psn=PSN_MASK - 20, mtu=MTU, timeout=1)
    traffic = Traffic(nic)
    for _ in range(100):
        qp, signals = rng.randrange(4), rng.random() < 0.7
        verb = Verb.WRITE if signals else rng.choice(rig.MESSAGE_VERBS)
        traffic.add(verb, qp, qp ^ 1, rng.choice([0, 60, MTU, 700, 16 * MTU]), signals=signals)
    await traffic.check(timeout=400_000)
    counters = await nic.counters()
    assert counters["tx_payload_bytes"] == counters["rx_payload_bytes"]
    assert counters["sequence_naks_sent"] > 10


@cocotb.test
async def a_flag_in_fast_memory_is_not_seen_before_its_data_in_slow_memory(dut):
    tiers = [Tier(range(FLAG - 0x1000, FLAG + 0x1000), latency=2), Tier(latency=400)]
    nic = await start_looped_back(dut, tiers=tiers)
    data = nic.bench.random.randbytes(5000)
    nic.memory.write(SOURCE, data)
    signal(nic, 0, len(data))
    await nic.bench.until(lambda: nic.memory.read(FLAG, 4) == VALUE_IN_MEMORY)
    assert nic.memory.read(REGION, len(data)) == data
    assert not nic.completions.received
    assert statuses(await nic.poll()) == [Status.SUCCESS]


@cocotb.test
async def no_other_qp_comes_between_data_and_flag(dut):
    nic = await start_looped_back(dut, qps=4)
    for qp in range(4):
        signal(nic, qp, (qp + 1) * nic.config.mtu)
    assert statuses(await nic.poll(4)) == [Status.SUCCESS] * 4
    requests = [frame for frame in nic.tx.frames if rig.opcode_of(frame) in range(12)]
    order = "".join(
        ("ABCD" if is_flag(frame) else "abcd")[Ether(frame)[BTH].dqpn - nic.qpn_base]
        for frame in requests
    )
    assert all(pair in order for pair in ("aA", "bB", "cC", "dD")), order
    assert order.index("d") < order.index("C"), "the QPs did not take turns"


@cocotb.test
@cocotb.parametrize((("length", "cycles"), [(0, 75), (64, 94), (4096, 321)]))
async def timing_from_the_doorbell_to_the_flag(dut, length, cycles):
    """Beyond the latency of the link, and of memory at each end that uses it."""
    nic = await start_looped_back(dut)
    await rig.settle(nic, 20)
    posted = nic.bench.cycle
    signal(nic, 0, length)
    await nic.poll()
    assert nic.write_port.written[-1] == (FLAG, 4)
    link, memory = rig.cycles(nic.bench, 1), rig.cycles(nic.bench, 0.15)
    added = nic.memory.last_write - posted - link - memory * (2 if length else 1)
    dut._log.info(f"{length} bytes: the NICs add {added} cycles to the flag")
    assert added == cycles


@cocotb.test
async def timing_of_a_run_of_small_writes(dut):
    """The NIC is its own peer, so it builds three headers for each: data, flag and ACK."""
    nic = await start_looped_back(dut)
    for _ in range(800):
        signal(nic, 0, 64)
    assert set(statuses(await nic.poll(800))) == {Status.SUCCESS}
    completed = nic.completions.cycles
    cycles = completed[550] - completed[250]
    dut._log.info(f"64 bytes: a WRITE that signals every {cycles / 300:.1f} cycles")
    assert cycles == 6248  # 3 * 7 for each, less a few ACKs that later ones replace


@pytest.mark.block
def test_signalling():
    rig.run(__name__, "fpga", "^(?!.*(timing|beyond_the_window))")


@pytest.mark.block
def test_signalling_at_full_width():
    tests = "plain_write|timing|beyond_the_window|other_qp|fast_memory"
    rig.run(__name__, "mtia300", tests)
