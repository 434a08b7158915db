"""The host port, the register routers, the on-chip network and the chiplets."""

import functools
import itertools

import cocotb
import pytest

from rtl.common.buses import AxiResponse
from rtl.engine.link import Subgraph
from rtl.spec.control_registers import ControlRegisters
from rtl.spec.layout import unpack
from rtl.spec.registers import ADDRESS_BITS, BLOCK_BYTES, CONTROL_BASE
from rtl.spec.work import Status
from sim.host import control
from sim.host.bus import Block, BusError
from sim.host.control import Fault
from tests.blocks import run_block
from tests.chip.glue import CONFIG, Glue, Rig
from tests.control.rig import descriptor, packet

SCRATCH = ControlRegisters.SCRATCH.offset


@functools.cache
def design():
    return Glue(CONFIG)


@pytest.mark.block
@pytest.mark.parametrize(("power_up", "tests"), [("random", None), ("ones", "a_reset")])
def test_glue(power_up, tests):
    run_block(design(), "glue", __name__, tests=tests, power_up=power_up)


async def reaches_its_block(rig, block):
    rng = rig.bench.random
    address, word = block.base + rng.randrange(BLOCK_BYTES), rng.getrandbits(32)
    await rig.host.write(address, word)
    answer = await rig.host.read(address)
    write, read = block.accesses
    assert (write["address"], write["write"], write["data"]) == (address, 1, word)
    assert (read["address"], read["write"], read["answer"]) == (address, 0, answer)
    block.accesses.clear()
    assert not any(other.accesses for other in rig.blocks)


@cocotb.test
@cocotb.parametrize(stall=[0.0, 0.5])
async def each_access_reaches_its_own_block_and_no_other(dut, stall):
    rig = await Rig(dut, stall).start()
    await rig.host.write(SCRATCH, 0x1234_5678)
    for block in rig.blocks * 3:
        await reaches_its_block(rig, block)
    assert await rig.host.read(SCRATCH) == 0x1234_5678


@cocotb.test
async def what_no_block_accepts_is_refused(dut):
    rig = await Rig(dut).start()
    bases = {CONTROL_BASE, *(block.base for block in rig.blocks)}
    near = {base ^ 1 << bit for base in bases for bit in range(12, ADDRESS_BITS)} - bases
    for base in sorted(near):
        with pytest.raises(BusError):
            await rig.host.write(base + SCRATCH, 1)
    assert not any(block.accesses for block in rig.blocks)
    assert await rig.host.read(SCRATCH) == 0
    for block in rig.blocks:
        block.refuses = True
        with pytest.raises(BusError):
            await rig.host.read(block.base)


@cocotb.test
async def a_write_of_part_of_a_word_is_refused_and_reaches_no_block(dut):
    rig = await Rig(dut).start()
    block, host = rig.blocks[0], rig.host
    for strobes in range(15):
        host._aw.queue.append((block.base,))
        host._w.queue.append((0, strobes))
    await rig.bench.until(lambda: len(host._answers) == 15)
    assert {response for response, _ in host._answers} == {AxiResponse.SLVERR.value}
    host._answers.clear()
    await reaches_its_block(rig, block)


@cocotb.test
async def reads_and_writes_that_come_together_take_turns(dut):
    rig = await Rig(dut).start()
    block, host = rig.blocks[-1], rig.host
    for address in range(block.base, block.base + 32, 8):
        host._aw.queue.append((address,))
        host._w.queue.append((0, 0b1111))
        host._ar.queue.append((address + 4,))
    await rig.bench.until(lambda: len(host._answers) == 8)
    assert [(each["address"] - block.base, each["write"]) for each in block.accesses] == [
        (4 * n, 1 - n % 2) for n in range(8)
    ]


@cocotb.test
@cocotb.parametrize(stall=[0.0, 0.7])
async def any_engine_reaches_any_nic_in_order_and_hears_back(dut, stall):
    rig = await Rig(dut, stall).start()
    rig.post_at_random(60)
    await rig.deliver_all()


@cocotb.test
async def the_engines_share_a_request_every_other_cycle_equally(dut):
    rig = await Rig(dut).start()
    nic = rig.nics[-1]
    nic.holds = True
    for engine in rig.engines * (CONFIG.engine_credits + 1):
        engine.post(CONFIG.nics - 1)
    await rig.bench.cycles(120)
    assert len(nic.requests) == CONFIG.nic.work_requests
    assert {later - earlier for earlier, later in itertools.pairwise(nic.cycles)} == {2}
    for engine in rig.engines:
        places = [nic.requests.index(request) for _, request in engine.posted]
        assert {later - earlier for earlier, later in itertools.pairwise(places)} == {3}
    nic.holds = False
    await rig.deliver_all()


@cocotb.test
async def a_failed_qp_of_any_nic_holds_back_all_requests_until_an_abort(dut):
    rig = await Rig(dut).start()
    block = Block(rig.host)
    run = packet(*(descriptor(engine=n, count=n) for n in range(CONFIG.engines)))
    rig.memory.write(0, run)
    for number, nic in enumerate(rig.nics):
        await block.apply(control.prepare(0, len(run)) + control.launch())
        rig.post_at_random(15)
        await rig.bench.cycles(30)
        nic.status.set(Status.MEMORY_ERROR)
        nic.qp.set(number + 5)
        await rig.bench.cycles(5)  # the news takes two, and a chiplet holds two requests
        arrived = [len(each.requests) for each in rig.nics]
        await rig.bench.until(lambda: dut.irq.value)
        fault = (await control.read_result(block)).fault
        assert fault == Fault(Status.MEMORY_ERROR, packet=0, nic=number, qp=number + 5)
        nic.status.set(Status.SUCCESS)
        await rig.bench.cycles(10)
        assert [len(each.requests) for each in rig.nics] == arrived
        assert sum(arrived) < sum(len(engine.posted) for engine in rig.engines)
        await block.apply(control.abort())
        await rig.deliver_all()
    for number, engine in enumerate(rig.engines):
        assert [unpack(Subgraph, bits)["count"] for bits in engine.subgraphs] == [number] * 4


@cocotb.test
async def a_reset_at_any_moment_leaves_nothing_behind(dut):
    rig = await Rig(dut, stall=0.5).start()
    rng = rig.bench.random
    for delay in range(1, 25):
        rig.post_at_random(20)
        await rig.bench.cycles(rng.randrange(40))
        address = rng.choice([*(block.base for block in rig.blocks), SCRATCH])
        access = cocotb.start_soon(
            rig.host.write(address, 1) if delay % 2 else rig.host.read(address)
        )
        await rig.bench.cycles(delay // 2 + 1)
        access.cancel()
        await rig.reset(cycles=1)
        await rig.bench.cycles(12)
        assert not rig.host.accesses and not any(block.accesses for block in rig.blocks)
        assert not any(nic.requests for nic in rig.nics)
        assert not any(engine.outcomes for engine in rig.engines)
        rig.post_at_random(3)
        await reaches_its_block(rig, rng.choice(rig.blocks))
        await rig.deliver_all()
