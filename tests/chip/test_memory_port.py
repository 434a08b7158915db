"""Masters of mixed widths on one port, against a memory that checks the protocol."""

import cocotb

from rtl.chip.memory_port import MemoryPort
from rtl.common.buses import AXI_PAGE_BYTES, AxiResponse
from sim.testbench.bench import Bench
from sim.testbench.launcher import run_testbench
from sim.testbench.memory import UNWRITTEN, Memory, Tier
from sim.testbench.streams import ChannelSink, ChannelSource

WIDTH = 16
WIDTHS = (4, 8, 16)


def test_memory_port():
    run_testbench(MemoryPort(WIDTH, readers=WIDTHS, writers=WIDTHS), __name__, name="memory_port")


class Master:
    """Works in a page of its own, and keeps what that page should hold."""

    def __init__(self, bench, index, stall):
        self.random, self.width, self.base = bench.random, WIDTHS[index], index << 40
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


async def start(dut, stall=0):
    bench = Bench(dut)
    memory = Memory(bench, [Tier(latency=20)], stall=stall)
    memory.attach_read("memory")
    memory.attach_write("memory")
    masters = [Master(bench, index, stall) for index in range(len(WIDTHS))]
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
async def a_narrow_master_that_stops_holds_up_no_other(dut):
    bench, _, (_, stuck, other) = await start(dut)
    stuck.r.stall = stuck.w.stall = 1
    for _ in range(8):  # twice what its buffer holds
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
