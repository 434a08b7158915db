"""Two `fpga` chips back to back, from exported files alone.

cocotbext-axi plays their hosts and their memories. Each chip has a reset of its own.
"""

import json
import logging
import os
import random
import re
from pathlib import Path

import cocotb
import numpy as np
from cocotbext.axi import AxiBus, AxiLiteBus, AxiLiteMaster, AxiResp, AxiSlave

from rtl.spec.control_registers import RunState
from rtl.spec.registers import nic_base
from sim.host import control, nic
from sim.host.bus import Block, BusError
from sim.testbench.bench import Bench
from sim.testbench.ethernet import Cable, FrameSink, FrameSource

IMAGES = "MTIA_TEST_IMAGES"
"""The variable that names the folder of images, each in NAME/RANK."""


def pair_of_chips(verilog):
    """A module with the ports of both chips. `rst` resets both, and `rankN_rst` one."""
    (top,) = re.findall(r"^module mtia\(.*?^endmodule", verilog, re.M | re.S)
    ports = re.findall(r"^  (input|output) (\[.*\] )?(?!clk;|rst;)(\w+);", top, re.M)
    declarations, body = ["input clk", "input rst"], []
    for rank in range(2):
        declarations += [f"input rank{rank}_rst", f"output rank{rank}_in_reset"]
        declarations += [f"{flow} {width}{_prefixed(name, rank)}" for flow, width, name in ports]
        pins = "".join(f", .{name}({_prefixed(name, rank)})" for _, _, name in ports)
        body.append(f"assign rank{rank}_in_reset = rst | rank{rank}_rst;\n")
        body.append(f"mtia chip{rank}(.clk(clk), .rst(rank{rank}_in_reset){pins});\n")
    return f"module pair({', '.join(declarations)});\n{''.join(body)}endmodule\n"


def _prefixed(port, rank):
    return re.sub(r"^([ms]_axi[ls]?_)?", rf"\1rank{rank}_", port)


class Memory:
    """It powers up with junk. An access that starts in `unreadable` or `unwritable` gets SLVERR."""

    def __init__(self):
        self.unreadable = self.unwritable = range(0)
        self._bytes = {}

    def put(self, address, data):
        self._bytes.update(enumerate(data, address))

    def get(self, address, length):
        span = range(address, address + length)
        return bytes(self._bytes.setdefault(at, random.getrandbits(8)) for at in span)

    async def read(self, address, length):
        if address in self.unreadable:
            raise OSError
        return self.get(address, length)

    async def write(self, address, data):
        if address in self.unwritable:
            raise OSError
        self.put(address, data)


class Board:
    """Follows the steps of docs/integration.md. It is also a `sim.host.bus.Bus`."""

    def __init__(self, bench, rank, stall):
        dut, self.bench, self.rank = bench.dut, bench, rank
        self.irq, self._rst = dut[f"rank{rank}_irq"], dut[f"rank{rank}_rst"]
        self._rst.value = 0
        self.memory = Memory()
        clocking = dut.clk, dut[f"rank{rank}_in_reset"]
        self.host = AxiLiteMaster(AxiLiteBus.from_prefix(dut, f"s_axil_rank{rank}_host"), *clocking)
        bus = AxiBus.from_prefix(dut, f"m_axi_rank{rank}_memory")
        self.axi = AxiSlave(bus, *clocking, target=self.memory)
        reads, writes = self.axi.read_if, self.axi.write_if
        for channel in (reads.ar_channel, reads.r_channel, writes.aw_channel, writes.w_channel):
            if stall:
                channel.set_pause_generator(iter(lambda: bench.chance(stall), None))
        self.tx = FrameSink(bench, f"rank{rank}_nic0_tx", gbit_per_s=5)
        self.rx = FrameSource(bench, f"rank{rank}_nic0_rx")

    async def read(self, address):
        return int.from_bytes(_accepted(await self.host.read(address, 4)).data, "little")

    async def write(self, address, word):
        _accepted(await self.host.write(address, word.to_bytes(4, "little")))

    async def apply(self, writes):
        await Block(self).apply(writes)

    async def reset(self, cycles=4):
        """Memory keeps its contents. The MAC sends as much of a frame as it had been given."""
        self._rst.value = 1
        for _ in range(cycles):
            await self.bench.cycles(1)
            if self.tx._partial:
                self.tx.on_frame(self.tx._partial, self.bench.cycle)
            self.tx._partial, self.tx._channel._stalled = b"", None
        self._rst.value = 0
        await self.bench.cycles(2)

    async def recover(self):
        """Ends a run with no reset, by the steps of docs/engine.md."""
        await Block(self, nic_base(0)).apply(nic.fail_qp(0))
        await self.apply(control.abort())
        assert not (await control.read_result(Block(self))).draining

    async def load(self, name):
        folder = Path(os.environ[IMAGES]) / name / str(self.rank)
        self.image = json.loads((folder / "image.json").read_text())
        for segment in self.image["memory"]:
            self.memory.put(segment["address"], (folder / segment["file"]).read_bytes())
        self.store_new_input()
        await self.apply(self.image["setup"])

    def store_new_input(self):
        count = len(self.span("input")) // 4
        self.input = np.random.default_rng(random.getrandbits(32)).standard_normal(count, "f")
        self.memory.put(self.span("input").start, self.input.tobytes())

    def span(self, buffer):
        place = self.image["operations"][0][buffer]
        return range(place["address"], place["address"] + place["bytes"])

    async def result(self):
        await self.bench.until(lambda: self.irq.value, timeout=20_000)
        return await control.read_result(Block(self))


def _accepted(response):
    if response.resp != AxiResp.OKAY:
        raise BusError(f"{response.resp.name} at {response.address:#x}")
    return response


async def start(dut, image=None, *, stall=0):
    logging.getLogger(f"cocotb.{dut._name}").setLevel(logging.ERROR)
    bench = Bench(dut, clock_hz=80_000_000)
    boards = [Board(bench, rank, stall) for rank in range(2)]
    for sender, receiver in (boards, boards[::-1]):
        sender.cable = Cable(sender.tx, receiver.rx, latency=20)
    await bench.start()
    await bench.cycles(2)
    if image:
        await load(boards, image)
    return boards


async def load(boards, image):
    for task in [cocotb.start_soon(board.load(image)) for board in boards]:
        await task


async def launch(boards):
    for board in boards:
        await board.apply(board.image["launch"])


async def sums_are_right(boards):
    await launch(boards)
    for board in boards:
        await ends_with(board, boards[0].input + boards[1].input)


async def ends_with(board, output):
    assert (await board.result()).state == RunState.DONE
    assert board.memory.get(board.span("output").start, output.nbytes) == output.tobytes()
    await board.apply(board.image["acknowledge"])
    await board.bench.until(lambda: not board.irq.value, timeout=10)
