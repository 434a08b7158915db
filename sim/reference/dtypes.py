"""How NumPy holds each element type."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from rtl.spec.wqe import DType

Tensors = Sequence[Sequence[NDArray[Any]]]
"""For each operation of a program, one flat array for each member."""

NUMPY_DTYPE: dict[DType, np.dtype[Any]] = {
    DType.FP32: np.dtype(np.float32),
    DType.BF16: np.dtype(ml_dtypes.bfloat16),
    DType.FP16: np.dtype(np.float16),
    DType.INT32: np.dtype(np.int32),
    DType.UINT8: np.dtype(np.uint8),
    DType.FP8_E4M3: np.dtype(ml_dtypes.float8_e4m3fn),
    DType.FP8_E5M2: np.dtype(ml_dtypes.float8_e5m2),
}

FLOATS = frozenset({DType.FP32, DType.BF16, DType.FP16})
"""The floats that can be reduced. The others are only ever bits."""


def bits_of(values: NDArray[Any]) -> NDArray[Any]:
    """A view of `values` as unsigned integers, to compare NaNs and signed zeros exactly."""
    return values.view(f"<u{values.itemsize}")
