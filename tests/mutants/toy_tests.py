"""Tests of the toy, some of them bad on purpose."""

import os

import cocotb
from cocotb.triggers import FallingEdge, RisingEdge

from sim.testbench.bench import Bench


async def start(dut):
    dut.step.value = dut.clear.value = 0
    bench = Bench(dut)
    await bench.start()
    dut.step.value = 1
    return bench


@cocotb.test
async def counts_to_three(dut):
    await start(dut)
    for expected in range(4):
        await FallingEdge(dut.clk)
        assert dut.count.value == expected


@cocotb.test
async def reads_but_does_not_check(dut):
    bench = await start(dut)
    bench.each_cycle(lambda: dut.odd.value)
    await bench.cycles(2)


@cocotb.test
async def waits_with_no_time_out(dut):
    await start(dut)
    await RisingEdge(dut.clk)
    dut.step.value = 0
    await RisingEdge(dut.odd)


@cocotb.test
async def crashes_if_the_count_is_wrong(dut):
    await start(dut)
    await FallingEdge(dut.clk)
    await FallingEdge(dut.clk)
    if dut.count.value != 1:
        os.abort()


@cocotb.test
async def fails_anyway(dut):
    await start(dut)
    raise AssertionError("whatever the design does")
