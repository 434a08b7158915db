"""The requester, against ACKs and NAKs that scapy builds."""

import cocotb
import pytest
from scapy.contrib.roce import BTH
from scapy.layers.l2 import Ether

from rtl.nic.records import WINDOW
from rtl.spec.nic_registers import NicRegisters, QpState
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
    RNR_NAK,
    SOURCE,
    Peer,
    statuses,
)

# The statuses of Linux's rxe_comp.c, in which every reserved code is an operational error.
FATAL_NAKS = {NAK_INVALID: 9, NAK_ACCESS: 10, NAK_OPERATIONAL: 11, 0x64: 11, 0x71: 11, 0x7F: 11}


async def start(dut, lengths, **settings):
    """A NIC that has been given SENDs of these lengths."""
    nic = await rig.start(dut)
    peer = await Peer(nic).connect(**settings)
    nic.memory.write(SOURCE, nic.bench.random.randbytes(10_000))
    for length in lengths:
        nic.post(Verb.SEND, peer.qp, SOURCE, length)
    return nic, peer


@cocotb.test
async def it_asks_for_an_ack_at_every_16th_packet_and_the_last(dut):
    _, peer = await start(dut, [35 * 256, 1, 16 * 256])
    asking = [Ether(frame)[BTH].ackreq for frame in await peer.frames(52)]
    assert [psn for psn, asks in enumerate(asking) if asks] == [15, 31, 34, 35, 51]


@cocotb.test
async def an_ack_may_cover_many_messages_or_part_of_one_with_any_credit_code(dut):
    nic, peer = await start(dut, [600] * 33, send_psn=0xFF_FFF0)
    await peer.frames(99)
    for code in range(32):
        peer.answer(code, 0xFF_FFF0 + code)
        await rig.settle(nic, 60)
        assert len(nic.completions.received) == (code + 1) // 3
    peer.answer(ACK, 0xFF_FFF0 + 98)
    done = await nic.poll(33)
    assert [(c.tag.entry, c.status, c.length) for c in done] == [(n, 0, 600) for n in range(33)]


@cocotb.test
async def responses_from_strangers_or_outside_the_window_are_ignored(dut):
    nic, peer = await start(dut, [1, 1], send_psn=10)
    await peer.frames(2)
    for syndrome in (ACK, NAK_SEQUENCE, NAK_ACCESS, 0x64, RNR_NAK | 1):
        peer.answer(syndrome, 10, ip={"src": "192.0.2.3"})
        for psn in (8, 13, 10 + 2**23):
            peer.answer(syndrome, psn)
    peer.answer(ACK, 12)
    await peer.expect_silence()
    assert not nic.completions.received
    assert (await nic.counters())["rx_stray_responses"] == 21
    peer.answer(ACK, 11)
    assert statuses(await nic.poll(2)) == [Status.SUCCESS] * 2


@cocotb.test
async def a_sequence_nak_resumes_within_a_message_once(dut):
    nic, peer = await start(dut, [10, 1000, 10])
    originals = await peer.frames(6)
    peer.answer(NAK_SEQUENCE, 3)
    peer.answer(NAK_SEQUENCE, 3)
    assert await peer.frames(3) == originals[3:]
    await peer.expect_silence()
    assert statuses(nic.completions.received) == [Status.SUCCESS]
    assert (await nic.counters())["retransmits"] == 3


@cocotb.test
async def the_default_ack_timeout_is_33_us_at_any_clock(dut):
    nic, peer = await start(dut, [1], timeout=3)
    assert await peer.psns(2, timeout=100_000) == [0, 0]
    assert (
        32.768
        <= rig.microseconds(nic.bench, nic.tx.cycles[1] - nic.tx.cycles[0])
        < 32.768 + rig.lateness_us(nic)
    )


@cocotb.test
@cocotb.parametrize(retries=[0, 2, 7])
async def a_dead_link_ends_in_an_error_after_the_retries(dut, retries):
    nic, peer = await start(dut, [1, 1], timeout=1, retries=retries)
    nic.post(Verb.RECV, peer.qp, INBOX, 1)
    assert statuses(await nic.poll(3)) == [Status.RETRY_EXCEEDED, Status.FLUSHED, Status.FLUSHED]
    assert await peer.psns(2 * (retries + 1)) == [0, 1] * (retries + 1)
    await peer.expect_silence(1000)
    report = await nic.read_qp(peer.qp)
    assert (report.state, report.cause) == (QpState.ERROR, Status.RETRY_EXCEEDED)

    await peer.connect(send_psn=900)
    nic.post(Verb.SEND, peer.qp, SOURCE, 1)
    assert await peer.psns(1) == [900]
    peer.answer(ACK, 900)
    assert statuses(await nic.poll()) == [Status.SUCCESS]


