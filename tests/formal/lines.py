"""Lets a lemma speak of all that a chain of buffers holds, as one line of items."""

from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace

from amaranth import C, Cat, Mux, Value


class Line:
    """Items, the oldest first. Each is a `size` and a value, and is absent while its size is 0.

    An item of size 3 stands for three transfers, and so takes three positions in the line.
    """

    def __init__(self, proof, *items):
        self._proof = proof
        self._items = [(proof.named("size", size), value) for size, value in items]

    def __add__(self, later):
        return self._like(self._items + later._items)

    @property
    def total(self):
        return self._starts[-1]

    def map(self, change):
        return self._like((size, change(value)) for size, value in self._items)

    def map_at(self, change):
        """As `map`, with each item's position as a second argument."""
        return self._like((size, change(value, start)) for start, size, value in self._placed())

    def sized(self, size_of):
        return self._like((Mux(size, size_of(value), 0), value) for size, value in self._items)

    def only(self, test):
        """Of a line whose sizes are 0 or 1, as are those of `only_at`, `at` and `equals`."""
        return self.only_at(lambda value, _: test(value))

    def only_at(self, test):
        return self._like(
            (size & test(value, start), value) for start, size, value in self._placed()
        )

    def after(self, count):
        return self.only_at(lambda _, position: position >= count)

    def every(self, test):
        return Cat((size == 0) | test(value) for size, value in self._items).all()

    def has(self, position, test):
        """Whether any item at `position` passes `test`, which also gets the place within it."""
        results = []
        for start, size, value in self._placed():
            place = self._proof.named("place", position - start)
            inside = (place >= 0) & (place < size)
            results.append(~inside | test(value, place[: len(size)]))
        return Cat(results).all()

    def at(self, position):
        """The bits of the item at `position`, or zero."""
        found = C(0)
        for start, size, value in self._placed():
            found |= Mux(size & (start == position), value, 0)
        return self._proof.named("found", found)

    def equals(self, other):
        pairs = self.map_at(lambda value, position: Value.cast(value) == other.at(position))
        return (self.total == other.total) & pairs.every(lambda same: same)

    def ends_with(self, other):
        return self.after(self.total - other.total).equals(other)

    def in_bursts(self, before):
        """For a line of beats that have a `last`, when `before` of the first burst have gone."""
        ends = self.only(lambda beat: beat.last)
        place, beats, lengths = self._proof.named("place", before, 9), [], []
        for (size, beat), (burst, ends_burst, _) in zip(self._items, ends._placed(), strict=True):
            beats.append((size, SimpleNamespace(burst=burst, place=place, beat=beat)))
            lengths.append((ends_burst, place))
            place = self._proof.named("place", Mux(ends_burst, 0, place + size), 9)
        return Bursts(self._like(beats), self._like(lengths), place)

    @cached_property
    def _starts(self):
        starts, most = [C(0, 1)], 0
        for size, _ in self._items:
            most += (1 << len(size)) - 1
            starts.append(self._proof.named("start", starts[-1] + size, range(most + 1)))
        return starts

    def _placed(self):
        return [(start, *item) for start, item in zip(self._starts, self._items, strict=False)]

    def _like(self, items):
        return Line(self._proof, *items)


@dataclass(frozen=True)
class Bursts:
    beats: Line
    """Each `beat`, with the number of its `burst` and its `place` in that."""
    lengths: Line
    """Of the bursts that end in the line, less one."""
    place: Value
    """Of the next beat to join the line."""

    def has(self, burst, place, test):
        """Whether any beat at that place of that burst passes `test`."""
        return self.beats.every(lambda b: (b.burst != burst) | (b.place != place) | test(b.beat))
