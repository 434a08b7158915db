"""Gets firmware from a user's C or ELF file."""

import functools
import re
import zlib
from pathlib import Path

import ziglang

from hccl_compiler.errors import HcclError
from hccl_compiler.text import read_text
from rtl.engine import firmware as standard
from rtl.spec.config import ChipConfig
from sim.host._firmware.executable import CHIP_SYMBOL, Executable, read_elf

MAX_SOURCE_BYTES = 1 << 20
MAX_ELF_BYTES = 16 << 20

_SUPPORT = (
    *standard._SUPPORT,
    *(Path(__file__).with_name(name) for name in ("runtime.c", "string.h")),
)
_ERROR_LINES = 40


def read_firmware(config: ChipConfig, path: Path) -> Executable:
    """Compiles a .c file, and takes any other for an ELF file."""
    if path.suffix.lower() == ".c":
        return _compile(config, path, read_text(path, max_bytes=MAX_SOURCE_BYTES))
    try:
        with path.open("rb") as file:
            elf = file.read(MAX_ELF_BYTES + 1)
    except OSError as error:
        raise HcclError(f"cannot read {path}: {error.strerror}") from None
    if len(elf) > MAX_ELF_BYTES:
        raise HcclError(f"{path} is larger than the limit of {MAX_ELF_BYTES:,} bytes")
    return read_elf(elf, path, config, _chip_digest(config), sources={})


@functools.cache
def standard_firmware(config: ChipConfig) -> Executable:
    """The same instructions as the chip is built with."""
    return read_firmware(config, standard._FOLDER / "main.c")


def _chip_digest(config: ChipConfig) -> int:
    """Of all that firmware is told about a chip."""
    return zlib.crc32((standard._header(config) + standard._script(config)).encode())


def _compile(config: ChipConfig, path: Path, source: str) -> Executable:
    name, includes = re.sub(r"[^\w .+-]", "_", path.name), path.parent.absolute()
    support = {each.name: each.read_text() for each in _SUPPORT}
    files = support | {
        "main.c": f'#line 1 "{name}"\n{source}\n',
        "spec.h": standard._header(config),
        "link.ld": f"{standard._script(config)}{CHIP_SYMBOL} = {_chip_digest(config)};\n",
    }
    options = (
        # No folder is named in the ELF file, so the same source gives the same bytes.
        *("-gdwarf-4", "-fdebug-compilation-dir=.", f"-ffile-prefix-map={includes}=."),
        f"-ffile-prefix-map={Path(ziglang.__file__).resolve().parent}=zig",
        *("-I.", "-iquote", str(includes), "-Wl,--gc-sections"),
    )
    try:
        elf = standard._link(files, *options)
    except standard.FirmwareError as error:
        _, *said = str(error).splitlines()
        raise HcclError("\n".join([f"{path} did not compile:", *said[:_ERROR_LINES]])) from None
    return read_elf(elf, path, config, _chip_digest(config), sources=support | {name: source})
