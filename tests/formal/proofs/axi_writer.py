"""The AXI writer writes the right bytes and no others, and never runs out of room for good.

The proof has two halves, with the writer's aligner between them. Each command's data goes to the
aligner as one packet, bound for the lane of its address. And the nth packet to come out of the
aligner is written at the nth command's address. aligner.py joins the halves.
"""

from types import SimpleNamespace

from amaranth import C, Cat, Mux, Signal, Value

from rtl.common.axi_writer import AxiWriter
from rtl.common.streams import fires
from tests.formal.insides import Writes, contents, is_legal
from tests.formal.lines import Line
from tests.formal.monitors import Followed, beats_of, ends, keeps_order, never_lasts
from tests.formal.proofs.aligner import LANE_BITS, WIDTH, packets_inside
from tests.formal.proofs.packets import (
    LENGTH_BITS,
    beat_address,
    beats_in,
    counted_packets,
    follow_packets,
    packet,
    suits_the_aligner,
)
from tests.formal.prover import Proof

_BUFFER, _BURST, _BURSTS = 4, 2, 4


def axi_writer(*, realign):
    unit = AxiWriter(WIDTH, burst_depth=_BURSTS, length_bits=LENGTH_BITS, realign=realign)
    unit._buffer_beats = _BUFFER  # fewer than a user may ask for
    proof = Proof(unit, depth=8)
    comes = fires(unit.command) & (unit.command.p.length != 0)
    job = Followed(proof, "the commands", enter=comes, leave=ends(proof.part("cutter").i))
    proof.lemma("each job has a packet", job.held == _makes_packets(proof, comes, realign))

    def job_of(command):
        return SimpleNamespace(
            address=command.address, empty=command.length == 0, user=command.user
        )

    cutting = Line(proof, (proof.signal("cutter.active"), proof.signal("cutter.job")))
    jobs = cutting + contents(proof, "jobs") + contents(proof, "intake").map(job_of)
    cursor = _cursor(proof, job)
    job.is_in(jobs.only(lambda j: ~j.empty), lambda j, _: Value.cast(j.address) == cursor)
    _writes_beats(proof, job, cursor)
    _announces_beats(proof, job, cursor)
    _finishes(proof, jobs)
    return proof


def _makes_packets(proof, comes, realign):
    """Gives how many have yet to come out of the aligner."""
    unit, sink = proof.unit, proof.part("aligner" if realign else "cutter").i

    def packet_of(command):
        to_lane = command.address[:LANE_BITS]
        lane = command.lane if realign else to_lane
        return packet(proof, lane + command.length - 1, lane, Cat(lane, to_lane))

    newest = contents(proof, "intake").only(lambda command: command.length != 0)
    packets = counted_packets(proof, "packets") + newest.map(packet_of)
    route = Cat(sink.p.from_lane, sink.p.to_lane) if realign else Cat()
    follow_packets(proof, packet_of(unit.command.p), sink, comes=comes, route=route, inside=packets)
    same = (fires(unit.data) == fires(sink)) & (unit.data.p.data == sink.p.data)
    proof.guarantee("the packets are of the writer's data", same)
    if not realign:
        return packets.total
    aligned, cut = proof.part("aligner").o, proof.part("cutter").i
    same = (fires(aligned) == fires(cut)) & (Cat(aligned.p) == Cat(cut.p))
    proof.guarantee("the writer writes what the aligner gives", same)
    suits_the_aligner(proof, packets)
    return packets.total + packets_inside(proof, "aligner")


def _cursor(proof, job):
    """The address of the followed command's next byte."""
    cursor = Signal(64)
    with proof.m.If(job.chosen):
        proof.m.d.sync += cursor.eq(proof.unit.command.p.address)
    with proof.m.Elif(job.is_next & fires(proof.part("cutter").i)):
        proof.m.d.sync += cursor.eq(beat_address(cursor, 1))
    return cursor


def _writes_beats(proof, job, cursor):
    aligned = proof.part("cutter").i
    top = Mux(aligned.p.last, aligned.p.last_lane, WIDTH - 1)
    strobes = [(cursor[:LANE_BITS] <= lane) & (lane <= top) for lane in range(WIDTH)]
    keeps_order(
        proof,
        "the beats and their strobes",
        aligned,
        proof.unit.axi.w,
        value=Cat(aligned.p.data, strobes),
        part=lambda beat: Cat(beat.data, beat.strb),
        eligible=job.is_next,
        inside=contents(proof, "gate.buffer"),
    )


def _announces_beats(proof, job, cursor):
    """Memory writes the nth beat of data at the nth beat's address that is announced."""
    aw, enter = proof.unit.axi.aw, fires(proof.part("cutter").i)
    beat = Followed(proof, "the addresses", enter=enter, leave=beats_of(aw), eligible=job.is_next)
    address = beat.note("address", beat_address(cursor, 0))

    def has_address(burst, place):
        return beat_address(burst.addr, place) == address

    proof.guarantee(
        "a beat is written at its address", has_address(aw.p, beat.ahead), when=beat.leaves
    )
    proof.cover("a beat is written within a burst", beat.leaves & beat.ahead.any())

    bursts = contents(proof, "gate.addresses")
    cut, begun = proof.signal("cutter.job"), proof.signal("cutter.beats_before")
    start = Cat(C(0, LANE_BITS), (cut.address.beat - begun)[: len(begun)], cut.address.block)
    beat.is_in(
        bursts.sized(beats_in) + Line(proof, (begun, SimpleNamespace(addr=start))), has_address
    )
    cutting = proof.signal("cutter.active") & ~cut.empty
    proof.lemma("a burst stays in its block", begun <= Mux(cutting, cut.address.beat, 0))
    proof.lemma("bursts are legal", bursts.every(lambda b: is_legal(b, WIDTH) & (b.len < _BURST)))


def _finishes(proof, jobs):
    unit, port = proof.unit, Writes(proof, longest=_BURST)
    receipts, addresses = contents(proof, "awaited"), contents(proof, "gate.addresses")
    unreported = contents(proof, "report") + receipts.only(lambda receipt: receipt.final) + jobs
    report = keeps_order(
        proof,
        "the reports",
        unit.command,
        unit.done,
        value=unit.command.p.user,
        part=lambda each: each.user,
        inside=unreported,
    )
    awaits_response = port.addressed.any() & port.filled.any()
    offers = unit.axi.aw.valid | unit.axi.w.valid | unit.done.valid
    stands_still = report.held.any() & ~(offers | unit.data.ready | awaits_response)
    never_lasts(proof, "the writer never waits for itself", stands_still, beyond=7)
    proof.cover(
        "a beat waits for a response", proof.part("cutter").i.valid & (port.addressed == _BURSTS)
    )

    bursts = contents(proof, "gate.buffer").in_bursts(port.place)
    whole = proof.signal("gate.whole_bursts") - proof.signal("gate.just_sent")
    unanswered = contents(proof, "errors").total + port.addressed + addresses.total
    proof.lemma("addresses and data agree", port.agrees(addresses, bursts))
    proof.lemma("the cutter counts beats", bursts.place == proof.signal("cutter.beats_before"))
    proof.lemma("the gate counts whole bursts", whole == bursts.lengths.total)
    proof.lemma("only a whole burst begins", whole > 0, when=port.place.any())
    proof.lemma("each burst has a receipt", receipts.only(lambda r: ~r.empty).total == unanswered)
