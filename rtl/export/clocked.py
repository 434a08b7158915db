"""Rewrites Yosys's registers as a person would write them.

Yosys gives each register a combinational block that works out its next value, and a clocked line
that loads it. Folded into one `if (enable) q <= d`, that is half as long, and a simulator no longer
computes and copies values that are not loaded.
"""

import re
from collections import Counter

from rtl.export._modules import MODULE

_TEMPORARY = r"\\\$\d+ "
_LOAD = re.compile(rf"^  always (@\(\w+ .+\))\n    (\S+ ?) <= ({_TEMPORARY});\n", re.MULTILINE)
_NEXT_VALUE = re.compile(
    r"^  always @\* begin\n    if \(\S+ \) begin end\n"
    rf"(    ({_TEMPORARY}).*\n(?:    .*\n)*)  end\n",
    re.MULTILINE,
)
_DECLARATION = re.compile(rf"^  reg (?:\[\d+:0\] )?({_TEMPORARY});\n", re.MULTILINE)


def fold_registers(verilog: str) -> str:
    return MODULE.sub(lambda module: _fold_module(module[0]), verilog)


def _fold_module(module: str) -> str:
    registers = {temporary: (edge, register) for edge, register, temporary in _LOAD.findall(module)}
    mentions = Counter(re.findall(_TEMPORARY, module))
    folded: set[str] = set()

    def fold(block: re.Match[str]) -> str:
        body, temporary = block[1], block[2]
        if temporary not in registers:
            return block[0]
        edge, register = registers[temporary]
        target = re.compile(rf"^( +){re.escape(temporary)}( ?\[[\d:]+\])? = ", re.MULTILINE)
        body, assignments = target.subn(lambda at: f"{at[1]}{register}{at[2] or ''} <= ", body)
        if mentions[temporary] != assignments + 2:  # its declaration and its load are the other two
            return block[0]
        folded.add(temporary)
        body = body.removeprefix(f"    {register} <= {register};\n")
        return f"  always {edge} begin\n{body}  end\n"

    module = _NEXT_VALUE.sub(fold, module)
    module = _LOAD.sub(lambda load: "" if load[3] in folded else load[0], module)
    return _DECLARATION.sub(lambda line: "" if line[1] in folded else line[0], module)
