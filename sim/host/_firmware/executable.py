"""Reads an ELF file, and checks that an engine can run it."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from elftools.elf.constants import E_FLAGS, SH_FLAGS
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from hccl_compiler.errors import HcclError
from rtl.engine.firmware import Firmware
from rtl.spec.config import ChipConfig
from rtl.spec.firmware import REGION_BYTES, Region, region_ram_bytes
from rtl.spec.registers import WORD_BYTES
from sim.host._firmware.locations import Location, locate_instructions

CHIP_SYMBOL = "_mtia_chip"
"""Its value tells which sizes of chip the firmware was compiled for."""


@dataclass(frozen=True)
class Executable(Firmware):
    elf: bytes
    locations: Mapping[int, Location]
    """By the address of an instruction."""
    sources: Mapping[str, str]
    """The text of those source files that are at hand, by name."""
    keeps_slots: bool
    """It shows the host how its subgraphs stand, as the standard firmware does."""

    def word_at(self, address: int) -> int:
        return int.from_bytes(self.code[address : address + WORD_BYTES], "little")

    def describe(self, pc: int) -> str:
        """Words to follow the address, such as "in run at main.c:12"."""
        if pc not in self.locations:
            return "outside the firmware's code"
        return str(self.locations[pc])


def read_elf(
    contents: bytes, path: Path, config: ChipConfig, chip_digest: int, sources: Mapping[str, str]
) -> Executable:
    if not contents.startswith(b"\x7fELF"):
        raise HcclError(f"{path} is not an ELF file; firmware is one, or C in a file named *.c")
    try:
        elf = ELFFile(io.BytesIO(contents))
        _require_rv32i(elf, path)
        _require_chip(elf, path, chip_digest)
        code, data = _images(elf, path, region_ram_bytes(config.engine))
        locations = locate_instructions(elf, len(code))
        keeps_slots = elf.get_section_by_name(".slots") is not None
    except HcclError:
        raise
    except Exception as error:  # pyelftools has no one type for what a damaged file makes it raise
        raise HcclError(f"{path} is a damaged ELF file: {error}") from None
    return Executable(code, data, contents, locations, sources, keeps_slots)


def _require_rv32i(elf: ELFFile, path: Path) -> None:
    if (elf["e_machine"], elf.elfclass, elf.little_endian) != ("EM_RISCV", 32, True):
        machine = f"{elf.elfclass}-bit {elf.get_machine_arch()}"
        raise HcclError(f"{path} is for {machine}, but the core is 32-bit little-endian RISC-V")
    if elf["e_type"] != "ET_EXEC":
        raise HcclError(f"{path} is not a linked executable")
    if elf["e_flags"] & E_FLAGS.EF_RISCV_RVC:
        raise HcclError(f"{path} has compressed instructions, but the core is plain RV32I")
    if elf["e_entry"]:
        raise HcclError(f"{path} starts at {elf['e_entry']:#x}, but the core starts at 0")


def _require_chip(elf: ELFFile, path: Path, chip_digest: int) -> None:
    symbols = elf.get_section_by_name(".symtab")
    if isinstance(symbols, SymbolTableSection):
        for symbol in symbols.get_symbol_by_name(CHIP_SYMBOL) or ():
            if symbol["st_value"] != chip_digest:
                raise HcclError(f"{path} was compiled for another chip; compile it for this system")


def _images(elf: ELFFile, path: Path, ram_bytes: int) -> tuple[bytes, bytes]:
    """What the code RAM and the data RAM must hold, from their starts."""
    images = {Region.CODE: bytearray(), Region.DATA: bytearray()}
    for section in elf.iter_sections():
        flags, size = section["sh_flags"], section.data_size
        if not flags & SH_FLAGS.SHF_ALLOC or not size:
            continue
        region = Region.CODE if flags & SH_FLAGS.SHF_EXECINSTR else Region.DATA
        start = section["sh_addr"] - region * REGION_BYTES
        if start < 0 or start + size > ram_bytes:
            raise HcclError(
                f"{path} does not fit: its section {section.name} has {size:,} bytes at "
                f"{section['sh_addr']:#x}, but the {region.name.lower()} RAM has {ram_bytes:,} "
                f"at {region * REGION_BYTES:#x}"
            )
        if section["sh_type"] == "SHT_NOBITS":
            continue
        if flags & SH_FLAGS.SHF_WRITE:
            raise HcclError(
                f"{path} has initial values in {section.name}, but a restart does not reload "
                "variables: set them in run()"
            )
        if len(contents := section.data()) != size:
            raise HcclError(f"{path} is a damaged ELF file: {section.name} is cut short")
        images[region] = images[region].ljust(start + size, b"\0")
        images[region][start : start + size] = contents
    if not images[Region.CODE]:
        raise HcclError(f"{path} has no section of code")
    return bytes(images[Region.CODE]), bytes(images[Region.DATA])
