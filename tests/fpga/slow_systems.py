"""The checks of test_export.py on every other export. `make verilog-check` runs them."""

import re

import pytest

from sim.fpga.bundle import TOPS
from tests.compatibility.hardware import ports_of_verilog
from tests.fpga.tools import check_with_every_tool, export


@pytest.mark.parametrize("block", ["nmc", "engine", "nic"])
def test_a_block_alone_satisfies_verilator_icarus_and_yosys(tmp_path, block):
    check_with_every_tool(export(tmp_path, "--system", "fpga", "--block", block), TOPS[block])


def test_a_chip_with_a_grid_satisfies_verilator_icarus_and_yosys(tmp_path):
    check_with_every_tool(export(tmp_path, "--system", "fpga", "--grid"), "mtia")
    ports = ports_of_verilog((tmp_path / "mtia.v").read_text(), "mtia")
    described = re.findall(r"^ \* +(grid_\w+)", (tmp_path / "mtia_registers.h").read_text(), re.M)
    assert sorted(described) == sorted(port for port in ports if port.startswith("grid")) != []


@pytest.mark.parametrize("system", ["slice", "mtia300"])
def test_a_system_satisfies_verilator_icarus_and_yosys(tmp_path, system):
    check_with_every_tool(export(tmp_path, "--system", system), "mtia")
