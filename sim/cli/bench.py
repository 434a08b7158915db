"""`mtia bench`."""

import json as json_module
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import typer

from sim.cli import options as o
from sim.cli._ending import end
from sim.cli._nccl_command import flags_given
from sim.cli._streams import reader_left

if TYPE_CHECKING:
    from sim.jobs._bench import BenchJob
    from sim.results.table import Row

_First = Annotated[str, o.option("BYTES", "First size. [default: 32K]", "-b", "--minbytes")]
_Last = Annotated[str | None, o.option("BYTES", "Last size. [default: -b]", "-e", "--maxbytes")]
_Factor = Annotated[
    int | None, o.option("N", "Multiply sizes by N.", "-f", "--stepfactor", max=1 << 48)
]
_Step = Annotated[str, o.option("BYTES", "Or add this. [default: 1M]", "-i", "--stepbytes")]
_DTypes = Annotated[
    str | None, o.option("TYPE", "Or all. [default: float]", "-d", "--datatype", "--dtype")
]
_Ops = Annotated[str | None, o.option("OP", "sum, min, max or all. [default: sum]", "-o", "--op")]
_Roots = Annotated[
    str | None, o.option("RANK", "For rooted collectives; -1 is each in turn.", "-r", "--root")
]
_Placement = Annotated[str, o.option("both|out|in", "Out of place, or in place.")]
_Iters = Annotated[int, o.option("N", "Timed launches of each size. [default: 1]", "-n", "--iters")]
_WarmupIters = Annotated[
    int, o.option("N", "Launches before those. [default: 0]", "-w", "--warmup_iters")
]


def bench(
    collective: o.Collective = None,
    first: _First = "32K",
    last: _Last = None,
    factor: _Factor = None,
    step: _Step = "1M",
    dtype: _DTypes = None,
    op: _Ops = None,
    root: _Roots = None,
    ranks: o.Ranks = None,
    algorithm: o.Algorithm = None,
    system: o.System = None,
    rack_size: o.RackSize = None,
    memory: o.Memory = None,
    chunk: o.Chunk = None,
    placement: _Placement = "both",
    engine: o.Engine = None,
    loss: o.Loss = 0,
    seed: o.Seed = 1,
    threads: o.Threads = None,
    plot: o.Plot = None,
    json: o.Json = False,
    gpus: Annotated[
        int | None, o.option("N", "nccl-tests' name for --ranks.", "-g", "--ngpus", min=1)
    ] = None,
    nthreads: Annotated[
        int | None, o.option("N", "Multiplies -g, as in nccl-tests.", "-t", "--nthreads", min=1)
    ] = None,
    iters: _Iters = 1,
    warmup_iters: _WarmupIters = 0,
    skew: o.Skew = 0,
    context: typer.Context = None,  # pyright: ignore[reportArgumentType] - Typer does not know an optional one
    dynamic: o.Dynamic = False,
) -> None:
    """Time a collective over a range of sizes, as nccl-tests does."""
    from sim.cli.progress import progress_of
    from sim.jobs._bench import BenchJob
    from sim.jobs.request import Request

    nccl_flags = flags_given(context)
    if memory in ("0", "1"):  # nccl-tests' --memory is the long form of -M
        nccl_flags["-M"], memory = memory, None
    job = BenchJob(
        request=Request(
            collective=collective,
            ranks=ranks,
            dtype=dtype,
            op=op,
            algorithm=algorithm,
            system=system,
            rack_size=rack_size,
            memory=memory,
            chunk=chunk,
            dynamic=dynamic,
        ),
        first=first,
        last=last,
        factor=factor,
        step=step,
        root=None if root is None else str(root),
        iters=iters,
        warmup_iters=warmup_iters,
        skew=skew,
        gpus=gpus,
        nthreads=nthreads,
        nccl_flags=nccl_flags,
        placement=placement,
        engine=engine,
        loss=loss,
        seed=seed,
        threads=threads,
        plot=plot,
    )
    job.check()
    print_table(job, job.rows(progress_of), json=json)


def print_table(job: "BenchJob", measured: Iterable["Row"], *, json: bool) -> None:
    """Prints each row as it comes, saves the plot, and ends the command."""
    from hccl_compiler._files import WriteError
    from sim.results import table
    from sim.tools._deferred import deferring

    # Beside JSON the rows are progress, and they keep the figures if a later size fails.
    stream = sys.stderr if json else sys.stdout
    notes = table._comment_lines("Note", job.notes)
    for line in notes if json else table.header_lines(job.title, notes):
        print(line, file=stream, flush=True)
    rows: list[table.Row] = []
    for row in measured:
        rows.append(row)
        print(table.row_line(row), file=stream, flush=True)
        if reader_left() and not job.plot:
            break
    print(json_module.dumps(table._as_json(rows)) if json else "\n".join(table.footer_lines(rows)))

    unsaved: list[WriteError] = []
    with deferring(unsaved):
        job.save_plot(rows)
    end(unsaved, wrong=any(result.wrong for row in rows for result in row.results))
