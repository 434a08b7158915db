"""Seeded data, of the kind that `sim.reference.oracle.random_inputs` describes."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from rtl.spec.wqe import DType
from sim.reference.dtypes import FLOATS, NUMPY_DTYPE, bits_of


class RandomArrays(Sequence[NDArray[Any]]):
    """Draws a member's array again whenever it is asked for, and so holds no memory.

    With `most`, the values are counts from 0 to that, and about a tenth lie at each end.
    """

    def __init__(
        self, dtype: DType, lengths: Sequence[int], seed: int, most: int | None = None
    ) -> None:
        self._dtype, self._lengths, self._seed, self._most = dtype, lengths, seed % 2**64, most

    def __len__(self) -> int:
        return len(self._lengths)

    def __getitem__(self, index: Any) -> Any:
        member = range(len(self))[index]
        count, dtype = self._lengths[member], NUMPY_DTYPE[self._dtype]
        source = np.random.SFC64([self._seed, member])
        if (most := self._most) is not None:
            drawn = np.random.Generator(source).integers(-(most // 8), most + most // 8 + 1, count)
            return drawn.clip(0, most).astype(dtype)
        values = np.asarray(source.random_raw(-(-count * dtype.itemsize // 8))).view(dtype)[:count]
        if self._dtype in FLOATS:
            sign, eighth = bits_of(np.array([-0.0, 0.125], dtype))
            bits = bits_of(values)
            bits &= sign | (4 << ml_dtypes.finfo(dtype).nmant) - 1  # four exponents
            bits |= eighth
        return values
