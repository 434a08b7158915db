"""Joins two clock domains that have nothing in common."""

from amaranth import Cat, Module, ResetSignal, Signal, Value
from amaranth.lib import wiring
from amaranth.lib.cdc import AsyncFFSynchronizer, FFSynchronizer
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks

_RESET_EDGES = 4  # two to reach `held`, one to act on it, and one to spare


def shared_reset(m: Module, domains: tuple[str, str]) -> tuple[list[Signal], Value]:
    """A signal in each domain, which a reset of either raises until both have acted on it.

    While one domain has no clock, as when a PHY has no cable, the other stays held.

    The second result is for checks alone, as it belongs to neither clock. It is high from the
    instant of the reset until both domains run again, which is while they may disagree.
    """
    either, pending = Signal(), Signal(len(domains))
    m.d.comb += either.eq(ResetSignal(domains[0]) | ResetSignal(domains[1]))
    held = [Signal(name=f"{domain}_held") for domain in domains]
    for index, domain in enumerate(domains):
        m.submodules[f"{domain}_pending"] = AsyncFFSynchronizer(
            either, pending[index], o_domain=domain, stages=_RESET_EDGES
        )
        m.submodules[f"{domain}_hold"] = FFSynchronizer(
            pending.any(), held[index], o_domain=domain, init=1
        )
    return held, Cat(pending, *held).any()


class Snapshot(wiring.Component):
    """`o` follows `i`, at most 6 cycles of each clock late, and has only values that `i` had.

    A Gray code would not do, as `i` may jump. `crossing` stays still while it is sampled, unless
    the domains are `resetting`.
    """

    def __init__(self, width: int, *, source: str, sink: str, resetting: Value) -> None:
        self._source, self._sink, self._resetting = source, sink, resetting
        super().__init__({"i": In(width), "o": Out(width)})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        crossing = Signal.like(self.i)
        offered, taken = Signal(), Signal()
        seen_offered, seen_taken = Signal(), Signal()
        m.submodules.offered = FFSynchronizer(offered, seen_offered, o_domain=self._sink)
        m.submodules.taken = FFSynchronizer(taken, seen_taken, o_domain=self._source)
        with m.If(seen_taken == offered):
            m.d[self._source] += [crossing.eq(self.i), offered.eq(~offered)]
        with m.If(seen_offered != taken):
            m.d[self._sink] += [self.o.eq(crossing), taken.eq(seen_offered)]

        checks = Checks(m, platform, domain=self._sink)
        samples = (seen_offered != taken) & ~self._resetting
        checks.guarantee(
            "a word stays still from a cycle before it is sampled until it is acknowledged",
            (crossing == checks.past(crossing)) & (seen_taken != offered),
            when=samples,
        )
        step = (crossing - self.o)[: len(crossing)]
        checks.cover("a word jumps by more than one", samples & (step > 1))
        return m