@cocotb.test
async def retries_have_no_limit_while_the_host_says_so(dut):
    nic, peer = await start(dut, [1], timeout=1, retries=1)
    await nic.registers.apply(NicRegisters.RETRY_FOREVER.writes(1))
    assert await peer.psns(12) == [0] * 12
    await nic.registers.apply(NicRegisters.RETRY_FOREVER.writes(0))
    assert statuses(await nic.poll()) == [Status.RETRY_EXCEEDED]


@cocotb.test
async def progress_reloads_the_retry_count(dut):
    nic, peer = await start(dut, [4 * 256], retries=1)
    await peer.frames(4)
    for psn in range(4):
        peer.answer(NAK_SEQUENCE, psn)
        assert await peer.psns(4 - psn) == list(range(psn, 4))
    peer.answer(NAK_SEQUENCE, 3)
    assert statuses(await nic.poll()) == [Status.RETRY_EXCEEDED]


@cocotb.test
async def sequence_naks_use_up_exactly_the_retries(dut):
    nic, peer = await start(dut, [])
    for retries in range(8):
        await peer.connect(retries=retries)
        nic.post(Verb.SEND, peer.qp)
        for _ in range(retries + 1):
            await peer.frames(1, timeout=200)
            peer.answer(NAK_SEQUENCE, 0)
        assert statuses(await nic.poll(timeout=200)) == [Status.RETRY_EXCEEDED]
    await peer.expect_silence()
    assert (await nic.counters())["timeouts"] == 0


@cocotb.test
async def a_nak_for_a_packet_that_was_never_sent_is_ignored(dut):
    reads = rig.Gate()
    nic = await rig.start(dut, tiers=[Tier(latency=10, reads=reads)])
    peer = await Peer(nic).connect(retries=0, rnr_retries=0)
    nic.post(Verb.SEND, peer.qp)
    nic.post(Verb.SEND, peer.qp, SOURCE, 1)
    await peer.frames(1)
    for syndrome in (NAK_SEQUENCE, NAK_ACCESS, RNR_NAK | 1):
        peer.answer(syndrome, 1)
    await peer.expect_silence()
    reads.open = True
    assert await peer.psns(1) == [1]
    peer.answer(ACK, 1)
    assert statuses(await nic.poll(2)) == [Status.SUCCESS] * 2


@cocotb.test
async def a_late_ack_overtakes_a_retransmission(dut):
    """The requests that it was about to send again are freed under it."""
    nic, peer = await start(dut, [256] * 200)
    await peer.frames(200)
    peer.answer(NAK_SEQUENCE, 0)
    await peer.frames(2)
    peer.answer(ACK, 198)
    await nic.poll(199)
    await nic.bench.until(lambda: rig.psn_of(nic.tx.frames[-1]) == 199, timeout=2000)
    assert len(nic.tx.frames) < 300
    peer.answer(ACK, 199)
    assert statuses(await nic.poll()) == [Status.SUCCESS]


@cocotb.test
@cocotb.parametrize((("code", "wait_us"), [(1, 10), (2, 20)]))
async def an_rnr_nak_is_waited_out_though_a_sequence_nak_follows(dut, code, wait_us):
    nic, peer = await start(dut, [1, 1], timeout=1, retries=0)
    await peer.frames(2)
    refused = nic.bench.cycle
    peer.answer(RNR_NAK | code, 1)
    peer.answer(NAK_SEQUENCE, 1)
    assert await peer.psns(1) == [1]
    assert (
        wait_us
        <= rig.microseconds(nic.bench, nic.tx.cycles[-1] - refused)
        < wait_us * 1.01 + rig.lateness_us(nic)
    )
    peer.answer(ACK, 1)
    assert statuses(await nic.poll(2)) == [Status.SUCCESS] * 2


@cocotb.test
@cocotb.parametrize(limit=[0, 3, 6, 7])
async def rnr_retries_are_limited_unless_seven(dut, limit):
    nic, peer = await start(dut, [1], rnr_retries=limit)
    for _ in range(10 if limit == 7 else limit + 1):
        await peer.frames(1)
        peer.answer(RNR_NAK | 1, 0)
    if limit == 7:
        await peer.frames(1)
        peer.answer(ACK, 0)
    assert statuses(await nic.poll()) == [0 if limit == 7 else Status.RNR_RETRY_EXCEEDED]


@cocotb.test
async def losses_during_a_long_rnr_stall_do_not_add_up(dut):
    nic, peer = await start(dut, [1], timeout=1, retries=1)
    for _ in range(3):
        await peer.frames(2)  # the first one's answer is lost
        peer.answer(RNR_NAK | 1, 0)
    await peer.frames(1)
    peer.answer(ACK, 0)
    assert statuses(await nic.poll()) == [Status.SUCCESS]


