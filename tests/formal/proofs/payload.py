"""What the NIC and the NMC must do right before any payload is read or written."""

from rtl.common.axi_reader import AxiReader
from rtl.common.replicate import mark_used
from rtl.common.streams import fires
from rtl.nic.records import Records
from rtl.nic.region_check import RegionCheck
from rtl.nic.sender import Sender
from rtl.nmc.nmc import Nmc
from rtl.spec.config import FPGA, NmcConfig
from tests.formal.insides import contents
from tests.formal.prover import Proof, saying

_HAS_BYTES = "a read has at least one byte"


def region_check():
    unit = RegionCheck()
    proof, access, region = Proof(unit), unit.access, unit.region
    offset = proof.free(32)
    byte = access.address + offset  # 65 bits, so that it cannot wrap
    inside = (region.start <= byte) & (byte < region.end)
    allowed = (access.rkey == region.key) & (inside | (offset >= access.length))

    def then(condition):
        return proof.past(proof.past(condition))

    proof.guarantee("no byte outside the region is admitted", then(allowed), when=unit.admitted)
    is_last = (byte + 1 == region.end) & (offset < access.length)
    proof.cover("the region's last byte is admitted", unit.admitted & then(is_last))
    wraps = (access.address + access.length)[-1]
    proof.cover("an access wraps", then(wraps & inside & (access.rkey == region.key)))
    return proof


def sender():
    """Only what the NIC's reader expects of it."""
    reader = AxiReader(FPGA.nic.width, length_bits=FPGA.nic.mtu.bit_length())
    mark_used(reader)
    unit = Sender(Records(FPGA.nic, extended=True), read_command=reader.command.p.shape())
    proof = Proof(unit, proves=saying(_HAS_BYTES), assumes=saying("an MTU that the NIC has"))
    proof.cover("a whole MTU is read", fires(unit.read) & (unit.read.p.length == FPGA.nic.mtu))
    return proof


def nmc():
    """Only what its readers expect of it."""
    unit = Nmc(NmcConfig(width=8, read_buffer_beats=32, queue_depth=2, operands=3), extended=True)
    proof = Proof(unit, proves=saying(_HAS_BYTES, "has bytes"), assumes=saying())
    proof.lemma(
        "queued reductions have bytes", contents(proof, "queue").every(lambda job: job.length != 0)
    )
    tiles, job, room = proof.part("tiler").o, proof.signal("tiler.job"), proof.signal("tiler.room")
    beyond = (job.length > room) & (job.lane + room == proof.part("tiler")._tile_bytes)
    proof.lemma(
        "only the last tile ends the reduction",
        beyond,
        when=tiles.valid & ~proof.signal("tiler.last_tile"),
    )
    proof.cover(
        "a second pass is read",
        fires(tiles)
        & ~tiles.p.reads_b
        & tiles.p.user.final
        & proof.past(fires(tiles) & tiles.p.user.partial),
    )
    return proof
