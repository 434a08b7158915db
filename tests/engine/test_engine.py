"""The message engine, running its real firmware under the control block."""

import itertools
import operator

import cocotb
import numpy as np
import pytest

from rtl.engine.firmware import build_firmware
from rtl.spec.config import MAX_WINDOW
from rtl.spec.control_registers import RunState
from rtl.spec.engine_registers import EngineRegisters
from rtl.spec.firmware import REGION_BYTES, Hold, Region
from rtl.spec.work import Status, Verb
from rtl.spec.wqe import MAX_LENGTH, WQE_BYTES, Compare, DType, Flow, Opcode, ReduceOp
from sim.host import control, engine
from sim.host.control import Fault
from sim.host.engine import InFlight, Waiting
from tests.engine.rig import (
    BUFFERS,
    FLAGS,
    SRAM_LATENCY,
    WQES,
    Rig,
    Subgraph,
    run_engine,
    wqe,
)

SEND, RECV, WRITE, WRITE_IMM, REDUCE, SET, WAIT, NOP = Opcode
STALLS = [0.0, 0.4]
FLOW_RATES = {Flow.FENCE: 0.05, Flow.SYNC: 0.05, Flow.RX_SYNC: 0.2}
QUICK = 4  # a memory latency, for tests that are not about time


def hold(request):
    return None


def blocked(index=0):
    """Waits for the flag with this index to be set."""
    return wqe(WAIT, source=FLAGS + 4 * index, compare=Compare.NE)


def unblock(index=0, **fields):
    return wqe(SET, target=FLAGS + 4 * index, value=1, **fields)


async def check_that_it_works(rig):
    rig.set_flag(FLAGS, 0)
    await rig.run([Subgraph([blocked(), wqe(SEND)]), Subgraph([wqe(REDUCE), unblock()])])


@cocotb.test
@cocotb.parametrize(stall=STALLS)
async def work_requests_carry_their_wqes(dut, stall):
    rig = await Rig(dut, stall, QUICK).start()
    bits = rig.random.getrandbits
    wqes = [
        wqe(opcode, length=bits(31), source=bits(64), target=bits(64), value=bits(32))
        | {"rkey": bits(32), "nic": rig.random.randrange(rig.config.nics)}
        | {"qp": rig.random.randrange(rig.config.nic.qps)}
        | {"dtype": bits(8), "op": bits(8), "compare": bits(8), "operand": bits(64)}  # unused
        for opcode in [SEND, RECV, WRITE, WRITE_IMM] * 5
    ]
    wqes[0]["length"] = MAX_LENGTH
    await rig.run([Subgraph(wqes)])
    for posted, request in zip(wqes, rig.nics.requests, strict=True):
        assert Verb(request["verb"]).name == posted["opcode"].name
        assert (
            request["local_address"] == posted["target" if posted["opcode"] == RECV else "source"]
        )
        assert (request["remote_address"], request["immediate"]) == (
            posted["target"],
            posted["value"],
        )
        assert all(request[field] == posted[field] for field in ("nic", "qp", "length", "rkey"))


def random_wqe(rng, index):
    fields = rng.choice(
        [
            *(wqe(opcode) for opcode in (SEND, RECV, RECV, WRITE, WRITE_IMM, NOP)),
            wqe(REDUCE, source=BUFFERS, operand=BUFFERS, target=BUFFERS, length=8),
            wqe(SET, target=FLAGS + 4),
            wqe(WAIT, source=FLAGS),
        ]
    )
    fields["flow"] = sum(flag for flag, rate in FLOW_RATES.items() if rng.random() < rate)
    fields["wqe_sync"] = min(index, rng.choice([0, 0, 0, 0, 0, 1, 2, rng.randrange(40)]))
    return fields


