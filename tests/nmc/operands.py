"""Hard operands, and what other people's arithmetic makes of them. All are arrays of raw bits."""

from functools import reduce

import ml_dtypes
import numpy as np
import softfloatpy as sf

from rtl.spec.wqe import CANONICAL_NAN, ELEMENT_BYTES, DType, ReduceOp

NUMBERS = {
    DType.FP32: np.float32,
    DType.BF16: ml_dtypes.bfloat16,
    DType.FP16: np.float16,
    DType.INT32: np.int32,
}


def bits_type(dtype):
    return np.dtype(f"<u{ELEMENT_BYTES[dtype]}")


def hard_pairs(dtype, count, rng):
    """Weighted toward subnormals, ties, cancellation, overflow, infinities, NaNs and zeros."""
    info = ml_dtypes.finfo(np.float32 if dtype == DType.INT32 else NUMBERS[dtype])
    fraction_bits, top = info.nmant, (1 << info.nexp) - 1
    ones = (1 << fraction_bits) - 1

    def between(low, high):
        return rng.integers(low, high + 1, count)

    def either(*choices):
        return np.choose(between(0, len(choices) - 1), choices)

    def run_of_ones():
        return ones >> between(0, fraction_bits) << between(0, fraction_bits) & ones

    def fraction():
        noise, one_bit = between(0, ones), 1 << between(0, fraction_bits - 1)
        short = noise & -one_bit  # ends in zeros, as the lesser operand of a tie does
        return either(noise, noise, short, short | 1, run_of_ones(), one_bit, ones, 0)

    def exponent():
        return either(
            between(0, top),
            between(0, top),
            between(0, 2),
            top - between(0, 2),
            between(0, fraction_bits),
        )

    def number(exponents, fractions):
        return np.clip(exponents, 0, top) << fraction_bits | fractions

    exponents = exponent()
    a = number(exponents, fraction())
    b = either(
        number(exponent(), fraction()),
        number(exponents - between(0, 2), fraction()),
        number(exponents - between(0, fraction_bits + 4), fraction()),
        number(exponents - fraction_bits - between(0, 3), fraction()),  # about half a last place
        np.clip(a + (between(-2, 2) << either(0, between(0, fraction_bits))), 0, number(top, ones)),
    )
    a, b = (x | between(0, 1) << info.bits - 1 for x in (a, b))
    swap = between(0, 1) == 1
    return tuple(np.where(swap, x, y).astype(bits_type(dtype)) for x, y in ((a, b), (b, a)))


def edge_pairs(dtype):
    """Every pair of the values at which a format's behaviour changes."""
    info = ml_dtypes.finfo(np.float32 if dtype == DType.INT32 else NUMBERS[dtype])
    top, half = (1 << info.nexp) - 1, 1 << info.nmant - 1
    exponents = (0, 1, 2, info.nmant + 1, top // 2, top - info.nmant - 2, top - 2, top - 1, top)
    values = [
        sign << info.bits - 1 | exponent << info.nmant | fraction
        for sign in (0, 1)
        for exponent in exponents
        for fraction in (0, 1, half, 2 * half - 1)
    ]
    return tuple(grid.ravel().astype(bits_type(dtype)) for grid in np.meshgrid(values, values))


def hard_operands(dtype, count, elements, rng):
    """`count` rows. Among 32 hard numbers one is nearly always a NaN, so most columns are tamer."""
    shape, bits = (count, elements), bits_type(dtype)
    pairs = hard_pairs(dtype, -(-count // 2) * elements, rng)
    hard = np.concatenate([x.reshape(-(-count // 2), elements) for x in pairs])[:count]
    if dtype == DType.INT32:
        return hard
    info = ml_dtypes.finfo(NUMBERS[dtype])
    top, sign = (1 << info.nexp) - 1, 1 << info.bits - 1
    signs = rng.integers(0, 2, shape) * sign

    def near(exponents, spread):
        exponents = np.clip(exponents + rng.integers(-spread, spread + 1, shape), 0, top - 1)
        return signs | exponents << info.nmant | rng.integers(0, 1 << info.nmant, shape)

    anywhere = rng.integers(0, top, elements)
    scattered = near(anywhere, 14)  # so that fp32 must round too
    cancelling = scattered.copy()
    cancelling[count // 2 : count // 2 * 2] = scattered[: count // 2] ^ sign
    few = rng.random(shape) < 2 / count
    kinds = (
        hard,
        np.where(few, hard, near(anywhere, 2)),
        np.where(few, hard, signs),
        near(anywhere, 1),
        scattered,
        rng.permuted(cancelling, axis=0),
        near(0, 1),  # subnormal
        near(top - 2, 2),  # overflows, and may come back
        np.where(few, signs, sign),  # zeros, most of them negative
    )
    return np.choose(rng.integers(0, len(kinds), elements), kinds).astype(bits)


def expected(op, dtype, *operands):
    """By NumPy and ml_dtypes: floats are computed in fp32, in order, and then rounded."""
    numbers, bits = [x.view(NUMBERS[dtype]) for x in operands], operands[0].dtype
    function = {ReduceOp.SUM: np.add, ReduceOp.MIN: np.minimum, ReduceOp.MAX: np.maximum}[op]
    if dtype == DType.INT32:
        return reduce(function, numbers).view(bits)

    def combine(x, y):
        if op == ReduceOp.SUM:
            return x + y
        a, b = x.view(np.uint32), y.view(np.uint32)  # NumPy leaves the order of the two zeros open
        tie = a | b if op == ReduceOp.MIN else a & b
        return np.where(x == y, tie.view(np.float32), function(x, y))

    with np.errstate(all="ignore"):
        wide = reduce(combine, (x.astype(np.float32) for x in numbers))
        result = wide.astype(NUMBERS[dtype]).view(bits)
    return np.where(np.isnan(wide), CANONICAL_NAN[dtype], result).astype(bits)


def softfloat_sums(dtype, *operands):
    """By Berkeley SoftFloat, also by way of fp32."""
    kind, widen, narrow, is_nan = {
        DType.FP32: (sf.Float32, lambda x: x, lambda x: x, sf.f32_is_nan),
        DType.BF16: (sf.BFloat16, sf.bf16_to_f32, sf.f32_to_bf16, sf.bf16_is_nan),
        DType.FP16: (sf.Float16, sf.f16_to_f32, sf.f32_to_f16, sf.f16_is_nan),
    }[dtype]

    bits = operands[0].dtype

    def add(*terms):
        wide = (widen(kind.from_bytes(x.to_bytes(bits.itemsize))) for x in terms)
        total = narrow(reduce(sf.f32_add, wide))
        return CANONICAL_NAN[dtype] if is_nan(total) else int.from_bytes(total.to_bytes())

    return np.array(list(map(add, *(x.tolist() for x in operands))), bits)
