"""Runs a sweep into a folder, from which it can resume."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from hccl_compiler._files import WriteError, require_writable
from hccl_compiler.errors import HcclError
from sim.sweep._best import best_rows
from sim.sweep._journal import Journal
from sim.sweep._plots import MAX_PLOTS, Plot, plan_plots
from sim.sweep._point import AnyPoint, Row, keys_of
from sim.sweep._table import rows_of, write_table
from sim.sweep._workers import in_processes, on_dask
from sim.tools._deferred import deferring

_JOURNAL = "points.jsonl"
_TABLE = "results.csv"

_Progress = Callable[[int, int], object]


@dataclass(frozen=True, kw_only=True)
class Outcome:
    rows: list[Row]
    """One for each point, in order. That of a failed point has an `error`."""
    resumed: int
    """The points that an earlier run had finished."""
    table: Path
    plots: list[Path]
    warnings: tuple[str, ...] = ()
    """Those of all the points, each once."""
    best: list[Row] = field(default_factory=list[Row])
    """For each job that was timed, the row of the design that did it soonest."""

    @property
    def failed(self) -> list[Row]:
        return [row for row in self.rows if row["error"]]


class UnsavedError(WriteError):
    """The sweep ran, but some of its files could not be written. All the others were."""

    def __init__(self, outcome: Outcome, failures: list[WriteError]) -> None:
        super().__init__(failures[0].filename, str(failures[0].strerror), failures[0].errno)
        self.outcome, self.failures = outcome, failures


def run_sweep(
    points: Sequence[AnyPoint],
    folder: Path,
    *,
    jobs: int | None = None,
    scheduler: str | None = None,
    fresh: bool = False,
    progress: _Progress | None = None,
) -> Outcome:
    """Measures the points that `folder` has no result for, or with `fresh`, all of them.

    They run in `jobs` processes, or on the Dask cluster at the address `scheduler`. Each is saved
    as it finishes. `progress` takes the number finished, and the number in all. If a file cannot
    be written at the end, the error names it, and has the figures as its `outcome`.
    """
    if jobs is not None and (scheduler is not None or jobs < 1):
        raise HcclError("jobs is a positive number of local processes, and not for a scheduler")
    with _reserved(folder):
        plots = plan_plots(points)
        for name in (_TABLE, *(plot.name for plot in plots[:MAX_PLOTS])):
            require_writable(folder / name)
        journal = Journal(folder / _JOURNAL, fresh=fresh)
        keys = keys_of(points)
        saved = journal.finished({key: p.MEASURED for key, p in zip(keys, points, strict=True)})
        found = {index: saved[key] for index, key in enumerate(keys) if key in saved}
        resumed = len(found)
        left = {index: point for index, point in enumerate(points) if index not in found}
        if scheduler is not None and left:
            finished = on_dask(left, scheduler)
        else:
            finished = in_processes(left, jobs or os.cpu_count() or 1)
        with closing(finished):
            for index, row in finished:
                journal.add(keys[index], row)
                found[index] = row
                if progress:
                    progress(len(found), len(points))
        return _save(points, rows_of(points, found), plots, resumed, folder, journal.failure)


def _reserved(folder: Path) -> AbstractContextManager[object]:
    """Makes `folder`, and keeps other sweeps out of it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise HcclError(f"cannot make the folder {folder}: {error.strerror}") from None
    try:
        return FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise HcclError(f"another sweep is running in {folder}") from None
    except OSError as error:
        raise HcclError(f"cannot write in the folder {folder}: {error.strerror}") from None


def _save(
    points: Sequence[AnyPoint],
    rows: list[Row],
    plots: list[Plot],
    resumed: int,
    folder: Path,
    failure: WriteError | None,
) -> Outcome:
    """Tries every file, whatever became of the ones before it."""
    failures = [failure] if failure else []
    with deferring(failures):
        write_table(folder / _TABLE, rows)
    drawn: list[Path] = []
    for plot in plots[:MAX_PLOTS]:
        with deferring(failures):
            if plot.draw(folder / plot.name, points, rows):
                drawn.append(folder / plot.name)

    warnings = list(dict.fromkeys(warning for row in rows for warning in row["warnings"]))
    if len(plots) > MAX_PLOTS:
        warnings.append(f"Only the first {MAX_PLOTS} of {len(plots):,} plots were drawn.")
    outcome = Outcome(
        rows=rows,
        resumed=resumed,
        table=folder / _TABLE,
        plots=drawn,
        warnings=tuple(warnings),
        best=best_rows(points, rows),
    )
    if failures:
        raise UnsavedError(outcome, failures)
    return outcome
