"""The frame FIFOs and what is built from them, on Amaranth's simulator with unrelated clocks."""

import random
from dataclasses import replace

import pytest
from amaranth import ClockDomain, Module
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out
from amaranth.sim import Simulator

from rtl.board._frame_fifo import FrameFifo
from rtl.board._gearbox import ToBeats, ToBytes
from rtl.board._mac_ports import WithMacPorts
from rtl.common.buses import Frames
from rtl.spec.config import FPGA

PERIODS = [(8e-9, 13e-9), (13e-9, 3e-9)]


async def send(ctx, port, frame, *, domain="sync", error=None, is_bad=False):
    width = len(port.tkeep)
    for at in range(0, len(frame), width):
        beat, is_last = frame[at : at + width], at + width >= len(frame)
        ctx.set(port.tdata, int.from_bytes(beat, "little"))
        ctx.set(port.tkeep, (1 << len(beat)) - 1)
        ctx.set(port.tlast, is_last)
        ctx.set(port.tvalid, 1)
        if error is not None:
            ctx.set(error, is_bad and is_last)
        while not (await ctx.tick(domain).sample(getattr(port, "tready", 1)))[-1]:
            pass
    ctx.set(port.tvalid, 0)


def sink(port, frames, *, domain="sync", is_ready=lambda: True, gapless=True):
    async def collect(ctx):
        frame, ready = b"", True
        while True:
            if hasattr(port, "tready"):
                ctx.set(port.tready, ready := is_ready())
            fields = port.tvalid, port.tdata, port.tkeep, port.tlast
            *_, valid, data, keep, last = await ctx.tick(domain).sample(*fields)
            assert valid or not (frame and gapless), "a gap within a frame"
            if valid and ready:
                frame += data.to_bytes(len(port.tkeep), "little")[: keep.bit_count()]
                if last:
                    frames.append(frame)
                    frame = b""

    return collect


def simulate(design, periods, main, *others):
    top = Module()
    top.submodules.design = design
    domains = {name: ClockDomain(name) for name in periods}
    top.domains += domains.values()
    simulator = Simulator(top)
    for name, period in periods.items():
        simulator.add_clock(period, domain=name)

    async def started(ctx):
        await ctx.delay(200e-9)
        await main(ctx, domains)

    async def watchdog(ctx):
        await ctx.delay(200e-6)
        raise TimeoutError

    simulator.add_testbench(started)
    for other in (*others, watchdog):
        simulator.add_testbench(other, background=True)
    simulator.run()


def crossing(*, lossy):
    return FrameFifo(4, capacity=28, lossy=lossy, writer="w", reader="r")


def random_frames(count, longest, seed=1):
    rng = random.Random(seed)
    return [rng.randbytes(rng.randint(1, longest)) for _ in range(count)]


@pytest.mark.parametrize("periods", PERIODS)
def test_good_frames_cross_whole_and_bad_ones_do_not(periods):
    fifo, frames, received, rng = (
        crossing(lossy=False),
        random_frames(30, 112),
        [],
        random.Random(2),
    )

    async def main(ctx, _):
        for index, frame in enumerate(frames):
            await send(ctx, fifo.i, frame, domain="w", error=fifo.error, is_bad=index % 3 == 1)
        await ctx.tick("r").repeat(100)

    reader = sink(fifo.o, received, domain="r", is_ready=lambda: rng.random() < 0.7)
    simulate(fifo, dict(zip("wr", periods, strict=True)), main, reader)
    assert received == [frame for index, frame in enumerate(frames) if index % 3 != 1]


def test_a_full_fifo_drops_whole_frames_and_counts_them():
    fifo, received, overflows = crossing(lossy=True), [], []
    frames = [*random_frames(20, 60), bytes(500), b"the last"]

    async def main(ctx, _):
        for frame in frames:
            await send(ctx, fifo.i, frame, domain="w")
        await ctx.tick("r").repeat(50)

    async def count(ctx):
        async for *_, overflow in ctx.tick("w").sample(fifo.overflow):
            overflows.append(overflow)

    simulate(fifo, {"w": 3e-9, "r": 8e-9}, main, sink(fifo.o, received, domain="r"), count)
    remaining = iter(frames)
    assert all(frame in remaining for frame in received) and received[-1] == b"the last"
    assert sum(overflows) == len(frames) - len(received) > 1


