# amaranth: UnusedElaboratable=no
"""What a control block refuses when it is built with less, in Amaranth's own simulator."""

import dataclasses
from collections import deque

import pytest
from amaranth.sim import Simulator

from rtl.control.control import Control
from rtl.spec.config import CONTROL_WIDTH, SLICE
from rtl.spec.control_registers import ControlRegisters, FaultReport
from rtl.spec.layout import unpack
from rtl.spec.packet import EntryKind
from rtl.spec.work import Status
from sim.host import control
from tests.checking import checked
from tests.control.rig import entry, mixed_packet, packet, task, wait


def outcome(run, *, streams, extended):
    """Gives the status and the packet at the interrupt, and the number of streams."""
    dut = Control(dataclasses.replace(SLICE, streams=streams), extended=extended)
    found = []

    async def memory(ctx):
        """It answers in the very next cycle."""
        ar, r, beats = dut.read.ar, dut.read.r, deque()
        ctx.set(ar.ready, 1)
        async for _, _, asked, burst, taken in ctx.tick().sample(ar.valid, ar.p, r.valid & r.ready):
            if taken:
                beats.popleft()
            for beat in range(burst.len + 1 if asked else 0):
                word = run[burst.addr + beat * CONTROL_WIDTH :][:CONTROL_WIDTH]
                beats.append({"data": int.from_bytes(word, "little"), "last": beat == burst.len})
            ctx.set(r.valid, bool(beats))
            if beats:
                ctx.set(r.payload, beats[0])

    async def host(ctx):
        async def access(address, data=None):
            bus = dut.registers
            ctx.set(bus.request, {"address": address, "write": data is not None, "data": data or 0})
            ctx.set(bus.request_valid, 1)
            await ctx.tick()
            ctx.set(bus.request_valid, 0)
            (word,) = await ctx.tick().sample(bus.response.data).until(bus.response_valid)
            return word

        for write in control.prepare(0, len(run), 50) + control.launch():
            await access(*write)
        await ctx.tick().until(dut.interrupt)
        found.append(unpack(FaultReport, await access(ControlRegisters.FAULT.offset))["status"])
        for register in (ControlRegisters.PACKET, ControlRegisters.STREAMS):
            found.append(await access(register.offset))
        assert await access(ControlRegisters.HAS_GRID.offset) == 0
        found.append(await access(ControlRegisters.CYCLES.offset))

    simulator = Simulator(checked(dut))
    simulator.add_clock(1e-9)
    simulator.add_process(memory)
    simulator.add_testbench(host)
    simulator.run()
    return found


@pytest.mark.parametrize(
    ("streams", "extended", "second", "expected"),
    [
        (4, False, mixed_packet(), [Status.BAD_PACKET, 1, 1]),
        (4, True, mixed_packet(task(0)), [Status.NO_GRID, 1, 4]),
        (3, True, mixed_packet(entry(EntryKind.START, engine=3)), [Status.BAD_PACKET, 1, 3]),
        (1, True, mixed_packet(entry(EntryKind.START, engine=1)), [Status.BAD_PACKET, 1, 1]),
        (1, True, mixed_packet(wait(0, 1)), [Status.SUCCESS, 2, 1]),
    ],
    ids=["not extended", "no grid", "three streams", "one stream", "own semaphore"],
)
def test_it_refuses_what_it_was_built_without(streams, extended, second, expected):
    assert outcome(packet() + second, streams=streams, extended=extended)[:3] == expected


def test_sharing_the_port_costs_stream_0_no_cycle_even_with_the_quickest_memory():
    alone, shared = (outcome(packet() * 3, streams=n, extended=True)[3] for n in (1, 2))
    assert alone == shared


def test_only_an_extended_block_can_have_a_grid():
    with pytest.raises(ValueError, match="extended"):
        Control(SLICE, grid=True)
