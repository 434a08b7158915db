"""The guard between the chip and a DRAM controller that would wrap addresses around."""

import pytest
from amaranth.sim import Simulator

from rtl.board._memory_guard import MemoryGuard
from rtl.common.buses import AxiResponse


async def put(ctx, channel, **fields):
    ctx.set(channel.payload, fields)
    ctx.set(channel.valid, 1)
    await ctx.tick().until(channel.ready)
    ctx.set(channel.valid, 0)


@pytest.mark.parametrize(
    ("address", "is_ready", "is_refused"),
    [(4092, True, False), (4096, True, True), (1 << 63, True, True), (0, False, True)],
)
def test_only_memory_that_is_there_and_started_is_used(address, is_ready, is_refused):
    guard = MemoryGuard(4, size=4096)
    i, o = guard.i, guard.o
    response = AxiResponse.DECERR if is_refused else AxiResponse.OKAY

    async def bench(ctx):
        ctx.set(guard.ready, is_ready)
        for channel in (o.read.ar, o.write.aw, o.write.w, i.read.r, i.write.b):
            ctx.set(channel.ready, 1)
        await put(ctx, i.read.ar, addr=address)
        await put(ctx, i.write.aw, addr=address)
        await ctx.tick().repeat(3)
        for source, sink, fields, field, right in (
            (i.write.w, o.write.w, {"strb": 15, "last": 1}, "strb", 0 if is_refused else 15),
            (o.write.b, i.write.b, {}, "resp", response),
            (o.read.r, i.read.r, {"last": 1}, "resp", response),
        ):
            ctx.set(source.payload, fields)
            ctx.set(source.valid, 1)
            assert ctx.get(sink.valid) and ctx.get(sink.payload[field]) == right

    simulator = Simulator(guard)
    simulator.add_clock(1e-8)
    simulator.add_testbench(bench)
    simulator.run()
