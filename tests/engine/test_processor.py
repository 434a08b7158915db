"""The core and its RAMs, against Unicorn."""

import struct

import cocotb
import pytest

from rtl.engine.processor import Processor, RamAccess
from rtl.spec.work import Status
from sim.host._firmware.listing import disassemble
from sim.testbench.bench import Bench, Driven
from sim.testbench.streams import StreamSource
from tests.blocks import run_block
from tests.engine import programs as rv

RAM_BYTES = 8192
DEVICE_WORD = 0xC35A_A53C
NOP = rv.addi(0, 0, 0)


class Rig:
    """Its one device logs the words stored to it. `stall` makes it retry, and pauses the core."""

    def __init__(self, dut, stall=0.0, bench=None):
        self.dut = dut
        self.bench = bench or Bench(dut)
        self.host = StreamSource(self.bench, "host", RamAccess)
        self.stall = stall
        self.log = []
        self.restart = Driven(dut.restart, 1)
        self._pause = Driven(dut.pause)
        self._retry = Driven(dut.devices_retry)
        self.error = Driven(dut.devices_error)
        dut.devices_read_data.value = DEVICE_WORD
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
@cocotb.parametrize(how=["reset", "restart"])
async def a_program_starts_afresh_wherever_it_is_stopped(dut, how):
    rig = Rig(dut, 0.3)
    await rig.bench.start()
    rng = rig.bench.random
    body = rv.random_program(rng, blocks=12)
    clear = [
        rv.lui(1, rv.DATA >> 12),
        *(rv.store(2, 0, 1, at) for at in range(0, rv.SCRATCH_BYTES, 4)),
    ]
    words = [*clear, *body]
    _, log, steps = rv.emulate(words, bytes(rv.DATA_BYTES))
    await rig.start(words)
    for _ in range(10):
        await rig.bench.cycles(rng.randrange(3 * steps))
        if how == "reset":
            await rig.bench.reset(1)
            rig = Rig(dut, 0.3, rig.bench)
        else:
            rig.restart.set(1)
            await rig.bench.cycles(1)
        rig.restart.set(0)
        rig.log.clear()
        await rig.bench.cycles(1)
        fault, pc, _ = await rig.finish()
        assert (fault, pc, rig.log) == (Status.ILLEGAL_INSTRUCTION, 4 * len(words) - 4, log)
        await rig.start([])


@cocotb.test
async def each_register_and_each_bit_of_an_offset_counts(dut):
    rig = Rig(dut)
    await rig.bench.start()
    values = [rig.bench.random.getrandbits(32) for _ in range(32)]
    for base, others in [(31, range(31)), (1, [31])]:
        fill = [word for number in others for word in rv.constant(number, values[number])]
        copy = [(rv.addi(number, number, 0), rv.store(2, number, base, 0)) for number in others]
        log = [word for pair in copy for word in pair]
        await rig.run([*rv.constant(base, rv.DEVICE), *fill, *log, rv.EBREAK])
        assert rig.log == [values[number] * (number != 0) for number in others]

    for offset in [*(1 << bit for bit in range(2, 11)), -2048]:
        base, address = rv.constant(2, rv.DATA + 4096), rv.DATA + 4096 + offset
        await rig.run([*base, rv.addi(1, 0, offset), rv.store(2, 1, 2, offset), rv.EBREAK])
        assert await rig.read(address) == offset % 2**32

    for bit in range(2, 20):
        jumps = [rv.jal(1, 1 << bit), *([rv.branch(0, 0, 0, 1 << bit)] if bit < 12 else [])]
        for jump in jumps:
            if inside := 1 << bit < RAM_BYTES:
                await rig.write(1 << bit, [rv.EBREAK])
            ends = (Status.ILLEGAL_INSTRUCTION, 1 << bit) if inside else (Status.BAD_CORE_ACCESS, 0)
            assert (await rig.run([jump]))[:2] == ends
    for bit in range(13, 32):
        code = [rv.lui(2, 1 << bit - 12), rv.jalr(0, 2, 0)]
        assert (await rig.run(code))[:2] == (Status.BAD_CORE_ACCESS, 4)


@cocotb.test
async def a_load_from_a_device_takes_its_own_bytes(dut):
    rig = Rig(dut)
    await rig.bench.start()
    word = DEVICE_WORD.to_bytes(4, "little")
    for funct3, kind in [(0, "b"), (1, "h"), (2, "i"), (4, "B"), (5, "H")]:
        for offset in range(0, 4, struct.calcsize(kind)):
            code = rv.load(funct3, 1, 2, offset), rv.store(2, 1, 2, 0), rv.EBREAK
            await rig.run([*rv.constant(2, rv.DEVICE), *code])
            assert rig.log[-1] == struct.unpack_from(f"<{kind}", word, offset)[0] % 2**32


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
    near_misses = [opcode for opcode in range(0x80) if opcode != 0x0F]  # which is a FENCE
    near_misses += [opcode | 1 << bit for opcode in (0x0F, 0x67) for bit in range(12, 15)]
    for legal in (0x33, 0x1033, 0x4000_0033, 0x4000_5033, 0x1013, 0x5013, 0x4000_5013):
        near_misses += [legal ^ 1 << bit for bit in range(25, 32)]
    for word in [
        *(0, 0xFFFF_FFFF, 0x0000_0001, 0x0000_0073, 0x3000_2073, 0x0000_100F, 0x0000_202F),
        *(rv.r_type(1, funct3, 1, 1, 1) for funct3 in range(8)),  # the M extension
        *(rv.r_type(0x20, funct3, 1, 1, 1) for funct3 in (1, 2, 3, 4, 6, 7)),
        *(rv.i_type(0x13, 1, 1, 1, 32), rv.i_type(0x13, 1, 1, 1, 0x400)),
        *(rv.i_type(0x13, 5, 1, 1, 32), rv.i_type(0x67, 1, 0, 0, 0)),
        *(rv.load(funct3, 1, 2, 0) for funct3 in (3, 6, 7)),
        *(rv.store(funct3, 1, 2, 0) for funct3 in range(3, 8)),
        *(rv.branch(funct3, 0, 0, 8) for funct3 in (2, 3)),
        *(word for word in near_misses if disassemble(word, 0).startswith(".word")),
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


@pytest.mark.block
def test_processor():
    run_block(Processor(ram_bytes=RAM_BYTES, code=b""), "processor", __name__)
