"""The core and its RAMs, against Unicorn."""

import struct

import cocotb

from rtl.engine.processor import Processor, RamAccess
from rtl.spec.work import Status
from sim.testbench.bench import Bench, Driven
from sim.testbench.launcher import run_testbench
from sim.testbench.streams import StreamSource
from tests.engine import programs as rv

RAM_BYTES = 8192
NOP = rv.addi(0, 0, 0)


class Rig:
    """Its one device logs the words stored to it. `stall` makes it retry, and pauses the core."""

    def __init__(self, dut, stall=0.0):
        self.dut = dut
        self.bench = Bench(dut)
        self.host = StreamSource(self.bench, "host", RamAccess)
        self.stall = stall
        self.log = []
        self.restart = Driven(dut.restart, 1)
        self._pause = Driven(dut.pause)
        self._retry = Driven(dut.devices_retry)
        self.error = Driven(dut.devices_error)
        self.bench.each_cycle(self._step)

    def _step(self):
        if not self.restart.value:
            if self.dut.devices_valid.value and not self._retry.value:
                self.log.append(int(self.dut.devices_write_data.value))
            self._retry.set(self.bench.chance(self.stall))
            self._pause.set(self.bench.chance(self.stall / 4))

    async def write(self, address, words):
        for index, word in enumerate(words):
            self.host.send(address=address + 4 * index, write=1, word=word)
        await self.bench.until(lambda: self.host.idle)

    async def read(self, address):
        self.host.send(address=address)
        await self.bench.until(lambda: self.host.idle)
        await self.bench.cycles(2)
        return int(self.dut.host_data.value)

    async def start(self, words):
        self.restart.set(1)
        await self.write(0, words)
        self.log.clear()
        self.restart.set(0)

    async def finish(self):
        """The fault that ends the program, its address, and the cycles until then."""
        began = self.bench.cycle
        await self.bench.until(lambda: self.dut.fault.value != Status.SUCCESS, timeout=20_000)
        return int(self.dut.fault.value), int(self.dut.pc.value), self.bench.cycle - began

    async def run(self, words):
        await self.start(words)
        return await self.finish()


@cocotb.test
@cocotb.parametrize(stall=[0.0, 0.3])
async def random_programs_match_unicorn(dut, stall):
    rig = Rig(dut, stall)
    await rig.bench.start()
    total = 0
    for _ in range(12):
        words = rv.random_program(rig.bench.random, blocks=100)
        data = rig.bench.random.randbytes(rv.DATA_BYTES)
        expected, log, steps = rv.emulate(words, data)
        total += steps
        await rig.write(rv.DATA, [word for (word,) in struct.iter_unpack("<I", data)])
        await rig.start(words)
        for index in range(0, 200, 10) if stall else ():  # the host may look while it runs
            assert await rig.read(4 * index) == words[index]
            await rig.bench.cycles(rig.bench.random.randrange(20))
        fault, pc, _ = await rig.finish()
        assert (fault, pc) == (Status.ILLEGAL_INSTRUCTION, 4 * len(words) - 4)
        assert rig.log == log
        found = [await rig.read(rv.DATA + at) for at in range(0, rv.DATA_BYTES, 4)]
        assert found == [word for (word,) in struct.iter_unpack("<I", expected)]
    assert total > 5000


@cocotb.test
async def a_host_write_leaves_the_word_last_read(dut):
    """What a RAM gives for a word that is being written is undefined on an FPGA."""
    rig = Rig(dut)
    await rig.bench.start()
    await rig.write(rv.DATA, [11, 22])
    assert await rig.read(rv.DATA) == 11
    await rig.write(rv.DATA + 4, [33])
    await rig.bench.cycles(4)
    assert dut.host_data.value == 11


