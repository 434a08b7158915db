"""Logic that watches a unit's streams for a proof."""

from amaranth import Mux, Signal, Value
from amaranth.lib import stream

from rtl.common.streams import fires
from tests.formal.lines import Line

COUNT_BITS = 6


def never_lasts(proof, text, condition, *, beyond):
    """Claims that `condition` holds for at most `beyond` cycles in a row."""
    condition = proof.named("waits", condition)
    cycles = Signal(range(beyond + 1), name="waited")
    proof.m.d.sync += cycles.eq(Mux(condition, cycles + 1, 0))
    proof.guarantee(text, cycles + condition <= beyond)


def beats_of(addresses):
    """The beats that an address channel announces in this cycle."""
    return Mux(fires(addresses), addresses.p.len + 1, 0)


def ends(beats):
    return fires(beats) & beats.p.last


def place_in_burst(proof, beats):
    """How many beats of the present burst have gone."""
    place = Signal(8, name="place_in_burst")
    with proof.m.If(fires(beats)):
        proof.m.d.sync += place.eq(Mux(beats.p.last, 0, place + 1))
    return place


def note(proof, name, value, *, when):
    """A register that takes `value` in the cycles of `when`."""
    held = Signal(Value.cast(value).shape(), name=name)
    with proof.m.If(when):
        proof.m.d.sync += held.eq(value)
    return held


class Followed:
    """Follows one item of the solver's choice through a queue, and then perhaps another.

    In each cycle `enter` items join the queue, and `leave` leave it. The solver may choose one of
    the newcomers, the `index`th, if they are `eligible`. `ahead` are still before it. An `index`
    that is given may also name the item that will join next.
    """

    def __init__(self, proof, name, *, enter, leave, eligible=1, index=None):
        self._proof, self._name, m = proof, name, proof.m
        enter, leave = proof.named("enter", enter), proof.named("leave", leave)
        self.held = proof.count("held", COUNT_BITS, up=enter, down=leave)
        self.active, self.ahead = Signal(name="following"), Signal(COUNT_BITS, name="ahead")
        self.index = proof.free(len(enter)) if index is None else index
        exists = self.index < enter if index is None else 1
        self.chosen = proof.named("chosen", ~self.active & eligible & exists)
        self.is_next = proof.named("is_next", self.active & (self.ahead == 0))
        self.leaves = proof.named("leaves", self.active & (self.ahead < leave))
        with m.If(self.chosen):
            m.d.sync += [self.active.eq(1), self.ahead.eq(self.held + self.index - leave)]
        with m.Elif(self.leaves):
            m.d.sync += [self.active.eq(0), self.ahead.eq(0)]
        with m.Elif(self.active):
            m.d.sync += self.ahead.eq(self.ahead - leave)
        proof.guarantee(f"no more of {name} leave than came", leave <= self.held)

    def note(self, name, value):
        """Keeps `value` from the cycle in which the item is chosen."""
        return note(self._proof, name, value, when=self.chosen)

    def is_in(self, line, test):
        """The lemmas that the queue is `line`, and that the item there passes `test`."""
        self._proof.lemma(f"{self._name} are all accounted for", self.held == line.total)
        intact = (self.ahead < self.held) & line.has(self.ahead, test)
        self._proof.lemma(f"the followed one of {self._name} is intact", intact, when=self.active)


def keeps_order(
    proof, name, source, sink, *, inside, value=None, part=Value.cast, leaves=None, eligible=1
):
    """Claims that what `source` gives reaches `sink` once, unchanged and in its turn.

    `inside` is the line of all that is on its way. If only some of the transfers of `sink` come
    from `source`, `leaves` says which. If the payload should change, `value` says what it
    should become, or what a `part` of it should.
    """
    leaves = fires(sink) if leaves is None else leaves
    item = Followed(proof, name, enter=fires(source), leave=leaves, eligible=eligible)
    wanted = item.note("wanted", source.payload if value is None else value)
    item.is_in(inside, lambda found, _: part(found) == wanted)
    intact = part(sink.payload) == wanted
    proof.guarantee(f"{name} arrive unchanged and in order", intact, when=item.leaves)
    proof.cover(f"one of {name} arrives", item.leaves & wanted.any())
    return item


def either(proof, channels):
    """A stream that transfers whatever one of `channels` does. Claims that no two do at once."""
    merged = stream.Signature(channels[0].signature.members["payload"].shape).create()
    proof.m.d.comb += merged.ready.eq(1)
    for channel in channels:
        with proof.m.If(fires(channel)):
            proof.m.d.comb += [merged.valid.eq(1), merged.payload.eq(channel.payload)]
    proof.guarantee("the masters take turns", sum(map(fires, channels)) <= 1)
    return merged


def ledger(proof, value, *, enters, leaves, depth):
    """The line of every `value` that has entered and not left."""
    slots = [Signal(len(Value.cast(value)), name="ledger") for _ in range(depth)]
    level = proof.count("ledger_level", depth.bit_length(), up=enters, down=leaves)
    for index, (slot, behind) in enumerate(zip(slots, [*slots[1:], 0], strict=True)):
        with proof.m.If(enters & (level - leaves == index)):
            proof.m.d.sync += slot.eq(value)
        with proof.m.Elif(leaves):
            proof.m.d.sync += slot.eq(behind)
    proof.guarantee("the ledger has room", (leaves <= level) & (level + enters - leaves <= depth))
    return Line(proof, *((level > index, slot) for index, slot in enumerate(slots)))
