"""Draws replays as a timeline, with a lane for each stream of a few ranks."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from sim.results.plots import _axes, _drawable
from sim.workloads._bars import Activity, Bar, critical_lane, lanes_of, spans_by_rank
from sim.workloads._figures import label
from sim.workloads._replay import Replay

_STYLES: dict[Activity, tuple[str, str]] = {
    "communication": ("#ef8228", "communication"),
    "waiting": ("#f6d9a8", "waiting for other ranks"),
    "compute": ("#8fc1e3", "compute"),
    "host": ("#b9b9b9", "host"),
}
"""The colour and the name of each, in the order in which they are stacked."""
_WIDTH_INCHES = 12
_LANE_INCHES = 0.24
_BAR_HEIGHT = 0.8
_MOST_SYSTEMS = 4
_MOST_RANKS = 4
_MOST_STREAMS = 6
_LONGEST_LABEL = 40
_LETTERS_ACROSS = 190
"""About how many letters of a bar's name would fill the time axis."""

# These are shares of the time axis.
_PIXEL = 1 / 1200
_THIN = 1 / 200
_BLOCK = 1 / 80
_CROWDED = "Where operations are too short to draw, a colour's height is its share of the time."


class _Lane(NamedTuple):
    rank: int | None
    name: str
    bars: list[Bar]


def plot_timeline(path: Path, replays: Sequence[Replay], conditions: Sequence[str] = ()) -> None:
    """`conditions` are phrases for the title."""
    workload, drawn = replays[0].workload, replays[:_MOST_SYSTEMS]
    title = ", ".join([f"{workload.name} on {workload.ranks} ranks", *conditions])
    if len(drawn) < len(replays):
        title += f": the first {len(drawn)} of {len(replays)} systems"
    ranks = _ranks_to_show(replays[0])
    panels = [_lanes(each, ranks) for each in drawn]
    longest = max(each.total_us for each in drawn) or 1
    unit, scale = ("ms", 1e3) if longest >= 1e4 else ("µs", 1)
    rows = sum(len(lanes) + 1 for lanes in panels)

    with _axes(path, title, height=1.4 + _LANE_INCHES * rows) as (axes, legend):
        axes.figure.set_figwidth(_WIDTH_INCHES)
        labels: dict[int, str] = {}
        artists: dict[Activity, Any] = {}
        top, is_crowded = 0, False
        for replay, lanes in zip(drawn, panels, strict=True):
            heading = _drawable(_heading(replay, unit, scale), path, _LETTERS_ACROSS)
            axes.text(0.004 * longest, top + 0.1, heading, va="center", fontsize=9, weight="bold")
            axes.vlines(replay.total_us, top + 0.5, top + len(lanes) + 0.5, color="0.2", lw=0.8)
            for y, lane in enumerate(lanes, top + 1):
                labels[y] = _drawable(lane.name, path, _LONGEST_LABEL)
                if lane.rank in ranks[::2]:
                    axes.axhspan(y - 0.5, y + 0.5, color="0.955", linewidth=0, zorder=0)
                blocks = list(_blocks(lane.bars, longest))
                is_crowded |= any(len(block) > 1 for block in blocks)
                artists |= _draw_blocks(axes, y, blocks, longest)
                _name_bars(axes, y, lane.bars, replay, longest, path)
            top += len(lanes) + 1
        legend += [(artists[each], name) for each, (_, name) in _STYLES.items() if each in artists]
        axes.set_yticks(list(labels), list(labels.values()), fontsize=8)
        axes.tick_params(axis="y", length=0)
        axes.set(xlabel=f"time ({unit})", xlim=(0, longest), ylim=(top - 0.4, -0.6), axisbelow=True)
        axes.xaxis.set_major_formatter(lambda time, _: f"{time / scale:,.10g}")
        axes.grid(axis="x", alpha=0.3)
        if is_crowded:
            below = {"xycoords": "axes fraction", "textcoords": "offset points", "ha": "right"}
            axes.annotate(_CROWDED, (1, 0), (0, -28), **below, size=6.5, color="0.4")


def _heading(replay: Replay, unit: str, scale: float) -> str:
    times = (replay.total_us, replay.exposed_us, replay.idle_us, replay.waiting_us)
    total, exposed, idle, waiting = (f"{time / scale:,.1f} {unit}" for time in times)
    return f"{label(replay)}: {total}, exposed {exposed} (idle {idle}), waiting {waiting}"


