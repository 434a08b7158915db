"""`mtia bench`."""

import json as json_module
from contextlib import ExitStack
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
    engine: o.Engine = "rtl",
    loss: o.Loss = 0,
    seed: o.Seed = 1,
    threads: o.Threads = None,
    json: o.Json = False,
) -> None:
    """Time a collective over a range of sizes, as nccl-tests does."""
    from hccl_compiler.errors import HcclError
    from sim import bench as table
    from sim.cli.progress import progress_of
    from sim.cli.request import Request, choose
    from sim.fabric import Impairments
    from sim.result import Result
    from sim.run import ENGINES, require_room, run_program
    from sim.session import RtlOptions
    from sim.sizes import parse_size

    engine = choose("engine", engine, {name: name for name in ENGINES})
    if loss and engine != "rtl":
        raise HcclError("--loss needs the rtl engine")
    options = RtlOptions(impairments=Impairments(loss=loss), threads=threads)
    placements = choose("placement", placement, {"both": (0, 1), "out": (0,), "in": (1,)})
    sizes = table.sweep_sizes(
        parse_size(first), parse_size(last or first), factor=factor, step=parse_size(step)
    )
    request = Request(
        collective=collective or "",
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
    largest, _ = replace(request, size=str(sizes[-1]), in_place=bool(placements[0])).build(seed)
    require_room(largest, engine)

    def measure(size: int, in_place: bool) -> Result | None:
        if in_place not in placements:
            return None
        program, _ = replace(request, size=str(size), in_place=in_place).build(seed)
        with ExitStack() as stack:
            shown = replace(options, progress=stack.enter_context(progress_of(program)))
            return run_program(program, engine=engine, seed=seed, options=shown)

    kind = largest.operations[0].collective.kind
    title = f"{kind} on {largest.ranks} x {largest.system.name}, {engine} engine"
    if not json:
        print(*table.header_lines(title), sep="\n", flush=True)
    rows: list[table.Row] = []
    for size in sizes:
        out_of_place, in_place = measure(size, False), measure(size, True)
        asked = next(r for r in (out_of_place, in_place) if r).program.operations[0].collective
        # The outputs of a whole sweep would not fit in memory.
        lean = (result and replace(result, outputs=None) for result in (out_of_place, in_place))
        rows.append(table.Row(asked, *lean))
        if not json:
            print(table.row_line(rows[-1]), flush=True)

    if json:
        runs = [
            result.as_json() | {"in_place": result is row.in_place}
            for row in rows
            for result in row.results
        ]
        print(json_module.dumps({"runs": runs, "avg_busbw": table.average_busbw(rows)}))
    else:
        print(*table.footer_lines(rows), sep="\n")
    if any(result.wrong for row in rows for result in row.results):
        raise typer.Exit(1)
