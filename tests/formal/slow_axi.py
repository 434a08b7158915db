"""The AXI masters keep the protocol, whatever they are asked. `make formal` runs these."""

from dataclasses import replace

import pytest
from amaranth import Module, Mux, Signal
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from hccl_compiler.system import FPGA
from rtl.chip import memory_port, widen
from rtl.chip.memory_port import MemoryPort
from rtl.chip.widen import ReadWidener, WriteWidener
from rtl.common.axi_reader import AxiReader
from rtl.common.axi_writer import AxiWriter
from rtl.common.buses import AXI_PAGE_BYTES
from rtl.common.streams import Fifo, chain, fires
from rtl.common.write_bursts import BurstCutter, BurstGate
from rtl.control._launch_counter import LaunchCounter
from rtl.control.run_reader import RunReader
from rtl.engine.reader import Reader
from rtl.engine.setter import Setter
from rtl.spec.config import CONTROL_WIDTH
from rtl.spec.firmware import FETCH_WQES
from rtl.spec.wqe import LAUNCH_FLAG_BYTES, WQE_BYTES
from tests.formal.prover import Proof

PAGE_BITS = (AXI_PAGE_BYTES - 1).bit_length()
SIMPLIFY_FIRST = "abc scorr; dc2; pdr"


def burst_end(channel, width):
    return channel.p.addr[:PAGE_BITS] + (channel.p.len + 1) * width


def is_legal(proof, channel, width):
    aligned = channel.p.addr[: width.bit_length() - 1] == 0
    within_page = burst_end(channel, width) <= AXI_PAGE_BYTES
    return proof.stable(channel) & (~channel.valid | aligned & within_page)


def bursts_are_legal(proof, channel, width):
    proof.claim(is_legal(proof, channel, width))
    waited = proof.past(channel.valid & ~channel.ready)
    proof.cover(fires(channel) & waited & (burst_end(channel, width) == AXI_PAGE_BYTES))


def beats_are_stable(proof, w):
    proof.claim(proof.stable(w))
    proof.cover(fires(w) & w.p.last & proof.past(w.valid & ~w.ready))


def lengths_agree(proof, aw, w, *, longest, skew):
    """True while each burst has the beats that its address announces, whichever comes first.

    A burst may have `longest` beats, and one channel may get `skew` bursts ahead of the other.
    """
    m, asks, ends = proof.m, fires(aw), fires(w) & w.p.last
    lead = proof.count(skew.bit_length() + 2, asks - ends).as_signed()
    beats = Signal(range(longest))  # less one, as `len` is
    with m.If(fires(w)):
        m.d.sync += beats.eq(Mux(w.p.last, 0, beats + 1))

    unmatched = Signal(data.ArrayLayout(len(beats), skew))  # the leader's lengths, oldest first
    oldest = unmatched[0]
    matches = (lead > 0) & ends | (lead < 0) & asks
    with m.If(matches):
        m.d.sync += unmatched.eq(unmatched.as_value() >> len(beats))
    with m.If(Mux(lead == 0, asks ^ ends, Mux(lead > 0, asks, ends))):
        length = Mux(asks & (lead >= 0), aw.p.len, beats)
        m.d.sync += unmatched[(abs(lead) - matches).as_unsigned()].eq(length)

    agree = Mux(
        lead == 0,
        ~(asks & ends) | (aw.p.len == beats),
        ~matches | (oldest == Mux(lead > 0, beats, aw.p.len)),
    )
    for length in (0, longest - 1):
        proof.cover(matches & (oldest == length))
    short = (~asks | (aw.p.len < longest)) & (~fires(w) | w.p.last | (beats < longest - 1))
    return agree & short & (abs(lead) <= skew)


def every_beat_finds_room(proof, port, buffer):
    """For a master that holds `r.ready` high. Memory gives only beats that it was asked for."""
    owed = proof.count(len(buffer.level), Mux(fires(port.ar), port.ar.p.len + 1, 0) - port.r.valid)
    proof.assume(~port.r.valid | (owed != 0))
    proof.claim(~port.r.valid | buffer.i.ready)
    proof.cover(port.r.valid & (buffer.level >= 3))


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


def test_the_reader_has_room_for_every_beat_that_it_asks_for(tmp_path):
    reader = AxiReader(8, buffer_beats=8, command_depth=2, length_bits=6)
    proof = Proof(reader)
    every_beat_finds_room(proof, reader.axi, proof.parts.buffer)
    proof.run(tmp_path, engine=SIMPLIFY_FIRST, ram=False)


def test_the_writer_gives_stable_bursts_within_a_page(tmp_path):
    writer = AxiWriter(8, buffer_beats=16, burst_depth=4, length_bits=8)
    proof = Proof(writer)
    bursts_are_legal(proof, writer.axi.aw, 8)
    proof.run(tmp_path)


def test_the_writer_gives_as_many_stable_beats_as_it_announces(tmp_path):
    channels = WriteChannels()
    proof = Proof(channels)
    beats_are_stable(proof, channels.w)
    proof.claim(lengths_agree(proof, channels.aw, channels.w, longest=2, skew=4))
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


