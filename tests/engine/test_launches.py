"""The WQEs that depend on the launch's number, and REDUCEs of many operands."""

import itertools

import cocotb
import numpy as np
import pytest

from rtl.engine.firmware import build_firmware
from rtl.spec.control_registers import RunState
from rtl.spec.firmware import Hold
from rtl.spec.work import Status
from rtl.spec.wqe import ALTERNATES, MAX_AWAITED_FLAGS, MODES, DType, Mode, Opcode, ReduceOp
from sim.host import control, engine
from sim.host.control import Fault
from tests.compatibility.release import FOLDER
from tests.engine.rig import BUFFERS, FLAGS, UNEXTENDED, Rig, Subgraph, run_engine, wqe

SEND, RECV, WRITE, WRITE_IMM, REDUCE, SET, WAIT, NOP = Opcode
SIGNAL = Mode.SIGNAL
STALLS = [0.0, 0.4]
QUICK = 4  # a memory latency
COUNTER = 0x800
LAUNCHES = [1, 2, 2**32 - 1, 0]


def word_of(flag, launch):
    return flag + (0 if launch % 2 else 4)


def prepare_counter(rig, launch, counter=COUNTER):
    """Leaves the counter as the two launches before this one would."""
    for earlier in (launch - 2, launch - 1):
        rig.set_flag(word_of(counter, earlier), earlier % 2**32)


async def run_as(rig, launch, wqes):
    prepare_counter(rig, launch)
    await rig.run([Subgraph(wqes)], counter=COUNTER)


@cocotb.test
@cocotb.parametrize(stall=STALLS)
async def a_write_signals_and_alternates_by_the_launch(dut, stall):
    rig = await Rig(dut, stall, QUICK).start()
    bits = rig.random.getrandbits
    for launch in LAUNCHES:
        wqes = [
            wqe(WRITE, mode=mode, length=bits(31), rkey=bits(32), value=bits(32))
            | {"source": bits(63) | 0xFFFF_FF00, "target": bits(63), "operand": bits(61) << 3}
            | {"alternate": bits(26) << 6, "count": bits(8), "place": bits(8)}
            for mode in range(16)
            if not mode & Mode.ALTERNATE_OPERAND
        ]
        await run_as(rig, launch, wqes)
        for posted, request in zip(wqes, rig.nics.requests, strict=True):
            for field, name in (("source", "local_address"), ("target", "remote_address")):
                moves = launch % 2 == 0 and bool(posted["mode"] & ALTERNATES[field])
                assert request[name] == posted[field] + moves * posted["alternate"]
            assert (request["length"], request["rkey"]) == (posted["length"], posted["rkey"])
            assert request["signals"] == posted["mode"] & SIGNAL
            if request["signals"]:
                assert request["flag_address"] == word_of(posted["operand"], launch)
                assert (request["flag_rkey"], request["immediate"]) == (posted["value"], launch)


@cocotb.test
async def a_set_of_the_counter_numbers_the_next_launch(dut):
    rig = await Rig(dut, latency=QUICK).start()
    first = 2**32 - 2
    prepare_counter(rig, first)
    for launch in range(first, first + 5):
        await rig.run([Subgraph([wqe(SET, mode=SIGNAL, target=COUNTER, value=7)])], counter=COUNTER)
        assert rig.flag_writes.written[-1] == (word_of(COUNTER, launch), 4)
        assert rig.flag(word_of(COUNTER, launch)) == launch % 2**32
    assert len(rig.flag_writes.written) == 5


