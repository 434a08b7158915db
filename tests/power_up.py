"""Chooses the junk that registers and RAMs power up with, in a build with no initial values."""

import zlib


def power_up_plusargs(name):
    """`name` is "ones", or any other name for a set of random bits."""
    seed = zlib.crc32(name.encode()) % 2**30 + 1
    return [f"+verilator+rand+reset+{1 if name == 'ones' else 2}", f"+verilator+seed+{seed}"]
