"""Reductions of more than two operands, on the NMC's generated Verilog."""

from dataclasses import replace

import cocotb
import ml_dtypes
import numpy as np
import pytest

from rtl.nmc.nmc import Nmc
from rtl.spec.work import Status
from rtl.spec.wqe import CANONICAL_NAN, DType, ReduceOp
from sim.tools.sources import verilog_files
from tests.nmc import rig
from tests.nmc.operands import NUMBERS, bits_type, expected, hard_operands, softfloat_sums
from tests.nmc.rig import ARITHMETIC, CONFIG, FULL_SIZE, HBM_LATENCY, TILE, start

HALF_FLOATS = (DType.BF16, DType.FP16)


@pytest.mark.block
@pytest.mark.parametrize("name", rig.EXTENDED)
def test_many_operands(name):
    rig.run(name, __name__)


@pytest.mark.parametrize("power_up", ["ones", "other"])
def test_nothing_depends_on_a_power_up_value(power_up):
    rig.run("least", __name__, power_up=power_up, tests="any_mixture.*stall=0$")


def test_an_nmc_of_two_operands_has_no_accumulators():
    def modules(operands, extended):
        config = replace(rig.CONFIGS["least"], operands=operands)
        text = "".join(verilog_files(Nmc(config, extended=extended), "nmc").values())
        return {name for name in ("tiler", "stepper", "partials") if name in text}

    assert modules(3, True) == {"tiler", "stepper", "partials"}
    assert modules(2, True) == modules(32, False) == set()


async def result_of(board, op, dtype, operands):
    _, s = board.post_many(op, dtype, operands, place=board.random.randrange(len(operands)))
    assert await board.nmc.finish() == [Status.SUCCESS]
    return np.frombuffer(board.memory.read(s, operands[0].nbytes), operands.dtype)


@cocotb.test
@cocotb.parametrize(stall=[0, 0.3, 0.8])
async def any_mixture_of_counts_lengths_and_alignments_is_right_also_in_place(dut, stall):
    board = await start(dut, stall=stall)
    choice = board.random.choice
    for _ in range(20 if stall > 0.5 else 60):
        count = choice([2, 3, 3, 4, 5, 9])
        length = board.random.randint(0, CONFIG.width * choice([0, 1, 3, 8, 20, 50]))
        board.post_random_many(length, count, into=choice([None, board.random.randrange(count)]))
        board.post_mixture(choice([0, 0, 1]))
    await board.finish()
    board.check_traffic()


