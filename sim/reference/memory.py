"""One rank's memory: the program's buffers, and nothing between them."""

from bisect import bisect_right
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.program import Program

__all__ = ["POISON", "OutOfBoundsError", "RankMemory"]

POISON = 0xFF
"""What undefined memory holds. It is a NaN in every float type, so it shows in any result."""


class OutOfBoundsError(IndexError):
    """An access does not lie within one buffer."""


class RankMemory:
    """Starts as the host leaves it before a launch. A buffer takes room as far as it is touched."""

    def __init__(self, program: Program) -> None:
        self._buffers = sorted((b for b in program.buffers if b.bytes), key=lambda b: b.address)
        self._starts = [buffer.address for buffer in self._buffers]
        self._contents: dict[int, NDArray[np.uint8]] = {}
        self._poisoned: dict[int, int] = {}
        """For an undefined buffer, how far it has been filled. One launch uses half of some."""

    def read(self, address: int, length: int) -> NDArray[np.uint8]:
        """A read-only view of these bytes."""
        view = self._view(address, length, writable=False)
        view.flags.writeable = False
        return view

    def write(self, address: int, data: bytes | NDArray[Any]) -> None:
        raw = _as_bytes(data)
        self.writable(address, len(raw))[:] = raw

    def writable(self, address: int, length: int) -> NDArray[np.uint8]:
        """A view of these bytes that may be assigned to."""
        return self._view(address, length, writable=True)

    def lend(self, address: int, data: NDArray[Any]) -> None:
        """Like `write`, but data that fills a buffer is not copied until that is written again."""
        raw = _as_bytes(data)
        if not len(raw):
            return
        index = self._find(address, len(raw))
        if len(raw) == self._buffers[index].bytes:
            raw.flags.writeable = False
            self._contents[index] = raw
            self._poisoned.pop(index, None)
        else:
            self.write(address, raw)

    def _find(self, address: int, length: int) -> int:
        index = bisect_right(self._starts, address) - 1
        if index < 0 or address + length > self._starts[index] + self._buffers[index].bytes:
            raise OutOfBoundsError(f"{length} bytes at {address:#x} do not lie within one buffer")
        return index

    def _view(self, address: int, length: int, *, writable: bool) -> NDArray[np.uint8]:
        if length == 0:
            return np.empty(0, np.uint8)
        index = self._find(address, length)
        buffer, contents = self._buffers[index], self._contents.get(index)
        if contents is None and buffer.initial is None:
            contents, self._poisoned[index] = np.empty(buffer.bytes, np.uint8), 0
        elif contents is None:
            contents = np.zeros(buffer.bytes, np.uint8)
            initial = _as_bytes(buffer.initial or b"")
            contents[: len(initial)] = initial
        elif writable and not contents.flags.writeable:
            contents = contents.copy()
        self._contents[index] = contents
        offset = address - buffer.address
        if (filled := self._poisoned.get(index, buffer.bytes)) < offset + length:
            contents[filled : offset + length] = POISON
            self._poisoned[index] = offset + length
        return contents[offset : offset + length]


def _as_bytes(data: bytes | NDArray[Any]) -> NDArray[np.uint8]:
    if isinstance(data, np.ndarray):
        return np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    return np.frombuffer(data, np.uint8)
