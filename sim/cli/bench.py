"""`mtia bench`."""

import json as json_module
import sys
from dataclasses import replace
from typing import Annotated

import typer

from sim.cli import options as o


def bench(
    collective: o.Collective = None,
    first: Annotated[
        str, o.option("BYTES", "First size. [default: 32K]", "-b", "--minbytes")
    ] = "32K",
    last: Annotated[
        str | None, o.option("BYTES", "Last size. [default: -b]", "-e", "--maxbytes")
    ] = None,
    factor: Annotated[
        int | None, o.option("N", "Multiply sizes by N.", "-f", "--stepfactor")
    ] = None,
    step: Annotated[
        str, o.option("BYTES", "Or add this. [default: 1M]", "-i", "--stepbytes")
    ] = "1M",
    dtype: Annotated[
        str | None, o.option("TYPE", "[default: float]", "-d", "--datatype", "--dtype")
    ] = None,
    op: Annotated[
        str | None, o.option("OP", "sum, min or max. [default: sum]", "-o", "--op")
    ] = None,
    root: Annotated[int | None, o.option("RANK", "For rooted collectives.", "-r", "--root")] = None,
    ranks: o.Ranks = None,
    algorithm: o.Algorithm = None,
    system: o.System = None,
    rack_size: o.RackSize = None,
    memory: o.Memory = None,
    chunk: o.Chunk = None,
    placement: Annotated[str, o.option("both|out|in", "Out of place, or in place.")] = "both",
    engine: o.Engine = None,
    loss: o.Loss = 0,
    seed: o.Seed = 1,
    threads: o.Threads = None,
    plot: o.Plot = None,
    json: o.Json = False,
) -> None:
    """Time a collective over a range of sizes, as nccl-tests does."""
    from hccl_compiler.errors import HcclError
    from sim.baseline.collectives import Estimate
    from sim.cli.progress import progress_of
    from sim.fabric import Impairments
    from sim.inputs.names import choose
    from sim.inputs.sizes import parse_size
    from sim.jobs.request import Request, choose_engine
    from sim.native.session import RtlOptions
    from sim.results import table
    from sim.results.plots import plot_bandwidth, require_plot_path
    from sim.results.result import Result
    from sim.run import require_room, run_program
    from sim.timing import link_ceiling, load_any_system

    if collective is None:
        raise HcclError("name a collective, as in: mtia bench all_reduce")
    engine = choose_engine(engine, system)
    if plot:
        require_plot_path(plot)
        if engine == "reference":
            raise HcclError("--plot needs an engine that keeps time")
    if loss and engine != "rtl":
        raise HcclError("--loss needs the rtl engine")
    options = RtlOptions(impairments=Impairments(loss=loss), threads=threads)
    placements = choose("placement", placement, {"both": (0, 1), "out": (0,), "in": (1,)})
    sizes = table.sweep_sizes(
        parse_size(first), parse_size(last or first), factor=factor, step=parse_size(step)
    )
    request = Request(
        collective=collective,
        ranks=ranks,
        dtype=dtype,
        op=op,
        root=root,
        algorithm=algorithm,
        system=system,
        rack_size=rack_size,
        memory=memory,
        chunk=chunk,
    )
    # Whatever is wrong with the request should show now, and not after an hour of small sizes.
    largest = replace(request, size=str(sizes[-1]), in_place=bool(placements[0]))
    if request.on_baseline:
        asked = largest.estimate(engine, seed).collective
    else:
        program, _ = largest.build(seed)
        require_room(program, engine)
        asked = program.operations[0].collective

    def measure(size: int, in_place: bool) -> Result | Estimate | None:
        if in_place not in placements:
            return None
        sized = replace(request, size=str(size), in_place=in_place)
        if request.on_baseline:
            return sized.estimate(engine, seed)
        program, _ = sized.build(seed)
        with progress_of(program) as progress:
            shown = replace(options, progress=progress)
            result = run_program(program, engine=engine, seed=seed, options=shown)
        return replace(result, outputs=None)  # those of a whole sweep would not fit in memory

    target = load_any_system(system or "slice", rack_size)
    title = f"{asked.kind} on {asked.members} x {target.name}, {engine} engine"
    if not json:
        print(*table.header_lines(title), sep="\n", flush=True)
    rows: list[table.Row] = []
    for size in sizes:
        both = measure(size, False), measure(size, True)
        rows.append(table.Row(table.collective_of(next(filter(None, both))), *both))
        # Beside JSON the row is progress, and keeps the figures if a later size fails.
        print(table.row_line(rows[-1]), file=sys.stderr if json else sys.stdout, flush=True)

    if json:
        runs = [
            result.as_json() | {"in_place": result is row.in_place}
            for row in rows
            for result in row.results
        ]
        print(json_module.dumps({"runs": runs, "avg_busbw": table.average_busbw(rows)}))
    else:
        print(*table.footer_lines(rows), sep="\n")
    if plot:
        series = {
            "out of place": [row.out_of_place for row in rows],
            "in place": [row.in_place for row in rows],
        }
        points = {
            name: [(result.bytes, result.busbw or 0) for result in results if result]
            for name, results in series.items()
        }
        plot_bandwidth(plot, title, points, link_ceiling(target, asked))
    if any(result.wrong for row in rows for result in row.results):
        raise typer.Exit(1)
