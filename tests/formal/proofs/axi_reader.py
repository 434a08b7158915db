"""The AXI reader reads the right beats, and gets back the room that it reserves for them.

The proof follows a beat from its command, through memory, to the reader's aligner. aligner.py takes
each byte on from there, and assumes only the aligner's expectations, which are proved here.
"""

from types import SimpleNamespace

from amaranth import Cat, Mux

from rtl.common.axi_reader import AxiReader
from rtl.common.buses import AxiResponse
from rtl.common.streams import fires
from tests.formal.insides import contents, is_legal, offer
from tests.formal.lines import Line
from tests.formal.monitors import never_lasts, note
from tests.formal.proofs.aligner import LANE_BITS, WIDTH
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

_BUFFER, _BURST = 8, 2


def axi_reader():
    unit = AxiReader(WIDTH, buffer_beats=_BUFFER, command_depth=2, length_bits=LENGTH_BITS)
    proof = Proof(unit, depth=6)
    aligner, intake = proof.part("aligner"), contents(proof, "intake")
    packets = counted_packets(proof, "pending") + intake.map(lambda each: _packet(proof, each))
    route = Cat(aligner.i.p.from_lane, aligner.i.p.to_lane, aligner.i.p.user.user)
    new = _packet(proof, unit.command.p)
    beat = follow_packets(
        proof, new, aligner.i, comes=fires(unit.command), route=route, inside=packets
    )
    proof.lemma("commands have bytes", intake.every(lambda command: command.length != 0))
    suits_the_aligner(proof, packets)

    out, aligned = unit.data, aligner.o
    same = Cat(out.p) == Cat(aligned.p.data, aligned.p.last, aligned.p.user)
    in_step = (out.valid == aligned.valid) & (out.ready == aligned.ready)
    proof.guarantee("the reader gives what the aligner does", same & in_step)

    buffered = proof.count("buffered", 4, up=fires(unit.axi.r), down=fires(aligner.i))
    reserved = proof.named("reserved", buffered + proof.signal("beats_owed"))
    _asks_for_beat(proof, beat, reserved)
    _delivers_beat(proof, beat, buffered)
    _gets_room_back(proof, beat, reserved)
    return proof


def _packet(proof, command):
    lane = command.address[:LANE_BITS]
    return packet(proof, lane + command.length - 1, lane, Cat(lane, command.lane, command.user))


def _asks_for_beat(proof, beat, reserved):
    unit = proof.unit
    address = beat.note("address", beat_address(unit.command.p.address, beat.index))

    def asks(bursts):
        found = bursts.has(beat.ahead - reserved, lambda b, n: beat_address(b.addr, n) == address)
        return ~beat.active | found

    offered = offer(proof, unit.axi.ar).sized(beats_in)
    proof.guarantee("a beat is read at its address", asks(offered))
    proof.guarantee("nothing else is read", reserved + offered.total <= beat.held)

    bursts = offer(proof, unit.axi.ar) + offer(proof, proof.part("splitter").o)
    runs = contents(proof, "intake").sized(lambda command: _packet(proof, command).beats)
    unasked = (
        bursts.sized(beats_in)
        + _unsplit(proof)
        + runs.map(lambda c: SimpleNamespace(addr=c.address))
    )
    proof.lemma("bursts are legal", bursts.every(lambda b: is_legal(b, WIDTH) & (b.len < _BURST)))
    proof.lemma("each beat is asked for once", beat.held == reserved + unasked.total)
    proof.lemma("the beat will be asked for", asks(unasked))


def _unsplit(proof):
    busy, start, end = (proof.signal(f"splitter.{name}") for name in ("busy", "start", "end"))
    beats = proof.named("beats", Cat(end.beat, end.block) - start.beat + 1)
    proof.lemma("the splitter has beats left", (beats > 0) & (start.lane == 0), when=busy)
    run = SimpleNamespace(addr=start.as_value())
    return Line(proof, (Mux(busy, beats[:LENGTH_BITS], 0), run))


def _delivers_beat(proof, beat, buffered):
    """Memory answers in order, so the beat comes when all those before it have."""
    r, sink = proof.unit.axi.r, proof.part("aligner").i
    comes = beat.active & fires(r) & (beat.ahead == buffered)
    word = note(proof, "word", Cat(r.p.data, r.p.resp != AxiResponse.OKAY), when=comes)
    failed = note(proof, "failed", sink.p.user.error & ~sink.p.last, when=fires(sink))
    intact = (sink.p.data == word[:-1]) & (sink.p.user.error == word[-1] | failed)
    has_come = beat.ahead < buffered
    proof.guarantee("a beat is as memory gave it", has_come & intact, when=beat.leaves)
    is_third = beat.note("index", beat.index) == 2
    proof.cover("a beat of a command's second burst is read", beat.leaves & is_third & word.any())

    words = contents(proof, "buffer")
    proof.lemma("the buffer is counted", buffered == words.total)
    proof.lemma("a failure lasts", failed == proof.signal("failed"))
    kept = words.has(beat.ahead, lambda found, _: found.as_value() == word)
    proof.lemma("the beat is intact", kept, when=beat.active)


def _gets_room_back(proof, beat, reserved):
    ar, burst = proof.unit.axi.ar, proof.part("splitter").o
    fits = reserved + beats_in(burst.p) <= _BUFFER
    never_lasts(proof, "a burst that fits is asked for", burst.valid & fits & ~ar.valid, beyond=2)
    is_held_up = ar.valid | proof.signal("beats_owed").any() | proof.unit.data.valid
    stands_still = beat.held.any() & ~is_held_up & ~fires(proof.part("aligner").i)
    never_lasts(proof, "the reader never waits for itself", stands_still, beyond=4)
    proof.cover("a burst waits for room", burst.valid & (proof.part("buffer").level == _BUFFER))
    proof.lemma("the counts agree", proof.signal("reserved") == reserved + proof.signal("freed"))