def _ranks_to_show(replay: Replay) -> list[int]:
    """The rank that has most of the critical path, and ranks whose work differs from its own."""
    on_path = Counter[int]()
    for part in replay.critical_path:
        on_path[part.rank] += round(part.time_us * 1e3)
    spans = spans_by_rank(replay)
    busy = [rank for rank, own in enumerate(spans) if len(own)]
    kinds: dict[tuple[str, ...], int] = {}
    for rank in sorted(busy, key=lambda rank: -on_path[rank]):
        names = tuple(replay.nodes[index].name for index in spans[rank]["node"].tolist())
        kinds.setdefault(names, rank)
    chosen = list(kinds.values())[:_MOST_RANKS]
    # If ranks wait for a slow one, it takes one of them to show that.
    waits = {rank: (spans[rank]["start_us"] - spans[rank]["ready_us"]).sum() for rank in busy}
    waiter = max(busy, key=waits.__getitem__)
    if waits[waiter] > max(waits[rank] for rank in chosen) + replay.total_us / 100:
        chosen.append(waiter)
    return sorted(chosen)


def _lanes(replay: Replay, ranks: Sequence[int]) -> list[_Lane]:
    found = [_Lane(None, "critical path", critical_lane(replay))]
    spans = spans_by_rank(replay)
    for rank in ranks:
        lanes = lanes_of(replay, spans[rank])
        busiest = sorted(lanes, key=lambda name: -sum(map(_length, lanes[name])))[:_MOST_STREAMS]
        found += [_Lane(rank, f"rank {rank}: {n}", lanes[n]) for n in lanes if n in busiest]
        if hidden := len(lanes) - len(busiest):
            found.append(_Lane(rank, f"rank {rank}: {hidden} more not shown", []))
    return found


def _blocks(bars: Sequence[Bar], longest: float) -> Iterator[list[Bar]]:
    """Each bar alone. But a crowded lane has its thin ones in runs, as they would blur."""
    drawn = list(filter(_length, bars))
    is_crowded = bool(drawn) and median(map(_length, drawn)) < 2 * _PIXEL * longest
    run: list[Bar] = []
    for bar in drawn:
        is_wide = not is_crowded or _length(bar) >= _THIN * longest
        if run and (
            is_wide
            or bar.start_us - run[-1].end_us >= _THIN * longest
            or bar.start_us - run[0].start_us >= _BLOCK * longest
        ):
            yield run
            run = []
        if is_wide:
            yield [bar]
        else:
            run.append(bar)
    if run:
        yield run


def _draw_blocks(
    axes: Any, y: int, blocks: Sequence[list[Bar]], longest: float
) -> dict[Activity, Any]:
    from matplotlib.collections import PolyCollection

    boxes: dict[Activity, list[list[tuple[float, float]]]] = {}
    for block in blocks:
        left, right = block[0].start_us, max(bar.end_us for bar in block)
        whole = max(right - left, sum(map(_length, block)))  # incoming sends may overlap
        right, bottom = max(right, left + _PIXEL * longest), y + _BAR_HEIGHT / 2
        for activity in _STYLES:
            if time_us := sum(_length(bar) for bar in block if bar.activity == activity):
                top = bottom - _BAR_HEIGHT * time_us / whole
                box = [(left, bottom), (right, bottom), (right, top), (left, top)]
                boxes.setdefault(activity, []).append(box)
                bottom = top
    edges = [block[0].end_us for block in blocks if _length(block[0]) >= _BLOCK * longest]
    axes.vlines(edges, y - _BAR_HEIGHT / 2, y + _BAR_HEIGHT / 2, color="white", linewidth=0.5)
    return {
        activity: axes.add_collection(
            PolyCollection(own, facecolor=_STYLES[activity][0], linewidth=0, antialiased=False)
        )
        for activity, own in boxes.items()
    }


def _name_bars(
    axes: Any, y: int, bars: Sequence[Bar], replay: Replay, longest: float, path: Path
) -> None:
    for bar in bars:
        room = int(_length(bar) / longest * _LETTERS_ACROSS)
        name = replay.nodes[bar.node].name
        if bar.activity != "waiting" and room > min(len(name), 8):
            middle, text = (bar.start_us + bar.end_us) / 2, _drawable(name, path, room)
            axes.text(middle, y, text, ha="center", va="center", fontsize=6.5, clip_on=True)


def _length(bar: Bar) -> float:
    return bar.end_us - bar.start_us