@cocotb.test(skip=FULL_SIZE)
async def every_count_adds_in_order_with_any_operand_at_a(dut):
    board = await start(dut, latency=1)
    for count in range(2, CONFIG.operands + 1):
        for place in range(count):
            # These round at every addition, so another order gives other bits.
            operands = board.rng.standard_normal((count, 8), np.float32).view(np.uint32)
            if count <= 8 or place in (0, 1, 2, count // 2, count - 2, count - 1):
                board.post_many(ReduceOp.SUM, DType.FP32, operands, place=place)
    await board.finish()


@cocotb.test
async def lengths_around_the_end_of_a_tile_are_right(dut):
    board = await start(dut, latency=1)
    for alignment in (CONFIG.width, 2):
        for length in (TILE - 2, TILE, TILE + 2, 2 * TILE - 2, 2 * TILE, 2 * TILE + 2):
            board.post_random_many(length, 3, ReduceOp.SUM, DType.BF16, alignment=alignment)
    await board.finish()


@cocotb.test
async def a_stride_may_be_zero_or_fill_its_field(dut):
    board = await start(dut)
    a, b, s = (1 << 32) - 8, (1 << 40) - 8, 2 << 20  # the next tile carries into high bits
    for stride in (0, (1 << 32) - 4):
        operands = hard_operands(DType.INT32, 5, TILE // 4 + 3, board.rng)
        addresses = [b + index * stride for index in range(4)] + [a]
        if stride == 0:
            operands[:4] = operands[0]
        for address, row in zip(addresses, operands, strict=True):
            board.memory.write(address, row.tobytes())
        work = {"a": a, "b": b, "s": s, "length": operands[0].nbytes}
        board.nmc.post(ReduceOp.SUM, DType.INT32, **work, count=5, place=4, stride=stride)
        await board.finish()
        assert board.memory.read(s, work["length"]) == operands.sum(0, np.uint32).tobytes()


@cocotb.test
async def addresses_and_strides_carry_into_every_bit(dut):
    await rig.across_boundaries(dut, lambda board: board.post_random_many(TILE + 4, 3))


@cocotb.test
async def every_bit_of_a_stride_counts(dut):
    board = await start(dut, latency=1)
    for _ in range(20):
        a, b, s, stride = (board.random.getrandbits(bits) & ~3 for bits in (64, 63, 64, 32))
        terms = [board.random.getrandbits(29) for _ in range(4)]
        for address, term in zip([a, b, b + stride, b + 2 * stride], terms, strict=True):
            board.memory.write(address, term.to_bytes(4, "little"))
        board.nmc.post(ReduceOp.SUM, DType.INT32, a=a, b=b, s=s, length=4, count=4, stride=stride)
        assert await board.nmc.finish() == [Status.SUCCESS]
        assert int.from_bytes(board.memory.read(s, 4), "little") == sum(terms)


@cocotb.test
async def every_bit_of_a_length_counts_from_tile_to_tile(dut):
    """Such work takes too long to finish, so each is only seen to go on."""
    board = await start(dut, latency=1)
    for bit in range((4 * TILE).bit_length(), 32):
        work = {"a": 0, "b": 1 << 40, "s": 2 << 40, "length": (1 << bit) + bit % 2 * TILE + 4}
        board.nmc.post(ReduceOp.SUM, DType.FP32, **work, count=3)
        written = board.nmc.s.written
        await board.bench.until(lambda written=written: len(written) == 2, timeout=300)
        assert written == [(work["s"], 2 * TILE), (work["s"] + 2 * TILE, 2 * TILE)]
        board = await rig.reset(board, latency=1)


@cocotb.test
async def a_reset_amid_passes_leaves_no_partial_result_behind(dut):
    def post(board, length):
        board.post_random_many(length, board.random.choice([3, 4, 7]))

    await rig.reset_under_load(dut, post)


@cocotb.test
async def a_copy_ignores_its_count(dut):
    board = await start(dut)
    payload = board.rng.bytes(2 * TILE + 1)
    a, s = board.place(payload, 1), board.place(bytes(len(payload)), 1)
    board.expect(s, np.frombuffer(payload, np.uint8))
    board.nmc.post(ReduceOp.COPY, DType.BF16, a=a, s=s, length=len(payload), count=5, place=3)
    await board.finish()
    assert board.nmc.b.bytes_read == 0


@cocotb.test
@cocotb.parametrize(dtype=list(NUMBERS))
async def many_operands_match_independent_arithmetic(dut, dtype):
    board = await start(dut)
    for op in ARITHMETIC:
        for count in (3, 4, 16, 32) if op == ReduceOp.SUM else (3, 32):
            elements = (
                (80_000 if op == ReduceOp.SUM else 10_000) // (1 if FULL_SIZE else 100) // count
            )
            operands = hard_operands(dtype, count, elements, board.rng)
            found = await result_of(board, op, dtype, operands)
            oracles = [expected(op, dtype, *operands)]
            if op == ReduceOp.SUM and dtype != DType.INT32:
                oracles.append(softfloat_sums(dtype, *operands))
            for wanted in oracles:
                for n in np.flatnonzero(found != wanted):
                    terms = ", ".join(map(hex, operands[:, n]))
                    raise AssertionError(f"{op.name}({terms}): {found[n]:#x}, not {wanted[n]:#x}")


@cocotb.test(skip=not FULL_SIZE)
@cocotb.parametrize(dtype=HALF_FLOATS)
async def every_16_bit_float_comes_through_a_sum_unchanged(dut, dtype):
    board = await start(dut)
    operands = np.full((3, 1 << 16), 0x8000, np.uint16)  # -0 changes no sum
    operands[np.arange(1 << 16) % 3, np.arange(1 << 16)] = every = np.arange(1 << 16, dtype="<u2")
    is_nan = np.isnan(every.view(NUMBERS[dtype]).astype(np.float32))
    found = await result_of(board, ReduceOp.SUM, dtype, operands)
    assert (found == np.where(is_nan, CANONICAL_NAN[dtype], every)).all()


@cocotb.test
@cocotb.parametrize(dtype=HALF_FLOATS)
async def a_sum_is_kept_in_fp32_and_rounded_once(dut, dtype):
    board = await start(dut)
    info = ml_dtypes.finfo(NUMBERS[dtype])
    eps, most, least = float(info.eps), float(info.max), float(info.smallest_subnormal)
    last_place, inf, nan = eps * 2.0 ** (info.maxexp - 1), np.inf, np.nan
    cases = [
        ((1, eps / 2, eps / 2), 1 + eps),  # two roundings would give 1
        ((1, eps / 4, eps / 4), 1),  # a tie goes to the even neighbour
        ((1 + eps, eps / 4, eps / 4), 1 + 2 * eps),
        ((1, eps / 2, 2**-23), 1 + eps),  # the last bit of fp32 breaks a tie
        ((1, eps / 2, 2**-24), 1),  # and a bit beyond it does not
        ((1, eps / 8, -1), eps / 8),
        ((most, last_place / 4, last_place / 8), most),
        ((most, last_place / 4, last_place / 4), inf),  # only the last rounding overflows
        ((-most, -last_place / 2, last_place / 2), -most),
        ((most, most, -most), most if dtype == DType.FP16 else inf),  # bf16 has the range of fp32
        ((least, least, least), 3 * least),
        ((float(info.smallest_normal), -least, 0), float(info.smallest_normal) - least),
        ((-0.0, -0.0, -0.0), -0.0),
        ((-0.0, 0.0, -0.0), 0.0),
        ((-1, 1, -0.0), 0.0),
        ((-inf, most, most), -inf),
        ((inf, 1, -inf), nan),
        ((-nan, 1, 1), nan),
    ]
    terms, sums = (
        np.array(column).astype(NUMBERS[dtype]).view(bits_type(dtype))
        for column in zip(*cases, strict=True)
    )
    found = await result_of(board, ReduceOp.SUM, dtype, terms.T.copy())
    assert found.tolist() == sums.tolist()


@cocotb.test
@cocotb.parametrize(stall=[0, 0.4])
async def an_error_in_any_operand_fails_only_its_own_work(dut, stall):
    board = await start(dut, stall=stall)
    wanted = []
    for victim in range(5):
        for length, offset in ((4, 0), (2 * TILE + 4, 0), (2 * TILE + 4, 2 * TILE + 3)):
            rows, s = board.post_random_many(length, 4, gap=CONFIG.width)
            address = [*rows, s][victim] + offset
            board.memory.broken.append(range(address, address + 1))
            board.forget(s)
            board.post_random_many(CONFIG.width, 3)
            wanted += [Status.MEMORY_ERROR, Status.SUCCESS]
    assert await board.nmc.finish() == wanted
    board.check_memory()


@cocotb.test(skip=not FULL_SIZE)
@cocotb.parametrize((("dtype", "least_rate"), [(DType.BF16, 62), (DType.FP32, 116)]))
async def unaligned_work_of_three_operands_keeps_its_rate(dut, dtype, least_rate):
    board = await start(dut, latency=HBM_LATENCY)
    jobs, length = 6, 32 * 1024
    for _ in range(jobs):
        board.post_random_many(length, 3, ReduceOp.SUM, dtype)
    await board.finish()
    ends = board.nmc.done.cycles
    rate = (jobs - 1) * 2 * length / (ends[-1] - ends[0])
    dut._log.info(f"{dtype.name}: {rate:.1f} bytes a cycle, of all operands but one")
    assert rate >= least_rate


@cocotb.test(skip=not FULL_SIZE)
async def all_operands_share_one_round_trip_to_memory(dut):
    board = await start(dut, latency=HBM_LATENCY)
    tally = board.nmc.count_events()
    for dtype, steps_a_beat in ((DType.BF16, 2), (DType.FP32, 1)):
        for count, beats in ((2, 1), (3, 1), (16, 2), (32, 2), (16, 8), (16, 16), (16, 64)):
            length, began = beats * CONFIG.width, board.bench.cycle
            tally.clear()
            board.post_random_many(length, count, ReduceOp.SUM, dtype, gap=0, alignment=4096)
            await board.finish()
            cycles = board.nmc.done.cycles[-1] - began
            dut._log.info(f"{count} x {length} bytes of {dtype.name}: {cycles} cycles")
            steps = beats * (steps_a_beat if count > 2 else 1)
            work = (count - 2) * max(steps, 12) + steps
            assert cycles <= 2 * HBM_LATENCY + work + min(beats, 32) + 45
            assert (tally["busy"], tally["blocked"]) == ((count - 1) * steps, 0)


@cocotb.test
async def a_slow_write_port_holds_the_passes_back(dut):
    board = await start(dut, latency=1)
    board.memory.tiers[0].writes.bytes_per_cycle = CONFIG.width / 12
    tally = board.nmc.count_events()
    for dtype in (DType.FP16, DType.FP32):
        board.post_random_many(8 * TILE, 3, ReduceOp.SUM, dtype)
    await board.finish()
    assert tally["blocked"] > 500


@cocotb.test(skip=rig.CONFIGS["least"] != CONFIG)
async def no_cycle_changes_by_accident(dut):
    """The counts are a record of the RTL. The model is calibrated to them, so change both."""
    board = await start(dut, latency=9)
    tally = board.nmc.count_events()
    ends = []
    for bytes_per_cycle in (CONFIG.width, CONFIG.width / 5):
        board.memory.tiers[0].writes.bytes_per_cycle = bytes_per_cycle
        for count, dtype, length in (
            *((2, DType.FP32, 4), (2, DType.FP32, 0), (2, DType.FP16, 1202), (5, DType.INT32, 12)),
            *((3, DType.BF16, 1000), (4, DType.FP32, 700), (2, DType.BF16, 8), (32, DType.FP16, 2)),
        ):
            at = {"a": 4092, "b": 1 << 20, "s": (2 << 20) - 4, "stride": 2052}
            board.nmc.post(ReduceOp.SUM, dtype, length=length, count=count, **at)
        await board.nmc.finish()
        ends.append(board.nmc.done.cycles[-8:])
    assert ends == [
        [56, 57, 291, 299, 876, 1146, 1148, 1562],
        [1618, 1619, 2449, 2459, 3284, 3724, 3734, 4140],
    ]
    assert tally == {"busy": 1984, "starved": 199, "blocked": 170}
