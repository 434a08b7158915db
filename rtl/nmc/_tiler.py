"""Turns a reduction of many operands into passes that have two."""

from typing import Any

from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.common.aligner import lane_bits
from rtl.common.streams import fires
from rtl.nmc._accumulating_lane import PARTIALS, Conversion
from rtl.nmc.lane import Operation
from rtl.spec.work import ExtendedReduction
from rtl.spec.wqe import DType, ReduceOp

TILE_BEATS = PARTIALS // 2  # a beat of 16-bit sums leaves two partial results in each lane


class Pass(data.Struct):
    """What to do with the beats of one read of port A."""

    operation: Operation
    conversion: Conversion
    reads_b: 1
    partial: 1  # another pass over this tile follows, and takes these results in place of B
    final: 1  # of its reduction


def reads_layout(width: int, **more: Any) -> data.StructLayout:
    """`length` bytes at `a`, and at `b` if it `reads_b`, to be delivered from byte `lane` on."""
    reads = {"a": 64, "b": 64, "length": 32, "lane": lane_bits(width), "reads_b": 1}
    return data.StructLayout(reads | more)


class Tiler(wiring.Component):
    """Cuts each reduction into tiles, and gives `count - 1` passes over each tile.

    A tile ends with a beat of the target, so all operands fill the same beats. Only its first pass
    reads `b`. A reduction with a `count` under 3 is a single pass, however long it is.

    Latency 1, one pass a cycle. `i.ready` is combinational from `o.ready`.
    """

    def __init__(self, width: int) -> None:
        self._tile_bytes = TILE_BEATS * width
        operands = {name: ExtendedReduction[name].shape for name in ("count", "place", "stride")}
        job = reads_layout(width, user=Operation, **operands)
        passes = reads_layout(width, user=Pass)
        super().__init__({"i": In(stream.Signature(job)), "o": Out(stream.Signature(passes))})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        new, out, tile_bytes = self.i.p, self.o.p, self._tile_bytes
        job = Signal.like(new, reset_less=True)  # what is left of it, from this tile on
        conversion = Signal(Conversion, reset_less=True)
        room = Signal(range(tile_bytes + 1), reset_less=True)  # in this tile
        last_tile = Signal(reset_less=True)
        operand = Signal.like(new.count, reset_less=True)  # the one that this pass brings in
        partial = Signal(reset_less=True)
        strided = Signal(64, reset_less=True)  # the latest address taken from the run at `b`

        # The first two operands commute, so port B can always read the first of that run.
        is_at_a = Signal()
        next_strided = _advanced(m, strided, job.stride)
        next_a, next_b = _advanced(m, job.a, room), _advanced(m, job.b, room)
        m.d.comb += [
            is_at_a.eq(operand == Mux(job.place == 0, 1, job.place)),
            out.a.eq(Mux(is_at_a, job.a, next_strided)),
            out.b.eq(job.b),
            out.length.eq(Mux(last_tile, job.length, room)),
            out.lane.eq(job.lane),
            out.reads_b.eq(job.reads_b),
            out.user.operation.eq(job.user),
            out.user.conversion.eq(conversion),
            out.user.reads_b.eq(job.reads_b),
            out.user.partial.eq(partial),
            out.user.final.eq(last_tile & ~partial),
            self.i.ready.eq(~self.o.valid | self.o.ready & out.user.final),
        ]

        many = Signal()
        m.d.comb += many.eq(new.reads_b & (new.count > 2))
        with m.If(self.i.ready):
            m.d.sync += self.o.valid.eq(self.i.valid)
        with m.If(fires(self.i)):
            m.d.sync += [
                job.eq(new),
                conversion.eq(Conversion.NONE),
                room.eq(tile_bytes - new.lane),
                last_tile.eq(~many | _ends_within(new, tile_bytes)),
                operand.eq(1),
                partial.eq(many),
                strided.eq(new.b),
            ]
            with m.If(~many):
                m.d.sync += job.place.eq(0)
            with m.Elif(new.user.op == ReduceOp.SUM.value):
                for dtype in (DType.BF16, DType.FP16):
                    with m.If(new.user.dtype == dtype.value):
                        m.d.sync += conversion.eq(Conversion[dtype.name])
        with m.Elif(fires(self.o) & partial):
            m.d.sync += [
                job.reads_b.eq(0),
                operand.eq(operand + 1),
                partial.eq(operand + 2 != job.count),
            ]
            with m.If(~is_at_a):
                m.d.sync += strided.eq(next_strided)
        with m.Elif(fires(self.o)):
            m.d.sync += [
                job.a.eq(next_a),
                job.b.eq(next_b),
                job.length.eq(job.length - room),
                job.lane.eq(0),
                job.reads_b.eq(1),
                room.eq(tile_bytes),
                last_tile.eq(_ends_within(job, 2 * tile_bytes)),
                operand.eq(1),
                partial.eq(1),
                strided.eq(next_b),
            ]
        self._check(Checks(m, platform))
        return m

    def _check(self, checks: Checks) -> None:
        out = self.o.p
        checks.expect("a reduction to be tiled has bytes", self.i.p.length != 0, when=self.i.valid)
        checks.guarantee("a pass has bytes", out.length != 0, when=self.o.valid)
        checks.guarantee(
            "a pass that leaves partial results is within a tile",
            out.lane + out.length <= self._tile_bytes,
            when=self.o.valid & out.user.partial,
        )
        checks.guarantee_stable("the tiler", self.o)


def _advanced(m: Module, address: Value, distance: Value) -> Signal:
    """Adds each half by itself, as a carry through 64 bits would be the NMC's longest path."""
    low = Signal(33)
    total = Signal(64)
    high = address[32:]
    m.d.comb += [
        low.eq(address[:32] + distance),
        total.eq(Cat(low[:32], Mux(low[32], high + 1, high))),  # wraps
    ]
    return total


def _ends_within(job: Any, limit: int) -> Value:
    """Whether `lane + length <= limit`, which is a power of two. `length` is never zero."""
    bits = limit.bit_length()
    last_byte = job.length[:bits] + job.lane - 1
    return (job.length[bits:] == 0) & (last_byte[bits - 1 :] == 0)