@cocotb.test
@cocotb.parametrize(stall=STALLS)
async def a_wait_needs_each_of_its_flags_and_no_other(dut, stall):
    rig = await Rig(dut, stall, QUICK).start()
    for launch, count in zip(LAUNCHES, [1, 15, MAX_AWAITED_FLAGS, 2], strict=True):
        flags = [FLAGS + 4096 - 8 * n for n in range(count, 0, -1)]  # up to the end of a page
        wait = wqe(WAIT, mode=SIGNAL, source=flags[0], count=count, compare=0xFF, value=5)
        for missing, stale in [(flags[0], -2), (flags[count // 2], 2), (flags[-1], 1 << 31)]:
            rig.memory.write(FLAGS, bytes([0xA5]) * 4096)
            for flag in flags:
                rig.set_flag(word_of(flag, launch), launch)
            rig.set_flag(word_of(missing, launch), (launch + stale) % 2**32)
            rig.set_flag(word_of(missing, launch + 1), launch)  # the wrong word
            prepare_counter(rig, launch)
            await rig.launch([Subgraph([wait])], counter=COUNTER)
            await rig.settle(100 + 4 * count)
            assert [waiting.reason for waiting in await rig.waiting()] == [Hold.WAIT]
            rig.set_flag(word_of(missing, launch), launch)
            await rig.finish()


@cocotb.test
async def a_poll_of_many_flags_is_one_burst(dut):
    rig = await Rig(dut, latency=QUICK).start()
    rig.memory.write(FLAGS, (1).to_bytes(8, "little") * 20)
    await run_as(rig, 1, [wqe(WAIT, mode=SIGNAL, source=FLAGS, count=20)])
    assert (await engine.read_counters(rig.engine))["polls"] == 1
    assert rig.reads.bytes_read == 64 + 20 * 8


@cocotb.test
async def a_reduce_has_many_operands_and_alternates_each_address(dut):
    rig = await Rig(dut, latency=QUICK).start()
    rng = np.random.default_rng(1)
    length, stride, alternate = 24, 40, 0x800
    places = {"source": 0, "operand": 64, "target": 0x700}
    reduced = 0
    counts = itertools.cycle([rig.config.nmc.operands, 0, 2, 3, 6])
    for launch, mode in [(1, 14), *((2, mode) for mode in range(0, 16, 2))]:
        memory = rng.integers(-1000, 1000, 0x400, "i4")
        rig.memory.write(BUFFERS, memory.tobytes())
        count = min(next(counts), rig.config.nmc.operands)
        fields = {field: BUFFERS + offset for field, offset in places.items()}
        fields |= {"count": count, "place": count // 2, "value": stride, "alternate": alternate}
        reduce = wqe(REDUCE, dtype=DType.INT32, length=length, mode=mode, **fields)
        await run_as(rig, launch, [reduce])

        source, operand, target = (
            offset + alternate * (launch == 2 and bool(mode & ALTERNATES[field]))
            for field, offset in places.items()
        )
        starts = [source, *(operand + n * stride for n in range((count or 2) - 1))]
        total = sum(memory[start // 4 : (start + length) // 4] for start in starts)
        memory[target // 4 : (target + length) // 4] = total
        assert rig.memory.read(BUFFERS, memory.nbytes) == memory.tobytes()
        reduced += length * (len(starts) - 1)

    copy = wqe(REDUCE, op=ReduceOp.COPY, source=BUFFERS, target=BUFFERS + 64, length=9)
    await rig.run([Subgraph([copy | {"count": 0xFF, "place": 0xFF, "value": 3}])])
    assert rig.memory.read(BUFFERS + 64, 9) == rig.memory.read(BUFFERS, 9)
    assert (await engine.read_counters(rig.engine))["reduced_bytes"] == reduced + 9


@cocotb.test
async def the_released_firmware_runs_them_all(dut):
    rig = await Rig(dut, latency=QUICK).start()
    firmware = build_firmware(rig.config, (FOLDER / "firmware.c").read_text())
    await rig.engine.apply(engine.load_firmware(rig.config, firmware.code, firmware.data))
    rig.memory.write(BUFFERS, np.arange(32, dtype="<i4").tobytes())
    rig.set_flag(FLAGS + 12, 2)
    operands = {"source": BUFFERS, "operand": BUFFERS + 4, "count": 3, "value": 4, "length": 4}
    moved = {"mode": Mode.ALTERNATE_OPERAND, "alternate": 64}
    wqes = [
        wqe(SET, mode=SIGNAL, target=FLAGS),
        wqe(WAIT, mode=SIGNAL, source=FLAGS, count=2),
        wqe(REDUCE, dtype=DType.INT32, target=BUFFERS, **operands, **moved),
        wqe(WRITE, mode=SIGNAL | Mode.SIZED, wqe_sync=1, length=100, spare2=BUFFERS),
        wqe(WRITE, mode=SIGNAL | Mode.SIZED, length=100, spare2=FLAGS),  # whose count is 0
    ]
    await run_as(rig, 2, wqes)
    assert rig.flag(BUFFERS) == 0 + 17 + 18
    (request,) = rig.nics.requests
    assert (request["signals"], request["immediate"], request["length"]) == (1, 2, 100)
    standard = build_firmware(rig.config).code  # a reset does not bring it back
    await rig.engine.apply(engine.load_firmware(rig.config, standard))


def bad_wqes(config):
    for opcode in Opcode:
        refused = (bit for bit in (1, 2, 4, 8) if not bit & MODES.get(opcode, 0))
        yield from (wqe(opcode, mode=bit) for bit in refused)
    yield from (wqe(REDUCE, mode=mode) for mode in (0x10, 0x80))
    yield from (wqe(REDUCE, mode=mode, alternate=32) for mode in ALTERNATES.values())
    yield from (wqe(REDUCE, count=count) for count in (1, config.nmc.operands + 1, 0x42))
    yield from (wqe(REDUCE, count=2, place=place) for place in (2, 0x20))
    yield from (wqe(REDUCE, count=2, value=2), wqe(REDUCE, count=2, dtype=DType.BF16, value=1))
    yield from (wqe(WRITE, mode=SIGNAL, operand=4), wqe(SET, mode=SIGNAL, target=4))
    for source, count in [(4, 1), (0, 0), (0, MAX_AWAITED_FLAGS + 1), (4096 - 8, 2), (3080, 128)]:
        yield wqe(WAIT, mode=SIGNAL, source=source, count=count)


async def is_refused(rig, bad, counter):
    await rig.launch([Subgraph([bad, wqe(SEND)])], counter=counter)
    fault = (await rig.result()).fault
    await rig.recover()
    return fault is not None and (fault.status, fault.wqe, rig.issued) == (Status.BAD_WQE, 0, {})


@cocotb.test
async def a_bad_mode_count_or_flag_is_a_fault(dut):
    rig = await Rig(dut, latency=QUICK).start()
    prepare_counter(rig, 2)
    for bad in bad_wqes(rig.config):
        assert await is_refused(rig, bad, COUNTER), bad
    for needs_counter in (wqe(SET, mode=SIGNAL), wqe(WRITE, mode=Mode.ALTERNATE_TARGET)):
        assert await is_refused(rig, needs_counter, None)
    unused = {"alternate": 1, "place": 0xFF, "value": 1}
    await rig.run([Subgraph([wqe(REDUCE, **unused), wqe(SEND, count=1, **unused)])])


@cocotb.test
async def an_unextended_engine_takes_the_later_fields_for_spare_ones(dut):
    rig = await Rig(dut, latency=QUICK).start()
    for field in ("mode", "count", "place", "alternate"):
        assert await is_refused(rig, wqe(REDUCE, **{field: 2}), None), field
    await rig.launch([Subgraph([wqe(NOP)])], counter=COUNTER)
    assert (await rig.result()).fault == Fault(Status.BAD_PACKET, packet=0)


@cocotb.test
async def no_wqe_issues_until_the_counter_has_been_read(dut):
    """The counter is in slow memory, and the WQEs in quick memory."""
    rig = await Rig(dut, latency=(600, QUICK)).start()
    program = [Subgraph([wqe(SEND), wqe(WRITE, mode=SIGNAL)])]
    prepare_counter(rig, 9)
    rig.memory.broken = [range(COUNTER, COUNTER + 8)]
    await rig.launch(program, counter=COUNTER)
    assert (await rig.result()).fault == Fault(Status.MEMORY_ERROR, packet=0)
    await rig.bench.cycles(200)
    await rig.recover()
    assert not rig.issued

    rig.memory.broken = []
    await rig.launch(program, counter=COUNTER)
    await rig.bench.cycles(400)
    await rig.control.apply(control.abort())
    assert (await control.read_result(rig.control)).state == RunState.IDLE and not rig.issued

    prepare_counter(rig, 4)
    await rig.run(program, counter=COUNTER)
    assert rig.issued[0, 0, 0] > rig.launched + 600
    assert rig.nics.requests[1]["immediate"] == 4


@pytest.mark.block
@pytest.mark.parametrize(
    ("config", "tests"), [("fpga", "^(?!.*unextended)"), (UNEXTENDED, "unextended")]
)
def test_launches(config, tests):
    run_engine(__name__, config, tests=tests)
