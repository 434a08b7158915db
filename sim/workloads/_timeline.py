"""Draws replays as a timeline, with a lane for each stream of a few ranks."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sim.results.plots import _axes, _drawable
from sim.workloads._bars import Activity, Bar, critical_lane, lanes_of, spans_by_rank
from sim.workloads._figures import label
from sim.workloads._replay import Replay

_STYLES: dict[Activity, tuple[str, str]] = {
    "compute": ("#9ecae9", "compute"),
    "communication": ("#e8710a", "communication"),
    "waiting": ("#f6d9a8", "waiting for other ranks"),
    "host": ("#c9c9c9", "host"),
}
_WIDTH_INCHES = 12
_LANE_INCHES = 0.24
_MOST_SYSTEMS = 4
_MOST_RANKS = 4
_MOST_STREAMS = 6
_LONGEST_LABEL = 40
_LETTERS_ACROSS = 170
"""About how many letters of a bar's name would fill the time axis."""
_MOST_SHAPES = 20_000
"""More bars than this are stored as pixels, even in SVG or PDF."""

_Row = tuple[str, list[Bar]]


def plot_timeline(path: Path, replays: Sequence[Replay]) -> None:
    workload, drawn = replays[0].workload, replays[:_MOST_SYSTEMS]
    title = f"{workload.name} on {workload.ranks} ranks"
    if len(drawn) < len(replays):
        title += f": the first {len(drawn)} of {len(replays)} systems"
    ranks = _ranks_to_show(replays[0])
    panels = [_rows(each, ranks) for each in drawn]
    longest = max(each.total_us for each in drawn) or 1
    unit, scale = ("ms", 1e3) if longest >= 1e4 else ("µs", 1)
    lanes = sum(len(rows) + 1 for rows in panels)

    with _axes(path, title, height=1.3 + _LANE_INCHES * lanes) as (axes, legend):
        axes.figure.set_figwidth(_WIDTH_INCHES)
        labels: dict[int, str] = {}
        artists: dict[Activity, Any] = {}
        top = 0
        for replay, rows in zip(drawn, panels, strict=True):
            heading = _drawable(_heading(replay, unit, scale), path, _LETTERS_ACROSS)
            axes.text(0.004 * longest, top + 0.1, heading, va="center", fontsize=9, weight="bold")
            for y, (name, bars) in enumerate(rows, top + 1):
                labels[y] = _drawable(name, path, _LONGEST_LABEL)
                artists |= _draw_lane(axes, y, bars, longest)
                _name_bars(axes, y, bars, replay, longest, path)
            top += len(rows) + 1
        legend += [(artists[each], name) for each, (_, name) in _STYLES.items() if each in artists]
        axes.set_yticks(list(labels), list(labels.values()), fontsize=8)
        axes.tick_params(axis="y", length=0)
        axes.set(xlabel=f"time ({unit})", xlim=(0, longest), ylim=(top - 0.4, -0.6), axisbelow=True)
        axes.xaxis.set_major_formatter(lambda time, _: f"{time / scale:,.10g}")
        axes.grid(axis="x", alpha=0.3)


def _heading(replay: Replay, unit: str, scale: float) -> str:
    times = {"": replay.total_us, "exposed ": replay.exposed_us, "waiting ": replay.waiting_us}
    parts = (f"{name}{time / scale:,.1f} {unit}" for name, time in times.items())
    return f"{label(replay)}: {', '.join(parts)}"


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


def _rows(replay: Replay, ranks: Sequence[int]) -> list[_Row]:
    rows: list[_Row] = [("critical path", critical_lane(replay))]
    spans = spans_by_rank(replay)
    for rank in ranks:
        lanes = lanes_of(replay, spans[rank])
        busiest = sorted(lanes, key=lambda name: -sum(map(_length, lanes[name])))[:_MOST_STREAMS]
        rows += [(f"rank {rank}: {name}", bars) for name, bars in lanes.items() if name in busiest]
        if hidden := len(lanes) - len(busiest):
            rows.append((f"rank {rank}: {hidden} more not shown", []))
    return rows


def _draw_lane(axes: Any, y: int, bars: Sequence[Bar], longest: float) -> dict[Activity, Any]:
    artists: dict[Activity, Any] = {}
    for activity, (colour, _) in _STYLES.items():
        if own := [(bar.start_us, _length(bar)) for bar in bars if bar.activity == activity]:
            # Unsnapped, a bar narrower than a pixel tints it, where it would vanish or fill it.
            artists[activity] = axes.broken_barh(
                own,
                (y - 0.4, 0.8),
                facecolor=colour,
                linewidth=0,
                snap=False,
                rasterized=len(own) > _MOST_SHAPES,
            )
    edges = [bar.end_us for bar in bars if _length(bar) > longest / 50]
    axes.vlines(edges, y - 0.4, y + 0.4, color="white", linewidth=0.5)
    return artists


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
