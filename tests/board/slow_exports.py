"""The options of `mtia verilog` for other boards, under the tools that a user would run."""

import os
import subprocess
import sys

import pytest

from sim.tools.verilator import find_verilator
from tests.fpga.tools import check_with_every_tool, export, icarus_programs


@pytest.mark.parametrize(
    ("options", "simulator"),
    [
        ("--system ecpix5 --frame-fifos --full-axi", "icarus"),
        ("--system fpga --separate --mac-error --grid", "verilator"),
    ],
)
def test_the_example_bench_passes_with_only_the_exported_files(tmp_path, options, simulator):
    folder = export(tmp_path, *options.split(), "--bench")
    check_with_every_tool(folder, "mtia")
    assert "import" in (text := (folder / "example_bench.py").read_text())
    assert not any(f"from {package}" in text for package in ("sim", "rtl", "hccl_compiler"))
    verilator = find_verilator()
    tools = icarus_programs() if simulator == "icarus" else verilator.program.parent
    env = {key: value for key, value in verilator.env.items() if not key.startswith("PYT")}
    env["PATH"] = f"{tools}{os.pathsep}{env['PATH']}"
    command = [sys.executable, "example_bench.py", simulator]
    run = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert run.returncode == 0 and "PASS=1" in run.stdout, run.stdout[-3000:] + run.stderr[-3000:]


def test_a_nic_alone_takes_the_options(tmp_path):
    options = ("--system", "ecpix5", "--block", "nic", "--frame-fifos", "--full-axi")
    check_with_every_tool(export(tmp_path, *options), "mtia_nic_axil")