@cocotb.test
@cocotb.parametrize(stall=STALLS)
async def random_programs_keep_every_ordering_rule(dut, stall):
    rig = await Rig(dut, stall, latency=20).start()
    rng = rig.random
    rig.nics.delay = lambda request: rng.choice([0, rng.randrange(100), rng.randrange(1200)])

    def subgraph():
        wqes = [random_wqe(rng, index) for index in range(rng.choice([0, 1, 17, 40, 70]))]
        return Subgraph(wqes, window=rng.choice([1, 2, 5, 16, 33, 33]))

    await rig.run([subgraph() for _ in range(12)], [], [subgraph() for _ in range(3)])
    assert await rig.waiting() == []
    assert (await engine.read_counters(rig.engine))["wqes"] == len(rig.issued)


@cocotb.test
async def each_hold_waits_for_just_what_it_names(dut):
    rig = await Rig(dut, latency=QUICK).start()
    send, receive = wqe(SEND), wqe(RECV)
    # The last WQE is held until those in `needs` complete. Only they are ever released.
    for wqes, window, reason, needs, awaited in [
        ([send, send, send, wqe(SEND, wqe_sync=2)], 16, Hold.WQE_SYNC, [1], 1),
        ([send, wqe(SEND, flow=Flow.FENCE), send], 16, Hold.FENCE, [1], 1),
        ([send, receive, wqe(SEND, flow=Flow.SYNC)], 16, Hold.SYNC, [1, 0], None),
        ([send, receive, receive, wqe(SEND, flow=Flow.RX_SYNC)], 16, Hold.RX_SYNC, [1, 2], 1),
        ([send, send, send, send], 3, Hold.WINDOW, [0], 0),
    ]:
        rig.nics.delay = hold
        await rig.launch([], [Subgraph([]), Subgraph(wqes, window)])
        await rig.settle(300)
        last = len(wqes) - 1
        awaited = None if awaited is None else InFlight(awaited, wqes[awaited]["opcode"])
        assert await rig.waiting() == [Waiting(1, 1, last, reason, InFlight(0, SEND), awaited)]
        for index in needs:
            assert len(rig.nics.requests) == last
            rig.nics.release(rig.nics.requests[index])
            await rig.bench.cycles(300)
        assert len(rig.nics.requests) == last + 1
        assert [waiting.reason for waiting in await rig.waiting()] == [Hold.FINISHING]
        rig.nics.release_all()
        await rig.finish()


@cocotb.test
async def the_widest_window_fills_and_its_completions_all_fit(dut):
    rig = await Rig(dut, latency=QUICK).start()
    rig.nics.delay = hold
    far_back = wqe(SEND, wqe_sync=MAX_WINDOW + 2)  # further than the window, so already met
    await rig.launch([Subgraph([wqe(RECV)] * (MAX_WINDOW + 2) + [far_back], MAX_WINDOW)])
    await rig.bench.until(lambda: len(rig.nics.held) == MAX_WINDOW)
    await rig.settle(100)
    assert len(rig.nics.held) == MAX_WINDOW
    await rig.engine.apply(engine.halt())
    for request in rig.nics.held[:0:-1]:
        if request is not rig.nics.requests[4]:
            rig.nics.release(request)
    rig.nics.release(rig.nics.held[0])
    await rig.bench.until(lambda: len(rig.completed) == MAX_WINDOW - 1, timeout=1000)
    await rig.engine.apply(engine.resume())
    await rig.bench.until(lambda: len(rig.issued) == MAX_WINDOW + 3, timeout=8000)
    await rig.bench.cycles(50)  # for the firmware to note how far it has come
    assert (await rig.waiting())[0].oldest == InFlight(4, RECV)
    rig.nics.release_all()
    await rig.finish()