@pytest.mark.parametrize("periods", PERIODS)
@pytest.mark.parametrize("side", "wr")
def test_a_reset_of_one_side_joins_no_two_frames(periods, side):
    fifo, received = crossing(lossy=False), []
    frames = [bytes([number]) * 80 for number in range(12)]
    shared = {}

    async def main(ctx, domains):
        shared.update(domains)
        for frame in frames:
            await send(ctx, fifo.i, frame, domain="w")
        await ctx.tick("r").repeat(100)

    async def reset(ctx):
        await ctx.delay(1500e-9)
        ctx.set(shared[side].rst, 1)
        await ctx.tick(side)
        ctx.set(shared[side].rst, 0)

    reader = sink(fifo.o, received, domain="r", gapless=False)
    simulate(fifo, dict(zip("wr", periods, strict=True)), main, reader, reset)
    # A side that is reset forgets its own frame, so only the other is owed clean ends.
    whole = [frame[0] for frame in received if frame in frames]
    assert whole == sorted(set(whole)) and whole[-1] == 11 and len(whole) < 12
    if side == "w":
        assert all(len(set(frame[:-4])) <= 1 for frame in received)


def test_frames_survive_being_cut_into_bytes_and_packed_again():
    to_bytes, to_beats, m = ToBytes(8), ToBeats(8), Module()
    m.submodules += [to_bytes, to_beats]
    m.d.comb += to_bytes.o.tready.eq(1)
    for name in ("tvalid", "tdata", "tkeep", "tlast"):
        m.d.comb += getattr(to_beats.i, name).eq(getattr(to_bytes.o, name))
    frames, as_bytes, packed = [random.Random(n).randbytes(n) for n in range(1, 26)], [], []

    async def main(ctx, _):
        for frame in frames:
            await send(ctx, to_bytes.i, frame)
        await ctx.tick().repeat(20)

    sinks = sink(to_beats.i, as_bytes), sink(to_beats.o, packed, gapless=False)
    simulate(m, {"sync": 8e-9}, main, *sinks)
    assert as_bytes == packed == frames


class NicPorts(wiring.Component):
    tx: Out(Frames(8))
    rx: In(Frames(8, back_pressure=False))
    rx_pause: In(1)

    def elaborate(self, platform):
        return Module()


def test_a_mac_that_is_faster_than_the_nic_is_paused_in_time():
    """The peer goes on for a round trip after each pause, and yet nothing is dropped."""
    nic, round_trip_beats, received, pauses = NicPorts(), 40, [], [False]
    ports = WithMacPorts(nic, replace(FPGA.nic, mtu=256), round_trip_bytes=8 * round_trip_beats)
    m = Module()
    m.submodules.ports = ports
    mac = ClockDomain("mac")
    m.domains += mac
    m.d.comb += [ports.mac.rx_clk.eq(mac.clk), ports.mac.tx_clk.eq(mac.clk)]
    frames = [random.Random(n).randbytes(314) for n in range(25)]

    async def main(ctx):
        await ctx.tick("mac").repeat(60)
        for frame in frames:
            while pauses[-round_trip_beats]:
                await ctx.tick("mac")
            await send(ctx, ports.rx, frame, domain="mac")
        await ctx.tick().repeat(300)

    async def watch(ctx):
        async for *_, paused in ctx.tick("mac").sample(nic.rx_pause):
            pauses.append(paused)

    simulator = Simulator(m)
    simulator.add_clock(12e-9)
    simulator.add_clock(4e-9, domain="mac")
    simulator.add_testbench(main)
    for other in (watch, sink(nic.rx, received)):
        simulator.add_testbench(other, background=True)
    simulator.run()
    assert received == frames and any(pauses) and not pauses[-1]
