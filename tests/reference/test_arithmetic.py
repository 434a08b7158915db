import numpy as np
import pytest
import softfloatpy as sf

from rtl.spec.wqe import CANONICAL_NAN, DType, ReduceOp
from sim.reference.arithmetic import reduce_bytes
from sim.reference.dtypes import FLOATS, NUMPY_DTYPE, bits_of
from tests.reference.values import awkward_values


def reduced(op, dtype, a, b):
    out = np.empty_like(a)
    reduce_bytes(op, dtype, a.view(np.uint8), b.view(np.uint8), out.view(np.uint8))
    return out


@pytest.mark.parametrize(
    ("dtype", "soft", "add"),
    [(DType.FP32, sf.Float32, sf.f32_add), (DType.FP16, sf.Float16, sf.f16_add)],
)
def test_sums_match_softfloat(dtype, soft, add):
    a, b = awkward_values(dtype, (2, 5000), seed=1)
    size = a.itemsize
    results = bits_of(reduced(ReduceOp.SUM, dtype, a, b))
    for x, y, result in zip(bits_of(a).tolist(), bits_of(b).tolist(), results, strict=True):
        total = add(soft.from_bytes(x.to_bytes(size)), soft.from_bytes(y.to_bytes(size)))
        is_nan = np.isnan(total.to_float())
        assert result == (CANONICAL_NAN[dtype] if is_nan else int.from_bytes(total.to_bytes()))


@pytest.mark.parametrize("dtype", sorted(FLOATS))
def test_a_nan_wins_and_minus_zero_is_below_zero(dtype):
    def bits(*values):
        return bits_of(np.array(values, NUMPY_DTYPE[dtype])).tolist()

    a = np.array([0.0, -0.0, -2, 3, -np.nan, -np.inf], NUMPY_DTYPE[dtype])
    b = np.array([-0.0, 0.0, -1, -4, np.inf, np.nan], NUMPY_DTYPE[dtype])
    nans = [CANONICAL_NAN[dtype]] * 2
    assert bits_of(reduced(ReduceOp.MIN, dtype, a, b)).tolist() == bits(-0.0, -0.0, -2, -4) + nans
    assert bits_of(reduced(ReduceOp.MAX, dtype, a, b)).tolist() == bits(0.0, 0.0, -1, 3) + nans


def test_int32_wraps():
    a, b = np.array([[2**31 - 1], [1]], np.int32)
    assert reduced(ReduceOp.SUM, DType.INT32, a, b).tolist() == [-(2**31)]
