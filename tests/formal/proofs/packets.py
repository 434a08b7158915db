"""What the proofs of the AXI reader and the AXI writer share: each makes a packet of a command."""

from types import SimpleNamespace

from amaranth import C, Cat, Mux

from rtl.common.streams import fires
from tests.formal.insides import contents
from tests.formal.lines import Line
from tests.formal.monitors import Followed
from tests.formal.proofs.aligner import LANE_BITS

LENGTH_BITS = 4


def beats_in(burst):
    return burst.len[:LENGTH_BITS] + 1


def beat_address(address, beats):
    """Of the beat that comes so many after the one that has `address`."""
    return Cat(C(0, LANE_BITS), address[LANE_BITS:] + beats)[:64]


def packet(proof, extent, from_lane, route):
    """`extent` is the place of its last byte, and `route` what each of its beats should carry."""
    extent = proof.named("extent", extent, LENGTH_BITS + 1)
    beats = proof.named("beats", extent[LANE_BITS:] + 1)
    return SimpleNamespace(
        beats=beats, last_lane=extent[:LANE_BITS], from_lane=from_lane, route=route
    )


def counted_packets(proof, queue):
    """The packets in the unit's `BeatCounter`, and in the `queue` before it."""

    def described(extent, route):
        return packet(proof, extent, route.from_lane, route.as_value())

    token, remaining = proof.part("counter").o, proof.signal("counter.remaining")
    is_marked = token.p.last == (remaining == 0)
    proof.lemma("the counter marks the last beat", is_marked, when=token.valid)
    counting = Line(
        proof, (token.valid, described(Cat(token.p.last_lane, remaining), token.p.user))
    )
    return counting + contents(proof, queue).map(lambda each: described(each.extent, each.user))


def follow_packets(proof, new, sink, *, comes, route, inside):
    """Claims that `sink` gets each `new` packet that `comes`, as beats with the right marks.

    Gives the beat that it follows.
    """
    enter = Mux(comes, new.beats, 0)
    beat = Followed(proof, "the packets' beats", enter=enter, leave=fires(sink))

    def marks(packet, place):
        return Cat(place == packet.beats - 1, packet.last_lane, packet.route)

    wanted, seen = (
        beat.note("marks", marks(new, beat.index)),
        Cat(sink.p.last, sink.p.last_lane, route),
    )
    proof.guarantee("a beat has its command's marks", seen == wanted[: len(seen)], when=beat.leaves)
    beat.is_in(inside.sized(lambda each: each.beats), lambda *found: marks(*found) == wanted)
    return beat


def suits_the_aligner(proof, packets):
    """The lemmas from which the aligner's expectations follow."""
    token, begun = proof.part("counter").o, proof.signal("aligner.in_packet")
    route = Cat(token.p.user.from_lane, token.p.user.to_lane)
    same = token.valid & (route == proof.signal("aligner.packet_route"))
    proof.lemma("the counter has the packet that has begun", same, when=begun)
    have_bytes = packets.after(begun).every(lambda p: (p.beats > 1) | (p.last_lane >= p.from_lane))
    proof.lemma("packets have bytes", have_bytes)
