"""`mtia replay`."""

import json as json_module
from typing import Annotated

import typer

from sim.cli import options as o


def replay(
    workload: Annotated[
        str,
        typer.Argument(
            metavar="WORKLOAD",
            help="dlrm, a table of collectives, or PyTorch traces as a file, folder or archive.",
            show_default=False,
        ),
    ],
    system: Annotated[
        list[str] | None,
        o.option(
            "NAME|FILE", "slice, mtia300, h100, or TOML. Repeat to compare. [default: mtia300]"
        ),
    ] = None,
    rack_size: Annotated[
        list[int] | None, o.option("N", "Ranks in a rack: once for all, or for each --system.")
    ] = None,
    ranks: Annotated[int | None, o.option("N", "If the workload does not say.")] = None,
    engine: Annotated[str, o.option("NAME", "model or rtl. [default: model]")] = "model",
    seed: Annotated[int, o.option("S", "Seeds pairwise sizes. [default: 1]", min=0, max=2**63)] = 1,
    seeds: Annotated[
        int, o.option("N", "Show the spread over N seeds, from S up.", "--seeds", min=1, max=1000)
    ] = 1,
    plot: o.Plot = None,
    json: o.Json = False,
) -> None:
    """Time each collective of a workload, on one system or several."""
    from hccl_compiler.errors import HcclError
    from hccl_compiler.system import System
    from sim import workloads
    from sim.cli.progress import progress_through
    from sim.jobs.request import choose_engine
    from sim.results.plots import plot_times, require_plot_path
    from sim.timing import load_any_system
    from sim.workloads import report

    names = system or ["mtia300"]
    racks = rack_size or [None]
    if len(racks) not in (1, len(names)):
        raise HcclError("give --rack-size once, or once for each --system")
    systems = [load_any_system(name, racks[i % len(racks)]) for i, name in enumerate(names)]
    engine = choose_engine(engine, None)
    # Beside a chip on the RTL, the baseline takes the only engine that it has.
    compared = any(isinstance(each, System) for each in systems)
    engines = ["model" if compared and not isinstance(s, System) else engine for s in systems]
    if plot:
        require_plot_path(plot)

    runs: list[list[workloads.Replay]] = []
    for each_seed in range(seed, seed + seeds):
        loaded = workloads.load_workload(workload, ranks=ranks, seed=each_seed)
        runs.append([])
        for target, its_engine in zip(systems, engines, strict=True):
            with progress_through(f"collectives on {target.name}, seed {each_seed}") as show:
                runs[-1].append(workloads.replay(loaded, target, engine=its_engine, progress=show))

    print(json_module.dumps(report.as_json(runs)) if json else report.as_text(runs))
    if plot:
        first = runs[0][0].workload
        series = {
            f"{report.label(each)}: {each.total_us:,.0f} µs": [op.time_us for op in each.ops]
            for each in runs[0]
        }
        steps = [f"{step.name} {step.collective.kind}" for step in first.steps]
        plot_times(plot, f"{first.name} on {first.ranks} ranks", steps, series)
    if any(each.wrong for run in runs for each in run):
        raise typer.Exit(1)