def test_the_engine_reads_within_a_page_if_its_firmware_keeps_its_contract(tmp_path):
    reader = Reader(replace(FPGA.chip.engine, subgraph_slots=1))
    proof = Proof(reader)
    read = reader.i.p
    block = FETCH_WQES * WQE_BYTES
    offset, count = read.address.as_value()[: block.bit_length() - 1], read.argument.fetch.count
    fits = (offset % WQE_BYTES == 0) & (offset + count * WQE_BYTES <= block)
    proof.assume(proof.stable(reader.i))
    proof.assume(~read.is_fetch | fits & (count != 0))
    first_flag = read.address.beat[: PAGE_BITS - (LAUNCH_FLAG_BYTES - 1).bit_length()]
    in_page = first_flag + read.more_flags < AXI_PAGE_BYTES // LAUNCH_FLAG_BYTES
    proof.assume(read.is_fetch | in_page)
    bursts_are_legal(proof, reader.memory.ar, CONTROL_WIDTH)
    ar = reader.memory.ar
    proof.cover(fires(ar) & ((ar.p.len + 1) * CONTROL_WIDTH == block))
    proof.run(tmp_path)


def test_the_control_block_gives_stable_bursts_within_a_page(tmp_path):
    reader = RunReader()
    proof = Proof(reader)
    proof.assume(~reader.start | reader.idle)
    bursts_are_legal(proof, reader.memory.ar, CONTROL_WIDTH)
    proof.run(tmp_path)


def test_the_launch_counter_shares_its_port_legally(tmp_path):
    counter = LaunchCounter()
    proof = Proof(counter)
    proof.assume(is_legal(proof, counter.run.ar, CONTROL_WIDTH))
    proof.assume(counter.address % LAUNCH_FLAG_BYTES == 0)
    bursts_are_legal(proof, counter.memory.ar, CONTROL_WIDTH)
    proof.cover(counter.launch.valid)
    proof.run(tmp_path)


def test_a_legal_read_stays_legal_when_widened(tmp_path):
    widener = ReadWidener(8, 16)
    proof = Proof(widener)
    proof.assume(is_legal(proof, widener.i.ar, 8))
    bursts_are_legal(proof, widener.o.ar, 16)
    proof.run(tmp_path, ram=False)


def test_the_read_widener_has_room_for_every_beat_that_it_asks_for(tmp_path, monkeypatch):
    monkeypatch.setattr(widen, "_BUFFER_BEATS", 4)
    widener = ReadWidener(8, 16)
    proof = Proof(widener)
    every_beat_finds_room(proof, widener.o, proof.parts.buffer)
    proof.run(tmp_path, ram=False)


def test_a_legal_write_address_stays_legal_when_widened(tmp_path):
    widener = WriteWidener(8, 16)
    proof = Proof(widener)
    proof.assume(is_legal(proof, widener.i.aw, 8))
    bursts_are_legal(proof, widener.o.aw, 16)
    proof.run(tmp_path, ram=False)


def test_a_widened_write_has_as_many_stable_beats_as_it_announces(tmp_path, monkeypatch):
    monkeypatch.setattr(widen, "_BUFFER_BEATS", 3)
    widener = WriteWidener(8, 16)
    proof = Proof(widener)
    narrow, wide = widener.i, widener.o
    proof.assume(lengths_agree(proof, narrow.aw, narrow.w, longest=4, skew=2))
    beats_are_stable(proof, wide.w)
    proof.claim(lengths_agree(proof, wide.aw, wide.w, longest=3, skew=4))
    proof.run(tmp_path)


def test_legal_bursts_stay_legal_when_merged(tmp_path):
    port = MemoryPort(8, readers=[8, 8], writers=[8, 8])
    proof = Proof(port)
    for channel in (port.read0.ar, port.read1.ar, port.write0.aw, port.write1.aw):
        proof.assume(is_legal(proof, channel, 8))
    bursts_are_legal(proof, port.memory.read.ar, 8)
    bursts_are_legal(proof, port.memory.write.aw, 8)
    beats_are_stable(proof, port.memory.write.w)
    proof.run(tmp_path, ram=False)


def test_merged_writes_have_their_data_in_the_order_of_their_addresses(tmp_path, monkeypatch):
    monkeypatch.setattr(memory_port, "_BURSTS_IN_FLIGHT", 2)
    monkeypatch.setattr(memory_port, "_WRITES_AHEAD_OF_DATA", 2)
    port = MemoryPort(8, readers=[8], writers=[8, 8])
    proof = Proof(port)
    for master in (port.write0, port.write1):
        proof.assume(proof.stable(master.aw))
        proof.assume(lengths_agree(proof, master.aw, master.w, longest=2, skew=1))
    merged = port.memory.write
    proof.claim(lengths_agree(proof, merged.aw, merged.w, longest=2, skew=4))
    proof.run(tmp_path, engine=SIMPLIFY_FIRST)


@pytest.mark.parametrize("depth", [4, 9])
def test_a_fifo_never_reads_the_word_that_it_writes(depth, tmp_path):
    """As `plain_ram` demands. Simulators and the other proofs would give the old word."""
    proof = Proof(Fifo(1, depth=depth))
    (write,), (read,) = proof.parts.storage.write_ports, proof.parts.storage.read_ports
    proof.claim(~(write.en & read.en) | (write.addr != read.addr))
    proof.cover(write.en & read.en)
    proof.run(tmp_path, ram=False)
