"""How a host tells which chip it has been given."""

import zlib
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from amaranth.lib import data

from rtl.spec.config import ChipConfig

CHIP_MAGIC = int.from_bytes(b"MTIA", "big")


class Identity(data.Struct):
    magic: 32  # 0x4d544941, which is "MTIA" in ASCII
    config_hash: 32  # of the parameters that the chip was built with


def config_hash(config: ChipConfig) -> int:
    """The CRC-32 of one line for each parameter, such as `nic.qps=16`, in sorted order."""
    return zlib.crc32("".join(sorted(_lines(config))).encode())


def _lines(config: Any, prefix: str = "") -> Iterator[str]:
    for field in fields(config):
        value = getattr(config, field.name)
        if is_dataclass(value):
            yield from _lines(value, f"{prefix}{field.name}.")
        elif field.compare:  # the others shape only the wrapper round the chip
            yield f"{prefix}{field.name}={int(value)}\n"
