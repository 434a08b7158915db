"""A replay's timeline, in the Chrome trace format that Perfetto opens."""

from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from hccl_compiler._files import write_whole
from sim.inputs.sizes import size_of
from sim.results.trace import _json_parts
from sim.workloads._bars import Bar, Lanes, critical_lane, lanes_of, spans_by_rank
from sim.workloads._figures import short_labels
from sim.workloads._replay import Replay
from sim.workloads._workload import Communication, Node, Send

_Event = dict[str, Any]


def write_perfetto(path: Path, replays: Sequence[Replay]) -> None:
    """Each rank is a process, with a track for each stream. The critical path is one more."""
    write_whole(path, _json_parts(_events(replays)))


def _events(replays: Sequence[Replay]) -> Iterator[_Event]:
    # Perfetto wants a thread's number to be unique among all processes, and unlike theirs.
    pids, tids = count(1), count(1 + sum(each.workload.ranks + 1 for each in replays))
    for replay, system in zip(replays, short_labels(replays), strict=True):
        details = list(map(_details, replay.nodes))
        for (name, lanes), pid in zip(_processes(replay), pids, strict=False):
            title = f"{system}, {name}" if len(replays) > 1 else name
            yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": title}}
            for stream, bars in lanes.items():
                for track, tid in zip(_without_overlap(bars), tids, strict=False):
                    place = {"pid": pid, "tid": tid}
                    yield {"ph": "M", "name": "thread_name", **place, "args": {"name": stream}}
                    for bar in track:
                        yield _slice(bar, replay.nodes[bar.node]) | place | details[bar.node]


def _processes(replay: Replay) -> Iterator[tuple[str, Lanes]]:
    for rank, spans in enumerate(spans_by_rank(replay)):
        yield f"rank {rank}", lanes_of(replay, spans)
    yield "critical path", {"critical path": critical_lane(replay)}


def _without_overlap(bars: Sequence[Bar]) -> list[list[Bar]]:
    """Perfetto drops a slice that overlaps another of its track, as incoming sends may."""
    tracks: list[list[Bar]] = []
    for bar in bars:
        start = _rounded(bar.start_us)
        if free := next((each for each in tracks if _rounded(each[-1].end_us) <= start), None):
            free.append(bar)
        else:
            tracks.append([bar])
    return tracks


def _slice(bar: Bar, node: Node) -> _Event:
    start, end = _rounded(bar.start_us), _rounded(bar.end_us)
    name = f"waiting for {node.name}" if bar.activity == "waiting" else node.name
    return {"ph": "X", "name": name, "cat": bar.activity, "ts": start, "dur": _rounded(end - start)}


def _details(node: Node) -> _Event:
    if not isinstance(node, Communication):
        return {}
    collective = node.step.collective
    kind = "send" if isinstance(node, Send) else collective.kind.value
    return {"args": {"collective": kind, "bytes": size_of(collective), "ranks": collective.members}}


def _rounded(time_us: float) -> float:
    return round(time_us, 3)  # Perfetto keeps nanoseconds
