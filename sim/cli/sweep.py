"""`mtia sweep`."""

import json as json_module
import sys
from pathlib import Path
from typing import Annotated

import typer

from sim.cli import options as o
from sim.cli._ending import end

_MAX_JOBS = 1024


def sweep(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="The grid, in TOML.", show_default=False)
    ],
    output: Annotated[
        Path | None,
        o.option(
            "DIR", "For the table and plots. [default: FILE's stem + -results]", "--output", "-o"
        ),
    ] = None,
    jobs: Annotated[
        int | None,
        o.option(
            "N", "Local processes. [default: one a core]", "--jobs", "-j", min=1, max=_MAX_JOBS
        ),
    ] = None,
    scheduler: Annotated[str | None, o.option("ADDRESS", "Use this Dask cluster.")] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Forget the finished points.")] = False,
    json: o.Json = False,
) -> None:
    """Time collectives or workloads on a grid of designs. Run it again to resume."""
    from sim.cli.progress import progress_through
    from sim.sweep import _report, load_sweep, run_sweep
    from sim.sweep._run import UnsavedError

    points = load_sweep(file)
    folder = output or Path(f"{file.stem}-results")
    unsaved = []
    try:
        with progress_through("points") as show:
            outcome = run_sweep(
                points, folder, jobs=jobs, scheduler=scheduler, fresh=fresh, progress=show
            )
    except UnsavedError as error:
        outcome, unsaved = error.outcome, error.failures
    if json:
        print(json_module.dumps(_report.as_json(outcome)))
    else:
        table_saved = all(failure.filename != str(outcome.table) for failure in unsaved)
        print(_report.as_text(points, outcome, table_saved=table_saved))
    for line in _report.failure_lines(points, outcome):
        print(f"mtia: {line}", file=sys.stderr)
    end(unsaved, wrong=bool(outcome.failed))
