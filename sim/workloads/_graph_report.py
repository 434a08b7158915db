"""The replays of a graph as text, which stays short however many operations there are."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from statistics import fmean
from typing import TypeVar

from hccl_compiler._printable import printable
from hccl_compiler._tabulate import render_table
from sim.inputs.sizes import size_of
from sim.workloads._figures import (
    Runs,
    figures,
    label,
    shortened,
    spread_of_totals,
    time_titles,
)
from sim.workloads._mesh import format_ranks
from sim.workloads._replay import Replay, TimedStep
from sim.workloads._schedule import Stretch

_T = TypeVar("_T")

_MOST_LISTED = 40
"""Above this, operations that differ only in the numbers of their names share a row."""
_MOST_FAMILIES = 12
_LONGEST_RANKS = 16
_NUMBER = re.compile(r"[0-9]+")


def sections(runs: Runs) -> Iterator[str]:
    """The answer, the collectives, and the critical path on the first system."""
    replays = runs[0]
    yield _summary(runs)
    first = next(each for each in replays if each.is_complete)
    if first.ops:
        yield _each_op(replays) if len(first.ops) <= _MOST_LISTED else _families_of_ops(replays)
    if first.total_us:
        yield _critical_path(first, label(first))


def _summary(runs: Runs) -> str:
    replays = runs[0]

    def row(name: str, time_us: Callable[[Replay], float]) -> list[str]:
        times = [time_us(each) if each.is_complete else None for each in replays]
        cells = figures(times)
        for index, (each, time) in enumerate(zip(replays, times, strict=True)):
            cells.insert(2 * index + 1, "-" if time is None else _share(time, each.total_us))
        return [name, *cells]

    def on_path(kind: str) -> Callable[[Replay], float]:
        return lambda each: sum(part.time_us for part in each.critical_path if part.kind == kind)

    rows = [
        row("total time of the iteration", lambda each: each.total_us),
        row("compute, on the mean rank", lambda each: each.compute_us),
        row("exposed, with no compute running", lambda each: each.exposed_us),
        row("idle, with nothing running", lambda each: each.idle_us),
        row("waiting for other ranks", lambda each: each.waiting_us),
    ]
    kinds = {part.kind for each in replays if each.is_complete for part in each.critical_path}
    for kind in ("compute", "communication", "host"):
        if kind in kinds:
            rows.append(row(f"critical path: {kind}", on_path(kind)))
    header = time_titles(replays)
    spread = [
        [f"{name} total of {len(runs)} seeds", *each] for name, each in spread_of_totals(runs)
    ]
    for index in range(len(replays)):
        header.insert(2 * index + 1, "share")
        for cells in spread:
            cells.insert(2 * index + 2, "")
    return render_table(["", *header], rows + spread, right=range(1, len(header) + 1))


def _each_op(replays: Sequence[Replay]) -> str:
    ops = next(each.ops for each in replays if each.ops)
    header = ["name", "collective", "ranks", "bytes", "start (us)", *time_titles(replays)]
    rows = [
        [
            shortened(op.step.name) + (f" x {op.step.repeat}" if op.step.repeat > 1 else ""),
            _kind(op),
            _ranks(op),
            f"{size_of(op.step.collective):,}",
            f"{op.start_us:,.1f}",
            *figures([each.ops[index].time_us if each.ops else None for each in replays]),
        ]
        for index, op in enumerate(ops)
    ]
    table = render_table(header, rows, right=range(2, len(header)))
    return f"Communication, from the arrival of its last member:\n{table}"


def _families_of_ops(replays: Sequence[Replay]) -> str:
    ops = next(each.ops for each in replays if each.ops)
    families = _families(
        range(len(ops)),
        key=lambda at: (_pattern(ops[at].step.name), _kind(ops[at]), _ranks(ops[at])),
        time_us=lambda at: ops[at].time_us,
    )

    def row(name: str, kind: str, ranks: str, places: list[int]) -> list[str]:
        count = sum(ops[at].step.repeat for at in places)
        size = fmean(size_of(ops[at].step.collective) for at in places)
        times = [
            sum(each.ops[at].time_us for at in places) / count if each.ops else None
            for each in replays
        ]
        return [name, kind, ranks, f"{size:,.0f}", f"{count:,}", *figures(times)]

    rows = [
        row(
            _name(ops[at].step.name for at in each), _kind(ops[each[0]]), _ranks(ops[each[0]]), each
        )
        for each in families[:_MOST_FAMILIES]
    ]
    if others := [at for each in families[_MOST_FAMILIES:] for at in each]:
        rows.append(row("all others", "", "", others))
    header = ["name", "collective", "ranks", "bytes", "count", *time_titles(replays)]
    table = render_table(header, rows, right=range(2, len(header)))
    return (
        f"Communication, as the means of like operations (--json lists all {len(ops):,}):\n{table}"
    )


def _critical_path(replay: Replay, system: str) -> str:
    path = [part for part in replay.critical_path if part.time_us]

    def cells(name: str, kind: str, parts: Sequence[Stretch], middle: str) -> list[str]:
        time_us = sum(part.time_us for part in parts)
        ranks = sorted({part.rank for part in parts})
        if len(listed := format_ranks(ranks)) > _LONGEST_RANKS:
            listed = f"{len(ranks):,} ranks"
        return [name, kind, listed, middle, f"{time_us:,.1f}", _share(time_us, replay.total_us)]

    if len(path) <= _MOST_LISTED:
        order, middle = "in order", "start (us)"
        rows = [cells(shortened(p.name), p.kind, [p], f"{p.start_us:,.1f}") for p in path]
    else:
        order, middle = f"{len(path):,} operations, by their share", "count"
        families = _families(
            path, key=lambda part: (_pattern(part.name), part.kind), time_us=lambda p: p.time_us
        )
        rows = [
            cells(_name(part.name for part in parts), parts[0].kind, parts, f"{len(parts):,}")
            for parts in families[:_MOST_FAMILIES]
        ]
        if others := [part for parts in families[_MOST_FAMILIES:] for part in parts]:
            rows.append(cells("all others", "", others, f"{len(others):,}"))
    header = ["name", "kind", "on rank", middle, "time (us)", "share"]
    table = render_table(header, rows, right=range(2, len(header)))
    return f"The critical path on {printable(system)}, {order}:\n{table}"


def _families(
    items: Iterable[_T], *, key: Callable[[_T], Hashable], time_us: Callable[[_T], float]
) -> list[list[_T]]:
    """The items that share a key, with the family that takes longest first."""
    families: dict[Hashable, list[_T]] = {}
    for item in items:
        families.setdefault(key(item), []).append(item)
    return sorted(families.values(), key=lambda family: -sum(map(time_us, family)))


def _pattern(name: str) -> str:
    return _NUMBER.sub("0", name)


def _name(names: Iterable[str]) -> str:
    """Of names with one pattern: a star stands for each number in which they differ."""
    first, *_ = distinct = list(dict.fromkeys(names))
    columns = zip(*map(_NUMBER.findall, distinct), strict=True)
    numbers = (column[0] if len(set(column)) == 1 else "*" for column in columns)
    return shortened(_NUMBER.sub(lambda _: next(numbers), first))


def _kind(op: TimedStep) -> str:
    return "send" if op.is_send else op.step.collective.kind.value


def _ranks(op: TimedStep) -> str:
    members = op.step.collective.members
    return f"{op.groups} x {members}" if op.groups > 1 else str(members)


def _share(time_us: float, total_us: float) -> str:
    return f"{time_us / total_us:.1%}" if total_us else "-"
