"""`make board` trusts only the routed frequency of a clock that has a constraint."""

import pytest

from sim.fpga._ecp5 import frequencies, require_timing
from sim.tools.process import ToolError

PLACED = """\
Info: Max frequency for clock '$glbnet$eth_clocks_rx$TRELLIS_IO_IN': 107.00 MHz (FAIL at 125.00 MHz)
Info: Max frequency for clock                     '$glbnet$sys_clk': 87.02 MHz (PASS at 75.01 MHz)
"""
ROUTED = PLACED.replace("107.00 MHz (FAIL", "140.00 MHz (PASS")


def test_each_clocks_last_line_counts():
    assert frequencies(PLACED + ROUTED) == ROUTED.splitlines()
    require_timing(frequencies(PLACED + ROUTED))


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (ROUTED + PLACED, "eth_clocks_rx.* is too slow"),
        (ROUTED.replace("75.01", "12.00"), "sys_clk has no constraint"),
        ("", "no frequency"),
    ],
)
def test_a_slow_or_unconstrained_clock_is_an_error(log, cause):
    with pytest.raises(ToolError, match=cause):
        require_timing(frequencies(log))
