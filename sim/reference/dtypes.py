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
}

FLOATS = frozenset({DType.FP32, DType.BF16, DType.FP16})


def bits_of(values: NDArray[Any]) -> NDArray[Any]:
    """A view of `values` as unsigned integers, to compare NaNs and signed zeros exactly."""
    return values.view(f"<u{values.itemsize}")
