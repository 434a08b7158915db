"""Helpers for small blocks in Amaranth's own simulator."""

import random

from amaranth.sim import Simulator


async def put(ctx, channel, payloads, *, stall=0.0, seed=1):
    rng = random.Random(seed)
    for payload in payloads:
        while rng.random() < stall:
            await ctx.tick()
        ctx.set(channel.payload, payload)
        ctx.set(channel.valid, 1)
        await ctx.tick().until(channel.ready)
        ctx.set(channel.valid, 0)


async def get(ctx, channel, count, *, stall=0.0, seed=2):
    rng = random.Random(seed)
    received = []
    while len(received) < count:
        ready = rng.random() >= stall
        ctx.set(channel.ready, ready)
        _, _, valid, payload = await ctx.tick().sample(channel.valid, channel.payload)
        if valid and ready:
            received.append(payload)
    ctx.set(channel.ready, 0)
    return received


def simulate(design, *testbenches, timeout=20_000):
    """Runs the testbenches to their ends, and returns the cycles that took."""
    cycles = 0

    async def watchdog(ctx):
        nonlocal cycles
        async for _ in ctx.tick():
            cycles += 1
            assert cycles < timeout, "the simulation timed out"

    simulator = Simulator(design)
    simulator.add_clock(1e-6)
    simulator.add_testbench(watchdog, background=True)
    for testbench in testbenches:
        simulator.add_testbench(testbench)
    simulator.run()
    return cycles
