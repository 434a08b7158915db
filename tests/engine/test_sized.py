"""WQEs whose part a count in memory decides."""

import math
import random
from fractions import Fraction

import cocotb
import numpy as np
import pytest

from rtl.spec.control_registers import RunState
from rtl.spec.work import Status
from rtl.spec.wqe import SIZING_FIELDS, WQE_DTYPE, DType, Flow, Mode, Opcode, ReduceOp, sized_part
from sim.host import control, engine
from sim.host.control import Fault
from tests.engine.rig import BUFFERS, FLAGS, Rig, Subgraph, record, run_engine, wqe
from tests.engine.test_launches import COUNTER, is_refused, prepare_counter, run_as, word_of

SEND, RECV, WRITE, WRITE_IMM, REDUCE, SET, WAIT, NOP = Opcode
QUICK = 4  # a memory latency
COUNTS = 0x4000
BYTES_OF = dict(zip(DType, [4, 2, 2, 4, 1, 1, 1], strict=True))


def sized(opcode, count_address=COUNTS, mode=0, **fields):
    fields = {"count_address": count_address, "dtype": DType.UINT8, "op": ReduceOp.COPY, **fields}
    named = {SIZING_FIELDS.get(name, name): value for name, value in fields.items()}
    return wqe(opcode, mode=mode | Mode.SIZED, **named)


def part_of(posted, count):
    """The bytes that a WQE moves, counted from its range's start, and whether any lie beyond."""
    begin = posted["spare0"] * 4096
    everything = range(count * BYTES_OF[posted["dtype"]])
    filled = range(len(everything[begin : begin + posted["length"]]))
    granules = len(filled[::4096])
    shares = Fraction(posted["place"], 256), 1 - Fraction(posted["count"], 256)
    start, end = (4096 * math.floor(share * granules) for share in shares)
    return filled[start:end], len(everything) > begin + posted["length"]


