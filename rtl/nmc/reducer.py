"""A beat's worth of lanes, as a stream."""

from amaranth import Cat, Module, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._clock_gate import ClockGate
from rtl.common.replicate import replicated
from rtl.common.streams import Fifo, chain, fires
from rtl.nmc.lane import LANE_BITS, Lane, Operation

LANE_MODULE = "nmc_lane"

_RESULT_BEATS = 16  # more than the cycles from taking a place to freeing it


class Reducer(wiring.Component):
    """Reduces one pair of beats a cycle. Latency 12, and one more after a pause.

    The lanes never stall: a pair enters only if its result has a place to wait. So their enable,
    which reaches thousands of flip-flops, comes straight from a register, and is low when idle.
    """

    def __init__(self, width: int) -> None:
        self._bits = bits = 8 * width
        pair = data.StructLayout({"a": bits, "b": bits, "operation": Operation})
        super().__init__({"i": In(stream.Signature(pair)), "o": Out(stream.Signature(bits))})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.results = results = Fifo(self._bits, depth=_RESULT_BEATS)
        chain(m, results.o, self.o)

        enable = Signal()
        occupied = Signal(Lane.LATENCY)
        places = Signal(range(_RESULT_BEATS + 1), init=_RESULT_BEATS)
        wanted = self.i.valid | occupied.any()
        m.d.comb += results.i.valid.eq(occupied[-1])
        m.d.sync += [
            enable.eq(wanted),
            self.i.ready.eq(wanted & (places > 1)),  # one may go in this very cycle
            occupied.eq(Cat(fires(self.i), occupied[:-1])),
            places.eq(places + fires(self.o) - fires(self.i)),
        ]

        lanes = [Lane() for _ in range(self._bits // LANE_BITS)]
        gate = ClockGate(platform, "lanes", linger=0)
        gate.build(m, wake=enable)
        for index, lane in enumerate(lanes):
            m.submodules[f"lane{index}"] = gate.unwatched(replicated(platform, LANE_MODULE, lane))
            m.d.comb += [
                lane.enable.eq(enable),
                lane.operation.eq(self.i.p.operation),
                lane.a.eq(self.i.p.a.word_select(index, LANE_BITS)),
                lane.b.eq(self.i.p.b.word_select(index, LANE_BITS)),
            ]
        m.d.comb += results.i.p.eq(Cat(lane.s for lane in lanes))
        return m
