"""The NMC's generated Verilog, driven only through its ports."""

import logging

import cocotb
import numpy as np
import pytest
from cocotbext.axi import AxiRamRead, AxiRamWrite, AxiReadBus, AxiWriteBus

from rtl.spec.work import Status
from rtl.spec.wqe import DType, ReduceOp
from sim.testbench.bench import Bench
from sim.testbench.memory import Memory, Tier
from tests.nmc import rig
from tests.nmc.operands import NUMBERS, edge_pairs, expected, hard_pairs, softfloat_sums
from tests.nmc.rig import ARITHMETIC, CONFIG, CONFIGS, FULL_SIZE, HBM_LATENCY, Scoreboard, start


@pytest.mark.block
@pytest.mark.parametrize("name", CONFIGS)
def test_nmc(name):
    rig.run(name, __name__)


@cocotb.test
@cocotb.parametrize(stall=[0, 0.3, 0.8])
async def mixed_work_is_right_at_any_alignment_and_spares_guard_bytes(dut, stall):
    board = await start(dut, stall=stall)
    board.post_mixture(40 if stall > 0.5 else 120)
    await board.finish()
    board.check_traffic()


@cocotb.test
async def every_short_length_is_copied_without_reading_b(dut):
    board = await start(dut, latency=1)
    for length in range(2 * CONFIG.width + 2):
        board.post_random(length, ReduceOp.COPY)
    await board.finish()
    assert board.nmc.b.bytes_read == 0


@cocotb.test
async def empty_work_touches_no_memory(dut):
    board = await start(dut)
    for op in [*ReduceOp] * 10:
        board.post_random(0, op)
    await board.finish()
    assert (board.nmc.a.bytes_read, board.nmc.b.bytes_read, board.nmc.s.written) == (0, 0, [])


@cocotb.test
@cocotb.parametrize(dtype=list(NUMBERS))
async def lanes_match_independent_arithmetic(dut, dtype):
    """At full size: a million sums, and a sixteenth as many of min and of max."""
    board = await start(dut)
    for op in ARITHMETIC:
        count = (1_000_000 if FULL_SIZE else 8000) // (1 if op == ReduceOp.SUM else 16)
        a, b = np.concatenate([edge_pairs(dtype), hard_pairs(dtype, count, board.rng)], axis=1)
        s = board.post(op, dtype, a, b)["s"]
        assert await board.nmc.finish() == [Status.SUCCESS]

        found = np.frombuffer(board.memory.read(s, a.nbytes), a.dtype)
        oracles = [expected(op, dtype, a, b)]
        if op == ReduceOp.SUM and dtype != DType.INT32:
            oracles.append(softfloat_sums(dtype, a, b))
        for wanted in oracles:
            for n in np.flatnonzero(found != wanted):
                raise AssertionError(
                    f"{op.name}({a[n]:#x}, {b[n]:#x}): {found[n]:#x}, not {wanted[n]:#x}"
                )


@cocotb.test(skip=not FULL_SIZE)
async def unaligned_64_kib_work_sustains_125_bytes_a_cycle(dut):
    board = await start(dut, latency=HBM_LATENCY)
    count, length = 12, 64 * 1024
    for index in range(count):
        board.post_random(length, ReduceOp(index % len(ReduceOp)))
    await board.finish()
    ends = board.nmc.done.cycles
    rate = (count - 1) * length / (ends[-1] - ends[0])
    dut._log.info(f"{rate:.1f} bytes a cycle from the first completion to the last")
    assert rate >= 125


@cocotb.test(skip=not FULL_SIZE)
async def a_queue_of_short_work_takes_one_round_trip(dut):
    board = await start(dut, latency=HBM_LATENCY)
    for _ in range(CONFIG.queue_depth):
        board.post_random(4)
    await board.finish()
    ends = board.nmc.done.cycles
    dut._log.info(f"short work: the first ends at cycle {ends[0]}, the last at {ends[-1]}")
    assert ends[0] <= 2 * HBM_LATENCY + 50
    assert ends[-1] - ends[0] <= 3 * CONFIG.queue_depth


@cocotb.test
async def a_full_queue_is_accepted_at_once_and_waits_for_done(dut):
    board = await start(dut)
    board.nmc.done.channel.stall = 1
    board.post_random(CONFIG.width * 600)
    board.post_mixture(CONFIG.queue_depth - 1)
    await board.bench.until(lambda: board.nmc.work.idle, timeout=CONFIG.queue_depth + 2)
    board.post_mixture(5)
    await board.bench.cycles(2000)
    board.nmc.done.channel.stall = 0
    await board.finish()


@cocotb.test
async def work_completes_only_once_its_bytes_are_in_memory(dut):
    board = await start(dut, latency=100, stall=0.3)
    for length in (4, CONFIG.width * 70):
        board.post_random(length)
        await board.finish()  # this memory stores a burst only as it responds


