"""What the figures assume of the clock, of RAMs, and of each block's neighbours."""

import re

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
_FROM_A_REGISTER_PS = 150
_EARLY_PORTS = re.compile(
    r"(\w+\.)?(link|engines_*\d+)_+(fault|finished|finished_stream)|(engine\d+\.)?requests_+valid"
)
"""Outputs of an engine, as it and its neighbours name them, that go into 16-way choices or sums."""


def handover_ps(port: str) -> int:
    """When in the cycle a signal passes from one block to the next. Both are held to this time."""
    return _FROM_A_REGISTER_PS if _EARLY_PORTS.fullmatch(port) else _HALF_A_CYCLE_PS