@cocotb.test
@cocotb.parametrize((("syndrome", "status"), list(FATAL_NAKS.items())))
async def a_fatal_nak_fails_its_request_and_flushes_the_later_ones(dut, syndrome, status):
    nic, peer = await start(dut, [1, 600, 1])
    await peer.frames(5)
    peer.answer(syndrome, 2)
    assert statuses(await nic.poll(3)) == [Status.SUCCESS, status, Status.FLUSHED]
    report = await nic.read_qp(peer.qp)
    assert (report.state, report.cause) == (QpState.ERROR, status)


@cocotb.test
@cocotb.parametrize(status=[Status.MEMORY_ERROR, Status.LOCAL_LENGTH_ERROR, Status.BAD_WQE])
async def a_request_that_cannot_be_sent_fails_in_its_turn(dut, status):
    nic, peer = await start(dut, [1])
    nic.memory.broken.append(range(INBOX + 600, INBOX + 601))
    length = 2**31 + 1 if status == Status.LOCAL_LENGTH_ERROR else 1000
    nic.post(7 if status == Status.BAD_WQE else Verb.SEND, peer.qp, INBOX, length)
    nic.post(Verb.SEND, peer.qp, SOURCE, 1)
    readable = 3 if status == Status.MEMORY_ERROR else 1
    assert await peer.psns(readable) == list(range(readable))
    await peer.expect_silence(1000)
    assert not nic.completions.received
    peer.answer(ACK, 0)
    received = await nic.completions.expect(3)
    assert statuses(received) == [Status.SUCCESS, status, Status.FLUSHED]


@cocotb.test
@cocotb.parametrize(timeout=[0, 1])
@cocotb.parametrize((("verb", "length"), [(7, 1), (Verb.SEND, 2**31 + 1), (Verb.SEND, 1)]))
async def a_request_that_runs_out_of_retries_is_not_blamed_for_a_later_one(
    dut, timeout, verb, length
):
    nic, peer = await start(dut, [1], timeout=timeout, retries=0)
    nic.memory.broken.append(range(INBOX, INBOX + 1))
    nic.post(verb, peer.qp, INBOX, length)
    await peer.frames(1)
    if not timeout:
        await peer.expect_silence(50)
        peer.answer(NAK_SEQUENCE, 0)
    assert statuses(await nic.poll(2)) == [Status.RETRY_EXCEEDED, Status.FLUSHED]


@cocotb.test
@cocotb.parametrize(timeout=[0, 1])
async def memory_that_fails_a_resend_is_the_cause_when_the_retries_run_out(dut, timeout):
    nic, peer = await start(dut, [1], timeout=timeout, retries=1)
    nic.post(Verb.SEND, peer.qp, INBOX, 1)
    await peer.frames(2)
    nic.memory.broken.append(range(INBOX, INBOX + 1))
    for _ in range(0 if timeout else 2):
        peer.answer(NAK_SEQUENCE, 0)
        await rig.settle(nic)
    assert statuses(await nic.poll(2)) == [Status.MEMORY_ERROR, Status.FLUSHED]
    assert [rig.psn_of(frame) for frame in nic.tx.frames] == [0, 1, 0]


@cocotb.test
async def each_kind_of_bad_request_is_refused_with_its_own_cause(dut):
    nic = await rig.start(dut, tiers=[Tier(range(SOURCE, SOURCE + 0x2000), latency=10)])
    peer = Peer(nic)
    nic.memory.broken.append(range(SOURCE + 0xFFF, SOURCE + 0x1000))
    cases = [(verb, SOURCE, 8, Status.BAD_WQE) for verb in (5, 6, 7)]
    cases += [(Verb.SEND, SOURCE, 2**31 + 2**bit, Status.LOCAL_LENGTH_ERROR) for bit in range(31)]
    cases += [
        (Verb.SEND, SOURCE + 0xFFF, 200, Status.MEMORY_ERROR),  # only its first burst fails
        (Verb.SEND, SOURCE + 0x1F80, 129, Status.MEMORY_ERROR),  # its last byte is in no memory
    ]
    for verb, source, length, status in cases:
        await peer.connect()
        nic.post(verb, peer.qp, source, length)
        assert [(c.status, c.length) for c in await nic.poll()] == [(status, length)]
    await peer.connect()
    nic.post(Verb.SEND, peer.qp, SOURCE, 3)
    assert await peer.frames(1) == [peer.expected(rig.SEND_ONLY, 0, nic.memory.read(SOURCE, 3))]


@cocotb.test
async def the_longest_message_stops_at_the_window_until_an_ack(dut):
    _, peer = await start(dut, [2**31])
    await peer.frames(WINDOW, timeout=50 * WINDOW)
    await peer.expect_silence()
    peer.answer(ACK, 15)
    assert await peer.psns(16) == list(range(WINDOW, WINDOW + 16))
    await peer.expect_silence()


@pytest.mark.block
def test_requester():
    rig.run(__name__, "fpga", "^(?!.*longest_message)")


@pytest.mark.block
def test_requester_at_full_width_and_clock():
    rig.run(__name__, "mtia300", "default_ack_timeout|longest_message")
