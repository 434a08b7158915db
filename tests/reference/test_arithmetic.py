import functools

import numpy as np
import pytest
import softfloatpy as sf

from rtl.spec.wqe import CANONICAL_NAN, DType, ReduceOp
from sim.reference.arithmetic import reduce_bytes, reduce_many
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


def softfloat_sum(dtype, addends):
    """Of bit patterns. SoftFloat rounds to fp16, and plain integers round to bf16."""
    if dtype == DType.FP16:
        wide = [sf.f16_to_f32(sf.Float16.from_bytes(x.to_bytes(2))) for x in addends]
    else:
        shift = 16 * (dtype == DType.BF16)
        wide = [sf.Float32.from_bytes((x << shift).to_bytes(4)) for x in addends]
    total = functools.reduce(sf.f32_add, wide)
    if np.isnan(total.to_float()):
        return CANONICAL_NAN[dtype]
    bits = int.from_bytes((sf.f32_to_f16(total) if dtype == DType.FP16 else total).to_bytes())
    return bits + 0x7FFF + (bits >> 16 & 1) >> 16 if dtype == DType.BF16 else bits


@pytest.mark.parametrize("count", [2, 3, 5, 32])
@pytest.mark.parametrize("dtype", sorted(FLOATS))
def test_sums_of_many_are_kept_in_fp32_and_rounded_once(dtype, count):
    ordinary = np.random.default_rng(count).normal(size=(count, 300)).astype(NUMPY_DTYPE[dtype])
    ordinary[-1, :100] = -ordinary[0, :100]
    operands = np.hstack([awkward_values(dtype, (count, 700), seed=count), ordinary])
    expected = [softfloat_sum(dtype, column) for column in bits_of(operands).T.tolist()]
    rows = list(operands.view(np.uint8))
    reduce_many(ReduceOp.SUM, dtype, rows, rows[-1])
    assert bits_of(operands[-1]).tolist() == expected


@pytest.mark.parametrize(
    ("op", "plain"),
    [(ReduceOp.SUM, np.add), (ReduceOp.MIN, np.minimum), (ReduceOp.MAX, np.maximum)],
)
def test_many_operands_are_combined_in_place_over_several_blocks(op, plain):
    for dtype in (DType.INT32, DType.BF16):
        operands = np.random.default_rng(1).integers(1, 50, (5, 150_000)).astype(NUMPY_DTYPE[dtype])
        expected, rows = plain.reduce(operands.astype(np.int64)), list(operands.view(np.uint8))
        reduce_many(op, dtype, rows, rows[2])
        assert np.array_equal(operands[2].astype(np.int64), expected)


def test_int32_wraps():
    a, b = np.array([[2**31 - 1], [1]], np.int32)
    assert reduced(ReduceOp.SUM, DType.INT32, a, b).tolist() == [-(2**31)]
