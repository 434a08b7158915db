"""What a REDUCE computes, bit for bit."""

from collections.abc import Sequence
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


def reduce_many(
    op: ReduceOp, dtype: DType, operands: Sequence[NDArray[np.uint8]], out: NDArray[np.uint8]
) -> None:
    """Combines the operands in order, and rounds a sum once. `out` may be one of them."""
    if len(operands) == 2:
        reduce_bytes(op, dtype, operands[0], operands[1], out)
        return
    step = _BLOCK * NUMPY_DTYPE[dtype].itemsize
    for start in range(0, len(out), step):
        first, *others = (operand[start : start + step] for operand in operands)
        if op == ReduceOp.SUM and dtype in FLOATS:
            result = _sum_in_fp32(dtype, first, others).view(np.uint8)
        else:
            result = first.copy()
            for other in others:
                reduce_bytes(op, dtype, result, other, result)
        out[start : start + step] = result


def _sum_in_fp32(
    dtype: DType, first: NDArray[np.uint8], others: Sequence[NDArray[np.uint8]]
) -> NDArray[Any]:
    narrow = NUMPY_DTYPE[dtype]
    with np.errstate(all="ignore"):
        total = first.view(narrow).astype(np.float32)
        for other in others:
            total += other.view(narrow).astype(np.float32, copy=False)
        result = total.astype(narrow, copy=False)
    bits_of(result)[np.isnan(total)] = CANONICAL_NAN[dtype]
    return result


def _is_nan(dtype: DType, values: NDArray[Any]) -> NDArray[np.bool_]:
    magnitude = (1 << 8 * values.itemsize - 1) - 1
    return bits_of(values) & magnitude > _INFINITY[dtype]


def _total_order(values: NDArray[Any]) -> NDArray[Any]:
    """Integers that sort as the floats do, with -0 below +0. The mapping is its own inverse."""
    signed = values.view(f"<i{values.itemsize}")
    sign = 8 * values.itemsize - 1
    return signed ^ (signed >> sign & (1 << sign) - 1)
