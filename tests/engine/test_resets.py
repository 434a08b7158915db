"""An engine that is reset in mid-run, or has just powered up, behaves as any other does."""

import cocotb
import numpy as np
import pytest

from rtl.spec.engine_registers import COUNTERS, EngineRegisters
from rtl.spec.work import Status
from rtl.spec.wqe import DType, Mode, Opcode
from sim.host import control, engine
from tests.engine.rig import BUFFERS, FLAGS, Rig, Subgraph, run_engine, wqe
from tests.engine.test_engine import blocked, random_wqe, unblock
from tests.engine.test_launches import COUNTER, prepare_counter
from tests.engine.test_sized import COUNTS, sized

SEND, RECV, WRITE, WRITE_IMM, REDUCE, SET, WAIT, NOP = Opcode
LATENCY = 10
SLICED = sized(WRITE, length=3 * 4096, first_slice=128)


async def run_every_unit(rig):
    """Gives the cycles in which each WQE issued and completed, and the counters."""
    rig.memory.write(BUFFERS, np.arange(8, dtype="<i4").tobytes())
    rig.set_flag(COUNTS, 2 * 4096 + 5)
    prepare_counter(rig, 2)
    operands = {"source": BUFFERS, "operand": BUFFERS + 4, "count": 3, "value": 4}
    add = wqe(REDUCE, dtype=DType.INT32, length=4, target=BUFFERS, **operands)
    first = [wqe(NOP), blocked(), SLICED, wqe(WAIT, mode=Mode.SIGNAL, source=FLAGS + 8, count=1)]
    second = [add, unblock(wqe_sync=1), wqe(SET, mode=Mode.SIGNAL, target=FLAGS + 8)]
    await rig.run([Subgraph(first, 128), Subgraph(second, 128)], counter=COUNTER)
    (request,) = rig.nics.requests
    assert (request["local_address"], request["length"], rig.flag(BUFFERS)) == (4096, 4101, 3)
    times = {
        name: (at - rig.launched, rig.completed[name] - rig.launched)
        for name, at in rig.issued.items()
    }
    return times, await engine.read_counters(rig.engine)


async def is_as_new(rig):
    registers = [*COUNTERS, EngineRegisters.LIVE_SLOTS, EngineRegisters.RAM_DATA]
    values = [await rig.engine.read(register) for register in registers]
    waiting = await rig.engine.read(EngineRegisters.QUEUED) >> 32
    work = rig.issued, rig.nics.requests, rig.reads.bytes_read, rig.flag_writes.written
    return not (any(values) or waiting or any(work) or rig.dut.interrupt.value)


async def get_busy(rig, attempt):
    """Leaves the engine at a random point of a run, and sometimes halted, faulted or aborting."""
    rng = rig.random
    rig.nics.delay = lambda request: rng.randrange(200)
    prepare_counter(rig, 1)

    def subgraph():
        wqes = [rng.choice([SLICED, *[random_wqe(rng, index)] * 3]) for index in range(20)]
        return Subgraph(wqes, rng.choice([5, 60]))

    await rig.launch([Subgraph([blocked(2)]), *(subgraph() for _ in range(9))], counter=COUNTER)
    await rig.bench.cycles(rng.randrange(20 + 200 * attempt))
    match attempt % 4:
        case 1:
            await rig.engine.apply(engine.halt())
            await engine.read_ram(rig.engine, 0, 4)
        case 2:
            rig.nics.delay = lambda request: None
            await rig.bench.until(lambda: rig.nics.held)
            rig.nics.release_all(Status.RETRY_EXCEEDED)
            await rig.result()
        case 3:
            aborting = cocotb.start_soon(rig.control.apply(control.abort()))
            await rig.bench.cycles(rng.randrange(5, 12))
            aborting.cancel()


@cocotb.test
async def a_reset_at_any_moment_leaves_nothing_behind(dut):
    rig = await Rig(dut, latency=LATENCY).start()
    assert await is_as_new(rig)
    first = await run_every_unit(rig)
    for attempt in range(12):
        rig = await rig.reset(4, stall=0.3, latency=LATENCY)
        await get_busy(rig, attempt)
        rig = await rig.reset(rig.random.choice([1, 1, 4]), latency=LATENCY)
        assert await is_as_new(rig)
        assert await run_every_unit(rig) == first


@cocotb.test
async def power_up_leaves_nothing_behind(dut):
    rig = await Rig(dut, latency=LATENCY).start()
    assert await is_as_new(rig)
    await run_every_unit(rig)


@pytest.mark.block
@pytest.mark.parametrize(("power_up", "tests"), [("random", "any_moment"), ("ones", "power_up")])
def test_resets(power_up, tests):
    run_engine(__name__, tests=tests, power_up=power_up)
