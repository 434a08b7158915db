"""What the shared buffers and the checks of a memory port hold, with the lemmas that go with it."""

from functools import cache

from amaranth import C, Mux, Signal, Value
from amaranth.lib import data

from rtl.common.buses import AXI_PAGE_BYTES
from rtl.common.streams import Fifo, SkidBuffer
from tests.formal.lines import Line


def offer(proof, channel):
    return Line(proof, (channel.valid, channel.payload))


@cache  # so that its lemmas are stated once
def contents(proof, path):
    """Of a `Stage`, a `SkidBuffer`, an `Arbiter` or a `Fifo`."""
    part = proof.part(path)
    line = offer(proof, part.o)
    if isinstance(part, SkidBuffer):
        proof.lemma(f"{path} fills from the front", part.o.valid, when=~part.i.ready)
        return line + Line(proof, (~part.i.ready, _as(part.o.p, proof.signal(f"{path}.spare"))))
    if isinstance(part, Fifo) and part._depth > 1:
        return line + _stored(proof, path).map(lambda word: _as(part.o.p, word))
    return line


def ring(proof, ram, *, head, tail, count):
    """The `count` words of a RAM from `head` on, and whether `tail` follows them."""
    depth = ram._data.depth

    def wrapped(index):
        return proof.named("index", Mux(index >= depth, index - depth, index), range(depth))

    words = [Signal(ram._data.shape, name="word") for _ in range(depth)]
    for index, word in enumerate(words):
        address = wrapped(head + index)
        ram.read_port(domain="comb", addr=address, data=word, en=C(1), transparent_for=())
    in_step = (head < depth) & (count <= depth) & (tail == wrapped(head + count))
    return Line(proof, *((count > index, word) for index, word in enumerate(words))), in_step


def is_legal(burst, width):
    start = burst.addr[: (AXI_PAGE_BYTES - 1).bit_length()]
    return (start % width == 0) & (start + (burst.len + 1) * width <= AXI_PAGE_BYTES)


class Reads:
    """What the checks of the unit's `index`th read port know, if no burst passes `longest` beats.

    `lengths` has each unfinished burst's, and `place` beats of the first have come.
    """

    def __init__(self, proof, index=0, *, longest):
        self.count, self.owed = proof.signal("reads", index), proof.signal("beats_owed", index)
        self.lengths, self.place = _lengths(proof, index, self.count, longest)
        beats = self.lengths.sized(lambda length: length + 1).total
        proof.lemma(f"port {index} is owed its bursts' beats", self.owed + self.place == beats)
        proof.lemma(f"port {index} is within a burst", self.place <= self.lengths.at(0))


class Writes:
    """The same, for a write port.

    The lengths in `announced` await their data, and those in `sent` await their addresses.
    `addressed` bursts have had their address taken, and no response.
    """

    def __init__(self, proof, index=0, *, longest):
        self._proof, self._longest = proof, longest
        self.addressed, self.filled = (
            proof.signal("addressed", index),
            proof.signal("filled", index),
        )
        lead = proof.signal("addresses_ahead", index).as_signed()
        lengths, self.place = _lengths(proof, index, proof.named("skew", abs(lead)), longest)
        self.announced = lengths.only(lambda _: lead > 0)
        self.sent = lengths.only(lambda _: lead < 0)
        proof.lemma(f"port {index}'s counts agree", lead == self.addressed - self.filled)
        proof.lemma(f"port {index} is within a burst", self.place <= lengths.at(0), when=lead > 0)

    def limit(self, port):
        """Keeps a master to short bursts."""
        ends_in_time = ~port.w.valid | port.w.p.last | (self.place < self._longest - 1)
        self._proof.limit((port.aw.p.len < self._longest) & ends_in_time)

    def agrees(self, addresses, beats):
        """Whether a master's next `addresses` and `beats` make up the same bursts."""
        by_address = self.announced + addresses.map(lambda burst: burst.len)
        return by_address.equals(self.sent + beats.lengths)


def _lengths(proof, index, count, longest):
    ram = proof.rams("")[index]
    head, tail = proof.signal("head", index), proof.signal("tail", index)
    lengths, in_step = ring(proof, ram, head=head, tail=tail, count=count)
    place = proof.signal("beats_before", index)
    short = lengths.every(lambda length: length < longest) & (place < longest)
    proof.lemma(f"port {index} remembers every length", in_step)
    proof.lemma(f"port {index} has short bursts", short)
    bits = (longest - 1).bit_length()  # narrow sums are far easier for the solver
    return lengths.map(lambda length: length[:bits]), place[:bits]


def _stored(proof, path):
    fifo = proof.part(path)
    (ram,) = proof.rams(path)
    stored, has_word = proof.signal(f"{path}.stored"), proof.signal(f"{path}.has_word")
    head, tail, room = ram._read_ports[0]._addr, ram._write_ports[0]._addr, fifo._depth - 1
    words, in_step = ring(proof, ram, head=head, tail=tail, count=stored)
    flags = (has_word == (stored != 0)) & (fifo.i.ready == (stored != room))
    proof.lemma(f"{path} keeps count", in_step & flags & (stored <= room))
    proof.lemma(f"{path} fills from the front", fifo.o.valid, when=stored > 1)
    return words


def _as(payload, bits):
    return payload.shape()(bits) if isinstance(payload, data.View) else Value.cast(bits)
