"""Compiles an engine's firmware."""

import functools
import io
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from string import Template

import platformdirs
from elftools.elf.elffile import ELFFile

from rtl.spec import firmware as spec
from rtl.spec.c_header import c_header
from rtl.spec.config import MAX_WINDOW, ChipConfig
from rtl.spec.work import Status
from rtl.spec.wqe import WQE_BYTES, Flow, Opcode, Wqe

_FOLDER = Path(__file__).parent
_SUPPORT = (_FOLDER / "start.S", _FOLDER / "hardware.h")
_FLAGS = (
    *("-target", "riscv32-freestanding", "-mcpu=generic_rv32", "-std=c11", "-O2"),
    *(
        "-ffreestanding",
        "-nostdlib",
        "-fno-jump-tables",
        "-fomit-frame-pointer",
        "-fno-strict-aliasing",
    ),
    *("-Wall", "-Wextra", "-Werror"),
)


class FirmwareError(RuntimeError):
    """The firmware did not compile."""


@dataclass(frozen=True)
class Firmware:
    """What the code and the data region hold, from their starts."""

    code: bytes
    data: bytes


def build_firmware(config: ChipConfig, source: str | None = None) -> Firmware:
    """Compiles the standard firmware, or the C in `source`.

    That may include "hardware.h", and defines `run`, which never returns. It is restarted
    without being reloaded, so it must set its own variables: only constants have initial values.
    """
    return _compile(source or (_FOLDER / "main.c").read_text(), _header(config), _script(config))


def _header(config: ChipConfig) -> str:
    declarations = [
        *(Opcode, Flow, Wqe, Status, spec.Region, spec.EventKind, spec.Entry, spec.Event),
        *(spec.Fetch, spec.Failure, spec.CoreRegisters, spec.SlotCommands),
        *(spec.Hold, spec.SubgraphState),
    ]
    constants = {
        "SLOTS": config.engine.subgraph_slots,
        "RING_WQES": config.engine.prefetch_wqes,
        "NMC_QUEUE_DEPTH": config.nmc.queue_depth,
        "MAX_WINDOW": MAX_WINDOW,
        "WQE_BYTES": WQE_BYTES,
        "REGION_BYTES": spec.REGION_BYTES,
        "SLOT_BYTES": spec.SLOT_BYTES,
        "STATE_OFFSET": spec.STATE_OFFSET,
        "AWAITED": spec.AWAITED,
        "LAST_PLAIN_OPCODE": spec.LAST_PLAIN_OPCODE,
        "FETCH_WQES": spec.FETCH_WQES,
    }
    return c_header("spec", declarations, constants)


def _script(config: ChipConfig) -> str:
    return Template((_FOLDER / "link.ld").read_text()).substitute(
        data_base=spec.Region.DATA * spec.REGION_BYTES,
        ram_bytes=spec.region_ram_bytes(config.engine),
    )


@functools.cache
def _compile(source: str, header: str, script: str) -> Firmware:
    files = {"main.c": source, "spec.h": header, "link.ld": script}
    files |= {path.name: path.read_text() for path in _SUPPORT}
    elf = ELFFile(io.BytesIO(_link(files, "-g0")))
    return Firmware(
        code=_image(elf, ".text", spec.Region.CODE), data=_image(elf, ".rodata", spec.Region.DATA)
    )


def _link(files: dict[str, str], *options: str) -> bytes:
    """Gives the ELF file of the assembly and the C among `files`, as their link.ld lays it out."""
    sources = [name for suffix in (".S", ".c") for name in sorted(files) if name.endswith(suffix)]
    command = ["cc", *_FLAGS, *options, "-Wl,-T,link.ld", *sources, "-o", "firmware.elf"]
    with tempfile.TemporaryDirectory(prefix="mtia-firmware-") as folder:
        for name, text in files.items():
            _ = (Path(folder) / name).write_text(text, encoding="utf-8")
        caches = {
            "ZIG_GLOBAL_CACHE_DIR": str(platformdirs.user_cache_path("open-mtia") / "zig"),
            "ZIG_LOCAL_CACHE_DIR": folder,
        }
        result = subprocess.run(
            [sys.executable, "-m", "ziglang", *command],
            cwd=folder,
            env=os.environ | caches,
            capture_output=True,
            check=False,
        )
        if result.returncode:
            said = result.stderr.decode(errors="replace")
            raise FirmwareError(f"the firmware did not compile:\n{said}")
        return (Path(folder) / "firmware.elf").read_bytes()


def _image(elf: ELFFile, name: str, region: spec.Region) -> bytes:
    section = elf.get_section_by_name(name)
    if section is None or not section.data_size:
        return b""
    return bytes(section["sh_addr"] - region * spec.REGION_BYTES) + section.data()
