"""Keeps large memories from swamping the Verilog.

Amaranth spells out the initial value of every word, which takes minutes for megabytes. We drop the
zeros at the end of each memory before conversion, and fill them with a loop afterwards. No block
relies on those zeros: the loop only keeps X out of four-state simulators.
"""

import re
from typing import Any

from amaranth.hdl import Fragment, MemoryInstance

_INIT_CELL = re.compile(r"^ *cell \$meminit_v2 .*?^ *end\n", re.MULTILINE | re.DOTALL)
_DECLARATION = re.compile(
    r"^  reg \[\d+:0\] (?P<name>\S+) +\[(?P<last>\d+):0\];[^\n]*\n"
    r"(?P<init>  initial begin\n.*?^  end\n)?",
    re.MULTILINE | re.DOTALL,
)


def trim_initial_zeros(fragment: Fragment) -> None:
    """Amaranth has no public way to leave words undefined, which is why its version is pinned."""
    design: Any = fragment
    if isinstance(fragment, MemoryInstance):
        words = design._data._init._raw
        used = len(words)
        while used and not words[used - 1]:
            used -= 1
        design._data._init._raw = words[:used]
    for child, *_ in design.subfragments:
        trim_initial_zeros(child)


def correct_word_counts(rtlil: str) -> str:
    """Makes each initialisation cell claim only the words that it still has."""

    def correct(cell: re.Match[str]) -> str:
        bits = re.search(r"connect \\DATA (\d+)'", cell[0])
        width = re.search(r"parameter \\WIDTH (\d+)", cell[0])
        if not bits or not width or bits[1] == "0":
            return ""
        return re.sub(r"(?<=parameter \\WORDS )\d+", str(int(bits[1]) // int(width[1])), cell[0])

    return _INIT_CELL.sub(correct, rtlil)


def fill_with_zeros(verilog: str) -> str:
    def fill(memory: re.Match[str]) -> str:
        first = (memory["init"] or "").count(";")
        if first > int(memory["last"]):
            return memory[0]
        name = memory["name"] + (" " if memory["name"].startswith("\\") else "")
        word = re.sub(r"\W", "_", memory["name"]) + "__word"
        return (
            f"{memory[0]}`ifndef SYNTHESIS\n"
            f"  integer {word};\n"
            f"  initial for ({word} = {first}; {word} <= {memory['last']}; {word} = {word} + 1)\n"
            f"    {name}[{word}] = 0;\n"
            "`endif\n"
        )

    return _DECLARATION.sub(fill, verilog)
