"""Which results a floating-point sum may have, whatever the order of its additions.

docs/verifier.md derives the bound.
"""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from rtl.spec.wqe import CANONICAL_NAN, DType
from sim.reference.dtypes import NUMPY_DTYPE, bits_of

_FLOAT64_ROUNDOFF = 2.0**-53


class PossibleSums:
    """For each element of some addends, the results that some order of additions might give."""

    def __init__(self, dtype: DType, addends: Sequence[NDArray[Any]]) -> None:
        self._dtype, self._addends = dtype, addends
        limits = ml_dtypes.finfo(NUMPY_DTYPE[dtype])
        roundoff, additions = float(limits.eps) / 2, len(addends) - 1
        self._total, magnitude = _totals(addends)
        self._has_positive_infinity = self._total == np.inf
        self._has_negative_infinity = self._total == -np.inf
        self._has_nan = np.isnan(self._total)
        self._finite = np.isfinite(magnitude)
        total = self._total
        if not self._finite.all():
            total, magnitude = _totals([np.where(np.isfinite(x), x, 0) for x in addends])

        slack = 2 * len(addends) * _FLOAT64_ROUNDOFF * magnitude  # for the totals' own rounding
        growth = 1 + additions * roundoff
        highest = ((magnitude + total) / 2 + slack) * growth  # no partial sum is above this
        lowest = ((magnitude - total) / 2 + slack) * growth  # nor below minus this
        _, exponent = np.frexp(np.maximum(highest, lowest))
        half_ulp = np.ldexp(roundoff / 2, exponent)
        self._bound = additions * np.minimum(roundoff * magnitude, half_ulp) + slack
        self._may_rise = self._has_positive_infinity | (highest > float(limits.max))
        self._may_fall = self._has_negative_infinity | (lowest > float(limits.max))

    def excludes(self, results: NDArray[Any]) -> NDArray[np.bool_]:
        values = results.astype(np.float64)
        possible = self._finite & (np.abs(values - self._total) <= self._bound)
        if not possible.all():
            rises = self._may_rise & ~self._has_negative_infinity & (values == np.inf)
            falls = self._may_fall & ~self._has_positive_infinity & (values == -np.inf)
            is_nan = bits_of(results) == CANONICAL_NAN[self._dtype]
            possible |= (rises | falls) & ~self._has_nan
            possible |= is_nan & (self._has_nan | (self._may_rise & self._may_fall))
        # In every order, a sum is -0 just when all its addends are.
        zeros = np.flatnonzero(values == 0)
        if len(zeros):
            negative = np.all([np.signbit(x[zeros]) for x in self._addends], axis=0)
            possible[zeros] &= np.signbit(values[zeros]) == negative
        return ~possible


def _totals(addends: Sequence[NDArray[Any]]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The sum of the addends, and of their magnitudes."""
    total, magnitude = np.zeros((2, len(addends[0])))
    for addend in addends:
        values = addend.astype(np.float64)
        total += values
        magnitude += np.abs(values, out=values)
    return total, magnitude
