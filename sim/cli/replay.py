"""`mtia replay`."""

import json as json_module
from typing import Annotated

import typer

from sim.cli import options as o
from sim.cli._ending import end
from sim.cli._signals import reporting_if_stopped

_MAX_SEEDS = 1000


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
        int,
        o.option("N", "Show the spread over N seeds, from S up.", "--seeds", min=1, max=_MAX_SEEDS),
    ] = 1,
    plot: o.Plot = None,
    json: o.Json = False,
) -> None:
    """Time each collective of a workload, on one system or several."""
    from hccl_compiler.errors import HcclError
    from sim.cli.progress import progress_through
    from sim.jobs.request import choose_engine
    from sim.results.plots import require_plot_path
    from sim.timing import load_any_system
    from sim.tools._deferred import deferring
    from sim.tools.files import require_distinct
    from sim.workloads import load_workload, report
    from sim.workloads._comparison import Comparison

    names = system or ["mtia300"]
    racks = rack_size or [None]
    if len(racks) not in (1, len(names)):
        raise HcclError("give --rack-size once, or once for each --system")
    systems = [load_any_system(name, racks[i % len(racks)]) for i, name in enumerate(names)]
    comparison = Comparison(systems, choose_engine(engine, None))
    if plot:
        require_plot_path(plot)
        for option, source in [("workload", workload), *(("system", name) for name in names)]:
            require_distinct(written={"plot": plot}, read={option: source})

    def show() -> None:
        if runs := comparison.runs:
            print(json_module.dumps(report.as_json(runs)) if json else report.as_text(runs))

    with reporting_if_stopped(show):
        comparison.run(
            lambda each_seed: load_workload(workload, ranks=ranks, seed=each_seed),
            range(seed, seed + seeds),
            progress_through,
        )
    show()
    unsaved = []
    if plot:
        with deferring(unsaved):
            comparison.plot(plot)
    end(unsaved, wrong=any(each.wrong for run in comparison.runs for each in run))
