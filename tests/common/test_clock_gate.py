from amaranth import ClockDomain, Module, Signal
from amaranth.hdl import Fragment
from amaranth.sim import Simulator

from rtl.common._clock_gate import ClockGate
from rtl.common.streams import Stage


class Platform:
    def __init__(self):
        self.open_gates = Signal()


def test_a_clock_runs_from_a_handshake_until_the_unit_has_lingered():
    m, platform, stage, ticks = Module(), Platform(), Stage(8), Signal(16)
    m.domains.sync = ClockDomain()
    gate = ClockGate(platform, "unit", linger=5)
    m.submodules.stage = gate(stage)
    m.d[gate.domain] += ticks.eq(ticks + 1)
    gate.build(m)

    async def ticks_in(ctx, cycles):
        before = ctx.get(ticks)
        await ctx.tick().repeat(cycles)
        await ctx.delay(1e-8)
        return ctx.get(ticks) - before

    async def bench(ctx):
        await ticks_in(ctx, 20)
        assert await ticks_in(ctx, 20) == 0

        ctx.set(stage.i.valid, 1)
        ctx.set(stage.i.payload, 42)
        assert await ticks_in(ctx, 1) == 1
        ctx.set(stage.i.valid, 0)
        assert await ticks_in(ctx, 20) == 1 + 5  # a stream that only waits keeps nothing awake
        assert (ctx.get(stage.o.valid), ctx.get(stage.o.payload)) == (1, 42)

        ctx.set(stage.o.ready, 1)
        assert await ticks_in(ctx, 20) == 2 + 5
        assert ctx.get(stage.o.valid) == 0

        ctx.set(platform.open_gates, 1)
        assert await ticks_in(ctx, 20) == 20

    simulator = Simulator(Fragment.get(m, platform))
    simulator.add_clock(1e-6)
    simulator.add_testbench(bench)
    simulator.run()


def test_a_design_for_any_other_platform_has_one_clock():
    m, stage = Module(), Stage(8)
    gate = ClockGate(None, "unit", linger=5)
    assert gate(stage) is stage
    assert gate.domain == "sync"
    m.submodules.stage = stage
    gate.build(m)
    assert list(Fragment.get(m, None).iter_domains()) == []
