"""`make board` trusts only the routed frequency of a clock that has a constraint."""

import pytest

from sim.fpga._ecp5 import frequencies, require_timing
from sim.tools.process import ToolError

PLACED = """\
Info: Max frequency for clock '$glbnet$eth_clocks_rx$TRELLIS_IO_IN': 107.00 MHz (FAIL at 125.00 MHz)
Info: Max frequency for clock                     '$glbnet$sys_clk': 87.02 MHz (PASS at 75.01 MHz)
Info: Max delay posedge $glbnet$sys_clk   -> posedge $glbnet$eth_clocks_rx$TRELLIS_IO_IN: 9.13 ns
"""
ROUTED = PLACED.replace("107.00 MHz (FAIL", "140.00 MHz (PASS").replace("9.13", "5.13")
LIMITS = {"clock_hz": 75_000_000, "crossing_ns": 8}


def test_each_clocks_last_line_counts():
    assert frequencies(PLACED + ROUTED) == ROUTED.splitlines()[:2]
    require_timing(PLACED + ROUTED, **LIMITS)


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (ROUTED + PLACED, "eth_clocks_rx.* is too slow"),
        (ROUTED.replace("75.01", "12.00"), "sys_clk has no constraint"),
        (ROUTED.replace("75.01", "74.07"), "no clock of 75 MHz"),
        (ROUTED.replace("5.13", "8.20"), "takes 8.20 ns"),
        ("", "no frequency"),
    ],
)
def test_a_wrong_clock_or_a_slow_path_is_an_error(log, cause):
    with pytest.raises(ToolError, match=cause):
        require_timing(log, **LIMITS)
