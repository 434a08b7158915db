"""The cocotb test behind `make sim`: runs a program file on a cluster, and checks it."""

import json
from pathlib import Path
from typing import Any

import cocotb

from hccl_compiler.program_file import load_program
from sim.host.driver import Driver
from sim.reference.scoreboard import count_wrong, seeded_inputs
from sim.testbench.cluster import BenchCluster
from sim.testbench.launcher import parameters
from sim.testbench.links import steady_gb_per_s


@cocotb.test
async def collective_is_right_and_links_are_full(dut: Any) -> None:
    given = parameters()
    program = load_program(given["program"], verify=False)
    cluster = BenchCluster(dut, program.system, program.ranks)
    await cluster.bench.start()

    inputs = seeded_inputs(program, given["seed"])
    outputs, launch = await Driver(cluster).run(program, inputs)
    wrong = count_wrong(program, inputs, outputs)
    clock_hz = program.system.chip.clock_hz
    rates = [steady_gb_per_s(link, clock_hz) for link in cluster.links.values()]
    report = {"cycles": launch.cycles, "wrong": wrong, "rates": rates}
    Path(given["report"]).write_text(json.dumps(report))

    assert wrong == 0, f"{wrong} elements are wrong"
    for rank, host in enumerate(cluster.hosts):
        during = [at for at in host.accesses if launch.started < at <= launch.interrupts[rank]]
        assert len(during) <= 1, f"rank {rank}'s host did more than launch before the interrupt"
    if least := given["least_gb_per_s"]:
        for link, rate in zip(cluster.links, rates, strict=True):
            assert rate and rate >= least, f"(rank, NIC) {link} sent {rate} GB/s, not {least}"
