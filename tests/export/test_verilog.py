"""The export, the launcher and the bus models, on a design small enough to read."""

import operator
import re

import cocotb
import pytest
from amaranth import Module
from amaranth.hdl._nir import CombinationalCycle
from amaranth.lib import memory, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common.buses import AxiBurst, AxiRead, AxiWrite, Frames, RegisterBus
from rtl.common.register_file import RegisterFile
from rtl.common.replicate import replicated
from rtl.common.streams import SkidBuffer, chain
from rtl.export.verilog import convert
from rtl.spec.registers import Access, Register, RegisterMap
from sim.host.bus import Block, BusError
from sim.testbench.bench import Bench
from sim.testbench.launcher import BenchFailure, build_testbench, run_testbench
from sim.testbench.memory import Memory
from sim.testbench.registers import RegisterPort
from sim.testbench.streams import StreamSource


class Registers(RegisterMap):
    INDEX = Register(0, Access.READ_WRITE, 40, "A word of the table.")
    WORD = Register(8, Access.READ, 32, "Its value.")


class Copier(wiring.Component):
    """Copies each burst that it is given to 4 KiB further on."""

    registers: In(RegisterBus())
    bursts: In(stream.Signature(AxiBurst))
    read: Out(AxiRead(8))
    write: Out(AxiWrite(8))
    tx: Out(Frames(8)).array(2)

    def elaborate(self, platform):
        m = Module()
        m.submodules.file = file = RegisterFile(Registers)
        wiring.connect(m, wiring.flipped(self.registers), file.bus)
        m.submodules.table = table = memory.Memory(shape=32, depth=1 << 16, init=[7, 0, 9])
        port = table.read_port()
        m.d.comb += [port.addr.eq(file[Registers.INDEX]), file[Registers.WORD].eq(port.data)]

        reads, writes = SkidBuffer(AxiBurst), SkidBuffer(AxiBurst)
        m.submodules.reads = replicated(platform, "skid", reads)
        m.submodules.writes = replicated(platform, "skid", writes)
        chain(m, reads.o, self.read.ar)
        chain(m, writes.o, self.write.aw)
        m.d.comb += [
            self.bursts.ready.eq(reads.i.ready & writes.i.ready),
            reads.i.valid.eq(self.bursts.valid & self.bursts.ready),
            reads.i.payload.eq(self.bursts.payload),
            writes.i.valid.eq(reads.i.valid),
            writes.i.p.addr.eq(self.bursts.p.addr + 4096),
            writes.i.p.len.eq(self.bursts.p.len),
            self.write.w.valid.eq(self.read.r.valid),
            self.write.w.p.data.eq(self.read.r.p.data),
            self.write.w.p.last.eq(self.read.r.p.last),
            self.write.w.p.strb.eq(0b0111_1110),
            self.read.r.ready.eq(self.write.w.ready),
            self.write.b.ready.eq(1),
        ]
        return m


@cocotb.test
@cocotb.parametrize(stall=[0, 0.5])
async def memory_obeys_strobes_and_latency(dut, stall):
    bench = Bench(dut)
    ram = Memory(bench, stall=stall)
    ram.attach_read("read")
    writes = ram.attach_write("write")
    bursts = StreamSource(bench, "bursts", AxiBurst, stall=stall)
    await bench.start()
    ram.write(1 << 40, bytes(range(16)))
    bursts.send(addr=1 << 40, len=1)
    await bench.until(lambda: writes.written)
    assert ram.read((1 << 40) + 4096, 16).hex() == "a5010203040506a5a5090a0b0c0d0ea5"
    assert bench.cycle >= 2 * 285


@cocotb.test
async def memories_keep_their_initial_contents(dut):
    bench = Bench(dut)
    block = Block(RegisterPort(bench))
    await bench.start()
    for index, word in [(0, 7), (1, 0), (2, 9), (3, 0), (1 << 39 | 0xFFFF, 0)]:
        await block.apply(Registers.INDEX.writes(index))
        assert await block.read(Registers.INDEX) == index
        assert await block.read(Registers.WORD) == word
    for address in (Registers.WORD.offset, 0x100):
        with pytest.raises(BusError):
            await block.bus.write(address, 0)


def test_bus_models_drive_exported_verilog():
    simulator = build_testbench(Copier(), "copier")
    assert run_testbench(simulator, __name__) == 3
    with pytest.raises(BenchFailure):
        run_testbench(simulator, __name__, tests="no_such_test")


def test_export_is_compact_and_has_standard_names():
    files = convert(Copier(), "copier")
    assert list(files) == ["skid", "copier"]
    assert files == convert(Copier(), "copier")
    ports = set(re.findall(r"^  (?:in|out)put (?:\[\S+\] )?(\w+);", files["copier"], re.MULTILINE))
    assert {"m_axi_read_araddr", "m_axi_write_bid", "m_axis_tx1_tkeep", "bursts_valid"} <= ports
    assert files["copier"].count("\n") < 1000


class Feedback(wiring.Component):
    """Its output is the top bit of `operate(source, amount)`."""

    free: In(1)
    amount: In(3)
    out: Out(1)

    def __init__(self, operate, *, looped):
        super().__init__()
        self._operate, self._source = operate, self.out if looped else self.free

    def elaborate(self, platform):
        m = Module()
        m.d.comb += self.out.eq(self._operate(self._source.replicate(4), self.amount)[-1])
        return m


@pytest.mark.parametrize("operate", [operator.lshift, operator.rshift, operator.add, operator.sub])
def test_a_combinational_loop_through_the_top_bit_of_an_operator_is_refused(operate):
    assert "assign out" in convert(Feedback(operate, looped=False), "open")["open"]
    with pytest.raises(CombinationalCycle, match="signal out bit 0"):
        convert(Feedback(operate, looped=True), "closed")
