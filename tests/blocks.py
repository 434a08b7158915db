"""How every block's cocotb tests run: from random power-up values, with assertions on.

Mark a test that calls `run_block` with `pytest.mark.block`, and `make coverage` and
`make mutants` run it too.
"""

import functools

from rtl.export.ports import standard_ports
from sim.testbench._blocks import BlockRun
from sim.testbench._power_up import NO_INITIAL_VALUES, without_initial_values
from sim.tools import verilator
from sim.tools.sources import verilog_files
from tests.power_up import power_up_plusargs


def run_block(design, name, test_module, *, tests=None, parameters=None, power_up="random"):
    """`power_up` is "ones", or any other name for a set of random bits."""
    plusargs = power_up_plusargs("ones" if power_up == "ones" else f"{test_module} {power_up}")
    start(design, name, test_module, tests, parameters or {}, plusargs)


def start(design, name, test_module, tests, parameters, plusargs):
    """`make mutants` replaces this, to run the tests its own way."""
    BlockRun(
        name, *_sources(design, name), test_module, tests, parameters, plusargs
    ).run_or_record()


@functools.cache
def _sources(design, name):
    ports = ["clk", "rst", *(port.name for port in standard_ports(design))]
    files = without_initial_values(verilog_files(design, name))
    directives, arguments = verilator._lane_sharing(files)
    directives += [f'public_flat_rw -module "{name}" -var "{port}"' for port in ports]
    files["control.vlt"] = verilator.control_file(*directives)
    return files, [*arguments, *NO_INITIAL_VALUES]
