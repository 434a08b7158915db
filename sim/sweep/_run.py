"""Runs a sweep into a folder, from which it can resume."""

import csv
import json
import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from hccl_compiler.errors import HcclError
from sim.results.plots import plot_bandwidth
from sim.sweep._point import MEASURED, Point, Row, keys_of
from sim.sweep._workers import in_processes, on_dask
from sim.timing import link_ceiling
from sim.tools.files import replacing

_JOURNAL = "points.jsonl"
_TABLE = "results.csv"
_MOST_PLOTS = 100


@dataclass(frozen=True, kw_only=True)
class Outcome:
    rows: list[Row]
    """One for each point, in order. That of a failed point has an `error`."""
    resumed: int
    """The points that an earlier run had finished."""
    table: Path
    plots: list[Path]

    @property
    def failed(self) -> list[Row]:
        return [row for row in self.rows if row["error"]]


def run_sweep(
    points: list[Point],
    folder: Path,
    *,
    jobs: int | None = None,
    scheduler: str | None = None,
    fresh: bool = False,
    progress: Callable[[int, int], object] | None = None,
) -> Outcome:
    """Measures the points that `folder` has no result for, or with `fresh`, all of them.

    They run in `jobs` processes, or on the Dask cluster at the address `scheduler`. Each is saved
    as it finishes. `progress` takes the number finished, and the number in all.
    """
    if jobs is not None and (scheduler is not None or jobs < 1):
        raise HcclError("jobs is a positive number of local processes, and not for a scheduler")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise HcclError(f"cannot make the folder {folder}: {error.strerror}") from None
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise HcclError(f"another sweep is running in {folder}") from None

    with lock, (folder / _JOURNAL).open("ab") as journal:
        keys = keys_of(points)
        saved = {} if fresh else _finished(folder / _JOURNAL)
        found = {index: saved[key] for index, key in enumerate(keys) if key in saved}
        resumed = len(found)
        left = {index: point for index, point in enumerate(points) if index not in found}
        if scheduler is not None and left:
            finished = on_dask(left, scheduler)
        else:
            finished = in_processes(left, jobs or os.cpu_count() or 1)
        with closing(finished):
            for index, row in finished:
                if fresh and not found:  # not before, in case the workers cannot be reached
                    journal.truncate(0)
                found[index] = row
                # The break comes first, so that a line torn by a crash spoils no other.
                journal.write(f"\n{json.dumps({'key': keys[index], **row})}".encode())
                journal.flush()
                if progress:
                    progress(len(found), len(points))

        rows = _rows(points, found)
        with replacing(folder / _TABLE) as draft, draft.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]) if rows else [], lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
        plots = _plots(points, rows, folder)
    return Outcome(rows=rows, resumed=resumed, table=folder / _TABLE, plots=plots)


def _finished(journal: Path) -> dict[str, Row]:
    """Failed points are left out, so that they are tried again."""
    saved: dict[str, Row] = {}
    for line in journal.read_bytes().splitlines():
        with suppress(ValueError, KeyError, TypeError):
            entry = json.loads(line)
            if "error" not in entry:
                saved[entry["key"]] = {name: entry[name] for name in MEASURED}
    return saved


def _rows(points: list[Point], found: dict[int, Row]) -> list[Row]:
    fields = [name for point in points for name, _ in point.fields]
    lead, tail = dict.fromkeys(["system", *fields]), dict.fromkeys([*MEASURED, "error"])
    return [lead | point.as_row() | tail | found[index] for index, point in enumerate(points)]


def _plots(points: list[Point], rows: list[Row], folder: Path) -> list[Path]:
    """One for each collective and number of ranks, with a line for each variant."""
    groups: defaultdict[tuple[str, int], list[tuple[Point, Row]]] = defaultdict(list)
    for point, row in zip(points, rows, strict=True):
        if row["busbw"] and not row["error"]:
            groups[point.kind.value, point.ranks].append((point, row))
    paths: list[Path] = []
    for (kind, ranks), members in list(groups.items())[:_MOST_PLOTS]:
        settings = [point.as_row() for point, _ in members]
        names = dict.fromkeys(name for each in settings for name in each if name != "size")
        varied = [n for n in names if len({each[n] for each in settings if n in each}) > 1]
        series: defaultdict[str, list[tuple[int, float]]] = defaultdict(list)
        for setting, (_, row) in zip(settings, members, strict=True):
            series[_label(setting, varied)].append((row["bytes"], row["busbw"]))
        collective = members[0][0].collective
        ceilings = {round(link_ceiling(point.system, collective), 6) for point, _ in members}
        paths.append(folder / f"{kind}-{ranks}.png")
        shared = ceilings.pop() if len(ceilings) == 1 else None
        plot_bandwidth(paths[-1], f"{kind} on {ranks} ranks", series, shared)
    return paths


def _label(setting: Row, varied: list[str]) -> str:
    names = [name for name in varied if name != "system" and name in setting]
    return ", ".join([setting["system"], *(f"{n.rpartition('.')[2]} {setting[n]}" for n in names)])
