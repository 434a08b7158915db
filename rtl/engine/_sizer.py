"""Works out a sized WQE's part from its count. `rtl.spec.wqe.sized_part` defines that part."""

from amaranth import Cat, Module, Mux, Signal, signed
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.engine.checker import _address_bits, _has_mode
from rtl.engine.reader import _Count
from rtl.spec.work import Status
from rtl.spec.wqe import ELEMENT_BYTES, GRANULE_BYTES, MAX_LENGTH, SIZING_FIELDS, SLICES, Mode, Wqe

GRANULE_BITS = _address_bits(GRANULE_BYTES)
_SLICE_BITS = _address_bits(SLICES)
_GRANULES = range(MAX_LENGTH // GRANULE_BYTES + 1)


class Part(data.Struct):
    granules_before: _GRANULES
    length: 32


class Sizer(wiring.Component):
    """Each count leads to one pulse of `done`, with which the other outputs are valid.

    That takes 3 cycles, or 13 if the WQE takes only some slices of a range that is not empty.
    `wqe` must have passed the checker, and must stay the same from the cycle before its count.
    `part` means nothing if it is `empty`, and neither does unless `status` is SUCCESS.
    """

    wqe: In(Wqe)
    counts: In(stream.Signature(_Count, always_ready=True))
    done: Out(1)
    status: Out(Status)
    empty: Out(1)
    part: Out(Part)

    def elaborate(self, platform: object) -> Module:
        m = Module()
        wqe, count = self.wqe, self.counts.payload
        skipped, first, omitted = (
            wqe[SIZING_FIELDS[name]]
            for name in ("skipped_granules", "first_slice", "omitted_slices")
        )
        widest = _address_bits(max(ELEMENT_BYTES.values()))
        shift = Signal(range(widest + 1), reset_less=True)
        with m.Switch(wqe.dtype):
            for dtype, size in ELEMENT_BYTES.items():
                with m.Case(dtype):
                    m.d.sync += shift.eq(_address_bits(size))

        # The bytes from the range's start to the count's end, and then those of the part.
        size = Signal(signed(len(count.word) + widest + 1), reset_less=True)
        odd_bytes, whole_granules = size[:GRANULE_BITS], size[GRANULE_BITS:]
        negative = size[-1]
        over = Signal(reset_less=True)
        granules, start, end = (
            Signal(_GRANULES, name=name, reset_less=True) for name in ("granules", "start", "end")
        )
        start_slice, end_slice = (
            Signal(_SLICE_BITS, name=name, reset_less=True) for name in ("start_slice", "end_slice")
        )
        step = Signal(range(_SLICE_BITS))  # wraps back to 0
        m.d.comb += [self.part.granules_before.eq(start), self.part.length.eq(size)]  # which fits
        m.d.sync += self.done.eq(0)

        with m.FSM():
            with m.State("idle"), m.If(self.counts.valid):
                total = (count.word << shift)[: len(size) - 1]
                m.d.sync += [
                    size.eq(Cat(total[:GRANULE_BITS], total[GRANULE_BITS:] - skipped)),
                    self.status.eq(Mux(count.failed, Status.MEMORY_ERROR, Status.SUCCESS)),
                    start.eq(0),
                    end.eq(0),
                ]
                m.next = "compare"
            with m.State("compare"):
                m.d.sync += [
                    over.eq(~negative & (size[:-1] > wqe.length)),
                    self.empty.eq(negative | (size == 0) | (wqe.length == 0)),
                ]
                m.next = "limit"
            with m.State("limit"):
                with m.If(over):
                    m.d.sync += size.eq(wqe.length)
                    with m.If(_has_mode(wqe, Mode.CAPPED) & (self.status == Status.SUCCESS)):
                        m.d.sync += self.status.eq(Status.OVER_CAPACITY)
                with m.If(self.empty | ~Cat(first, omitted).any()):
                    m.d.sync += self.done.eq(1)
                    m.next = "idle"
                with m.Else():
                    m.next = "round up"
            with m.State("round up"):
                m.d.sync += [
                    granules.eq(whole_granules + odd_bytes.any()),  # of MAX_LENGTH at most
                    start_slice.eq(first),
                    end_slice.eq(SLICES - omitted),  # wraps if none is omitted, and is then unused
                ]
                m.next = "multiply"
            with m.State("multiply"):
                # Dropping a bit at each step rounds down just as dropping them all at the end does.
                for product, factor in ((start, start_slice), (end, end_slice)):
                    m.d.sync += [
                        product.eq((product + Mux(factor[0], granules, 0))[1:]),
                        factor.eq(factor[1:]),
                    ]
                m.d.sync += step.eq(step + 1)
                with m.If(step == _SLICE_BITS - 1):
                    m.next = "cut"
            with m.State("cut"):
                # The last granule, which alone may be short, always falls in the last slice.
                to_the_end = omitted == 0
                m.d.sync += [
                    whole_granules.eq(Mux(to_the_end, whole_granules, end) - start),
                    odd_bytes.eq(Mux(to_the_end, odd_bytes, 0)),
                    self.empty.eq(~to_the_end & (start == end)),
                    self.done.eq(1),
                ]
                m.next = "idle"
        self._check(Checks(m, platform), over)
        return m

    def _check(self, checks: Checks, over: Signal) -> None:
        part, sizing = self.part, checks.count("sizing", 1, up=self.counts.valid, down=self.done)
        good = self.done & (self.status == Status.SUCCESS)
        moves = good & ~self.empty
        end = part.granules_before * GRANULE_BYTES + part.length
        checks.expect("a count comes only when the last is done", ~sizing, when=self.counts.valid)
        checks.guarantee("each count leads to one part", sizing, when=self.done)
        checks.guarantee(
            "a part that is not empty has bytes, and all lie in its WQE's range",
            part.length.any() & (end <= self.wqe.length),
            when=moves,
        )

        for status in (Status.MEMORY_ERROR, Status.OVER_CAPACITY):
            checks.cover(f"a count gives {status.name}", self.done & (self.status == status))
        checks.cover("a part is empty", good & self.empty)
        checks.cover("a part starts within its range", moves & part.granules_before.any())
        checks.cover("a part ends within a granule", moves & part.length[:GRANULE_BITS].any())
        checks.cover("a part is as long as any may be", moves & (part.length == MAX_LENGTH))
        checks.cover("a count reaches beyond a range that has no cap", moves & over)
