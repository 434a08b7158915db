"""An IEEE 754 adder that serves several formats with one datapath.

A sum of two fp16 or bf16 numbers is rounded once, straight to its own format. That gives the same
bits as computing in fp32 and rounding again, because fp32 has at least 2p + 2 bits of precision
for both, where p is their own precision.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from amaranth import C, Cat, Module, Mux, Signal, Value
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from rtl.spec.wqe import CANONICAL_NAN, DType

_FORMATS = {
    DType.FP32: data.StructLayout({"fraction": 23, "exponent": 8, "sign": 1}),
    DType.BF16: data.StructLayout({"fraction": 7, "exponent": 8, "sign": 1}),
    DType.FP16: data.StructLayout({"fraction": 10, "exponent": 5, "sign": 1}),
}
_EXPONENT_BITS = 8
_GUARD_BITS = 2  # and below them, a sticky bit
_NEAR_BITS = 2  # of the normalising shift, which takes two stages


class _Facts(data.Struct):
    """What travels beside the significands."""

    exponent: _EXPONENT_BITS  # in its own format's bias, and 1 for a subnormal
    dtype: range(len(_FORMATS))
    sign: 1
    subtract: 1
    infinite: 1
    unordered: 1  # an operand is a NaN
    invalid: 1  # infinities of opposite signs


def _ones(count: int) -> Value:
    return C((1 << count) - 1, count)


def _facts(earlier: Any = None, **changes: Value) -> Value:
    """`earlier` with `changes`, each padded or cut to its field.

    One assignment of this simulates far faster than one to each field.
    """
    return Cat(
        Cat(changes[name], C(0, field.width))[: field.width] if name in changes else earlier[name]
        for name, field in _Facts.as_shape()
    )


def _registers(name: str, **fields: Any) -> Any:
    """A signal for each field, as a simulator would spend long on packing them into one."""
    return SimpleNamespace(
        **{
            field: Signal(shape, reset_less=True, name=f"{name}_{field}")
            for field, shape in fields.items()
        }
    )


class FloatAdder(wiring.Component):
    """Adds `small` to `big`, which must not be the lesser in magnitude.

    Rounds to nearest even, keeps subnormals, and gives only the canonical NaN. A number narrower
    than the ports is in their top bits; the rest of `total` is then undefined. If either operand
    is a NaN, in whichever order, `unordered` is high and `total` is that canonical NaN.

    The outputs follow the inputs by `LATENCY` cycles in which `enable` is high.
    """

    LATENCY = 7

    def __init__(self, *dtypes: DType) -> None:
        self._dtypes = dtypes
        self._bits = max(_FORMATS[dtype].size for dtype in dtypes)
        self._precision = 1 + max(_FORMATS[dtype]["fraction"].width for dtype in dtypes)
        self._sum_bits = 1 + self._precision + _GUARD_BITS + 1  # from the carry to the sticky bit
        super().__init__(
            {
                "enable": In(1),
                "dtype": In(range(len(_FORMATS))),
                "big": In(self._bits),
                "small": In(self._bits),
                "total": Out(self._bits),
                "unordered": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        with m.If(self.enable):
            stage = self._unpack(m)
            for step in (self._align, self._add, self._shift_far, self._shift_near, self._pack):
                stage = step(m, stage)
            rounded = _registers("rounded", total=self._bits, unordered=1)
            m.d.sync += [
                rounded.total.eq(stage.truncated + stage.round_up),  # never reaches the sign
                rounded.unordered.eq(stage.unordered),
            ]
        m.d.comb += [self.total.eq(rounded.total), self.unordered.eq(rounded.unordered)]
        return m

    def _by_dtype(self, selected: Value, choice: Callable[[DType], Any]) -> Value:
        fallback, *others = self._dtypes
        chosen = choice(fallback)
        for dtype in others:
            chosen = Mux(selected == dtype.value, choice(dtype), chosen)
        return chosen

    def _unpack(self, m: Module) -> Any:
        """Moves the significands to the top of the datapath."""

        def read(field: Callable[[Any], Value], operand: Value) -> Value:
            return self._by_dtype(
                self.dtype, lambda dtype: field(_FORMATS[dtype](operand[-_FORMATS[dtype].size :]))
            )

        def significand(number: Any) -> Value:
            padding = C(0, self._precision - 1 - len(number.fraction))
            return Cat(padding, number.fraction, number.exponent.any())

        def exponent(number: Any) -> Value:
            return number.exponent | (number.exponent == 0)

        def is_nan(number: Any) -> Value:
            return number.exponent.all() & number.fraction.any()

        def is_not_finite(number: Any) -> Value:
            return number.exponent.all()

        big, small, precision = self.big, self.small, self._precision
        out = _registers(
            "unpacked", big=precision, small=precision, distance=_EXPONENT_BITS, facts=_Facts
        )
        m.d.sync += [
            out.big.eq(read(significand, big)),
            out.small.eq(read(significand, small)),
            out.distance.eq(read(exponent, big) - read(exponent, small)),
            out.facts.eq(
                _facts(
                    exponent=read(exponent, big),
                    dtype=self.dtype,
                    sign=big[-1],
                    subtract=big[-1] ^ small[-1],
                    infinite=read(is_not_finite, big),
                    unordered=read(is_nan, big) | read(is_nan, small),
                    invalid=read(is_not_finite, small) & (big[-1] ^ small[-1]),
                )
            ),
        ]
        return out

    def _align(self, m: Module, stage: Any) -> Any:
        """Brings `small` to the scale of `big`. What falls off the end sets the sticky bit."""
        out = _registers("aligned", big=self._precision, small=self._sum_bits - 1, facts=_Facts)
        small = stage.small.shift_left(_GUARD_BITS)
        near_bits = len(small).bit_length()
        near, is_far = stage.distance[:near_bits], stage.distance[near_bits:].any()
        lost = small & ~(_ones(len(small)) << near)
        m.d.sync += [
            out.big.eq(stage.big),
            out.small.eq(Mux(is_far, small.any(), Cat(lost.any(), small >> near))),
            out.facts.eq(stage.facts),
        ]
        return out

    def _add(self, m: Module, stage: Any) -> Any:
        out = _registers("added", sum=self._sum_bits, facts=_Facts)
        subtract = stage.facts.subtract
        addend = Mux(subtract, ~Cat(stage.small, 0), stage.small)
        # The lowest bit of `big` is free to bring in the carry that completes the negation.
        big = Cat(subtract, C(0, _GUARD_BITS), stage.big)
        m.d.sync += [out.sum.eq(big + addend), out.facts.eq(stage.facts)]
        return out

    def _shift_far(self, m: Module, stage: Any) -> Any:
        """Shifts out whole groups of leading zeros, but not past the least exponent.

        The carry's place has `exponent + 1`, so the shift may be as long as `exponent`.
        """
        group = 1 << _NEAR_BITS
        groups = range(-(-self._sum_bits // group))
        layout = data.StructLayout({"sum": self._sum_bits, "groups": groups, "at_floor": 1})
        out = _registers("shifted", far=layout, facts=_Facts)
        facts, choice = stage.facts, None
        for count in reversed(groups):
            at_floor = facts.exponent[_NEAR_BITS:] == count
            top = self._sum_bits - group * count
            stops = stage.sum[max(top - group, 0) : top].any() | at_floor
            shifted = stage.sum[:top].shift_left(group * count)  # only zeros are dropped
            here = Cat(shifted, C(count, groups), at_floor)
            choice = here if choice is None else Mux(stops, here, choice)

        greatest = self._by_dtype(facts.dtype, lambda d: (1 << _FORMATS[d]["exponent"].width) - 2)
        infinite = facts.infinite | stage.sum[-1] & (facts.exponent == greatest)
        sign = facts.sign & (stage.sum.any() | ~facts.subtract)  # x - x is +0
        m.d.sync += [out.far.eq(choice), out.facts.eq(_facts(facts, infinite=infinite, sign=sign))]
        return out

    def _shift_near(self, m: Module, stage: Any) -> Any:
        """Finishes the shift. A sum whose top bit is still clear is subnormal or zero."""
        out = _registers("normal", sum=self._sum_bits, facts=_Facts)
        far, facts = stage.far, stage.facts
        *earlier, longest = range(1 << _NEAR_BITS)
        shift = C(longest)  # not a signal, which a simulator would compute even when idle
        for count in reversed(earlier):
            at_floor = far.at_floor & (facts.exponent[:_NEAR_BITS] == count)
            shift = Mux(far.sum[-1 - count] | at_floor, count, shift)
        m.d.sync += [
            out.sum.eq(far.sum << shift),  # only zeros are dropped
            out.facts.eq(_facts(facts, exponent=facts.exponent + 1 - Cat(shift, far.groups))),
        ]
        return out

    def _pack(self, m: Module, stage: Any) -> Any:
        """Truncates to the format, and says whether to add one. That may carry up to infinity."""
        out = _registers("packed", truncated=self._bits, round_up=1, unordered=1)
        facts, is_normal = stage.facts, stage.sum[-1]

        def cut(dtype: DType) -> int:
            return self._sum_bits - 1 - _FORMATS[dtype]["fraction"].width

        def truncated(dtype: DType) -> Value:
            layout = _FORMATS[dtype]
            exponent = facts.exponent[: layout["exponent"].width]
            finite = Cat(stage.sum[cut(dtype) : -1], Mux(is_normal, exponent, 0))
            infinity = _ones(len(exponent)).shift_left(layout["fraction"].width)
            number = Cat(Mux(facts.infinite, infinity, finite), facts.sign)
            number = Mux(facts.unordered | facts.invalid, CANONICAL_NAN[dtype], number)
            return Cat(_ones(self._bits - layout.size), number)  # the ones pass the carry on

        def round_up(dtype: DType) -> Value:
            odd, half = stage.sum[cut(dtype)], stage.sum[cut(dtype) - 1]
            return half & (odd | stage.sum[: cut(dtype) - 1].any())

        m.d.sync += [
            out.truncated.eq(self._by_dtype(facts.dtype, truncated)),
            out.round_up.eq(
                self._by_dtype(facts.dtype, round_up) & ~facts.infinite & ~facts.unordered
            ),
            out.unordered.eq(facts.unordered),
        ]
        return out
