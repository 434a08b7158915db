"""Has Yosys flatten a block to registers, RAMs and bitwise logic."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from sim.make._timing.assumptions import FLIP_FLOP_MEMORY_BITS
from sim.tools.yosys import run_yosys

REGISTER_MARK = "register"
"""An attribute of the wire that the RTL declares as a register, which its other names lack."""

_BITWISE = ("$not", "$and", "$or", "$xor", "$mux", "$pmux", "$dff", "$mem_v2")
"""These stay a word wide, as Yosys would take most of a minute to cut them into bits."""


def synthesize(files: Mapping[str, str], top: str, without: Sequence[str]) -> dict[str, Any]:
    """The module `top` in Yosys's JSON. Instances of the modules in `without` stay as cells."""
    depths = [1 << power for power in range(FLIP_FLOP_MEMORY_BITS.bit_length())]
    small = (f"r:SIZE<={depth} r:WIDTH<={FLIP_FLOP_MEMORY_BITS // depth} %i" for depth in depths)
    but_bitwise = " ".join(f"t:{kind} %d" for kind in _BITWISE)
    script = f"""
        {"".join(f"blackbox {module}; " for module in without)}
        hierarchy -check -top {top}
        proc -norom -noopt
        setattr -set {REGISTER_MARK} 1 t:$dff %co:+[Q] w:* %i
        # No optimization may rest on a value at power-up.
        setattr -unset init
        flatten -noscopeinfo
        opt_expr
        opt_clean
        opt_reduce
        memory_collect
        # Small memories become flip-flops, and later so do ROMs and those with unclocked reads.
        memory_map {" ".join(small)}
        opt -fast
        memory_dff
        memory_share -nosat -nowiden
        memory_map r:RD_CLK_ENABLE<1 r:WR_PORTS<1
        opt_muxtree
        opt_reduce
        opt_merge
        opt_dff
        wreduce
        opt_clean
        alumacc
        maccmap
        dffunmap
        techmap -map +/techmap.v -map +/choices/sklansky.v t:$* {but_bitwise}
        setattr -unset src
        json -o block.json {top}
    """
    return json.loads((run_yosys(files, script) / "block.json").read_text())["modules"][top]
