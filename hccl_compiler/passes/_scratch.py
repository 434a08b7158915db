"""Lets the collectives of a stream share their scratch space.

A peer writes to a member's scratch space only once that member has started the collective. By then
the member has ended all earlier ones, so whatever they used is free.

>>> pages = iter([4096, 65536])
>>> pool = ScratchPool(lambda name, size, tier: next(pages))
>>> pool.take("first", 20_000, "hbm")
4096
>>> pool.free_all()
>>> [pool.take("second", 7000, "hbm") for lane in range(3)]
[4096, 12288, 65536]
"""

from collections.abc import Callable

from hccl_compiler.allocator import Tier

_PAGE = 4096


class ScratchPool:
    def __init__(self, allocate: Callable[[str, int, Tier], int]) -> None:
        """`allocate` makes a buffer of a name, a size and a tier, and gives its address."""
        self._allocate = allocate
        self._buffers: dict[Tier, list[range]] = {"hbm": [], "sram": []}
        self._free: dict[Tier, list[range]] = {"hbm": [], "sram": []}

    def take(self, name: str, size: int, tier: Tier) -> int:
        """The address of `size` bytes, in the smallest free space that holds them or else anew."""
        free = self._free[tier]
        if fitting := [space for space in free if len(space) >= size]:
            space = min(fitting, key=len)
            free[free.index(space)] = space[-(-size // _PAGE) * _PAGE :]
            return space.start
        address = self._allocate(name, size, tier)
        self._buffers[tier].append(range(address, address + size))
        return address

    def free_bytes(self, tier: Tier) -> int:
        return sum(map(len, self._free[tier]))

    def free_all(self) -> None:
        self._free = {tier: list(buffers) for tier, buffers in self._buffers.items()}
