"""Takes the initial values out of Verilog, so that Verilator can power it up as an ASIC does.

Registers and RAMs then start at zero, unless a run's plusargs ask for ones or for random bits.
"""

import re
from collections.abc import Mapping

NO_INITIAL_VALUES = ("--x-initial", "unique")
"""For Verilator."""

# Yosys's own $auto registers only start its always blocks.
_INITIAL_VALUE = re.compile(r"^(  reg (?!\\\$auto).*?) = [^;]*;", re.MULTILINE)
_RAM_FILL = re.compile(r"^  initial for \(\w+__word .*\n.*\n", re.MULTILINE)


def without_initial_values(files: Mapping[str, str]) -> dict[str, str]:
    return {
        name: _RAM_FILL.sub("", _INITIAL_VALUE.sub(r"\1;", text)) for name, text in files.items()
    }
