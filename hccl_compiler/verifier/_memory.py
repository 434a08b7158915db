"""Gives every byte of every rank's buffers a number, its place, and checks bounds."""

import numpy as np

from hccl_compiler._printable import printable
from hccl_compiler.program import Program
from hccl_compiler.verifier._arrays import NONE, Array, Int, ints, offsets
from rtl.spec.wqe import FLAG_BYTES


class Memory:
    def __init__(self, program: Program) -> None:
        self._buffers = sorted((b for b in program.buffers if b.bytes), key=lambda b: b.address)
        self._addresses = ints([buffer.address for buffer in self._buffers])
        self._sizes = ints([buffer.bytes for buffer in self._buffers])
        self._bases = offsets(self._sizes + FLAG_BYTES)
        self._rank_bytes = int(self._bases[-1])

    def places(self, rank: Array, address: Array, length: Array | int) -> Array:
        """The place of the first byte of each range, or NONE if it is not within one buffer."""
        if not self._buffers:
            return np.full(len(address), NONE)
        buffer = np.searchsorted(self._addresses, address, side="right") - 1
        offset = address - self._addresses[buffer]
        inside = (buffer >= 0) & (offset <= self._sizes[buffer] - length)
        return np.where(inside, rank * self._rank_bytes + self._bases[buffer] + offset, NONE)

    def place(self, rank: int, address: int) -> int:
        return int(self.places(ints([rank]), ints([address]), 0)[0])

    def rank(self, place: Int) -> int:
        return int(place) // self._rank_bytes

    def ranks(self, places: Array) -> Array:
        return places // max(self._rank_bytes, 1)

    def buffers(self, places: Array) -> tuple[Array, Array, Array]:
        """For each place: a number for its buffer, its offset there, and the buffer's size."""
        within_rank = places % max(self._rank_bytes, 1)
        buffer = np.searchsorted(self._bases, within_rank, side="right") - 1
        return buffer, within_rank - self._bases[buffer], self._sizes[buffer]

    def name(self, place: Int) -> str:
        buffer, offset = self._locate(int(place) % self._rank_bytes)
        return f"{printable(self._buffers[buffer].name)}+{offset} of rank {self.rank(place)}"

    def initial_words(self, places: Array) -> Array:
        """The word that the host stores at each place before a launch, or NONE."""

        def word(place: int) -> int:
            buffer, offset = self._locate(place)
            initial = self._buffers[buffer].initial
            if initial is None:
                return NONE
            return int.from_bytes(initial[offset : offset + FLAG_BYTES], "little")

        distinct, which = np.unique(places % max(self._rank_bytes, 1), return_inverse=True)
        return ints([word(place) for place in distinct.tolist()])[which]

    def _locate(self, place: int) -> tuple[int, int]:
        buffer = int(self._bases.searchsorted(place, side="right")) - 1
        return buffer, place - int(self._bases[buffer])
