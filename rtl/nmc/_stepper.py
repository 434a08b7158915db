"""Steers accumulating lanes through the passes over a tile."""

from typing import Any

from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.nmc._accumulating_lane import PARTIALS, AccumulatingLane, Conversion, Step
from rtl.nmc._tiler import TILE_BEATS, Pass
from rtl.spec.wqe import DType, ReduceOp


class Stepper(wiring.Component):
    """Gives the lanes one step for each beat that is `taken`, or two in a row if it is widened.

    A beat may be taken only in the cycle after `may_take`, which waits for the partial results
    that the beat needs. The lanes hold those as a queue, whose ends are counted here. `finished`
    is high while the lanes give a beat of a tile's last pass.
    """

    taken: In(1)
    user: In(Pass)
    ends_pass: In(1)
    step: Out(Step)
    may_take: Out(1)
    finished: Out(1)

    def elaborate(self, platform: object) -> Module:
        m = Module()
        step, user, latency = self.step, self.user, AccumulatingLane.LATENCY
        resuming = Signal()  # the next beat belongs to a later pass than its tile's first
        stepping = Signal()
        partial = Signal()
        splits = Signal()
        m.d.comb += [
            stepping.eq(self.taken | step.second),
            splits.eq(self.taken & (user.conversion != Conversion.NONE)),
            step.widen.eq(Mux(step.second, _delayed(m, user.conversion, 1), user.conversion)),
            step.resume.eq(Mux(step.second, _delayed(m, resuming, 1), resuming)),
            partial.eq(Mux(step.second, _delayed(m, user.partial, 1), user.partial)),
            step.second.eq(_delayed(m, splits, 1)),
            step.narrow.eq(_delayed(m, step.widen, latency - 1)),
            step.keep.eq(_delayed(m, stepping & partial, latency - 1)),
            self.finished.eq(_delayed(m, stepping & ~partial & ~splits, latency)),
        ]
        with m.If(step.widen == Conversion.NONE):
            m.d.comb += step.operation.eq(user.operation)
        with m.Else():
            m.d.comb += [
                step.operation.op.eq(ReduceOp.SUM.value),
                step.operation.dtype.eq(DType.FP32.value),
            ]

        head = Signal.like(step.resume_from)  # wraps
        tail = Signal.like(step.keep_at)  # wraps
        m.d.comb += [step.resume_from.eq(head), step.keep_at.eq(tail)]
        m.d.sync += [head.eq(head + (stepping & step.resume)), tail.eq(tail + step.keep)]

        # Counted early by the two cycles that it takes to get from here to `taken`.
        kept_beats = Signal(range(TILE_BEATS + 1))
        arrives = _delayed(m, self.taken & user.partial, latency - 2)
        uses = Signal()
        will_resume = Signal()
        m.d.comb += [
            uses.eq(self.taken & resuming),
            will_resume.eq(Mux(self.taken & self.ends_pass, user.partial, resuming)),
            self.may_take.eq(~splits & (~will_resume | Mux(uses, kept_beats > 1, kept_beats != 0))),
        ]
        m.d.sync += [resuming.eq(will_resume), kept_beats.eq(kept_beats + arrives - uses)]
        self._check(Checks(m, platform), resumes=stepping & step.resume)
        return m

    def _check(self, checks: Checks, *, resumes: Value) -> None:
        step = self.step
        checks.expect(
            "a beat is taken only after may_take", checks.past(self.may_take), when=self.taken
        )
        kept = checks.count("kept", PARTIALS.bit_length(), up=step.keep, down=resumes)
        checks.guarantee("a step resumes only from a result that was kept", kept != 0, when=resumes)
        checks.expect("a tile's partial results fit in the lanes", kept < PARTIALS, when=step.keep)
        checks.guarantee(
            "no step resumes from the word that is being written",
            step.resume_from != step.keep_at,
            when=resumes & step.keep,
        )
        checks.cover("a pass waits for partial results", ~self.may_take & ~self.taken)
        checks.cover("the lanes' RAMs are full of partial results", kept == PARTIALS)


def _delayed(m: Module, value: Any, cycles: int) -> Value:
    bits = Value.cast(value)
    line = Signal(len(bits) * cycles)
    m.d.sync += line.eq(Cat(bits, line))  # the oldest falls off the top
    return line[-len(bits) :]
