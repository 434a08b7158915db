"""The NMC's own tests, on its netlist for UltraScale+. `make verilog-check` runs them."""

from dataclasses import asdict

from hccl_compiler.system import FPGA
from sim.fpga.bundle import bundle
from sim.make.synth import SYNTHESIZE
from sim.testbench.launcher import build_verilog_testbench, run_testbench
from sim.tools.yosys import run_yosys, yosys_programs

# Yosys has no simulation model of a block RAM, so the buffers go into LUTs.
SCRIPT = f"{SYNTHESIZE} -nobram -top mtia_nmc\nsplitnets\nwrite_verilog -noattr netlist.v"
CONTROL = """`verilator_config
public_flat_rw -module "mtia_nmc" -port "*"
lint_off -file "*cells.v"
lint_off -rule PINMISSING // unused outputs of cells
lint_off -rule MULTIDRIVEN // a flip-flop's model also sets its output in an initial block
lint_off -rule SPECIFYIGN // the models' timing
lint_off -rule UNOPTFLAT -file "*cells.v" // one bit of a carry cell leads to another
"""


def test_the_synthesized_nmc_passes_the_tests_of_the_nmc():
    netlist = (run_yosys(bundle(FPGA, "nmc"), SCRIPT) / "netlist.v").read_text()
    assert "always" not in netlist
    cells = yosys_programs().parent / "share" / "yosys" / "xilinx" / "cells_sim.v"
    files = {"netlist.v": netlist, "cells.v": cells.read_text(), "control.vlt": CONTROL}
    simulator = build_verilog_testbench("mtia_nmc", files)
    assert run_testbench(simulator, "tests.nmc.test_nmc", parameters=asdict(FPGA.chip.nmc)) > 10
