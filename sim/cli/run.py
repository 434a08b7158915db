"""`mtia run`."""

import json as json_module
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from sim.cli import options as o


def run(
    collective: o.Collective = None,
    ranks: o.Ranks = None,
    size: o.Size = None,
    input: Annotated[Path | None, o.option("IN.npy", "Shape (ranks, count): a row a rank.")] = None,
    output: Annotated[Path | None, o.option("OUT.npy", "Save each rank's output.")] = None,
    dtype: o.DType = None,
    op: o.Op = None,
    root: o.Root = None,
    splits: o.Splits = None,
    algorithm: o.Algorithm = None,
    system: o.System = None,
    rack_size: o.RackSize = None,
    memory: o.Memory = None,
    chunk: o.Chunk = None,
    in_place: o.InPlace = False,
    triggered: o.Triggered = False,
    program: o.Program = None,
    msccl: o.Msccl = None,
    engine: o.Engine = None,
    loss: o.Loss = 0,
    seed: o.Seed = 1,
    threads: o.Threads = None,
    pcap: Annotated[Path | None, o.option("F", "Save every frame.")] = None,
    waves: Annotated[Path | None, o.option("F.fst", "Save every signal of one rank.")] = None,
    waves_rank: Annotated[int, o.option("RANK", "For --waves. [default: 0]")] = 0,
    waves_cycles: Annotated[str, o.option("FROM:TO", "For --waves, since reset.")] = ":",
    trace: Annotated[Path | None, o.option("F.json", "Save a timeline for Perfetto.")] = None,
    json: o.Json = False,
) -> None:
    """Run a collective, and check its result."""
    from hccl_compiler.errors import HcclError
    from sim.cli.progress import progress_of
    from sim.fabric import Impairments
    from sim.inputs.tensors import inputs_from_rows, save_rows
    from sim.jobs.request import Request, choose_engine, only_collective
    from sim.native.cluster import Waves
    from sim.native.session import RtlOptions
    from sim.results.trace import write_trace
    from sim.run import require_room, run_program
    from sim.tools.files import replacing, require_distinct

    engine = choose_engine(engine, system)
    for name, value in {"loss": loss, "pcap": pcap, "waves": waves, "threads": threads}.items():
        if value and engine != "rtl":
            raise HcclError(f"--{name} needs the rtl engine")
    if trace and engine == "reference":
        raise HcclError("--trace needs an engine that keeps time")
    for name, value in {"input": input, "output": output}.items():
        if value and engine == "model":
            raise HcclError(f"--{name} needs the rtl or reference engine: the model moves no data")
    if not (window := re.fullmatch(r"([0-9]{0,18}):([0-9]{0,18})", waves_cycles)):
        raise HcclError(f"--waves-cycles is FROM:TO, such as 2000:5000, not {waves_cycles!r}")
    cycles = range(int(window[1] or 0), int(window[2] or 1 << 62))
    if not cycles:
        raise HcclError(f"--waves-cycles {waves_cycles} holds no cycle")
    if not waves and (waves_rank or waves_cycles != ":"):
        raise HcclError("--waves-rank and --waves-cycles have no meaning without --waves")
    records = {"trace": trace, "pcap": pcap, "waves": waves}
    sources = {"program": program, "msccl": msccl, "splits": splits, "system": system}
    require_distinct(written={"output": output, **records}, read=sources)
    require_distinct(written=records, read={"input": input})  # a result may replace its input
    impairments = Impairments(loss=loss)
    request = Request(
        collective=collective,
        program=program,
        msccl=msccl,
        input=input,
        ranks=ranks,
        size=size,
        dtype=dtype,
        op=op,
        root=root,
        splits=splits,
        algorithm=algorithm,
        system=system,
        rack_size=rack_size,
        memory=memory,
        chunk=chunk,
        in_place=in_place,
        triggered=triggered,
    )
    if request.on_baseline:
        found = request.estimate(engine, seed)
        if output or trace:
            raise HcclError(f"--{'output' if output else 'trace'} has no meaning with {system}")
        print(json_module.dumps(found.as_json()) if json else found.summary())
        return
    compiled, rows = request.build(seed)
    require_room(compiled, engine)
    inputs = (
        None if rows is None else [inputs_from_rows(only_collective(compiled, "--input"), rows)]
    )
    saved = only_collective(compiled, "--output") if output else None

    with ExitStack() as stack:
        draft = stack.enter_context(replacing(output)) if output else None
        timeline = stack.enter_context(replacing(trace)) if trace else None
        # Frames and waves are kept after a fault too, since that is when they are wanted.
        frames, signals = (
            stack.enter_context(replacing(path, keep_on_fault=True)) if path else None
            for path in (pcap, waves)
        )
        options = RtlOptions(
            impairments=impairments,
            threads=threads,
            pcap=frames,
            waves=Waves(path=signals, rank=waves_rank, cycles=cycles) if signals else None,
            progress=stack.enter_context(progress_of(compiled)),
        )
        result = run_program(
            compiled, inputs, engine=engine, seed=seed, trace=bool(trace), options=options
        )
        if timeline and result.timeline:
            write_trace(timeline, compiled, *result.timeline)
        if draft and saved and result.outputs and not result.wrong:
            save_rows(draft, result.outputs[0], saved.dtype)
    print(json_module.dumps(result.as_json()) if json else result.summary())
    if result.wrong:
        raise typer.Exit(1)
