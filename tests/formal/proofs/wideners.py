"""A widener puts each narrow beat, or piece, in the lane of its address in a wide one."""

from types import SimpleNamespace
from unittest.mock import patch

from amaranth import Cat, Mux, Signal

from rtl.chip import widen
from rtl.common.buses import AxiBurst
from rtl.common.streams import fires
from tests.formal.insides import Reads, Writes, contents, is_legal, offer
from tests.formal.lines import Line
from tests.formal.monitors import Followed, ends, keeps_order, never_lasts, note, place_in_burst
from tests.formal.prover import Proof

_NARROW, _WIDE = 2, 8
_LANES = _WIDE // _NARROW
_LONGEST, _LONGEST_WIDE = 8, 3
_BURSTS = 4
_READ_BUFFER, _WRITE_BUFFER = 4, 3


def read_widener():
    with patch.multiple(widen, _BUFFER_BEATS=_READ_BUFFER, _READS_IN_FLIGHT=2):
        proof = Proof(widen.ReadWidener(_NARROW, _WIDE), bursts=_BURSTS, depth=3)
    i, o = proof.unit.i, proof.unit.o
    narrow, wide = Reads(proof, 0, longest=_LONGEST), Reads(proof, 1, longest=_LONGEST_WIDE)
    proof.limit((i.ar.p.len < _LONGEST) & (narrow.count + fires(i.ar) <= _BURSTS))
    request = Line(proof, (proof.signal("holding"), proof.signal("request")))
    _widens_addresses(proof, i.ar, o.ar, inside=request)
    _reads_piece(proof, narrow, wide, _reads_in_step(proof, narrow, wide, request))

    room, level = proof.signal("room"), proof.part("buffer").level
    fits = request.total & request.every(lambda burst: wide.owed + level + burst.len < _READ_BUFFER)
    never_lasts(proof, "a burst that fits is asked for", fits & ~o.ar.valid, beyond=2)
    proof.cover("a burst waits for room", request.total & (level == _READ_BUFFER))
    has_room = request.total & request.every(lambda burst: burst.len < room)
    proof.lemma("it asks only for what fits", has_room, when=o.ar.valid)
    proof.lemma("the counts agree", wide.owed == proof.signal("owed"))
    return proof


def write_widener():
    with patch.object(widen, "_BUFFER_BEATS", _WRITE_BUFFER):
        proof = Proof(widen.WriteWidener(_NARROW, _WIDE), bursts=_BURSTS)
    i, o = proof.unit.i, proof.unit.o
    narrow, wide = Writes(proof, 0, longest=_LONGEST), Writes(proof, 1, longest=_LONGEST_WIDE)
    narrow.limit(i)
    proof.limit(narrow.addressed < 16)
    request = Line(proof, (proof.signal("active"), proof.signal("request")))
    unannounced = contents(proof, "addresses") + request
    _widens_addresses(proof, i.aw, o.aw, inside=unannounced)
    same = (i.b.p.resp == o.b.p.resp) & (fires(i.b) == fires(o.b))
    proof.guarantee("responses pass unchanged", same)
    proof.lemma("responses are counted", narrow.addressed == wide.addressed + unannounced.total)

    # Pieces wait in a buffer for their address, and are packed as they leave it.
    piece = proof.part("pieces").o
    keeps_order(proof, "the pieces", i.w, piece, inside=contents(proof, "pieces"))
    packing = proof.count("packing", 2, up=fires(i.aw), down=ends(piece))
    proof.guarantee("a piece belongs to the newest address", packing == 1, when=fires(piece))
    proof.lemma("it packs one burst at a time", packing == request.total)
    first, packed = (
        note(proof, "first", _lane(i.aw.p), when=fires(i.aw)),
        place_in_burst(proof, piece),
    )
    beats = _writes_in_step(proof, narrow, wide, first, packed)
    _writes_lane(proof, wide, beats, packing.any(), first, first + packed)
    return proof


def _lane(burst):
    return burst.addr[(_NARROW - 1).bit_length() : (_WIDE - 1).bit_length()]


