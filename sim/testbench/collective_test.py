"""The cocotb test behind `make sim`: runs a program file on a cluster, and checks it."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import cocotb
import numpy as np
from numpy.typing import NDArray

from hccl_compiler.program import Program
from hccl_compiler.program_file import load_program
from sim.host._relaunch import Relaunch
from sim.host._tasks import task_cycles
from sim.host.driver import Driver
from sim.inputs._data import RunData
from sim.inputs._functions import with_functions
from sim.inputs._launches import Launches
from sim.reference._ledger import Ledger
from sim.results._finishing import with_last_checked, with_splits
from sim.results.result import Result
from sim.testbench._hosts import run_hosts
from sim.testbench.cluster import BenchCluster
from sim.testbench.launcher import parameters
from sim.testbench.links import steady_gb_per_s

_Cycles = NDArray[np.int64]
"""By launch and rank, on the cluster's clock."""


@cocotb.test
async def collective_is_right_and_links_are_full(dut: Any) -> None:
    given = parameters()
    program = load_program(given["program"], verify=False)
    if functions := given.get("functions"):
        program = with_functions(program, Path(functions))
    cluster = BenchCluster(dut, program.system, program.ranks)
    await cluster.bench.start()

    data = RunData(program, None, given["seed"], given.get("splits"))
    launches = Launches(**given.get("launches", {}))
    if launches.is_single:
        result, starts, interrupts = await _launch_once(cluster, program, data)
    else:
        result, starts, interrupts = await _launch_apart(
            cluster, program, data, launches, given["seed"]
        )
    result = replace(result, task_cycles=task_cycles(cluster._task_logs, int(starts[-1].min())))
    result = with_splits(with_last_checked(result, data), data).with_warnings(cluster.warnings)
    clock_hz = program.system.chip.clock_hz
    rates = [steady_gb_per_s(link, clock_hz) for link in cluster.links.values()]
    report = {"cycles": result.cycles, "wrong": result.wrong, "rates": rates}
    Path(given["report"]).write_text(json.dumps(report | {"summary": result.summary()}))

    assert result.wrong == 0, f"{result.wrong} elements are wrong"
    for rank, host in enumerate(cluster.hosts):
        ends = np.searchsorted(host.accesses, [starts[:, rank], interrupts[:, rank]], "right")
        most = np.max(ends[1] - ends[0])
        assert most <= 1, f"rank {rank}'s host did more than launch before the interrupt"
    if least := given["least_gb_per_s"]:
        for link, rate in zip(cluster.links, rates, strict=True):
            assert rate and rate >= least, f"(rank, NIC) {link} sent {rate} GB/s, not {least}"


async def _launch_once(
    cluster: BenchCluster, program: Program, data: RunData
) -> tuple[Result, _Cycles, _Cycles]:
    """Gives the result, yet to be checked, and the cycles of the starts and of the interrupts."""
    outputs, launch = await Driver(cluster).run(program, [list(arrays) for arrays in data(0)])
    result = Result(program=program, engine="rtl", wall_s=0, outputs=outputs, cycles=launch.cycles)
    interrupts = np.array([[launch.interrupts[rank] for rank in range(program.ranks)]])
    return result, np.full_like(interrupts, launch.started), interrupts


async def _launch_apart(
    cluster: BenchCluster, program: Program, data: RunData, launches: Launches, seed: int
) -> tuple[Result, _Cycles, _Cycles]:
    driver, delays = Driver(cluster), launches.delays(program, seed)
    await driver.load(program, launches=len(delays), skew_cycles=int(delays.max()))
    ledger = Ledger(program, data, launches.count, check=True)
    run = Relaunch(driver, delays, ledger)
    if not await run_hosts(cluster, run.serve, driver.patience_cycles):
        await driver._give_up()
    outputs, wrong = ledger.last_outputs, ledger.wrong
    result = Result(program=program, engine="rtl", wall_s=0, outputs=outputs, wrong=wrong)
    timed = result._of_launches(launches, run.interrupts)
    return timed, run.origin + run.starts, run.origin + run.interrupts
