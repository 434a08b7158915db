"""Whole chips under cocotb, from random power-up values, in the simulator of `make sim`."""

import functools
import re
import shlex
import subprocess
from pathlib import Path

import cocotb
import numpy as np
import pytest
from cocotbext.axi import AxiLiteBus, AxiLiteMaster, AxiResp

from hccl_compiler import (
    Collective,
    Graph,
    HcclError,
    Kind,
    ProgramBuilder,
    compile_graph,
    compile_program,
)
from hccl_compiler.grid import vector_add
from hccl_compiler.program_file import save_program
from hccl_compiler.system import SLICE
from rtl.export.ports import standard_ports
from rtl.spec.control_registers import ControlRegisters
from rtl.spec.nic_registers import NicRegisters
from rtl.spec.registers import nic_base
from rtl.spec.wqe import DType
from sim.host._tasks import task_cycles
from sim.host.driver import Driver
from sim.make import sim as make_sim
from sim.reference.scoreboard import count_wrong, seeded_inputs
from sim.run import run_program
from sim.testbench.bench import Bench
from sim.testbench.cluster import BenchCluster, Chips, build_cluster
from sim.testbench.launcher import parameters, run_testbench
from tests.power_up import power_up_plusargs

RANKS = 4
ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "docs" / "examples"


@functools.cache
def simulator():
    return build_cluster(SLICE, RANKS)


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
    for port in standard_ports(Chips(SLICE.chip, RANKS, grid=True)):
        if port.is_input:
            dut[port.name].value = 0
    host = AxiLiteMaster(AxiLiteBus.from_prefix(dut, "s_axil_rank2_host"), dut.clk, dut.rst)
    await bench.start()
    watchdog = ControlRegisters.WATCHDOG.offset
    await host.write_dword(watchdog, 0x1234_5678)
    assert (await host.write(watchdog, b"\xff")).resp == AxiResp.SLVERR
    assert (await host.read(nic_base(1), 4)).resp == AxiResp.SLVERR
    assert await host.read_dword(watchdog) == 0x1234_5678
    assert await host.read_dword(nic_base(0) + NicRegisters.QPS.offset) == SLICE.chip.nic.qps


def kernel_beside_a_copy():
    """Each slows the other. A timed task follows the copy."""
    builder, size = ProgramBuilder(SLICE, RANKS), 64 << 10
    source, target = (builder.buffer(name, size).address for name in ("source", "target"))
    builder.packet(0, 0, stream=1, task=builder.task("add", kernel=vector_add(4096), steps=3))
    builder.subgraph(0, packet=1).copy(target, source, size)
    builder.packet(0, 2, task=builder.task("timed", cycles=50))
    return builder.build()


@cocotb.test
async def a_kernel_shares_memory_as_in_the_native_harness(dut):
    cluster = BenchCluster(dut, SLICE, RANKS)
    await cluster.bench.start()
    _, launch = await Driver(cluster).run(kernel_beside_a_copy())
    found = task_cycles(cluster._task_logs, launch.started)
    assert found == pytest.approx(np.array(parameters()["native_tasks"]), rel=0.03, abs=0.1)
    assert found[1, 3] - found[1, 2] == 50


@cocotb.test
async def a_failed_task_is_named_and_the_others_are_cancelled(dut):
    cluster = BenchCluster(dut, SLICE, RANKS, stall=0.3)
    await cluster.bench.start()
    builder, driver = ProgramBuilder(SLICE, RANKS), Driver(cluster)
    endless = builder.task("endless", kernel=vector_add(), steps=10**6)
    builder.packet(1, 0, task=builder.task("wrong", lambda rank: 1 / 0, cycles=20))
    for stream in range(3):
        builder.packet(0, stream, stream=stream, task=endless)
    with pytest.raises(HcclError, match="task 'wrong' on rank 1 raised ZeroDivisionError"):
        await driver.run(builder.build())

    builder = ProgramBuilder(SLICE, RANKS)
    builder.packet(0, 0, task=builder.task("unknown to the grid"))
    await driver.load(builder.build())
    cluster.grids[0].load(program(), 0)
    with pytest.raises(HcclError, match="the grid of rank 0 knows no task 0"):
        await driver.launch()


def test_chips_under_cocotb(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    native = {
        "native_cycles": run_program(program()).cycles,
        "native_tasks": run_program(kernel_beside_a_copy()).task_cycles.tolist(),
    }
    modules, junk = f"{__name__},cocotb_grid", power_up_plusargs("random")
    assert run_testbench(simulator(), modules, parameters=native, plusargs=junk) == 6


@pytest.fixture
def make(monkeypatch, tmp_path, capfd):
    """Runs the command of `make sim` in this process, which spares elaborating the chips again."""
    monkeypatch.setattr(make_sim, "build_cluster", lambda *_, waves: simulator())
    monkeypatch.chdir(tmp_path)

    def run(variables):
        dry = ["make", "--dry-run", "--no-print-directory", "--old-file=.venv/.ready", "sim"]
        dry += variables.split()
        words = shlex.split(subprocess.check_output(dry, cwd=ROOT, text=True).replace("\\\n", ""))
        arguments = words[words.index("sim.make.sim") + 1 :]
        assert make_sim.app(arguments, standalone_mode=False) == 0, capfd.readouterr().out
        return capfd.readouterr().out

    return run


def test_make_sim_stores_the_splits_of_a_dynamic_program(make):
    Path("splits.txt").write_text("0 1 0 0\n0 0 0 0\n7 0 0 25\n0 0 0 3\n")
    assert "all_to_all_v   128 B of fp32" in make("SPLITS=splits.txt DYNAMIC=1 SIZE=1K")


def test_make_sim_says_that_it_has_no_spines(make):
    network = "scale_up_nics = 0\nscale_out_nics = 1\nscale_out_latency_ns = 300\nrack_size = 2"
    Path("racks.toml").write_text(f"[network]\n{network}\nspines = 3")
    shown = make("SYSTEM=racks.toml SIZE=1K")
    assert "right: agrees" in shown and "warning        network.spines = 3 is ignored" in shown


def test_make_sim_launches_a_graph_again_with_skew(make):
    def double(rank, x):
        return 2 * x

    graph = Graph(SLICE, RANKS)
    x, y = graph.input("x", 64), graph.tensor("y", 64)
    graph.compute("twice", reads=x, writes=y, function=double, time_us=0.1, stream="compute")
    save_program(compiled := compile_graph(graph), "graph.hccl")
    Path("tasks.py").write_text("def double(rank, x): return 2 * x")
    with pytest.raises(HcclError, match="needs the function 'double'"):
        make("PROGRAM=graph.hccl")
    shown = make("PROGRAM=graph.hccl FUNCTIONS=tasks.py REPEAT=3 SKEW=0.2")
    assert "3, with ranks up to 0.2 us late" in shown and "right: agrees" in shown
    cycles = int(re.search(r"\(([\d,]+) cycles\) on average", shown)[1].replace(",", ""))
    assert cycles == pytest.approx(run_program(compiled, repeat=3, skew_us=0.2).cycles, rel=0.03)


def test_make_sim_fills_the_links():
    done = subprocess.run(["make", "sim"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "TESTS=1 PASS=1 FAIL=0" in done.stdout
    assert "at least 94 required" in done.stdout
