"""Masters of mixed widths on one port, against a memory that checks the protocol."""

import functools

import cocotb
import pytest

from rtl.chip.memory_port import MemoryPort
from rtl.common.buses import AXI_PAGE_BYTES, AxiResponse
from sim.testbench.bench import Bench
from sim.testbench.memory import UNWRITTEN, Memory, Tier
from sim.testbench.streams import ChannelSink, ChannelSource
from tests.blocks import run_block

WIDTH = 16
WIDTHS = (4, 8, 16)


@functools.cache
def design():
    return MemoryPort(WIDTH, readers=WIDTHS, writers=WIDTHS)


@pytest.mark.block
@pytest.mark.parametrize(("power_up", "tests"), [("random", None), ("ones", "an_error")])
def test_memory_port(power_up, tests):
    run_block(design(), "memory_port", __name__, tests=tests, power_up=power_up)


class Master:
    """Works in a page of its own, and keeps what that page should hold."""

    def __init__(self, bench, index, stall):
        self.random, self.width = bench.random, WIDTHS[index]
        self.base = index << 62 | self.random.getrandbits(50) * AXI_PAGE_BYTES
        self.page = bytearray([UNWRITTEN]) * AXI_PAGE_BYTES
        self.beats, self.wanted, self.responses, self.writes = [], [], [], 0
        read, write = f"s_axi_read{index}_", f"s_axi_write{index}_"
        self.ar = ChannelSource(bench, f"{read}ar", ["addr", "len"], stall=stall)
        self.aw = ChannelSource(bench, f"{write}aw", ["addr", "len"], stall=stall)
        self.w = ChannelSource(bench, f"{write}w", ["data", "strb", "last"], stall=stall)
        self.r = ChannelSink(
            bench,
            f"{read}r",
            ["data", "resp", "last"],
            lambda *b: self.beats.append(b),
            stall=stall,
        )
        ChannelSink(bench, f"{write}b", ["resp"], self.responses.append, stall=stall)

    def _burst(self, channel, beats):
        beats = beats or self.random.choice([1, 1, 2, 3, 4, 5, 30, 256])
        first = self.random.randint(0, AXI_PAGE_BYTES // self.width - beats) * self.width
        channel.queue.append((self.base + first, beats - 1))
        return range(first, first + beats * self.width, self.width)

    def write(self, beats=None):
        self.writes += 1
        for at in (burst := self._burst(self.aw, beats)):
            data, strobes = self.random.randbytes(self.width), self.random.getrandbits(self.width)
            self.w.queue.append((int.from_bytes(data, "little"), strobes, at == burst[-1]))
            for lane in range(self.width):
                if strobes >> lane & 1:
                    self.page[at + lane] = data[lane]

    def read(self, beats=None, response=AxiResponse.OKAY):
        for at in (burst := self._burst(self.ar, beats)):
            data = int.from_bytes(self.page[at : at + self.width], "little")
            self.wanted.append((data, response.value, at == burst[-1]))

    @property
    def done(self):
        return len(self.beats) == len(self.wanted) and len(self.responses) == self.writes


def attach(bench, stall, latency=20):
    memory = Memory(bench, [Tier(latency=latency)], stall=stall)
    memory.attach_read("memory")
    memory.attach_write("memory")
    return memory, [Master(bench, index, stall) for index in range(len(WIDTHS))]


async def start(dut, stall=0, latency=20):
    bench = Bench(dut)
    memory, masters = attach(bench, stall, latency)
    await bench.start()
    return bench, memory, masters


async def finish(bench, masters, timeout=20_000):
    await bench.until(lambda: all(master.done for master in masters), timeout=timeout)
    for master in masters:
        assert master.beats == master.wanted


@cocotb.test
@cocotb.parametrize(stall=[0, 0.4])
async def overlapping_writes_land_in_order_and_read_back(dut, stall):
    bench, memory, masters = await start(dut, stall)
    for action in (Master.write, Master.read):
        for master in masters * 30:
            action(master)
        await finish(bench, masters)
    for master in masters:
        assert memory.read(master.base, AXI_PAGE_BYTES) == master.page


@cocotb.test
async def an_error_goes_to_its_own_master_only(dut):
    bench, memory, masters = await start(dut)
    memory.broken.append(range(masters[1].base, masters[2].base))
    responses = [AxiResponse.OKAY, AxiResponse.SLVERR, AxiResponse.OKAY]
    for action in (lambda master, response: master.read(5, response), lambda m, _: m.write(5)):
        for master, response in zip(masters, responses, strict=True):
            action(master, response)
        await finish(bench, masters)
    assert [master.responses for master in masters] == [[r.value] for r in responses]


@cocotb.test
@cocotb.parametrize(narrow=[0, 1])
async def a_narrow_master_that_stops_holds_up_no_other(dut, narrow):
    bench, _, masters = await start(dut)
    stuck, other = masters[narrow], masters[-1]
    stuck.r.stall = stuck.w.stall = 1
    for _ in range(10):  # more than its buffer holds
        stuck.read(256)
    stuck.write()
    await bench.cycles(1000)
    for action in (other.write, other.read):
        action(8)
        await finish(bench, [other], timeout=100)
    stuck.r.stall = 0
    await bench.until(lambda: len(stuck.beats) == len(stuck.wanted), timeout=3000)


@cocotb.test
async def two_narrow_masters_run_at_full_rate_together(dut):
    bench, _, masters = await start(dut)
    for action in (Master.write, Master.read):
        for master in masters[:2] * 40:
            action(master, 32)
        await finish(bench, masters, timeout=40 * 33 + 100)


@cocotb.test
async def slow_memory_gets_64_bursts_each_way_and_loses_none(dut):
    bench, _, masters = await start(dut, latency=400)
    taken = []
    for channel, action in (("aw", Master.write), ("ar", Master.read)):
        valid, ready = (dut[f"m_axi_memory_{channel}{name}"] for name in ("valid", "ready"))
        bench.each_cycle(lambda v=valid, r=ready: v.value and r.value and taken.append(bench.cycle))
        taken.clear()
        # A narrow master alone is held back by its widener, before the port is full.
        for master in masters[:1] * 40 + masters[1:] * 20:
            action(master, 2)
        await bench.cycles(390)
        assert len(taken) == 64
        await finish(bench, masters)
    for _ in range(40):
        masters[0].read(1)
    await finish(bench, masters)


@cocotb.test
async def narrow_masters_wait_for_memory_that_is_slower_than_they_are(dut):
    bench, memory, masters = await start(dut)
    memory.tiers[0].writes.bytes_per_cycle = 3
    for master in masters[1:2] * 12 + masters[:1] * 9:  # each goes round its buffer
        master.write(255)
    await finish(bench, masters)
    for master in masters:
        assert memory.read(master.base, AXI_PAGE_BYTES) == master.page


@cocotb.test
async def memory_may_take_the_data_of_a_write_before_its_address(dut):
    bench, memory, masters = await start(dut, stall=0.8)
    for master in masters * 20:
        master.write(1)
    await finish(bench, masters)
    for master in masters:
        assert memory.read(master.base, AXI_PAGE_BYTES) == master.page


@cocotb.test
async def a_reset_in_the_middle_of_bursts_leaves_nothing_behind(dut):
    bench, memory, masters = await start(dut, stall=0.3)
    for _ in range(10):
        for master in masters * 6:
            master.write(bench.random.randint(1, 40))
            master.read(bench.random.randint(1, 40))
        await bench.cycles(bench.random.randint(3, 200))
        assert not all(master.done for master in masters)
        await bench.reset(cycles=1)
        memory, masters = attach(bench, stall=0.3)
        await bench.cycles(10)
        assert not memory.pages
        for action in (Master.write, Master.read):
            for master in masters:
                action(master, 5)
            await finish(bench, masters)
        assert {page * AXI_PAGE_BYTES for page in memory.pages} == {m.base for m in masters}
        for master in masters:
            assert memory.read(master.base, AXI_PAGE_BYTES) == master.page
