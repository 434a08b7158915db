"""Four bytes of the NMC's arithmetic: one 32-bit element, or two of 16 bits."""

from typing import Any

from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._handled import require_handled
from rtl.nmc.float_adder import FloatAdder
from rtl.spec.wqe import MOVE_ONLY_DTYPES, DType, ReduceOp

LANE_BITS = 32

_OPS = (ReduceOp.SUM, ReduceOp.MIN, ReduceOp.MAX, ReduceOp.COPY)
_DTYPES = (DType.FP32, DType.BF16, DType.FP16, DType.INT32)
"""What the logic below computes. Add to these only together with that logic."""


class Operation(data.Struct):
    """A `ReduceOp` and a `DType` in few bits. A copy ignores its type."""

    op: range(max(_OPS) + 1)
    dtype: range(max(_DTYPES) + 1)


_HALVES: Any = data.StructLayout({"low": 16, "high": 16})


def _word(name: str) -> Any:
    return Signal(_HALVES, reset_less=True, name=name)


def _is_wide(operation: Any) -> Value:
    return (operation.dtype == DType.FP32.value) | (operation.dtype == DType.INT32.value)


class Lane(wiring.Component):
    """`s = a (op) b`, after `LATENCY` cycles in which `enable` is high.

    The operation may change in every cycle. The operands are first swapped, so that the `major`
    one is the greater in magnitude for a sum, and the answer for the other ops. It then bypasses
    the float adders, and is the result unless they have a sum or have seen a NaN.
    """

    LATENCY = 2 + FloatAdder.LATENCY + 1

    enable: In(1)
    operation: In(Operation)
    a: In(LANE_BITS)
    b: In(LANE_BITS)
    s: Out(LANE_BITS)

    def elaborate(self, platform: object) -> Module:
        require_handled("the NMC's lane", ReduceOp, _OPS)
        require_handled("the NMC's lane", DType, _DTYPES + MOVE_ONLY_DTYPES)
        m = Module()
        m.submodules.high = high = FloatAdder(DType.FP32, DType.BF16, DType.FP16)
        m.submodules.low = low = FloatAdder(DType.BF16, DType.FP16)
        result = _word("result")
        m.d.comb += self.s.eq(result)
        operation, major, minor = self._order(m)
        with m.If(self.enable):
            plan = self._bypass(m, operation, major, minor)
            bypass = plan.word

            use_high = plan.float_sum | plan.float_choice & high.unordered
            use_low = plan.float_sum | plan.float_choice & low.unordered
            total = _HALVES(high.total)
            narrow = Mux(use_low, low.total, bypass.low)
            m.d.sync += result.eq(
                Cat(
                    Mux(plan.wide, Mux(use_high, total.low, bypass.low), narrow),
                    Mux(use_high, total.high, bypass.high),
                )
            )

        for adder, enable, big, small in (
            (high, self.enable, major, minor),
            (low, self.enable & self._has_halves(m), major.low, minor.low),
        ):
            m.d.comb += [
                adder.enable.eq(enable),
                adder.dtype.eq(operation.dtype),
                adder.big.eq(big),
                adder.small.eq(small),
            ]
        return m

    def _has_halves(self, m: Module) -> Value:
        """Whether 16-bit elements are on their way. If not, the narrow adder can rest."""
        stages = Signal(FloatAdder.LATENCY, reset_less=True, name="halves")
        any_stage = Signal(reset_less=True, name="has_halves")
        with m.If(self.enable):
            m.d.sync += [
                stages.eq(Cat(~_is_wide(self.operation), stages[:-1])),
                any_stage.eq(stages.any()),
            ]
        return any_stage

    def _order(self, m: Module) -> tuple[Any, Any, Any]:
        """Two stages. One comparison serves a 32-bit element and a high half alike."""
        a, b = _word("held_a"), _word("held_b")
        compared = Signal(
            data.StructLayout({"operation": Operation, "low_less": 1, "high_less": 1}),
            reset_less=True,
        )
        with m.If(self.enable):
            m.d.sync += [
                a.eq(self.a),
                b.eq(self.b),
                compared.operation.eq(self.operation),
                compared.high_less.eq(self.a[:-1] < self.b[:-1]),
                compared.low_less.eq(_HALVES(self.a).low[:-1] < _HALVES(self.b).low[:-1]),
            ]

        op, is_float = compared.operation.op, compared.operation.dtype != DType.INT32.value

        def b_is_major(a_sign: Value, b_sign: Value, less_magnitude: Value) -> Value:
            less = Mux(a_sign ^ b_sign, a_sign, less_magnitude ^ (a_sign & is_float))
            return (
                (op == ReduceOp.SUM.value) & less_magnitude
                | (op == ReduceOp.MIN.value) & ~less
                | (op == ReduceOp.MAX.value) & less
            )

        swap_high = Signal()
        swap_low = Signal()
        m.d.comb += [
            swap_high.eq(b_is_major(a.high[-1], b.high[-1], compared.high_less)),
            swap_low.eq(
                Mux(
                    _is_wide(compared.operation),
                    swap_high,
                    b_is_major(a.low[-1], b.low[-1], compared.low_less),
                )
            ),
        ]
        operation = Signal(Operation, reset_less=True, name="ordered")
        major, minor = _word("major"), _word("minor")
        with m.If(self.enable):
            m.d.sync += [
                operation.eq(compared.operation),
                major.eq(Cat(Mux(swap_low, b.low, a.low), Mux(swap_high, b.high, a.high))),
                minor.eq(Cat(Mux(swap_low, a.low, b.low), Mux(swap_high, a.high, b.high))),
            ]
        return operation, major, minor

    def _bypass(self, m: Module, operation: Any, major: Any, minor: Any) -> Any:
        """Delays the major operand, or the integer sum, for as long as the adders take."""
        layout = data.StructLayout({"word": _HALVES, "float_sum": 1, "float_choice": 1, "wide": 1})
        first, *later = (
            Signal(layout, reset_less=True, name=f"bypass{index}")
            for index in range(FloatAdder.LATENCY)
        )
        is_sum, is_copy = operation.op == ReduceOp.SUM.value, operation.op == ReduceOp.COPY.value
        is_float = operation.dtype != DType.INT32.value
        m.d.sync += [
            first.word.eq(major.as_value() + Mux(is_sum, minor, 0)),  # int32 wraps
            first.float_sum.eq(is_float & is_sum),
            first.float_choice.eq(is_float & ~is_copy),
            first.wide.eq(_is_wide(operation)),
        ]
        m.d.sync += [
            stage.eq(before) for before, stage in zip([first, *later], later, strict=False)
        ]
        return later[-1]
