"""When the ACK timer and the wait after an RNR NAK start, stop and expire."""

import cocotb
import pytest
from amaranth import Module, Signal

from rtl.nic.records import TIME_BITS
from rtl.nic.timers import load_ack_timeout, load_rnr_wait
from rtl.spec.work import Status, Verb
from sim.testbench.memory import Tier
from tests.nic import rig
from tests.nic.rig import ACK, NAK_SEQUENCE, RNR_NAK, SOURCE, Gate, Peer, statuses
from tests.streams import simulate

# By code, from `enum ib_rnr_timeout` in Linux's ib_verbs.h.
RNR_WAITS_US = [
    *(655_360, 10, 20, 30, 40, 60, 80, 120, 160, 240, 320, 480, 640, 960, 1280, 1920, 2560),
    *(3840, 5120, 7680, 10_240, 15_360, 20_480, 30_720, 40_960, 61_440, 81_920, 122_880),
    *(163_840, 245_760, 327_680, 491_520),
]
NEVER = float("inf")
ACK_TIMEOUTS_US = [NEVER, *(4.096 * 2**code for code in range(1, 32))]


@cocotb.test
@cocotb.parametrize(rnr=[False, True])
@cocotb.parametrize((("codes", "watch_us"), [(range(1, 17), 140), ([*range(17, 32), 0], 40)]))
async def each_code_waits_its_time_and_no_less(dut, rnr, codes, watch_us):
    """Each QP has a code of its own. Those that outlast the test must not expire in it."""
    nic = await rig.start(dut)
    peers = [Peer(nic, qp) for qp in range(len(codes))]
    for peer, code in zip(peers, codes, strict=True):
        await peer.connect(timeout=0 if rnr else code)
    started = []
    for peer, code in zip(peers, codes, strict=True):
        nic.post(Verb.SEND, peer.qp)
        await nic.bench.until(lambda qp=peer.qp: qp in map(rig.qp_of, nic.tx.frames))
        started.append(nic.bench.cycle)
        if rnr:
            peer.answer(RNR_NAK | code, 0)
    await nic.bench.cycles(rig.cycles(nic.bench, watch_us))

    for qp, code in enumerate(codes):
        wait_us = (RNR_WAITS_US if rnr else ACK_TIMEOUTS_US)[code]
        sent = zip(nic.tx.cycles, nic.tx.frames, strict=True)
        _, *again = (cycle for cycle, frame in sent if rig.qp_of(frame) == qp)
        assert bool(again) == (wait_us < watch_us), code
        if again:
            waited_us = rig.microseconds(nic.bench, again[0] - started[qp])
            assert wait_us <= waited_us < wait_us * 1.01 + rig.lateness_us(nic), code


@cocotb.test
async def the_ack_timer_restarts_with_each_ack_and_stops_with_the_last(dut):
    nic = await rig.start(dut)
    peer = await Peer(nic).connect(timeout=1, retries=0)
    nic.post(Verb.SEND, peer.qp, SOURCE, 3 * 256)
    for _ in range(3):
        nic.post(Verb.SEND, peer.qp)
    await peer.frames(6)
    for psn in range(6):
        await nic.bench.cycles(rig.cycles(nic.bench, 6))
        peer.answer(ACK, psn)
    assert statuses(await nic.poll(4)) == [Status.SUCCESS] * 4
    await peer.expect_silence(rig.cycles(nic.bench, 16))
    assert (await nic.read_qp(peer.qp)).cause == Status.SUCCESS


@cocotb.test
@cocotb.parametrize(resending=[False, True])
async def slow_memory_is_no_timeout_while_no_packet_has_asked_for_an_ack(dut, resending):
    reads = Gate(open=True)
    nic = await rig.start(dut, tiers=[Tier(latency=10, reads=reads)])
    peer = await Peer(nic).connect(timeout=1, retries=int(resending))
    nic.post(Verb.SEND, peer.qp, SOURCE, 8 * 256)
    if resending:
        await peer.frames(8)
        peer.answer(NAK_SEQUENCE, 0)
    await peer.frames(1)
    reads.open = False
    await nic.bench.cycles(rig.cycles(nic.bench, 20))
    reads.open = True
    assert await peer.psns(7) == list(range(1, 8))
    peer.answer(ACK, 7)
    assert statuses(await nic.poll()) == [Status.SUCCESS]


@cocotb.test
async def a_repeated_rnr_nak_costs_no_retry_and_progress_reloads_the_count(dut):
    nic = await rig.start(dut)
    peer = await Peer(nic).connect(rnr_retries=1)
    for _ in range(2):
        nic.post(Verb.SEND, peer.qp)
    await peer.frames(2)
    for psn in range(2):
        for _ in range(3):
            peer.answer(RNR_NAK | 1, psn)
        assert await peer.psns(2 - psn) == list(range(psn, 2))
    peer.answer(RNR_NAK | 1, 1)
    assert statuses(await nic.poll(2)) == [Status.SUCCESS, Status.RNR_RETRY_EXCEEDED]


@cocotb.test
async def a_new_connection_inherits_no_wait_and_no_used_retries(dut):
    nic = await rig.start(dut)
    peer = Peer(nic)
    for naks in ([RNR_NAK | 31], [RNR_NAK | 1, NAK_SEQUENCE], [NAK_SEQUENCE], []):
        await peer.connect(retries=1, rnr_retries=1)
        nic.post(Verb.SEND, peer.qp)
        await peer.frames(1, timeout=100)
        for nak in naks:
            peer.answer(nak, 0)
            await (peer.expect_silence() if nak == RNR_NAK | 31 else peer.frames(1))
    assert statuses(nic.completions.received) == [Status.FLUSHED] * 3


@pytest.mark.block
def test_timers():
    rig.run(__name__, "fpga")


@pytest.mark.parametrize(
    ("load", "waits_us"), [(load_rnr_wait, RNR_WAITS_US), (load_ack_timeout, ACK_TIMEOUTS_US)]
)
def test_even_the_waits_that_are_too_long_to_simulate_get_their_ticks(load, waits_us):
    """A tick is 1.024 us, the first one may be nearly over, and the top bit is a sign."""
    m, code, ticks = Module(), Signal(5), Signal(TIME_BITS - 1)
    load(m, ticks, code)

    async def testbench(ctx):
        for value, wait_us in enumerate(waits_us):
            ctx.set(code, value)
            await ctx.tick()
            assert wait_us == NEVER or 0 <= ctx.get(ticks) - 1 - round(wait_us / 1.024, 3) < 1

    simulate(m, testbench)
