"""The AXI masters keep the protocol, whatever they are asked. `make formal` runs these."""

from dataclasses import replace

from amaranth import Module, Mux, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from hccl_compiler.system import FPGA
from rtl.chip.memory_port import MemoryPort
from rtl.chip.widen import ReadWidener, WriteWidener
from rtl.common.axi_reader import AxiReader
from rtl.common.axi_writer import AxiWriter
from rtl.common.buses import AXI_PAGE_BYTES
from rtl.common.streams import chain, fires
from rtl.common.write_bursts import BurstCutter, BurstGate
from rtl.control.run_reader import RunReader
from rtl.engine.reader import Reader
from rtl.engine.setter import Setter
from rtl.spec.config import CONTROL_WIDTH
from rtl.spec.wqe import WQE_BYTES
from tests.formal.prover import Proof

PAGE_BITS = (AXI_PAGE_BYTES - 1).bit_length()


def burst_end(channel, width):
    return channel.p.addr[:PAGE_BITS] + (channel.p.len + 1) * width


def is_legal(proof, channel, width):
    aligned = channel.p.addr[: width.bit_length() - 1] == 0
    within_page = burst_end(channel, width) <= AXI_PAGE_BYTES
    return proof.stable(channel) & (~channel.valid | aligned & within_page)


def bursts_are_legal(proof, channel, width):
    proof.claim(is_legal(proof, channel, width))
    proof.cover(fires(channel) & (burst_end(channel, width) == AXI_PAGE_BYTES))


def beats_are_stable(proof, w):
    proof.claim(proof.stable(w))
    proof.cover(fires(w) & w.p.last & proof.past(w.valid & ~w.ready))


def lengths_agree(proof, aw, w):
    """Follows one burst, of the solver's choice: its address and its data, in either order."""
    m, ends = proof.m, fires(w) & w.p.last
    number = Signal(3)  # neither channel gets this far ahead of the other
    addresses, bursts = proof.count(3, fires(aw)), proof.count(3, ends)
    beats, promised, sent = Signal(3), Signal.like(aw.p.len), Signal(3)
    has_address, has_data, chosen = Signal(), Signal(), Signal()
    m.d.sync += chosen.eq(1)
    with m.If(~chosen):
        m.d.sync += number.eq(proof.free(3))
    with m.If(fires(w)):
        m.d.sync += beats.eq(Mux(w.p.last, 0, beats + 1))
    with m.If(has_address & has_data):
        m.d.sync += [has_address.eq(0), has_data.eq(0)]
    with m.If(fires(aw) & (addresses == number)):
        m.d.sync += [has_address.eq(1), promised.eq(aw.p.len)]
    with m.If(ends & (bursts == number)):
        m.d.sync += [has_data.eq(1), sent.eq(beats)]
    proof.claim(~beats.all() & (~(has_address & has_data) | (promised == sent)))
    for length in (0, 1):
        proof.cover(has_address & has_data & (sent == length))


class WriteChannels(wiring.Component):
    """The end of `AxiWriter`, with a smaller buffer than it allows."""

    def __init__(self):
        self.cutter = BurstCutter(8, burst_beats=2, user=1)
        self.gate = BurstGate(8, buffer_beats=4)
        inputs = {name: In(getattr(self.cutter, name).signature.flip()) for name in ("job", "i")}
        outputs = {"aw": self.gate.aw, "w": self.gate.w, "receipt": self.cutter.receipt}
        super().__init__(inputs | {name: Out(port.signature) for name, port in outputs.items()})

    def elaborate(self, platform):
        m = Module()
        m.submodules.cutter, m.submodules.gate = cutter, gate = self.cutter, self.gate
        for source, sink in (
            *((self.job, cutter.job), (self.i, cutter.i), (cutter.receipt, self.receipt)),
            *((cutter.burst, gate.burst), (cutter.o, gate.i)),
            *((gate.aw, self.aw), (gate.w, self.w)),
        ):
            chain(m, source, sink)
        return m


def test_the_reader_gives_stable_bursts_within_a_page(tmp_path):
    reader = AxiReader(8, buffer_beats=16, command_depth=2, length_bits=16)
    proof = Proof(reader)
    proof.assume(reader.command.p.length != 0)  # its contract
    bursts_are_legal(proof, reader.axi.ar, 8)
    proof.run(tmp_path)


def test_the_writer_gives_stable_bursts_within_a_page(tmp_path):
    writer = AxiWriter(8, buffer_beats=16, burst_depth=4, length_bits=8)
    proof = Proof(writer)
    bursts_are_legal(proof, writer.axi.aw, 8)
    proof.run(tmp_path)


def test_the_writer_gives_as_many_stable_beats_as_it_announces(tmp_path):
    channels = WriteChannels()
    proof = Proof(channels)
    beats_are_stable(proof, channels.w)
    lengths_agree(proof, channels.aw, channels.w)
    proof.run(tmp_path)


def test_the_setter_gives_one_stable_beat_for_each_address(tmp_path):
    setter = Setter()
    proof = Proof(setter)
    aw, w = setter.memory.aw, setter.memory.w
    bursts_are_legal(proof, aw, CONTROL_WIDTH)
    beats_are_stable(proof, w)
    lead = proof.count(3, fires(aw) - fires(w)).as_signed()
    proof.claim((abs(lead) <= 1) & (aw.p.len == 0) & w.p.last)
    proof.claim((lead <= 0) | w.valid)
    proof.run(tmp_path)


def test_the_engine_reads_within_a_page_if_its_firmware_fetches_within_one(tmp_path):
    reader = Reader(replace(FPGA.chip.engine, subgraph_slots=2))
    proof = Proof(reader)
    read = reader.i.p
    offset, count = read.address.as_value()[:PAGE_BITS], read.argument.fetch.count
    fits = (offset % WQE_BYTES == 0) & (offset + count * WQE_BYTES <= AXI_PAGE_BYTES)
    proof.assume(proof.stable(reader.i))
    proof.assume(~read.is_fetch | fits & (count != 0))
    bursts_are_legal(proof, reader.memory.ar, CONTROL_WIDTH)
    proof.run(tmp_path)


def test_the_control_block_gives_stable_bursts_within_a_page(tmp_path):
    reader = RunReader()
    proof = Proof(reader)
    proof.assume(~reader.start | reader.idle)
    bursts_are_legal(proof, reader.memory.ar, CONTROL_WIDTH)
    proof.run(tmp_path)


def test_a_legal_read_stays_legal_when_widened(tmp_path):
    widener = ReadWidener(8, 16)
    proof = Proof(widener)
    proof.assume(is_legal(proof, widener.i.ar, 8))
    bursts_are_legal(proof, widener.o.ar, 16)
    proof.run(tmp_path)


def test_a_legal_write_address_stays_legal_when_widened(tmp_path):
    widener = WriteWidener(8, 16)
    proof = Proof(widener)
    proof.assume(is_legal(proof, widener.i.aw, 8))
    bursts_are_legal(proof, widener.o.aw, 16)
    proof.run(tmp_path)


def test_legal_bursts_stay_legal_when_merged(tmp_path):
    port = MemoryPort(8, readers=[8, 8], writers=[8, 8])
    proof = Proof(port)
    for channel in (port.read0.ar, port.read1.ar, port.write0.aw, port.write1.aw):
        proof.assume(is_legal(proof, channel, 8))
    bursts_are_legal(proof, port.memory.read.ar, 8)
    bursts_are_legal(proof, port.memory.write.aw, 8)
    beats_are_stable(proof, port.memory.write.w)
    proof.run(tmp_path)
