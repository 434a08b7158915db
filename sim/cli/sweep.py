"""`mtia sweep`."""

import json as json_module
import sys
from pathlib import Path
from typing import Annotated

import typer

from sim.cli import options as o

_FAILURES_SHOWN = 5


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
        o.option("N", "Local processes. [default: one a core]", "--jobs", "-j", min=1, max=1024),
    ] = None,
    scheduler: Annotated[str | None, o.option("ADDRESS", "Use this Dask cluster.")] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Forget the finished points.")] = False,
    json: o.Json = False,
) -> None:
    """Time a grid of systems, collectives and sizes. Run it again to resume."""
    from sim.cli.progress import progress_through
    from sim.sweep import load_sweep, run_sweep

    points = load_sweep(file)
    folder = output or Path(f"{file.stem}-results")
    with progress_through("points") as show:
        outcome = run_sweep(
            points, folder, jobs=jobs, scheduler=scheduler, fresh=fresh, progress=show
        )
    rows = zip(points, outcome.rows, strict=True)
    failed = [(point, row["error"]) for point, row in rows if row["error"]]
    if json:
        files = {"table": str(outcome.table), "plots": list(map(str, outcome.plots))}
        counts = {"resumed": outcome.resumed, "failed": len(failed)}
        print(json_module.dumps({**counts, **files, "rows": outcome.rows}))
    else:
        measured = len(points) - outcome.resumed - len(failed)
        print(
            f"{len(points):,} points: {measured:,} measured, {outcome.resumed:,} from an earlier "
            f"run, {len(failed):,} failed"
        )
        print(outcome.table, *outcome.plots, sep="\n")
    for point, error in failed[:_FAILURES_SHOWN]:
        fields = "".join(f", {name} = {value}" for name, value in point.fields)
        what = f"{point.kind} of {point.size:,} B on {point.ranks} x {point.system.name}{fields}"
        print(f"mtia: {what} failed: {error}", file=sys.stderr)
    if (more := len(failed) - _FAILURES_SHOWN) > 0:
        print(f"mtia: {more:,} more failed; see {outcome.table}", file=sys.stderr)
    if failed:
        raise typer.Exit(1)
