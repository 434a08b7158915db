"""A lane that keeps partial results, and sums 16-bit floats in fp32.

Neither conversion needs a shifter. A bf16 number is the top half of an fp32 one. An fp16 number
keeps its exponent field, which scales it by 2^-112 and makes its subnormals those of fp32. The
scale changes no bit of a sum: one that is then subnormal was exact anyway, as a multiple of 2^-24
that is less than 2^-14.
"""

from typing import Any

from amaranth import C, Cat, Module, Mux, Signal, Value
from amaranth.lib import data, enum, wiring
from amaranth.lib.wiring import In, Out

from rtl.common.ram import plain_ram
from rtl.nmc.float_adder import _FORMATS
from rtl.nmc.lane import _HALVES, LANE_BITS, Lane, Operation
from rtl.spec.wqe import DType

PARTIALS = 32
"""The partial results that a lane has room for."""

_FP32: Any = _FORMATS[DType.FP32]
_FP16: Any = _FORMATS[DType.FP16]
_FP16_EXPONENT_BITS = _FP16["exponent"].width
_FP16_PADDING = _FP32["fraction"].width - _FP16["fraction"].width
_BF16_PADDING = _FP32.size - _FORMATS[DType.BF16].size


class Conversion(enum.Enum, shape=2):
    """Between fp32 and the type of a sum's elements."""

    NONE = 0
    BF16 = 1
    FP16 = 2


class Step(data.Struct):
    """What all lanes do in one cycle."""

    # For the operands that enter:
    operation: Operation
    widen: Conversion  # takes only the high halves of `a` and `b`
    second: 1  # or else, the low halves that they had a cycle ago
    resume: 1  # a partial result stands in for `b`
    resume_from: range(PARTIALS)
    # For the result of those that entered `LATENCY - 1` cycles ago:
    narrow: Conversion  # shifts it into `s`, so that two in a row fill that
    keep: 1
    keep_at: range(PARTIALS)


class AccumulatingLane(wiring.Component):
    """A `Lane` between a stage that chooses its operands and one that rounds its result.

    After `LATENCY` cycles a result is on `s`, and if it was kept a step may resume from it.
    """

    LATENCY = 1 + Lane.LATENCY + 1

    enable: In(1)
    operation: In(Step)
    a: In(LANE_BITS)
    b: In(LANE_BITS)
    s: Out(LANE_BITS)

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.core = core = Lane()
        m.submodules.partials = partials = plain_ram(LANE_BITS, PARTIALS)
        keep, resume = partials.write_port(), partials.read_port(domain="comb")
        step = self.operation
        operation = Signal(Operation, reset_less=True, name="chosen_operation")
        a, b = (Signal(LANE_BITS, reset_less=True, name=f"chosen_{name}") for name in "ab")
        low, high = (Signal(LANE_BITS // 2, reset_less=True, name=name) for name in ("low", "high"))
        m.d.sync += [
            operation.eq(step.operation),
            a.eq(self._operand(m, self.a, "a")),
            b.eq(Mux(step.resume, resume.data, self._operand(m, self.b, "b"))),
        ]
        with m.If(step.narrow == Conversion.NONE):
            m.d.sync += Cat(low, high).eq(core.s)
        with m.Else():
            m.d.sync += [low.eq(_narrowed(core.s, step.narrow)), high.eq(low)]
        m.d.comb += [
            core.enable.eq(self.enable),
            core.operation.eq(operation),
            core.a.eq(a),
            core.b.eq(b),
            resume.addr.eq(step.resume_from),
            keep.en.eq(step.keep),
            keep.addr.eq(step.keep_at),
            keep.data.eq(core.s),
            self.s.eq(Cat(low, high)),
        ]
        return m

    def _operand(self, m: Module, word: Value, name: str) -> Value:
        step, halves = self.operation, _HALVES(word)
        low = Signal.like(halves.low, reset_less=True, name=f"low_{name}")
        m.d.sync += low.eq(halves.low)
        widened = Mux(step.second, _widened(low, step.widen), _widened(halves.high, step.widen))
        return Mux(step.widen == Conversion.NONE, word, widened)


def _widened(half: Value, conversion: Any) -> Value:
    number = _FP16(half)
    not_finite = number.exponent.all().replicate(_FP32["exponent"].width - _FP16_EXPONENT_BITS)
    return Mux(
        conversion == Conversion.FP16,
        Cat(C(0, _FP16_PADDING), number.fraction, number.exponent, not_finite, number.sign),
        Cat(C(0, _BF16_PADDING), half),
    )


def _narrowed(total: Value, conversion: Any) -> Value:
    """Rounds to nearest even, which may carry up to infinity. A NaN in `total` is canonical."""

    def round_up(cut: int) -> Value:
        return total[cut - 1] & (total[cut] | total[: cut - 1].any())

    number, is_fp16 = _FP32(total), conversion == Conversion.FP16
    exponent, fraction = number.exponent[:_FP16_EXPONENT_BITS], number.fraction[_FP16_PADDING:]
    too_great = number.exponent[_FP16_EXPONENT_BITS:].any() | exponent.all()
    is_nan = number.exponent[-1] & fraction[-1]  # no finite sum of fp16 has that exponent bit
    not_finite = Cat(C(0, len(fraction) - 1), is_nan, ~C(0, len(exponent)))
    truncated = Mux(
        is_fp16, Mux(too_great, not_finite, Cat(fraction, exponent)), total[_BF16_PADDING:-1]
    )
    carry = Mux(is_fp16, round_up(_FP16_PADDING) & ~too_great, round_up(_BF16_PADDING))
    return Cat((truncated + carry)[: len(truncated)], number.sign)
