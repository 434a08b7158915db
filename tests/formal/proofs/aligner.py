"""The aligner gives each packet's bytes, whole and in order, from the lane that was asked for."""

from types import SimpleNamespace

from amaranth import C, Cat, Mux

from rtl.common.aligner import Aligner, lane_bits
from rtl.common.streams import fires
from tests.formal.monitors import Followed, never_lasts
from tests.formal.prover import Proof

WIDTH = 8
LANE_BITS = lane_bits(WIDTH)


def aligner():
    unit = Aligner(WIDTH)
    proof, beat = Proof(unit, depth=4), unit.i.p
    low = Mux(proof.signal("in_packet"), 0, beat.from_lane)
    high = Mux(beat.last, beat.last_lane, WIDTH - 1)
    start = proof.named("start", low + beat.to_lane - beat.from_lane, LANE_BITS)

    def place_of(lane):
        """Where a byte of this beat belongs, from the start of the unfinished output beat."""
        return proof.named("place", start + lane - low, LANE_BITS + 1)

    finished = Mux(beat.last, place_of(high) // WIDTH + 1, (place_of(high) + 1) // WIDTH)
    lane = proof.free(LANE_BITS)
    byte = Followed(
        proof,
        "the beats",
        enter=Mux(fires(unit.i), finished, 0),
        leave=fires(unit.o),
        eligible=fires(unit.i) & (low <= lane) & (lane <= high),
        index=place_of(lane) // WIDTH,
    )
    value = byte.note("value", beat.data.word_select(lane, 8))
    to_lane = byte.note("to_lane", place_of(lane)[:LANE_BITS])
    is_final, user = byte.note("is_final", beat.last & (lane == high)), byte.note("user", beat.user)

    def has_byte(out):
        ends_right = Mux(
            is_final, out.last & (to_lane == out.last_lane), ~out.last | (to_lane < out.last_lane)
        )
        has_user = (out.user == user) | ~(is_final | to_lane.all())
        return (out.data.word_select(to_lane, 8) == value) & ends_right & has_user

    proof.guarantee("a byte arrives unchanged, in its place", has_byte(unit.o.p), when=byte.leaves)
    never_lasts(proof, "a finished beat is soon offered", byte.held.any() & ~unit.o.valid, beyond=3)
    proof.cover(
        "a packet's last byte spills", byte.leaves & is_final & proof.past(proof.signal("flushing"))
    )
    proof.cover("a byte moves down", byte.chosen & (beat.to_lane < beat.from_lane))
    _find_byte(proof, byte, to_lane, has_byte)
    return proof


def packets_inside(proof, path):
    """How many packets have gone into the aligner at `path`, and not yet come out."""
    out, (stages, _) = proof.part(path).o, _stages(proof, path)
    return (out.valid & out.p.last) + sum(stage.valid & stage.plan.last for stage in stages)


def _find_byte(proof, byte, lane, has_byte):
    out, (stages, next_distance) = proof.unit.o, _stages(proof, "")
    carried = ~proof.signal("first") & ~proof.signal("flushing") & (lane < next_distance)
    previous = SimpleNamespace(data=proof.signal("previous"), last=C(0), last_lane=0, user=0)
    places = [
        out.valid & (byte.ahead == 0) & has_byte(out.p),
        carried & (byte.ahead == out.valid) & has_byte(previous),
    ]
    before = out.valid
    for stage in stages:
        beat = (lane < stage.plan.distance) - stage.skips  # among those that the stage finishes
        exists = stage.valid & (beat >= 0) & (~stage.plan.last | (beat < stage.beats))
        last = stage.plan.last & (beat == stage.beats - 1)
        will_be = SimpleNamespace(
            data=stage.data, last=last, last_lane=stage.last_lane, user=stage.plan.user
        )
        places.append(exists & (byte.ahead == before + beat) & has_byte(will_be))
        before += stage.beats
    proof.lemma("the beats are all accounted for", byte.held == before)
    proof.lemma("the byte is somewhere", Cat(places).any(), when=byte.active)


def _stages(proof, path):
    """The two stages, the later first, as each will be once it is fully rotated.

    Also gives the distance of the next beat to be merged.
    """

    def signal(name):
        return proof.signal(f"{path}.{name}")

    late, early = (
        SimpleNamespace(valid=signal(f"valid{n}"), plan=signal(f"plan{n}")) for n in (1, 0)
    )
    first, flushing, half_rotated = signal("first"), signal("flushing"), signal("word0")
    early_is_first = Mux(late.valid, late.plan.last, first)
    late.data, late.last_lane = signal("word1"), late.plan.last_lane
    late.skips = first & late.plan.moves_down | flushing  # the output beat of its own lanes
    early.data = Mux(early.plan.distance[-1], half_rotated.rotate_left(4 * WIDTH), half_rotated)
    early.last_lane = (early.plan.last_lane + early.plan.distance)[:LANE_BITS]
    early.skips = early_is_first & early.plan.moves_down

    route = signal("packet_route")
    distance = (route[LANE_BITS:] - route[:LANE_BITS])[:LANE_BITS]
    for stage in (early, late):
        stage.spills = stage.plan.last & (stage.last_lane < stage.plan.distance)
        stage.beats = proof.named("beats", Mux(stage.valid, ~stage.skips + stage.spills, 0))
        sound = Mux(stage.plan.last, stage.beats.any(), stage.plan.distance == distance)
        proof.lemma("a packet has a byte, and one distance", sound, when=stage.valid)
        distance = Mux(stage.valid, stage.plan.distance, distance)
    next_is_first = Mux(early.valid, early.plan.last, early_is_first)
    repeats = late.valid & late.spills & ~first & (signal("previous") == late.data)
    proof.lemma("packets end where they did", signal("in_packet") != next_is_first)
    proof.lemma(
        "a spill is noted", late.plan.spills == late.spills, when=late.valid & late.plan.last
    )
    proof.lemma("only a beat that spills is repeated", repeats, when=flushing)
    return [late, early], distance
