"""How every block's cocotb tests run: from random power-up values, with assertions on.

Mark a test that calls `run_block` with `pytest.mark.block`, and `make coverage` and
`make mutants` run it too.
"""

import functools

from sim.testbench.launcher import build_testbench, run_testbench
from tests.power_up import power_up_plusargs


def run_block(design, name, test_module, *, tests=None, parameters=None, power_up="random"):
    """`power_up` is "ones", or any other name for a set of random bits."""
    plusargs = power_up_plusargs("ones" if power_up == "ones" else f"{test_module} {power_up}")
    start(design, name, test_module, tests, parameters or {}, plusargs)


def start(design, name, test_module, tests, parameters, plusargs):
    """`collect_runs` replaces this, to find the tests without running them."""
    simulator = _simulator(design, name)
    run_testbench(simulator, test_module, tests=tests, parameters=parameters, plusargs=plusargs)


@functools.cache
def _simulator(design, name):
    return build_testbench(design, name, _initial_values=False)
