"""Finds the function and the line of each instruction, from an ELF file's symbols and DWARF."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import PurePosixPath
from typing import Any

from elftools.dwarf.ranges import BaseAddressEntry
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from hccl_compiler._printable import printable
from rtl.spec.registers import WORD_BYTES

Line = tuple[str, int]
"""A file's name, and a line's number."""


@dataclass(frozen=True)
class Location:
    frames: tuple[tuple[str, Line | None], ...]
    """A function and a line of it, and then the same for each function that it is inlined in."""

    @property
    def function(self) -> str:
        """The one that was called."""
        return self.frames[-1][0]

    @property
    def line(self) -> Line | None:
        return self.frames[0][1]

    def __str__(self) -> str:
        return ", inlined ".join(
            f"in {function}" + (f" at {line[0]}:{line[1]}" if line else "")
            for function, line in self.frames
        )


def locate_instructions(elf: ELFFile, code_bytes: int) -> dict[int, Location]:
    def within(start: int, end: int) -> range:
        return range(start, min(end, code_bytes), WORD_BYTES)

    functions = {at: name for name, *span in _functions(elf, code_bytes) for at in within(*span)}
    lines, calls = dict[int, Line](), defaultdict[int, list[tuple[str, Line | None]]](list)
    if elf.get_section_by_name(".debug_info") is not None:
        dwarf = elf.get_dwarf_info(relocate_dwarf_sections=False, follow_links=False)
        for unit in dwarf.iter_CUs():
            if (program := dwarf.line_program_for_CU(unit)) is None:
                continue
            for line, *span in _lines(program):
                lines |= dict.fromkeys(within(*span), line)
            for call, *span in _inlined_calls(unit.get_top_DIE(), program):
                for at in within(*span):
                    calls[at].append(call)

    locations = {}
    for at in within(0, code_bytes):
        names = [functions.get(at, "an unnamed function"), *(name for name, _ in calls[at])]
        places = [*(site for _, site in calls[at]), lines.get(at)]
        locations[at] = Location(tuple(zip(names, places, strict=True))[::-1])
    return locations


def _functions(elf: ELFFile, code_bytes: int) -> list[tuple[str, int, int]]:
    """In order of address. A label of assembly has no size, so it reaches to the next."""
    table = elf.get_section_by_name(".symtab")
    symbols = table.iter_symbols() if isinstance(table, SymbolTableSection) else ()
    found = [
        (printable(each.name), each["st_value"], each["st_value"] + (each["st_size"] or code_bytes))
        for each in symbols
        if isinstance(each["st_shndx"], int)
        and (each["st_info"]["type"] == "STT_FUNC" or each["st_info"]["bind"] == "STB_GLOBAL")
    ]
    return sorted(found, key=lambda function: function[1])


def _lines(program: Any) -> Iterator[tuple[Line, int, int]]:
    rows = [entry.state for entry in program.get_entries() if entry.state]
    is_first, is_dropped = True, False
    for row, following in pairwise(rows):
        if is_first:
            is_dropped = _is_dropped(row.address, _file(program, row.file))
        is_first = row.end_sequence
        if not row.end_sequence and not is_dropped and row.line:
            yield (_file(program, row.file), row.line), row.address, following.address


def _is_dropped(start: int, file: str) -> bool:
    """A linker moves the records of unused functions to 0, where only the start-up code can be."""
    return start == 0 and file.lower().endswith((".c", ".h"))


def _file(program: Any, index: int) -> str:
    first = 0 if program["version"] >= 5 else 1
    return PurePosixPath(_text(program["file_entry"][index - first].name)).name


def _inlined_calls(parent: Any, program: Any) -> Iterator[tuple[tuple[str, Line | None], int, int]]:
    """Each function with the line that calls it, and its addresses. Outer ones come first."""
    for entry in parent.iter_children():
        values = {name: attribute.value for name, attribute in entry.attributes.items()}
        if entry.tag == "DW_TAG_subprogram" and values.get("DW_AT_low_pc") == 0:
            continue  # see `_is_dropped`
        if entry.tag == "DW_TAG_inlined_subroutine":
            origin = entry.get_DIE_from_attribute("DW_AT_abstract_origin")
            name, site = _text(origin.attributes["DW_AT_name"].value), None
            if values.get("DW_AT_call_line"):
                site = _file(program, values["DW_AT_call_file"]), values["DW_AT_call_line"]
            yield from (((name, site), *span) for span in _spans(entry))
        yield from _inlined_calls(entry, program)


def _spans(entry: Any) -> Iterator[tuple[int, int]]:
    attributes = entry.attributes
    if high := attributes.get("DW_AT_high_pc"):
        start = attributes["DW_AT_low_pc"].value
        yield start, high.value + (0 if high.form.startswith("DW_FORM_addr") else start)
    elif ranges := attributes.get("DW_AT_ranges"):
        low = entry.cu.get_top_DIE().attributes.get("DW_AT_low_pc")
        base = low.value if low else 0
        for span in entry.dwarfinfo.range_lists().get_range_list_at_offset(ranges.value, entry.cu):
            if isinstance(span, BaseAddressEntry):
                base = span.base_address
            else:
                offset = 0 if span.is_absolute else base
                yield offset + span.begin_offset, offset + span.end_offset


def _text(name: bytes) -> str:
    return printable(name.decode(errors="replace"))
