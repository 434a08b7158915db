"""Simulates Verilog whose registers and RAMs power up with junk, as an ASIC's do."""

import re
import zlib

NO_INITIAL_VALUES = ("--x-initial", "unique")
"""For Verilator."""

# Yosys's own $auto registers only start its always blocks.
_INITIAL_VALUE = re.compile(r"^(  reg (?!\\\$auto).*?) = [^;]*;", re.MULTILINE)
_RAM_FILL = re.compile(r"^  initial for \(\w+__word .*\n.*\n", re.MULTILINE)


def without_initial_values(files):
    return {
        name: _RAM_FILL.sub("", _INITIAL_VALUE.sub(r"\1;", text)) for name, text in files.items()
    }


def power_up_plusargs(name):
    """`name` is "ones", or any other name for a set of random bits."""
    seed = zlib.crc32(name.encode()) % 2**30 + 1
    return [f"+verilator+rand+reset+{1 if name == 'ones' else 2}", f"+verilator+seed+{seed}"]
