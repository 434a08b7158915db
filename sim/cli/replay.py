"""`mtia replay`."""

import json as json_module
from pathlib import Path
from typing import Annotated

import typer

from sim.cli import options as o
from sim.cli._ending import end
from sim.cli._signals import reporting_if_stopped

_MAX_SEEDS = 1000


def replay(
    workload: Annotated[
        list[str],
        typer.Argument(
            metavar="WORKLOAD",
            help="A table; traces, as files, a folder or an archive; or an example: dlrm, "
            "dlrm-iteration, llm, moe, or for the RTL dlrm-small, llm-small, moe-small.",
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
    engine: Annotated[
        str, o.option("NAME", "model, rtl, reference, or a trace's recorded. [default: model]")
    ] = "model",
    seed: Annotated[
        int, o.option("S", "Seeds pairwise sizes and jitter. [default: 1]", min=0, max=2**63)
    ] = 1,
    seeds: Annotated[
        int,
        o.option("N", "Show the spread over N seeds, from S up.", "--seeds", min=1, max=_MAX_SEEDS),
    ] = 1,
    plot: Annotated[
        Path | None, o.option("F.png", "Draw a timeline by stream, as PNG, SVG or PDF.")
    ] = None,
    json: o.Json = False,
    trace: Annotated[Path | None, o.option("F.json", "Save the timeline for Perfetto.")] = None,
    save: Annotated[Path | None, o.option("F.csv", "Save the workload as a table.")] = None,
    mesh: Annotated[
        str | None, o.option("AXES", "Such as tp=8,dp=8. The first axis varies fastest.")
    ] = None,
    step: Annotated[
        int | None, o.option("N", "Of a trace, replay only ProfilerStep#N. [default: all]")
    ] = None,
    algorithm: Annotated[
        str | None, o.option("NAME|F.py:NAME", "In place of auto, in each row that it can perform.")
    ] = None,
    slow: Annotated[
        list[str] | None,
        o.option("RANK:FACTOR", "That rank's compute takes FACTOR times as long. May be repeated."),
    ] = None,
    jitter: Annotated[
        float, o.option("SHARE", "Every task varies by a seeded share up to this, such as 0.05.")
    ] = 0,
    compute_scale: Annotated[
        float, o.option("FACTOR", "Multiplies the time of all compute: 0.5 is twice as fast.")
    ] = 1,
    method: Annotated[
        str, o.option("NAME", "Time a graph as one program (whole), or as flows. [default: auto]")
    ] = "auto",
) -> None:
    """Time a whole iteration, and find how much of its communication is exposed."""
    from hccl_compiler._names import choose_name
    from hccl_compiler.errors import HcclError
    from sim.cli.progress import progress_through
    from sim.inputs._algorithms import algorithm_file, load_algorithm
    from sim.run import ENGINES
    from sim.timing import load_any_system
    from sim.workloads import load_workload, report
    from sim.workloads._comparison import Comparison
    from sim.workloads._options import parse_slow
    from sim.workloads._outputs import Outputs

    sources = [workload] if isinstance(workload, str) else workload  # as Python may call this
    names = system or ["mtia300"]
    racks = rack_size or [None]
    if len(racks) not in (1, len(names)):
        raise HcclError("give --rack-size once, or once for each --system")
    outputs = Outputs(plot=plot, trace=trace, save=save)
    outputs.check(workload=sources, system=names, algorithm=[algorithm_file(algorithm)])
    comparison = Comparison(
        [load_any_system(name, racks[i % len(racks)]) for i, name in enumerate(names)],
        choose_name("engine", engine, (*ENGINES, "recorded")),
        slow=parse_slow(slow or ()),
        jitter=jitter,
        compute_scale=compute_scale,
        algorithm=None if algorithm is None else load_algorithm(algorithm),
        method=method,
    )

    def show() -> None:
        if runs := comparison.runs:
            print(json_module.dumps(report.as_json(runs)) if json else report.as_text(runs))

    with reporting_if_stopped(show):
        comparison.run(
            lambda each: load_workload(sources, ranks=ranks, seed=each, mesh=mesh, step=step),
            range(seed, seed + seeds),
            progress_through,
        )
    show()
    end(outputs.write(comparison), wrong=any(each.wrong for run in comparison.runs for each in run))
