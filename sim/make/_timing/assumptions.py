"""What the figures assume of the clock, of RAMs, and of each block's neighbours."""

from rtl.nmc.reducer import LANE_MODULE
from rtl.spec.config import MTIA300

PERIOD_PS = 1e12 / MTIA300.clock_hz
CLOCK_SLEW_PS = 20

# From fakeram7_256x256.lib, in the ASAP7 platform of OpenROAD-flow-scripts.
RAM_ACCESS_PS = 218
RAM_SETUP_PS = 50
RAM_PIN_FF = 5
RAM_SLEW_PS_BY_FF = {5: 9, 500: 227}
"""From 20% to 80% of the swing."""
RAM_COLUMNS = 256
"""A wider RAM is several, each with address and enable pins of its own."""

FLIP_FLOP_MEMORY_BITS = 1024
"""A memory no larger, with both its sides rounded up to powers of two, is built of flip-flops."""

_HALF_A_CYCLE_PS = 263
_LANE_INPUT_PS = 200


def handover_ps(module: str, *, is_input: bool) -> int:
    """When in the cycle a signal crosses a port of `module`. Both sides are held to this time."""
    # A lane's controls start at registers just outside it, and fan out widely inside.
    return _LANE_INPUT_PS if is_input and module == LANE_MODULE else _HALF_A_CYCLE_PS
