"""Lets the harness run a whole cycle of a block in one call of Verilator's `eval`.

Each call works out again all the logic that follows an input, so two calls a cycle are slower.
"""

import re

from rtl.export._modules import MODULE

_CLOCK = re.compile(r"(?<![.\w])clk\b")  # the net, and not a submodule's port of that name
_PORT = "  input clk;\n  wire clk;\n"
_TICK = """\
  input tick;
  reg ticked = 0;
  wire block_clk = clk & (tick == ticked);
  always @(negedge block_clk) ticked <= tick;
"""


def with_tick(verilog: str) -> str:
    """Gives the first module an input `tick`.

    While `clk` is high, each change of `tick` makes the block's clock fall, and rise again at once.
    """

    def rewrite(module: re.Match[str]) -> str:
        header, body = module[0].split(_PORT)
        return header.replace("(", "(tick, ", 1) + _PORT + _TICK + _CLOCK.sub("block_clk", body)

    return MODULE.sub(rewrite, verilog, count=1)
