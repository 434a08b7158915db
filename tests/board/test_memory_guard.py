"""The guard between the chip and a DRAM controller that would wrap addresses around."""

import cocotb
import pytest

from rtl.common.buses import AXI_PAGE_BYTES, AxiResponse
from rtl.spec._board import BoardRegisters
from tests.board.parts import MEMORY_BYTES, run
from tests.board.surroundings import WIDTH, ChipMaster, Host, board_bench

PAGES = MEMORY_BYTES // AXI_PAGE_BYTES
PAST_THE_END = [PAGES << bit for bit in range(0, 48, 4)] + [(1 << 63) // AXI_PAGE_BYTES]


@pytest.mark.block
@pytest.mark.parametrize(("power_up", "tests"), [("random", None), ("ones", "started")])
def test_memory_guard(power_up, tests):
    run(__name__, tests=tests, power_up=power_up)


async def start(dut, stall):
    bench = board_bench(dut)
    host, chip = Host(bench, stall=0), ChipMaster(bench, stall)
    await bench.start()
    return bench, host, chip


@cocotb.test
@cocotb.parametrize(stall=[0, 0.6])
async def only_memory_that_is_there_and_started_is_used(dut, stall):
    bench, host, chip = await start(dut, stall)
    pages = [*range(PAGES), *PAST_THE_END]
    bursts = chip.random_bursts(bench.random.sample(pages, len(pages)))
    bursts[MEMORY_BYTES - WIDTH] = b"the last beat..."
    refusals = [AxiResponse.DECERR] * len(bursts)
    assert await chip.write(bursts) == await chip.read(bursts) == refusals
    assert not chip.written

    await host.write(BoardRegisters.DRAM_READY, 1)
    inside = {address: data for address, data in bursts.items() if address < MEMORY_BYTES}
    responses = [AxiResponse.OKAY if at in inside else AxiResponse.DECERR for at in bursts]
    assert await chip.write(bursts) == responses
    assert await chip.read(bursts) == [inside.get(at, AxiResponse.DECERR) for at in bursts]
    assert chip.written == [(address, len(data)) for address, data in inside.items()]


@cocotb.test
async def an_error_of_memory_itself_reaches_the_chip(dut):
    _, host, chip = await start(dut, stall=0)
    await host.write(BoardRegisters.DRAM_READY, 1)
    chip.memory.broken.append(range(MEMORY_BYTES))
    burst = chip.random_bursts([0])
    assert await chip.write(burst) == await chip.read(burst) == [AxiResponse.SLVERR]


@cocotb.test
async def a_reset_in_the_middle_of_bursts_leaves_no_verdict_behind(dut):
    bench, host, chip = await start(dut, stall=0.3)
    for _ in range(10):
        for begin in (chip.begin_writes, chip.begin_reads):
            begin(chip.random_bursts(PAST_THE_END))
        await bench.cycles(bench.random.randint(3, 60))
        await bench.reset(cycles=2)
        host, chip = Host(bench, stall=0), ChipMaster(bench, stall=0.3)
        bursts = chip.random_bursts(range(3))
        assert await chip.write(bursts) == [AxiResponse.DECERR] * 3  # the DRAM must start again
        await host.write(BoardRegisters.DRAM_READY, 1)
        assert await chip.write(bursts) == [AxiResponse.OKAY] * 3
        assert await chip.read(bursts) == list(bursts.values())