def _widens_addresses(proof, narrow, wide, *, inside):
    """Claims that each wide burst has every byte of its narrow one, and no beat more."""
    burst, wanted = narrow.p, Signal(AxiBurst)
    last_byte = burst.addr % _WIDE + (burst.len + 1) * _NARROW - 1
    proof.m.d.comb += [wanted.addr.eq(burst.addr & -_WIDE), wanted.len.eq(last_byte // _WIDE)]
    keeps_order(proof, "the bursts", narrow, wide, value=wanted, inside=inside)
    legal = inside.every(lambda each: is_legal(each, _WIDE) & (each.len < _LONGEST_WIDE))
    proof.lemma("bursts are legal", legal)


def _reads_in_step(proof, narrow, wide, request):
    """The lemmas that tie each narrow burst to its wide one. Gives what the widener holds."""
    pieces = contents(proof, "pieces").in_bursts(narrow.place)
    active, held = proof.signal("active"), contents(proof, "beats") + contents(proof, "buffer")
    span = SimpleNamespace(first=proof.signal("lane"), last=proof.signal("last_lane"))
    spans = Line(proof, (active, span)) + contents(proof, "spans")
    firsts, lasts = spans.map(lambda each: each.first), spans.map(lambda each: each.last)

    # What is left to unpack of each burst, less one: in wide beats, and then in pieces.
    beats = held.in_bursts(0)
    to_come = wide.lengths.map_at(lambda n, at: Mux(at == 0, n - wide.place + beats.place, n))
    left = beats.lengths + to_come + request.map(lambda burst: burst.len[:2])
    left = left.map_at(lambda n, at: proof.named("left", n * _LANES + lasts.at(at) - firsts.at(at)))
    lengths = pieces.lengths + left.map_at(lambda n, at: n + Mux(at == 0, pieces.place, 0))
    has_begun = active & (beats.lengths.total == 0)  # to unpack the burst that is still coming
    proof.lemma("each burst has a span", (spans.total == left.total) & left.every(lambda n: n >= 0))
    proof.lemma("the bursts are the master's", lengths.equals(narrow.lengths))
    proof.lemma("unpacking starts with a span", pieces.place == 0, when=~active)
    proof.lemma(
        "it has the beats that came",
        Mux(has_begun, beats.place <= wide.place, beats.place == wide.place),
    )
    return SimpleNamespace(
        pieces=pieces, held=held, firsts=firsts, ended=pieces.lengths.total + beats.lengths.total
    )


def _reads_piece(proof, narrow, wide, inside):
    """Follows piece `index` of a burst. Counted in lanes, it is at `slot` of the wide burst."""
    i, o, choice = proof.unit.i, proof.unit.o, proof.free(range(_LONGEST))
    burst = Followed(
        proof, "the reads", enter=fires(i.ar), leave=ends(i.r), eligible=choice <= i.ar.p.len
    )
    index, first = burst.note("index", choice), burst.note("first", _lane(i.ar.p))
    slot = proof.named("slot", first + index)
    ended = proof.count("ended", 4, up=ends(o.r), down=ends(i.r))

    def piece_of(beat):
        return Cat(beat.data.word_select(slot % _LANES, 8 * _NARROW), beat.resp)

    is_coming = burst.active & (burst.ahead == ended)
    word = note(
        proof, "word", piece_of(o.r.p), when=is_coming & fires(o.r) & (wide.place == slot // _LANES)
    )
    has_come = (burst.ahead < ended) | is_coming & (wide.place > slot // _LANES)

    def is_word(piece):
        return has_come & (Cat(piece.data, piece.resp) == word)

    leaves = burst.is_next & fires(i.r) & (narrow.place == index)
    proof.guarantee("a piece is the one at its address, unchanged", is_word(i.r.p), when=leaves)
    proof.cover("a piece of a later beat leaves", leaves & word.any() & (slot > _LANES))

    turn = proof.named("turn", burst.ahead - inside.pieces.lengths.total)  # to be unpacked
    reached = proof.named("reached", first + Mux(turn == 0, inside.pieces.place, 0))
    beats = inside.held.in_bursts(Mux(turn == 0, reached // _LANES, 0))
    proof.lemma("the bursts are counted", (ended == inside.ended) & (burst.held == narrow.count))
    for text, condition in {
        "has the piece": (burst.ahead < burst.held) & (index <= narrow.lengths.at(burst.ahead)),
        "has its span": (turn < 0) | (inside.firsts.at(turn) == reached % _LANES),
        "has the beats that came": ~is_coming | (beats.place == wide.place),
        "keeps the beat": beats.has(turn, slot // _LANES, lambda beat: piece_of(beat) == word),
        "keeps the piece": inside.pieces.has(burst.ahead, index, is_word),
    }.items():
        proof.lemma(f"the followed burst {text}", condition, when=burst.active)


def _writes_in_step(proof, narrow, wide, first, packed):
    """The lemmas that tie each narrow burst to its wide one. Gives the whole wide beats."""
    active, starts_beat = proof.signal("active"), proof.signal("starts_beat")
    addresses, entry = contents(proof, "addresses"), proof.part("buffer").i
    pieces = contents(proof, "pieces").in_bursts(packed)
    beats = (contents(proof, "buffer") + offer(proof, entry)).in_bursts(wide.place)
    lengths, reached = pieces.lengths + narrow.announced, first + packed
    paired = (lengths.total >= active) & lengths.after(active).equals(narrow.sent)
    proof.lemma("the narrow bursts agree", paired & (pieces.place == narrow.place))
    proof.lemma(
        "the narrow bursts are short", lengths.every(lambda n: n < _LONGEST) & (packed < _LONGEST)
    )
    proof.lemma("the wide bursts agree", wide.agrees(addresses, beats))
    proof.lemma(
        "whole bursts are counted",
        proof.signal("whole_bursts") == pieces.lengths.total + addresses.total,
    )
    proof.lemma("a beat is offered once it is whole", starts_beat, when=entry.valid)
    proof.lemma(
        "packing starts with an address",
        (packed == 0) & (beats.place == 0) & starts_beat,
        when=~active,
    )
    for text, condition in {
        "is at its lane": Cat(proof.signal("lane"), beats.place) == reached,
        "has its length": proof.signal("request").len == (first + lengths.at(0)) // _LANES,
        "knows where beats start": starts_beat == (packed == 0) | (reached % _LANES == 0),
    }.items():
        proof.lemma(f"the newest burst {text}", condition, when=active)
    return beats


def _writes_lane(proof, wide, beats, packing, first, reached):
    """Follows one lane of one wide beat: it has the piece that belongs there, or else no strobe.

    The newest burst has its `first` piece in that lane, and has `reached` so many lanes.
    """
    i, o, piece = proof.unit.i, proof.unit.o, proof.part("pieces").o
    burst = Followed(proof, "the writes", enter=fires(i.aw), leave=ends(o.w))
    slot, word = burst.note("slot", proof.free(4)), Signal(9 * _NARROW)
    is_newest = burst.active & packing & (burst.ahead == burst.held - 1)
    with proof.m.If(burst.chosen):
        proof.m.d.sync += word.eq(0)
    with proof.m.Elif(is_newest & fires(piece) & (reached == slot)):
        proof.m.d.sync += word.eq(Cat(piece.p.strb, piece.p.data))

    def has_word(beat):
        strobes = beat.strb.word_select(slot % _LANES, _NARROW)
        data = beat.data.word_select(slot % _LANES, 8 * _NARROW)
        return (strobes == word[:_NARROW]) & ((strobes == 0) | (data == word[_NARROW:]))

    leaves = burst.is_next & fires(o.w) & (wide.place == slot // _LANES)
    proof.guarantee("a lane writes its own piece, or nothing", has_word(o.w.p), when=leaves)
    proof.cover("a piece of a later beat leaves", leaves & word[0] & (slot > _LANES))

    filling = is_newest & ~proof.signal("starts_beat") & (beats.place == slot // _LANES)
    kept = (burst.ahead < burst.held) & beats.has(burst.ahead, slot // _LANES, has_word)
    proof.lemma("the writes are counted", burst.held == beats.lengths.total + packing)
    proof.lemma("a whole beat keeps the lane", kept, when=burst.active)
    proof.lemma("a partial beat keeps the lane", has_word(proof.signal("beat")), when=filling)
    proof.lemma(
        "only its piece fills the lane",
        (first <= slot) & (slot < reached),
        when=is_newest & word.any(),
    )