def random_sizing(rng):
    """The fields of a sized WQE, and a count that is likely to lie at one of its edges."""
    dtype = rng.choice(list(DType))
    skipped = rng.choice([0, 0, 1, rng.getrandbits(16), 0xFFFF])
    length = rng.choice([0, 1, 4095, 4096, 4097, 5 * 4096, 2**31 - 1, 2**31, 2**31])
    length = rng.choice([length, rng.getrandbits(rng.randint(13, 31))])
    first = rng.choice([0, 0, 1, 128, 255, rng.randrange(256)])
    omitted = rng.choice([0, 0, 255 - first, rng.randrange(256 - first)])
    edge = rng.choice([0, 4096, length, length, rng.randint(0, length) & -4096, length // 3])
    near = (skipped * 4096 + edge) // BYTES_OF[dtype] + rng.randint(-1, 1)
    extreme = rng.choice([0, 1, 2**30, 2**31 - 1, 2**31, 2**31 + 1, 2**32 - 1])
    fields = {"skipped_granules": skipped, "first_slice": first, "omitted_slices": omitted}
    return fields | {"dtype": dtype, "length": length}, rng.choice([near, near, extreme]) % 2**32


def test_sized_part_agrees_with_plain_python():
    rng = random.Random(1)
    for _ in range(1000):
        fields, count = random_sizing(rng)
        posted = sized(WRITE, **fields)
        row = np.frombuffer(record(WQE_DTYPE, **posted), WQE_DTYPE)[0]
        offset, length, beyond = sized_part(row, count, BYTES_OF[posted["dtype"]])
        assert (range(offset, offset + length), beyond > 0) == part_of(posted, count)


@cocotb.test
@cocotb.parametrize((("stall", "launch"), [(0.0, 1), (0.4, 2)]))
async def a_write_sends_its_part_and_a_set_stands_in_for_an_empty_one(dut, stall, launch):
    rig = await Rig(dut, stall, QUICK).start()
    rng, bits = rig.random, rig.random.getrandbits
    wqes, writes, stores = [], [], []
    for number in range(120):
        fields, count = random_sizing(rng)
        rig.set_flag(address := COUNTS + 4 * number, count)
        part, is_over = part_of(sized(WRITE, **fields), count)
        signals = rng.choice([0, Mode.SIGNAL])
        mode = signals | (0 if is_over else rng.choice([0, Mode.CAPPED]))
        flag = FLAGS + 8 * number
        if number % 3 == 0:
            wqes.append(sized(SET, address, mode, target=flag, value=7, **fields))
            stores += [] if part else [(word_of(flag, launch), launch) if signals else (flag, 7)]
        source, target = bits(63) | 0xFFFF_FFFF_F000, bits(63)
        places = {"source": source, "target": target, "operand": flag, "alternate": 0x1040}
        wqes.append(sized(WRITE, address, mode | Mode.ALTERNATE_TARGET, **places, **fields))
        if part:
            target += 0x1040 * (launch == 2)
            writes.append((source + part.start, target + part.start, len(part), signals, flag))
    await run_as(rig, launch, wqes)
    names = ("local_address", "remote_address", "length", "signals")
    assert writes == [
        (*(request[name] for name in names), request["flag_address"] & -8)
        for request in rig.nics.requests
    ]
    assert [(at, rig.flag(at)) for at, _ in rig.flag_writes.written] == stores
    assert 40 < len(writes) < 100 and 5 < len(stores) < 35


@cocotb.test
async def a_count_that_just_fills_its_room_is_sent_whole(dut):
    rig = await Rig(dut, latency=QUICK).start()
    lengths = [*(1 << bit for bit in range(32)), 2**31 - 1]
    for number, length in enumerate(lengths):
        rig.set_flag(COUNTS + 4 * number, length)
    wqes = [
        sized(WRITE, COUNTS + 4 * n, Mode.CAPPED, length=size) for n, size in enumerate(lengths)
    ]
    await run_as(rig, 1, wqes)
    assert [request["length"] for request in rig.nics.requests] == lengths


@cocotb.test
async def a_copy_moves_its_part_and_an_empty_one_gives_back_its_room(dut):
    rig = await Rig(dut, latency=QUICK).start()
    source, target = BUFFERS + 1, BUFFERS + 0x4003
    rig.memory.write(source, data := rig.random.randbytes(0x3000))
    rig.memory.write(target, bytes(0x3000))
    rig.set_flag(COUNTS, (4096 + 50) // 2)
    copy = {"source": source, "target": target, "length": 0x3000, "dtype": DType.BF16}
    empty = [sized(REDUCE, skipped_granules=2, **copy)] * 2 * rig.config.nmc.queue_depth
    await run_as(rig, 1, [*empty, sized(REDUCE, mode=Mode.CAPPED, first_slice=128, **copy)])
    assert rig.memory.read(target, 0x3000) == (bytes(4096) + data[4096:4146]).ljust(0x3000, b"\0")
    counters = await engine.read_counters(rig.engine)
    assert (counters["wqes"], counters["reduced_bytes"], counters["polls"]) == (9, 50, 0)


@cocotb.test
async def the_count_is_read_at_issue_while_other_subgraphs_poll(dut):
    rig = await Rig(dut, latency=QUICK).start()
    rig.set_flag(COUNTS, 1)
    write = sized(WRITE, length=100)
    waits = wqe(WAIT, source=FLAGS, value=1)
    rewritten = [wqe(SET, target=COUNTS, value=3, flow=Flow.SYNC), write | {"wqe_sync": 1}]
    others = [Subgraph([waits | {"source": FLAGS + 4}])] * (rig.config.engine.subgraph_slots - 1)
    prepare_counter(rig, 1)
    program = [Subgraph([write, waits, write, *rewritten, wqe(SEND, length=4)]), *others]
    await rig.launch(program, counter=COUNTER)
    await rig.settle()
    rig.set_flag(COUNTS, 2)  # long after all those WQEs were fetched
    rig.set_flag(FLAGS, 1)
    await rig.bench.until(lambda: len(rig.nics.requests) == 4)
    rig.set_flag(FLAGS + 4, 1)
    await rig.finish()
    assert [request["length"] for request in rig.nics.requests] == [1, 2, 3, 4]


@cocotb.test
async def a_count_that_is_too_large_or_unreadable_is_a_fault_that_moves_nothing(dut):
    rig = await Rig(dut, latency=QUICK).start()
    prepare_counter(rig, 1)
    rig.memory.broken = [range(COUNTS + 8, COUNTS + 16)]
    for opcode, count, fields in [
        (WRITE, 101, {"length": 100}),
        (WRITE, 4097, {"length": 0, "skipped_granules": 1}),
        (WRITE, 2**30, {"length": 2**31, "dtype": DType.FP32}),  # its low 32 bits are zero
        (REDUCE, 51, {"length": 101, "dtype": DType.FP16, "target": BUFFERS}),
        (SET, 2**32 - 1, {"length": 8, "omitted_slices": 255, "target": FLAGS}),
        (WRITE, None, {"length": 8}),
        (SET, None, {"target": FLAGS}),
    ]:
        rig.set_flag(COUNTS, count or 0)
        bad = sized(opcode, COUNTS if count else COUNTS + 8, Mode.CAPPED, qp=3, **fields)
        await rig.launch([Subgraph([wqe(NOP), bad, wqe(SEND)])], counter=COUNTER)
        status = Status.OVER_CAPACITY if count else Status.MEMORY_ERROR
        qp = {"nic": 0, "qp": 3} if opcode == WRITE else {}
        assert (await rig.result()).fault == Fault(status, 0, subgraph=0, engine=0, wqe=1, **qp)
        await rig.recover()
        assert list(rig.issued) == [(0, 0, 0)]
    assert not rig.flag_writes.written


@cocotb.test
async def a_bad_sized_wqe_is_a_fault(dut):
    rig = await Rig(dut, latency=QUICK).start()
    prepare_counter(rig, 1)
    for bad in [
        *(sized(opcode) for opcode in (SEND, RECV, WRITE_IMM, WAIT, NOP)),
        *(sized(opcode, dtype=max(DType) + 1) for opcode in (WRITE, SET)),
        *(sized(WRITE, COUNTS + offset) for offset in (1, 2)),
        *(wqe(WRITE, mode=Mode.SIGNAL, **{spare: 4}) for spare in ("spare0", "spare2")),
        wqe(WRITE, mode=Mode.CAPPED),
        sized(REDUCE, op=ReduceOp.SUM, dtype=DType.INT32),
        sized(SET, length=2**31 + 1),
        sized(WRITE, first_slice=1, omitted_slices=255),
        sized(WRITE, spare1=1),
    ]:
        assert await is_refused(rig, bad, COUNTER), bad
    assert await is_refused(rig, sized(WRITE), None)


@cocotb.test
async def an_abort_waits_for_a_count_and_leaves_none_for_the_next_run(dut):
    rig = await Rig(dut, latency=(40, QUICK)).start()
    prepare_counter(rig, 1)
    rig.set_flag(COUNTS, 5)
    rig.set_flag(COUNTS + 4, 6)
    sliced = sized(WRITE, length=100, first_slice=1)
    for delay in range(0, 80, 9):  # from one WQE to the next takes 75
        await rig.launch([Subgraph([wqe(NOP), sliced, sliced])], counter=COUNTER)
        await rig.bench.until(lambda: rig.issued)
        await rig.bench.cycles(delay)
        await rig.control.apply(control.abort())
        assert (await control.read_result(rig.control)).state == RunState.IDLE
        assert rig.issued.keys() == rig.completed.keys() and not rig.reads._bursts
        await run_as(rig, 1, [sized(WRITE, COUNTS + 4, length=100)])
        assert [request["length"] for request in rig.nics.requests] == [6]


@cocotb.test
async def speed_of_sized_wqes(dut):
    rig = await Rig(dut).start()
    rig.set_flag(COUNTS, 4096)
    rig.set_flag(COUNTS + 4, 0)
    kinds = {
        "empty": {"count_address": COUNTS + 4, "first_slice": 1},
        "whole": {},
        "sliced": {"first_slice": 1},
        "sliced to nothing": {"omitted_slices": 1},
    }
    cycles = {}
    for name, fields in kinds.items():
        await run_as(rig, 1, [sized(WRITE, length=8192, **fields)] * 4)
        (cycles[name],) = set(np.diff(list(rig.issued.values())).tolist()[1:])
    cocotb.log.info(f"from one sized WQE to the next: {cycles}")
    assert list(cycles.values()) == [102, 101, 111, 112]


@pytest.mark.block
def test_sized():
    run_engine(__name__)
