"""Places buffers in a system's memory, and opens them to peers."""

from typing import Literal

from hccl_compiler.errors import HcclError
from hccl_compiler.program import GUARD_BYTES, Buffer, Region
from hccl_compiler.system import System

Tier = Literal["hbm", "sram"]

_PAGE = 4096
FIRST_RKEY = 0x4843_4300
"""The key of region 0. Any with a low byte of zero would do; this one stands out in a capture."""


class Allocator:
    """Hands out addresses in order, the same on every rank, with guard bytes between buffers."""

    def __init__(self, system: System) -> None:
        self._system = system
        self._tiers = {"hbm": system.memory.hbm, "sram": system.memory.sram}
        self._free = {name: tier.base for name, tier in self._tiers.items()}
        self.buffers: list[Buffer] = []
        self.regions: list[Region] = []

    def buffer(
        self, name: str, size: int, tier: Tier, *, initial: bytes | None = None, offset: int = 0
    ) -> Buffer:
        """A buffer that starts `offset` bytes into a page, so that whole packets fill bursts."""
        if size < len(initial or b"") or offset < 0:
            raise HcclError(f"buffer {name} cannot have {size} bytes at offset {offset}")
        address = self.reserve(name, offset + size, tier) + offset
        self.buffers.append(Buffer(name=name, address=address, bytes=size, initial=initial))
        return self.buffers[-1]

    def reserve(self, name: str, size: int, tier: Tier) -> int:
        """The address of `size` unused bytes."""
        if tier not in self._tiers:
            raise HcclError(f"memory must be hbm or sram, not {tier!r}")
        memory = self._tiers[tier]
        address = -(-(self._free[tier] + GUARD_BYTES) // _PAGE) * _PAGE
        end = address + size + GUARD_BYTES
        if end > memory.end:
            raise HcclError(
                f"{name} does not fit: with it a rank needs {end - memory.base:,} bytes of "
                f"{tier.upper()}, and {self._system.name} has {memory.bytes:,}"
            )
        self._free[tier] = end
        return address

    def spare(self, tier: Tier) -> int:
        """The size of the largest buffer that would still fit."""
        return max(0, self._tiers[tier].end - self._free[tier] - _PAGE - 2 * GUARD_BYTES)

    def code(self, size: int) -> int:
        """The address for `size` bytes of packets and WQEs: in SRAM, which is nearer, if small."""
        tier = "sram" if size < self.spare("sram") // 4 else "hbm"
        return self.reserve("the program", size, tier)

    def region(self, address: int, size: int) -> Region:
        limit = self._system.chip.nic.regions
        if len(self.regions) == limit:
            raise HcclError(f"a NIC of {self._system.name} holds only {limit} memory regions")
        self.regions.append(
            Region(rkey=FIRST_RKEY + len(self.regions), address=address, bytes=size)
        )
        return self.regions[-1]
