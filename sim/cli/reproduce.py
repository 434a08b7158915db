"""`mtia reproduce`."""

import json as json_module
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from sim.cli import options as o


def reproduce(
    experiments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[EXPERIMENT]...",
            help="rack, all_gather, reduction, overlap, latency, launch, iteration. [default: all]",
            show_default=False,
        ),
    ] = None,
    engine: Annotated[
        str, o.option("NAME", "model, or rtl for reduction, latency and launch. [default: model]")
    ] = "model",
    seeds: Annotated[
        int, o.option("N", "For the iteration's sizes. [default: 3]", "--seeds", min=1, max=1000)
    ] = 3,
    plots: Annotated[
        Path, o.option("DIR", "Where plots go. [default: build/reproduce]", "--plots")
    ] = Path("build/reproduce"),
    json: o.Json = False,
) -> None:
    """Measure Meta's published results, and show them beside ours."""
    from hccl_compiler.errors import HcclError
    from sim.cli.progress import progress_through
    from sim.inputs.names import choose
    from sim.reproduce import EXPERIMENTS, Row, Settings, as_text
    from sim.timing import TIMED_ENGINES

    names = experiments or EXPERIMENTS
    chosen = dict.fromkeys(choose("experiment", name, EXPERIMENTS) for name in names)
    engine = choose("engine", engine, {name: name for name in TIMED_ENGINES})
    if plots.exists() and not plots.is_dir():
        raise HcclError(f"--plots takes a folder, and {plots} is not one")
    plots.mkdir(parents=True, exist_ok=True)
    settings, rows = Settings(quick_engine=engine, seeds=seeds, plots=plots), list[Row]()
    with progress_through("experiments") as show:
        for done, experiment in enumerate(chosen, 1):
            rows += experiment(settings)
            show(done, len(chosen))
    if json:
        print(json_module.dumps({"rows": [asdict(row) for row in rows], "plots": str(plots)}))
    else:
        print(as_text(rows))
        if any(plots.glob("*.png")):
            print(f"\nPlots are in {plots}")
