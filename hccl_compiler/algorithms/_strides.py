"""Spreads the stripes of a collective over racks."""

import math

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


def scattering_stride(n: int) -> int:
    """Its multiples reach every residue of n, and any few in a row lie far apart."""
    start = round(n * _GOLDEN_RATIO)
    return next(stride for stride in range(start, start + n + 1) if math.gcd(stride, n) == 1)
