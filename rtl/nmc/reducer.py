"""A beat's worth of lanes, as a stream."""

from typing import Any

from amaranth import Cat, Module, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.common._clock_gate import ClockGate
from rtl.common.replicate import replicated
from rtl.common.streams import Fifo, chain, fires
from rtl.nmc._accumulating_lane import AccumulatingLane
from rtl.nmc._stepper import Stepper
from rtl.nmc._tiler import Pass
from rtl.nmc.lane import LANE_BITS, Lane, Operation

LANE_MODULE = "nmc_lane"

_RESULT_BEATS = 16  # more than the cycles from taking a place to freeing it


class Reducer(wiring.Component):
    """Reduces one pair of beats a cycle. Latency 12, and one more after a pause.

    One that `accumulates` takes the passes of a `Tiler`, and gives the results of each tile's last.
    Its latency is two more, and a beat that it widens takes two cycles.

    The lanes never stall: a pair enters only if its result has a place to wait. So their enable,
    which reaches thousands of flip-flops, comes straight from a register, and is low when idle.
    `busy` says that they take operands, and `blocked` that a pair waits for such a place.
    """

    def __init__(self, width: int, *, accumulates: bool = False) -> None:
        self._bits = bits = 8 * width
        self._accumulates = accumulates
        self._lane = AccumulatingLane if accumulates else Lane
        orders = {"user": Pass, "ends_pass": 1} if accumulates else {"operation": Operation}
        pair = data.StructLayout({"a": bits, "b": bits, **orders})
        super().__init__(
            {
                "i": In(stream.Signature(pair)),
                "o": Out(stream.Signature(bits)),
                "busy": Out(1),
                "blocked": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        depth = _RESULT_BEATS + self._accumulates
        m.submodules.results = results = Fifo(self._bits, depth=depth)
        chain(m, results.o, self.o)

        occupied = Signal(self._lane.LATENCY)
        if self._accumulates:
            m.submodules.stepper = stepper = Stepper()
            operation, may_take = stepper.step, stepper.may_take
            takes_place = fires(self.i) & ~self.i.p.user.partial
            m.d.comb += [
                stepper.taken.eq(fires(self.i)),
                stepper.user.eq(self.i.p.user),
                stepper.ends_pass.eq(self.i.p.ends_pass),
                self.busy.eq(fires(self.i) | stepper.step.second),
                results.i.valid.eq(stepper.finished),
            ]
        else:
            operation, may_take, takes_place = self.i.p.operation, 1, fires(self.i)
            m.d.comb += [self.busy.eq(fires(self.i)), results.i.valid.eq(occupied[-1])]

        enable = Signal()
        full = Signal()
        places = Signal(range(depth + 1), init=depth)
        wanted = self.i.valid | occupied.any()
        has_places = places > 1  # one may go in this very cycle
        m.d.sync += [
            enable.eq(wanted),
            full.eq(~has_places),
            self.i.ready.eq(wanted & has_places & may_take),
            occupied.eq(Cat(self.busy, occupied[:-1])),
            places.eq(places + fires(self.o) - takes_place),
        ]
        m.d.comb += [
            self.blocked.eq(self.i.valid & full & ~self.busy),
            results.i.p.eq(self._lanes(m, platform, enable, operation)),
        ]
        self._check(Checks(m, platform), results, places, depth, takes_place)
        return m

    def _check(
        self, checks: Checks, results: Fifo, places: Value, depth: int, takes_place: Value
    ) -> None:
        arrives = results.i.valid
        in_lanes = checks.count("in_lanes", len(places), up=takes_place, down=arrives)
        checks.guarantee("a result from the lanes finds room", results.i.ready, when=arrives)
        checks.guarantee(
            "each place for a result is free, filled, or promised to one in the lanes",
            places + results.level + in_lanes == depth,
        )
        checks.cover("no place for a result is free", places == 0)

    def _lanes(self, m: Module, platform: object, enable: Signal, operation: Any) -> Any:
        lanes = [self._lane() for _ in range(self._bits // LANE_BITS)]
        gate = ClockGate(platform, "lanes", linger=0)
        gate.build(m, wake=enable)
        for index, lane in enumerate(lanes):
            m.submodules[f"lane{index}"] = gate.unwatched(replicated(platform, LANE_MODULE, lane))
            m.d.comb += [
                lane.enable.eq(enable),
                lane.operation.eq(operation),
                lane.a.eq(self.i.p.a.word_select(index, LANE_BITS)),
                lane.b.eq(self.i.p.b.word_select(index, LANE_BITS)),
            ]
        return Cat(lane.s for lane in lanes)
