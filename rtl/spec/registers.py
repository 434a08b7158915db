"""How registers are declared, and where each block's lie in the chip's address space.

The bus is 32 bits wide. A wider register takes consecutive words, low word first.
"""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from amaranth import Shape

from rtl.spec.layout import pack

__all__ = [
    "ADDRESS_BITS",
    "BLOCK_BYTES",
    "CONTROL_BASE",
    "WORD_BYTES",
    "Access",
    "Register",
    "RegisterMap",
    "RegisterWrite",
    "engine_base",
    "nic_base",
    "relocate",
]

WORD_BYTES = 4
BLOCK_BYTES = 0x1000
"""The address space of one block."""
ADDRESS_BITS = 20
CONTROL_BASE = 0x0_0000

BUSY_TIMEOUT_CYCLES = 33_000
"""How long an access waits for its block, before it is answered with an error.

It is a little longer than an ABORT waits, so that an ABORT is never refused.
"""


def engine_base(engine: int) -> int:
    return 0x2_0000 + engine * BLOCK_BYTES


def nic_base(nic: int) -> int:
    return 0x4_0000 + nic * BLOCK_BYTES


RegisterWrite = tuple[int, int]
"""An address and the word to store there."""


class Access(enum.Enum):
    READ = "r"
    READ_WRITE = "rw"
    COMMAND = "w"  # writing it makes the block act; the bus answers once that is done


@dataclass(eq=False)
class Register:
    offset: int
    access: Access
    shape: Any
    doc: str
    reset: int = 0
    name: str = field(init=False, default="")

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    @property
    def width(self) -> int:
        return Shape.cast(self.shape).width

    @property
    def addresses(self) -> range:
        """The offset of each of its words."""
        return range(self.offset, self.offset + -(-self.width // 32) * WORD_BYTES, WORD_BYTES)

    def writes(self, value: int = 0, /, **fields: Any) -> list[RegisterWrite]:
        """The bus writes that set this register to a number, or to named fields."""
        bits = pack(self.shape, **fields) if fields else int(value)
        if not 0 <= bits < 1 << self.width:
            raise ValueError(f"{self.name} = {bits} does not fit in {self.width} bits")
        return [(at, bits >> 32 * word & 0xFFFF_FFFF) for word, at in enumerate(self.addresses)]


class RegisterMap:
    """A block's registers, declared as the class attributes of a subclass."""

    def __init_subclass__(cls) -> None:
        owners: dict[int, str] = {}
        for register in cls.registers():
            for address in register.addresses:
                if address % WORD_BYTES or address >= BLOCK_BYTES:
                    raise ValueError(f"{register.name} is misaligned or outside its block")
                if owners.setdefault(address, register.name) != register.name:
                    raise ValueError(f"{register.name} overlaps {owners[address]}")

    @classmethod
    def registers(cls) -> Iterator[Register]:
        return (value for value in vars(cls).values() if isinstance(value, Register))


def relocate(base: int, writes: list[RegisterWrite]) -> list[RegisterWrite]:
    """Turns writes at a block's offsets into writes at the chip's addresses."""
    return [(base + offset, word) for offset, word in writes]
