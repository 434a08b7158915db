"""Whole chips under cocotb. The tests share the simulator that `make sim` builds."""

import subprocess
from pathlib import Path

import cocotb
import pytest
from cocotbext.axi import AxiLiteBus, AxiLiteMaster, AxiResp

from hccl_compiler import Collective, Kind, compile_program
from hccl_compiler.system import SLICE
from rtl.spec.control_registers import ControlRegisters
from rtl.spec.nic_registers import NicRegisters
from rtl.spec.registers import nic_base
from rtl.spec.wqe import DType
from sim.host.driver import Driver
from sim.reference.scoreboard import count_wrong, seeded_inputs
from sim.run import run_program
from sim.testbench.bench import Bench
from sim.testbench.cluster import BenchCluster, build_cluster
from sim.testbench.launcher import parameters, run_testbench

RANKS = 4


def program():
    collective = Collective(
        kind=Kind.ALL_REDUCE, group=tuple(range(RANKS)), count=8009, dtype=DType.FP16
    )
    return compile_program(collective, SLICE, algorithm="direct")


@cocotb.test
@cocotb.parametrize(stall=[0, 0.3])
async def all_reduce_is_right_with_and_without_stalls(dut, stall):
    cluster = BenchCluster(dut, SLICE, RANKS, stall=stall, memory_jitter=int(500 * stall))
    await cluster.bench.start()
    compiled = program()
    inputs = seeded_inputs(compiled, 1)
    outputs, launch = await Driver(cluster).run(compiled, inputs)
    assert count_wrong(compiled, inputs, outputs) == 0
    if not stall:  # two harnesses, in two languages, of one system
        assert launch.cycles == pytest.approx(parameters()["native_cycles"], rel=0.03)


@cocotb.test(timeout_time=10, timeout_unit="us")
async def an_independent_axi_lite_master_reaches_the_registers(dut):
    bench = Bench(dut)
    host = AxiLiteMaster(AxiLiteBus.from_prefix(dut, "s_axil_rank2_host"), dut.clk, dut.rst)
    await bench.start()
    watchdog = ControlRegisters.WATCHDOG.offset
    await host.write_dword(watchdog, 0x1234_5678)
    assert (await host.write(watchdog, b"\xff")).resp == AxiResp.SLVERR
    assert (await host.read(nic_base(1), 4)).resp == AxiResp.SLVERR
    assert await host.read_dword(watchdog) == 0x1234_5678
    assert await host.read_dword(nic_base(0) + NicRegisters.QPS.offset) == SLICE.chip.nic.qps


def test_chips_under_cocotb():
    native = {"native_cycles": run_program(program()).cycles}
    assert run_testbench(build_cluster(SLICE, RANKS), __name__, parameters=native) == 3


def test_make_sim_fills_the_links():
    done = subprocess.run(
        ["make", "sim"], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "TESTS=1 PASS=1 FAIL=0" in done.stdout
    assert "at least 94 required" in done.stdout