@cocotb.test
async def each_wqe_is_fetched_once_wherever_its_subgraph_starts(dut):
    """Counts and windows lie on both sides of where the firmware changes how it fetches."""
    rig = await Rig(dut, latency=QUICK).start()
    sizes = [(count, window) for count in (1, 4, 5, 16, 17, 33) for window in (4, 5, 40)]
    sizes += [(3, 5), (19, 5)] * 4
    numbers = itertools.count()
    packets = [
        [Subgraph([wqe(SEND, length=next(numbers)) for _ in range(count)], window)]
        for count, window in sizes
    ]
    await rig.run(*packets)
    total = next(numbers)
    assert [request["length"] for request in rig.nics.requests] == list(range(total))
    assert rig.reads.bytes_read == total * WQE_BYTES


@cocotb.test
async def subgraphs_start_in_order_as_slots_and_credits_allow(dut):
    rig = await Rig(dut, latency=QUICK).start()
    slots, credits = rig.config.engine.subgraph_slots, rig.config.engine_credits
    for window, fit in [(1, slots), (MAX_WINDOW, credits // MAX_WINDOW)]:
        rig.nics.delay = hold
        windows = [window] * (fit + 1) + [1]
        await rig.launch([Subgraph([wqe(SEND)], window) for window in windows])
        await rig.settle(600)
        assert list(rig.issued) == [(0, number, 0) for number in range(fit)]
        assert (await rig.waiting())[-1] == Waiting(0, fit, 0, Hold.ADMISSION)
        rig.nics.release(rig.nics.held[-1])
        await rig.settle(300)
        assert list(rig.issued) == [(0, number, 0) for number in range(fit + 1)]
        rig.nics.release_all()
        await rig.finish()


@cocotb.test
async def every_slot_can_wait_at_once(dut):
    rig = await Rig(dut).start()
    slots = rig.config.engine.subgraph_slots
    waiters = [Subgraph([blocked(), unblock(1 + n)], 2) for n in range(slots - 1)]
    await rig.run([*waiters, Subgraph([wqe(SEND), unblock(flow=Flow.SYNC)], 2)])
    assert rig.memory.read(FLAGS, 4 * slots) == bytes([1, 0, 0, 0]) * slots


@cocotb.test
@cocotb.parametrize(stall=STALLS)
async def wait_compares_unsigned_words_and_set_writes_just_one(dut, stall):
    rig = await Rig(dut, stall, QUICK).start()
    holds = dict(zip(Compare, (operator.eq, operator.ne, operator.ge, operator.lt), strict=True))
    value = 0x8000_0000
    for before in (value - 1, value, value + 1):
        waits = [
            wqe(WAIT, source=FLAGS + 12 * compare, compare=compare, value=value)
            for compare in Compare
        ]
        for wait in waits:
            rig.set_flag(wait["source"], before)
        await rig.launch([Subgraph([wait]) for wait in waits])
        await rig.settle(350)
        unmet = [compare for compare in Compare if not holds[compare](before, value)]
        assert [(w.subgraph, w.reason) for w in await rig.waiting()] == [
            (compare, Hold.WAIT) for compare in unmet
        ]
        for compare, met in zip(Compare, (value, 0, 0xFFFF_FFFF, 0), strict=True):
            rig.set_flag(FLAGS + 12 * compare, met)
        await rig.finish()

    sets = [wqe(SET, target=BUFFERS + 12 * n, value=rig.random.getrandbits(32)) for n in range(20)]
    await rig.run([Subgraph(sets, 20)])
    assert rig.flag_writes.written == [(one["target"], 4) for one in sets]
    assert [rig.flag(one["target"]) for one in sets] == [one["value"] for one in sets]


@cocotb.test
@cocotb.parametrize(stall=STALLS)
async def reductions_chain_through_memory(dut, stall):
    rig = await Rig(dut, stall, latency=150).start()
    a, b = np.random.default_rng(1).integers(-1000, 1000, (2, 37)).astype(np.float32)
    at_a, at_b, at_s, at_copy = (BUFFERS + 1004 * n for n in range(4))
    rig.memory.write(at_a, a.tobytes())
    rig.memory.write(at_b, b.tobytes())
    reduce = wqe(REDUCE, dtype=DType.FP32, length=a.nbytes, target=at_s)
    copy = wqe(REDUCE, op=ReduceOp.COPY, source=at_s + 1, target=at_copy + 2, length=a.nbytes - 1)
    wqes = [
        reduce | {"op": ReduceOp.SUM, "source": at_a, "operand": at_b},
        reduce | {"op": ReduceOp.MAX, "source": at_s, "operand": at_b, "wqe_sync": 1},
        copy | {"flow": Flow.SYNC},
    ]
    await rig.run([Subgraph(wqes)])
    assert rig.memory.read(at_copy + 2, a.nbytes - 1) == np.maximum(a + b, b).tobytes()[1:]
    counters = await engine.read_counters(rig.engine)
    assert counters["reduced_bytes"] == 3 * a.nbytes - 1
    assert 0 < counters["nmc_busy_cycles"] < counters["active_cycles"]
    assert 3 * 150 < counters["nmc_starved_cycles"] < 3 * 250  # three reads of memory
    assert counters["nmc_blocked_cycles"] == 0  # its write buffer holds all of a result
    assert 0 < counters["core_busy_cycles"] < counters["active_cycles"]


@cocotb.test
@cocotb.parametrize(bits=[0x5555_5555_5555_5555, 0xAAAA_AAAA_AAAA_AAAA])
async def every_bit_of_an_address_or_a_flag_counts(dut, bits):
    rig = await Rig(dut, 0.4, QUICK).start()
    base, value, stride = bits & -4, bits % 2**32, bits % 2**32 & -4
    a, b, s, flag = (base + 256 * n for n in range(4))
    for address, number in [(a, 1), (b, 20), (b + stride, 300)]:
        rig.set_flag(address, number)
    operands = {"source": a, "operand": b, "target": s, "count": 3, "value": stride}
    reduce = wqe(REDUCE, dtype=DType.INT32, length=4, **operands)
    waits = [wqe(WAIT, source=flag, value=value, wqe_sync=1)]
    for bit in range(32):
        other = value ^ 1 << bit
        order = Compare.LT if value < other else Compare.GE
        waits += [wqe(WAIT, source=flag, value=other, compare=how) for how in (Compare.NE, order)]
    await rig.run([Subgraph([reduce, wqe(SET, target=flag, value=value), *waits])])
    assert (rig.flag(s), rig.flag_writes.written) == (321, [(flag, 4)])
    assert (await engine.read_counters(rig.engine))["polls"] == len(waits)


@cocotb.test
async def sets_wait_for_room_while_memory_is_slow(dut):
    rig = await Rig(dut, latency=QUICK).start()
    rig.flag_writes._b.stall = 1.0
    await rig.launch([Subgraph([wqe(SET, target=FLAGS + 4 * n, value=n) for n in range(20)], 20)])
    await rig.settle(200)
    assert (len(rig.flag_writes.written), rig.completed) == (16, {})
    rig.flag_writes._b.stall = 0  # so all 16 answers come at once
    await rig.finish()
    assert [rig.flag(FLAGS + 4 * n) for n in range(20)] == list(range(20))


@cocotb.test
async def a_full_nmc_holds_up_no_other_subgraph_and_is_shared_fairly(dut):
    rig = await Rig(dut, latency=QUICK).start()
    depth = rig.config.nmc.queue_depth
    slow = wqe(REDUCE, op=ReduceOp.COPY, source=BUFFERS, target=BUFFERS)
    slow["length"] = 2000 * rig.config.nmc.width
    hog = Subgraph([wqe(WAIT, source=FLAGS), slow] + [wqe(REDUCE)] * (3 * depth), 64)
    late = Subgraph([blocked(), wqe(REDUCE)])
    await rig.launch([hog, late, Subgraph([blocked(), wqe(SEND)])])
    await rig.bench.until(lambda: (0, 0, depth) in rig.issued)
    rig.set_flag(FLAGS, 1)
    await rig.bench.until(lambda: (0, 2, 1) in rig.completed)
    await rig.bench.cycles(300)
    assert (0, 0, 1) not in rig.completed
    found = [(waiting.wqe, waiting.reason) for waiting in await rig.waiting()]
    assert found == [(depth + 1, Hold.NMC_ROOM), (1, Hold.NMC_ROOM)]
    await rig.finish()
    assert rig.issued[0, 1, 1] < rig.issued[0, 0, 2 * depth + 1]


def bad_wqes(config):
    yield from (wqe(opcode) for opcode in (0, 9, 0x81))
    yield from (wqe(NOP, flow=flow) for flow in (0x08, 0x80))
    yield from (wqe(NOP, spare0=0x8000), wqe(SET, spare1=1), wqe(REDUCE, spare2=1 << 63))
    yield from (wqe(NOP, wqe_sync=2), wqe(NOP, wqe_sync=0x100))
    yield from (wqe(SEND, nic=config.nics), wqe(RECV, qp=config.nic.qps))
    yield from (wqe(opcode, length=MAX_LENGTH + 4) for opcode in (WRITE, REDUCE))
    yield from (wqe(REDUCE, dtype=max(DType) + 1, op=ReduceOp.COPY), wqe(REDUCE, op=4))
    yield from (wqe(REDUCE, dtype=DType.FP8_E4M3), wqe(REDUCE, dtype=DType.FP8_E5M2))
    yield from (wqe(REDUCE, dtype=DType.UINT8), wqe(REDUCE, dtype=DType.BF16, length=3))
    yield from (wqe(REDUCE, **{field: 2}) for field in ("source", "operand", "target", "length"))
    yield from (wqe(SET, target=2), wqe(WAIT, source=1), wqe(WAIT, compare=4))


@cocotb.test
async def a_bad_wqe_is_a_fault_and_nothing_issues_after_it(dut):
    rig = await Rig(dut, latency=QUICK).start()
    for bad in bad_wqes(rig.config):
        await rig.launch([Subgraph([wqe(NOP), bad, wqe(SEND)])])
        on_nic = bad["opcode"] in (SEND, RECV, WRITE)
        place = {"nic": bad.get("nic", 0), "qp": bad.get("qp", 0)} if on_nic else {}
        expected = Fault(Status.BAD_WQE, packet=0, subgraph=0, engine=0, wqe=1, **place)
        assert (await rig.result()).fault == expected, bad
        assert list(rig.issued) == [(0, 0, 0)]
        await rig.recover()
    await check_that_it_works(rig)


@cocotb.test
async def a_failed_work_request_names_its_wqe_and_qp(dut):
    rig = await Rig(dut, latency=QUICK).start()
    nic, qp = rig.config.nics - 1, rig.config.nic.qps - 1
    rig.nics.delay = lambda request: None if request["qp"] else 0
    # By the time that it fails, later WQEs have replaced it in the ring.
    wqes = [wqe(NOP)] * 250 + [wqe(SEND, nic=nic, qp=qp)] + [wqe(SEND)] * 80
    await rig.launch([], [Subgraph([]), Subgraph(wqes, 128)])
    await rig.bench.until(lambda: len(rig.issued) == len(wqes))
    rig.nics.release_all(Status.RETRY_EXCEEDED)
    fault = (await rig.result()).fault
    assert fault == Fault(Status.RETRY_EXCEEDED, 1, 1, engine=0, wqe=250, nic=nic, qp=qp)
    assert str(fault).startswith("RETRY_EXCEEDED at packet 1, subgraph 1, engine 0, WQE 250, NIC")
    [waiting] = await rig.waiting()
    assert (waiting.reason, waiting.oldest) == (Hold.FAILED, InFlight(250, SEND))
    await rig.recover()
    await check_that_it_works(rig)


@cocotb.test
async def memory_errors_are_faults(dut):
    rig = await Rig(dut, latency=QUICK).start()
    for failing, broken, index in [
        (wqe(SET, target=BUFFERS), BUFFERS, 11),
        (wqe(WAIT, source=BUFFERS), BUFFERS, 11),
        (wqe(REDUCE, source=BUFFERS, length=4), BUFFERS, 11),
        (wqe(NOP), WQES + 11 * WQE_BYTES, 11),  # the start of the second fetch
    ]:
        rig.memory.broken = [range(broken, broken + 4)]
        await rig.launch([Subgraph([wqe(SEND)] * 11 + [failing])])
        assert (await rig.result()).fault == Fault(Status.MEMORY_ERROR, 0, 0, engine=0, wqe=index)
        await rig.recover()


@cocotb.test
async def a_stuck_run_times_out_and_says_what_it_waits_for(dut):
    rig = await Rig(dut, latency=QUICK).start()
    rig.nics.delay = hold
    await rig.launch([Subgraph([wqe(NOP), wqe(RECV), blocked(), wqe(SEND)])], watchdog=500)
    result = await rig.result()
    assert result.fault == Fault(Status.TIMED_OUT, packet=0)
    assert 500 < rig.launched + result.cycles - rig.issued[0, 0, 2] < 520
    assert [str(waiting) for waiting in await rig.waiting()] == [
        "packet 0, subgraph 0 is held by a WAIT at WQE 3, waiting for WQE 2 (WAIT); "
        "the oldest in flight is WQE 1 (RECV)"
    ]
    await rig.recover()
    await check_that_it_works(rig)


@cocotb.test
@cocotb.parametrize(stall=STALLS)
async def an_abort_at_any_moment_drains_everything(dut, stall):
    rig = await Rig(dut, stall, latency=20).start()
    rng = rig.random
    for attempt in range(10):
        rig.nics.delay = lambda request: rng.randrange(100)
        rig.set_flag(FLAGS + 8, 0)
        busy = [Subgraph([random_wqe(rng, index) for index in range(20)]) for _ in range(10)]
        await rig.launch([Subgraph([blocked(2)]), *busy])
        await rig.bench.cycles(rng.randrange(3 + 15 * attempt**2))
        if attempt % 2:
            await rig.engine.apply(engine.halt())
        await rig.control.apply(control.abort())
        assert (await control.read_result(rig.control)).state == RunState.IDLE
        assert rig.issued.keys() == rig.completed.keys()
        assert await rig.waiting() == []
    await check_that_it_works(rig)


@cocotb.test
async def the_firmware_needs_nothing_of_what_its_ram_held(dut):
    rig = await Rig(dut, latency=QUICK).start()
    await rig.engine.apply(engine.halt())
    for offset in range(0, 1024, 4):
        address = Region.DATA * REGION_BYTES + offset
        await rig.engine.apply(EngineRegisters.RAM_WRITE.writes(address=address, word=0xFFFF_FFFF))
    await rig.recover()
    await rig.run([Subgraph([wqe(SEND, flow=Flow.RX_SYNC), wqe(REDUCE)] * 3, 4) for _ in range(9)])


@cocotb.test
async def other_firmware_can_be_loaded_and_its_faults_are_reported(dut):
    rig = await Rig(dut, latency=QUICK).start()
    original = await engine.read_ram(rig.engine, 0, 96)
    assert original == build_firmware(rig.config).code[:96]
    for statement, status in [
        ("__builtin_trap()", Status.ILLEGAL_INSTRUCTION),
        ("command(port_of_slot(SLOTS), SLOT_COMMANDS_POST, 0)", Status.BAD_CORE_ACCESS),
        ("read_register(0x100)", Status.BAD_CORE_ACCESS),
    ]:
        body = f"read_register(CORE_REGISTERS_NEXT_EVENT); {statement}; for (;;);"
        code = build_firmware(rig.config, f'#include "hardware.h"\nvoid run(void) {{{body}}}').code
        assert len(code) <= len(original)
        await rig.engine.apply(engine.load_firmware(rig.config, code))
        await rig.launch([Subgraph([wqe(NOP)])])
        fault = (await rig.result()).fault
        assert (fault.status, fault.engine, fault.wqe) == (status, 0, None)
        assert 0 < fault.pc == await rig.engine.read(EngineRegisters.PC) < len(code)
        await rig.recover()
    await rig.engine.apply(engine.load_firmware(rig.config, original))
    await check_that_it_works(rig)


@cocotb.test
@cocotb.parametrize(kind=["plain", "dependent"])
async def speed_of_a_program_larger_than_its_ring(dut, kind):
    rig = await Rig(dut).start()
    if kind == "plain":
        wqes, limit = [wqe(WRITE), wqe(RECV)] * 240, 42
    else:  # a pipelined ring step: each WQE waits for one of the chunk eight before
        step = [wqe(RECV), wqe(REDUCE, wqe_sync=25), wqe(SEND, wqe_sync=25)]
        wqes, limit = [wqe(RECV)] * 24 + step * 152, 68
    rig.nics.delay = lambda request: 200
    await rig.run([Subgraph(wqes, 64)])
    cycles = (rig.issued[0, 0, 448] - rig.issued[0, 0, 128]) / 320
    cocotb.log.info(f"{cycles:.1f} cycles a WQE")
    assert cycles < limit


@cocotb.test
async def speed_of_a_burst_of_writes(dut):
    rig = await Rig(dut).start()
    rig.nics.delay = lambda request: 1000
    await rig.bench.cycles(110 * rig.config.engine.subgraph_slots)  # the host sets up QPs
    await rig.run([Subgraph([wqe(WRITE)] * 27, 32)])
    first = rig.issued[0, 0, 0] - rig.launched
    gap = (rig.issued[0, 0, 26] - rig.issued[0, 0, 11]) / 15
    cocotb.log.info(f"launch {first}, then {gap:.1f} cycles a WQE")
    assert first < 810 and gap < 16


@cocotb.test
async def speed_of_launches_dependencies_and_waits(dut):
    rig = await Rig(dut).start()
    rig.nics.delay = hold
    await rig.bench.cycles(110 * rig.config.engine.subgraph_slots)  # the host sets up QPs
    await rig.launch([Subgraph([wqe(SEND), wqe(SEND, wqe_sync=1), blocked(), wqe(SEND)])])
    requests = rig.nics.requests

    async def cycles_until(condition):
        began = rig.bench.cycle
        await rig.bench.until(condition)
        taken = rig.bench.cycle - began
        await rig.bench.cycles(200)
        return taken

    first = await cycles_until(lambda: requests)
    rig.nics.release(requests[0])
    dependent = await cycles_until(lambda: len(requests) == 2)
    rig.set_flag(FLAGS, 1)
    flagged = await cycles_until(lambda: len(requests) == 3)
    rig.nics.release(requests[1])
    await rig.bench.cycles(100)
    rig.nics.release_all()
    ending = await cycles_until(lambda: dut.interrupt.value)
    cocotb.log.info(f"launch {first}, wqe_sync {dependent}, WAIT {flagged}, interrupt {ending}")
    assert first < 810 and dependent < 115 and flagged < 2 * SRAM_LATENCY + 120 and ending < 50
    await rig.finish()


@pytest.mark.block
@pytest.mark.parametrize(
    ("config", "tests"),
    [
        ("fpga", "^(?!.*speed_of_a_program)"),
        ("slice", "speed_of|slot|work_request|full_nmc|random.*0.4"),
        ("one_slot", "random.*0.0"),
    ],
)
def test_engine(config, tests):
    run_engine(__name__, config, tests=tests)