@cocotb.test
async def instructions_take_the_documented_cycles(dut):
    rig = Rig(dut)
    await rig.bench.start()
    setup = rv.constant(2, rv.DATA)
    *_, overhead = await rig.run([*setup, rv.EBREAK])
    for code, cycles in [
        ([rv.addi(1, 1, 1)], 1),
        ([rv.branch(1, 0, 0, 8)], 1),
        ([rv.branch(0, 0, 0, 4)], 3),
        ([rv.load(2, 1, 2, 0), NOP], 2),
        ([rv.load(2, 1, 2, 0), rv.addi(1, 1, 1)], 3),
        ([rv.store(2, 1, 2, 0), rv.load(2, 3, 2, 4), NOP], 3),
        ([rv.store(2, 1, 2, 0), rv.load(2, 3, 2, 0), NOP], 7),
    ]:
        *_, taken = await rig.run([*setup, *code * 10, rv.EBREAK])
        assert taken - overhead == 10 * cycles


@cocotb.test
async def illegal_instructions_fault_before_anything_later_runs(dut):
    rig = Rig(dut)
    await rig.bench.start()
    marker = rv.store(2, 0, 2, 0)
    for word in [
        *(0, 0xFFFF_FFFF, 0x0000_0001, 0x0000_0073, 0x3000_2073, 0x0000_100F, 0x0000_202F),
        *(rv.r_type(1, funct3, 1, 1, 1) for funct3 in range(8)),  # the M extension
        *(rv.r_type(0x20, funct3, 1, 1, 1) for funct3 in (1, 2, 3, 4, 6, 7)),
        *(rv.i_type(0x13, 1, 1, 1, 32), rv.i_type(0x13, 1, 1, 1, 0x400)),
        *(rv.i_type(0x13, 5, 1, 1, 32), rv.i_type(0x67, 1, 0, 0, 0)),
        *(rv.load(funct3, 1, 2, 0) for funct3 in (3, 6, 7)),
        *(rv.store(funct3, 1, 2, 0) for funct3 in range(3, 8)),
        *(rv.branch(funct3, 0, 0, 8) for funct3 in (2, 3)),
    ]:
        fault, pc, _ = await rig.run([*rv.constant(2, rv.DEVICE), marker, word, marker, marker])
        await rig.bench.cycles(8)
        assert (fault, pc, len(rig.log)) == (Status.ILLEGAL_INSTRUCTION, 12, 1), hex(word)


@cocotb.test
async def bad_addresses_fault_and_store_nothing(dut):
    rig = Rig(dut)
    await rig.bench.start()
    rig.error.set(1)
    await rig.write(rv.DATA, [0x1234_5678])
    for address, word in [
        (rv.DATA + 1, rv.load(1, 1, 2, 0)),
        (rv.DATA + 2, rv.load(2, 1, 2, 0)),
        (rv.DATA + 1, rv.store(1, 0, 2, 0)),
        (rv.DATA + 2, rv.store(2, 0, 2, 0)),
        (rv.DATA + RAM_BYTES, rv.store(2, 0, 2, 0)),
        (rv.DATA + (1 << 31), rv.store(2, 0, 2, 0)),
        (0, rv.load(2, 1, 2, 0)),
        (2, rv.jalr(0, 2, 0)),
        (RAM_BYTES, rv.jalr(0, 2, 0)),
        (0, rv.branch(0, 0, 0, 6)),
        (0, rv.jal(0, -12)),
    ]:
        fault, pc, _ = await rig.run([*rv.constant(2, address), word, rv.EBREAK])
        assert (fault, pc) == (Status.BAD_CORE_ACCESS, 8), (hex(address), hex(word))
    assert await rig.read(rv.DATA) == 0x1234_5678

    await rig.write(RAM_BYTES - 4, [NOP])
    fault, pc, _ = await rig.run([rv.jal(0, RAM_BYTES - 4)])
    assert (fault, pc) == (Status.BAD_CORE_ACCESS, RAM_BYTES)


def test_processor():
    run_testbench(Processor(ram_bytes=RAM_BYTES, code=b""), __name__, name="processor")
