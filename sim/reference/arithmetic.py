"""What a REDUCE computes, bit for bit."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rtl.spec.wqe import CANONICAL_NAN, DType, ReduceOp
from sim.reference.dtypes import FLOATS, NUMPY_DTYPE, bits_of

_BLOCK = 1 << 16  # elements, so that temporaries stay in cache
_INFINITY = {dtype: int(bits_of(np.array([np.inf], NUMPY_DTYPE[dtype]))[0]) for dtype in FLOATS}
_UFUNC = {ReduceOp.SUM: np.add, ReduceOp.MIN: np.minimum, ReduceOp.MAX: np.maximum}


def reduce_bytes(
    op: ReduceOp, dtype: DType, a: NDArray[np.uint8], b: NDArray[np.uint8], out: NDArray[np.uint8]
) -> None:
    """out = a (op) b, for sum, min and max. `out` may be `a` or `b`."""
    x, y, result = (raw.view(NUMPY_DTYPE[dtype]) for raw in (a, b, out))
    if dtype not in FLOATS:
        _UFUNC[op](x, y, out=result)
        return
    for start in range(0, len(result), _BLOCK):
        block = slice(start, start + _BLOCK)
        if op == ReduceOp.SUM:
            with np.errstate(all="ignore"):
                np.add(x[block], y[block], out=result[block])
            is_nan = _is_nan(dtype, result[block])
        else:
            is_nan = _is_nan(dtype, x[block]) | _is_nan(dtype, y[block])
            chosen = _UFUNC[op](_total_order(x[block]), _total_order(y[block]))
            result[block] = _total_order(chosen).view(result.dtype)
        if is_nan.any():
            bits_of(result[block])[is_nan] = CANONICAL_NAN[dtype]


def _is_nan(dtype: DType, values: NDArray[Any]) -> NDArray[np.bool_]:
    magnitude = (1 << 8 * values.itemsize - 1) - 1
    return bits_of(values) & magnitude > _INFINITY[dtype]


def _total_order(values: NDArray[Any]) -> NDArray[Any]:
    """Integers that sort as the floats do, with -0 below +0. The mapping is its own inverse."""
    signed = values.view(f"<i{values.itemsize}")
    sign = 8 * values.itemsize - 1
    return signed ^ (signed >> sign & (1 << sign) - 1)
