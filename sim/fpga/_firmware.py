"""Gives the RAMs of an exported engine other firmware, as their initial contents."""

import re
import struct

from rtl.chip.chip import ENGINE_MODULE
from rtl.engine.firmware import Firmware
from rtl.export.memories import fill_with_zeros
from rtl.spec.registers import WORD_BYTES


def with_firmware(files: dict[str, str], firmware: Firmware) -> dict[str, str]:
    """Only the RAMs of an export depend on the firmware, so it need not be converted again."""
    name = f"{ENGINE_MODULE}.v"
    verilog = _with_contents(files[name], "code_ram", firmware.code)
    return files | {name: _with_contents(verilog, "data_ram", firmware.data)}


def _with_contents(verilog: str, ram: str, image: bytes) -> str:
    (old,) = re.finditer(
        rf"^(?P<declaration>  reg \[31:0\] {ram} \[\d+:0\];[^\n]*\n)"
        r"(  initial begin\n.*?^  end\n)?(`ifndef SYNTHESIS\n.*?^`endif\n)?",
        verilog,
        re.MULTILINE | re.DOTALL,
    )
    words = struct.iter_unpack("<I", image + bytes(-len(image) % WORD_BYTES))
    values = "".join(f"    {ram}[{index}] = 32'd{word};\n" for index, (word,) in enumerate(words))
    new = old["declaration"] + (f"  initial begin\n{values}  end\n" if values else "")
    return verilog[: old.start()] + fill_with_zeros(new) + verilog[old.end() :]
