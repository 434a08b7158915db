"""`make registers`: writes docs/registers.md from the declarations in rtl/spec.

What a field or a code means is the comment beside its declaration.
"""

import enum
import inspect
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from amaranth.lib import data

from hccl_compiler._files import write_whole
from rtl.spec._board import BOARD_BASE, CHIP_BASE, DRAM_BASE, BoardRegisters, DramRegisters
from rtl.spec.control_registers import ControlRegisters
from rtl.spec.engine_registers import EngineRegisters
from rtl.spec.firmware import REGION_BYTES, SLOT_BYTES, CoreRegisters, Region, SlotCommands
from rtl.spec.nic_registers import NicRegisters
from rtl.spec.registers import BLOCK_BYTES, CONTROL_BASE, Access, RegisterMap, engine_base, nic_base

PAGE = Path(__file__).parents[2] / "docs" / "registers.md"

_INTRODUCTION = f"""\
# Registers

<!-- `make registers` writes this page from rtl/spec. Do not edit it. -->

The bus is 32 bits wide. A wider register takes consecutive words, with the low word first. A
register marked `r` can only be read, and one marked `rw` keeps what is written to it. One marked
`w` is a command, and the bus answers a write to it once the command is done.
[Integration](integration.md#registers) says how long that may take, and which accesses the chip
refuses.

Over a board's link, add {CHIP_BASE:#x} to the addresses of the chip's blocks. `mtia verilog` writes
the chip's offsets, fields and codes as a C header."""


class _Block(NamedTuple):
    title: str
    registers: type[RegisterMap]
    introduction: str


BLOCKS = (
    _Block(
        "Control block",
        ControlRegisters,
        f"It is at {CONTROL_BASE:#07x}. [Its page](engine.md#running-packets) says how to use it.",
    ),
    _Block(
        "Message engine",
        EngineRegisters,
        f"Engine n is at {engine_base(0):#x} + {BLOCK_BYTES:#x} n. A run needs none of these to be "
        "set. The [NMC](nmc.md) has no registers of its own, and its counters are here.",
    ),
    _Block(
        "Core",
        CoreRegisters,
        f"Only an engine's firmware sees these, at {Region.REGISTERS * REGION_BYTES:#x} in its "
        "core's address space.",
    ),
    _Block(
        "Slot commands",
        SlotCommands,
        f"The firmware has these for slot n at {Region.COMMANDS * REGION_BYTES:#x} + "
        f"{SLOT_BYTES:#x} n. They are carried out in order, over all slots.",
    ),
    _Block(
        "NIC",
        NicRegisters,
        f"NIC n is at {nic_base(0):#x} + {BLOCK_BYTES:#x} n. [Its page](nic.md#registers) says how "
        "to command a QP.",
    ),
    _Block("Board", BoardRegisters, f"A board has these at {BOARD_BASE:#x} on its link."),
    _Block(
        "DRAM controller",
        DramRegisters,
        f"A board has these at {DRAM_BASE:#x} on its link. They are LiteDRAM's own, and refuse no "
        "access. [The driver](driver.md#starting-the-dram) starts the DRAM with them.",
    ),
)


def page() -> str:
    parts = [_INTRODUCTION, *(part for block in BLOCKS for part in _describe_block(block))]
    shapes = [register.shape for block in BLOCKS for register in block.registers.registers()]
    shapes += [field.shape for shape in filter(_is_struct, shapes) for _, field in _fields(shape)]
    parts.append("## Codes")
    for codes in dict.fromkeys(filter(_is_enum, shapes)):
        meanings = _meanings(codes)
        rows = ((code.value, f"`{code.name}`", meanings.get(code.name, "")) for code in codes)
        parts += [f"### {codes.__name__}", _table(("Value", "Name", "Meaning"), rows)]
    return "\n\n".join(parts) + "\n"


def _describe_block(block: _Block) -> Iterator[str]:
    registers = list(block.registers.registers())
    yield f"## {block.title}"
    yield block.introduction
    yield _table(
        ("Offset", "Name", "Access", "Bits", "After reset", "Meaning"),
        (
            (
                f"{each.offset:#05x}",
                f"`{each.name}`",
                each.access.value,
                each.width,
                each.reset if each.access is Access.READ_WRITE else "",
                _with_codes(each.doc.removesuffix("."), each.shape),
            )
            for each in registers
        ),
    )
    rows: list[Sequence[object]] = []
    for struct in dict.fromkeys(filter(_is_struct, (each.shape for each in registers))):
        names = [f"`{each.name}`" for each in registers if each.shape is struct]
        owners = f"{names[0]} to {names[-1]}" if len(names) > 2 else " and ".join(names)
        meanings = _meanings(struct)
        for index, (name, field) in enumerate(_fields(struct)):
            last = field.offset + field.width - 1
            bits = f"{field.offset} to {last}" if field.width > 1 else last
            meaning = _with_codes(meanings.get(name, "Zero" * (name == "spare")), field.shape)
            rows.append(("" if index else owners, f"`{name}`", bits, meaning))
    if rows:
        yield _table(("Register", "Field", "Bits", "Meaning"), rows)


def _is_struct(shape: Any) -> bool:
    return isinstance(shape, type) and issubclass(shape, data.Struct)


def _is_enum(shape: Any) -> bool:
    return isinstance(shape, type) and issubclass(shape, enum.Enum)


def _fields(struct: Any) -> list[tuple[str, data.Field]]:
    return [(str(name), field) for name, field in data.Layout.cast(struct)]


def _meanings(declaration: type) -> dict[str, str]:
    lines = re.findall(r"^    (\w+) ?[:=].*?  # (.)(.*)$", inspect.getsource(declaration), re.M)
    return {name: first.upper() + rest for name, first, rest in lines}


def _with_codes(meaning: str, shape: Any) -> str:
    if not _is_enum(shape):
        return meaning
    return f"{meaning} ([{shape.__name__}](#{shape.__name__.lower()}))".strip()


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |".replace("  ", " ") for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


if __name__ == "__main__":
    write_whole(PAGE, [page().encode()])
