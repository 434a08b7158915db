"""The AXI masters keep the protocol, whatever they are asked. `make formal` runs these."""

from rtl.common.axi_reader import AxiReader
from rtl.common.axi_writer import AxiWriter
from rtl.common.buses import AXI_PAGE_BYTES
from rtl.common.streams import fires
from rtl.engine.setter import Setter
from tests.formal.prover import Proof


def bursts_are_legal(proof, channel, width):
    offset = channel.p.addr[: (AXI_PAGE_BYTES - 1).bit_length()]
    end = offset + (channel.p.len + 1) * width
    proof.claim(proof.stable(channel))
    proof.claim(~channel.valid | (offset[: width.bit_length() - 1] == 0) & (end <= AXI_PAGE_BYTES))
    proof.cover(fires(channel) & (end == AXI_PAGE_BYTES))


def writes_are_legal(proof, axi):
    bursts_are_legal(proof, axi.aw, axi.signature.width)
    proof.claim(proof.stable(axi.w))
    proof.cover(fires(axi.w) & axi.w.p.last & proof.past(axi.w.valid & ~axi.w.ready))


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


def test_the_setter_gives_one_stable_beat_for_each_address(tmp_path):
    setter = Setter()
    proof = Proof(setter)
    aw, w = setter.memory.aw, setter.memory.w
    writes_are_legal(proof, setter.memory)
    lead = proof.count(3, fires(aw) - fires(w)).as_signed()
    proof.claim((abs(lead) <= 1) & (aw.p.len == 0) & w.p.last)
    proof.claim((lead <= 0) | w.valid)
    proof.run(tmp_path)