@cocotb.test
@cocotb.parametrize(stall=[0, 0.4])
async def a_memory_error_fails_only_the_work_that_met_it(dut, stall):
    board = await start(dut, stall=stall)
    wanted = []
    for port in ("a", "b", "s"):
        for length in (4, 40 * CONFIG.width):
            for offset in {0, length // 2, length - 1}:
                at = board.post_random(length, ReduceOp.SUM)
                board.memory.broken.append(range(at[port] + offset, at[port] + offset + 1))
                board.forget(at["s"])
                board.post_random(0)
                board.post_random(CONFIG.width)
                wanted += [Status.MEMORY_ERROR, Status.SUCCESS, Status.SUCCESS]
    assert await board.nmc.finish() == wanted
    board.check_memory()


@cocotb.test
async def events_say_where_the_cycles_went(dut):
    bench = Bench(dut)
    memory = Memory(bench, [Tier(latency=200)])
    nmc = rig.driver(bench, memory)
    tally = nmc.count_events()
    await bench.start()
    await bench.cycles(20)
    assert not tally

    nmc.post(ReduceOp.SUM, DType.FP32, a=0, b=1 << 20, s=2 << 20, length=8 * CONFIG.width)
    await nmc.finish()
    assert (tally["busy"], tally["blocked"]) == (8, 0)
    assert 200 <= tally["starved"] <= 230

    tally.clear()
    tier = memory.tiers[0] = Tier(latency=1)
    tier.writes.bytes_per_cycle = CONFIG.width / 4
    nmc.post(ReduceOp.SUM, DType.FP32, a=0, b=1 << 20, s=2 << 20, length=400 * CONFIG.width)
    await nmc.finish()
    assert tally["busy"] == 400
    assert 700 <= tally["blocked"] <= 1200
    assert tally["starved"] <= 30


@cocotb.test
async def writes_start_while_later_work_is_still_in_flight(dut):
    board = await start(dut, stall=0.3)
    for _ in range(CONFIG.queue_depth):
        board.post_random(CONFIG.width * 50 + 4, ReduceOp.SUM)
    await board.bench.until(lambda: board.nmc.s.written)
    assert not board.nmc.done.received


@cocotb.test
async def a_reset_under_load_leaves_nothing_behind(dut):
    await rig.reset_under_load(dut, Scoreboard.post_random)


@cocotb.test
async def addresses_carry_into_every_bit(dut):
    await rig.across_boundaries(
        dut, lambda board: board.post_random(3 * CONFIG.width, ReduceOp.SUM)
    )


@cocotb.test
async def every_bit_of_a_length_counts(dut):
    """Such work takes too long to finish, so each is only seen to go on."""
    board = await start(dut, latency=1)
    for bit in range((64 * CONFIG.width).bit_length(), 32):
        board.nmc.post(
            ReduceOp.SUM, DType.FP32, a=0, b=1 << 40, s=2 << 40, length=(1 << bit) + CONFIG.width
        )
        written = board.nmc.s.written
        await board.bench.until(lambda written=written: written, timeout=200)
        assert written == [(2 << 40, 32 * CONFIG.width)]
        board = await rig.reset(board, latency=1)


@cocotb.test
@cocotb.parametrize(beats=[1, "many"])
async def nothing_is_lost_while_any_one_channel_stands_still(dut, beats):
    """Short work fills the queues of commands, and long work the buffers of data."""
    board = await start(dut, latency=1)
    for channel in board.channels():
        channel.stall = 1
        if beats == "many":
            board.post_random((CONFIG.read_buffer_beats + 150) * CONFIG.width, ReduceOp.SUM)
        for _ in range(CONFIG.queue_depth + 2):
            board.post_random(CONFIG.width, ReduceOp.SUM)
        reported = len(board.nmc.done.received)
        await board.bench.cycles(CONFIG.read_buffer_beats + 170 if beats == "many" else 100)
        assert len(board.nmc.done.received) == reported
        channel.stall = 0
        await board.finish()


@cocotb.test
async def an_address_that_no_memory_has_fails_its_work(dut):
    board = await start(dut)
    board.memory.tiers[0] = Tier(range(1 << 20), latency=5)
    at = {"a": 0, "b": 4096, "s": 8192}
    for missing in ({"a": 1 << 20}, {"b": 1 << 20}, {"s": 1 << 20}, {}):
        board.nmc.post(ReduceOp.MAX, DType.INT32, length=4, **at | missing)
    assert await board.nmc.finish() == [Status.MEMORY_ERROR] * 3 + [Status.SUCCESS]


@cocotb.test
async def works_with_the_bus_models_of_cocotbext_axi(dut):
    bench = Bench(dut)
    logging.getLogger(f"cocotb.{dut._name}").setLevel(logging.WARNING)
    ram = AxiRamWrite(AxiWriteBus.from_prefix(dut, "m_axi_s"), dut.clk, dut.rst, size=1 << 49)
    a, b = (
        AxiRamRead(AxiReadBus.from_prefix(dut, name), dut.clk, dut.rst, mem=ram.mem)
        for name in ("m_axi_a", "m_axi_b")
    )
    channels = [ram.aw_channel, ram.w_channel, ram.b_channel]
    for channel in [*channels, a.ar_channel, a.r_channel, b.ar_channel, b.r_channel]:
        channel.set_pause_generator(iter(lambda: bench.chance(0.2), None))
    board = Scoreboard(bench, ram, rig.driver(bench))
    await bench.start()
    board.post_mixture(30)
    await board.finish()
