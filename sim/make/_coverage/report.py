"""Judges one block's coverage, and lists its holes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from sim.make._coverage.points import Measure, Point
from sim.make._coverage.waivers import Waiver, code_of

TARGETS = {Measure.LINE: 95, Measure.BRANCH: 90, Measure.COVER: 100}
"""In percent, before waivers."""


@dataclass(frozen=True)
class Report:
    block: str
    counts: Mapping[Point, int]
    waivers: Sequence[Waiver]

    def reached(self, measure: Measure) -> tuple[int, int]:
        """How many points were hit, and how many there are."""
        counts = [count for point, count in self.counts.items() if point.measure is measure]
        return sum(map(bool, counts)), len(counts)

    @property
    def missed(self) -> list[Point]:
        """A line is missed only with the branch that it is in, so lines are not listed."""
        return [p for p, count in self.counts.items() if not count and p.measure != Measure.LINE]

    @property
    def holes(self) -> list[Point]:
        return [p for p in self.missed if not any(waiver.covers(p) for waiver in self.waivers)]

    def faults(self) -> Iterator[str]:
        """Each reason why the block fails."""
        for measure, target in TARGETS.items():
            hit, total = self.reached(measure)
            if not total or 100 * hit < target * total:
                yield f"{hit} of {total} {measure.value} are hit, and the target is {target}%"
        yield from _describe(self.holes)
        missed = self.missed
        for waiver in self.waivers:
            if (holes := sum(map(waiver.covers, missed))) != waiver.holes:
                yield f"a waiver of {waiver.holes} holes covers {holes}: {waiver.code}"


def _describe(holes: Sequence[Point]) -> Iterator[str]:
    """Amaranth repeats a branch for each signal that it drives, and for each copy of a unit."""
    groups = defaultdict[tuple[str, str, str], list[Point]](list)
    for hole in holes:
        what = (hole.signal, "cover point") if hole.measure is Measure.COVER else None
        groups[hole.source, *(what or (code_of(hole), hole.arm))].append(hole)
    for (source, code, arm), points in sorted(groups.items(), key=lambda g: _in_order(g[0][0])):
        units = ", ".join(sorted({point.module for point in points}))
        yield f"{source or 'no source'}: missed ({arm}, {len(points)} of them): {code}  [{units}]"


def _in_order(source: str) -> tuple[str, int]:
    path, _, line = source.partition(":")
    return path, int(line or 0)
