"""`mtia reproduce`."""

import json as json_module
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from sim.cli import options as o
from sim.cli._ending import end


def reproduce(
    experiments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[EXPERIMENT]...",
            help="rack, all_gather, reduction, overlap, latency, launch, iteration, jitter. "
            "[default: all]",
            show_default=False,
        ),
    ] = None,
    engine: Annotated[
        str, o.option("NAME", "model, or rtl for reduction, latency and launch. [default: model]")
    ] = "model",
    seeds: Annotated[
        int, o.option("N", "For sizes and jitter. [default: 3]", "--seeds", min=1, max=1000)
    ] = 3,
    plots: Annotated[
        Path, o.option("DIR", "Where plots go. [default: build/reproduce]", "--plots")
    ] = Path("build/reproduce"),
    json: o.Json = False,
) -> None:
    """Measure Meta's published results, and show them beside ours."""
    from hccl_compiler._names import choose_name
    from hccl_compiler._printable import printable
    from sim.cli.progress import progress_through
    from sim.reproduce import EXPERIMENTS, Settings, as_text
    from sim.reproduce._report import warnings_of
    from sim.reproduce._run import run_experiments
    from sim.timing import TIMED_ENGINES

    engine = choose_name("engine", engine, TIMED_ENGINES)
    settings = Settings(quick_engine=engine, seeds=seeds, plots=plots)
    with progress_through("experiments") as show:
        rows, unsaved = run_experiments(experiments or EXPERIMENTS, settings, show)
    if json:
        report = {"rows": list(map(asdict, rows)), "plots": str(plots)}
        print(json_module.dumps(report | {"warnings": warnings_of(rows)}))
    else:
        print(as_text(rows))
        if any(plots.glob("*.png")):
            print(f"\nPlots are in {printable(plots)}")
    end(unsaved)
