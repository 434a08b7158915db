"""The checks of test_export.py on every other export. `make verilog-check` runs them."""

import pytest

from sim.fpga.bundle import TOPS
from tests.fpga.tools import check_with_every_tool, export


@pytest.mark.parametrize("block", ["nmc", "engine", "nic"])
def test_a_block_alone_satisfies_verilator_icarus_and_yosys(tmp_path, block):
    check_with_every_tool(export(tmp_path, "--system", "fpga", "--block", block), TOPS[block])


@pytest.mark.parametrize("system", ["slice", "mtia300"])
def test_a_system_satisfies_verilator_icarus_and_yosys(tmp_path, system):
    check_with_every_tool(export(tmp_path, "--system", system), "mtia")
