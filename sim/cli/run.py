"""`mtia run`."""

import json as json_module
from pathlib import Path
from typing import Annotated

from sim.cli import options as o
from sim.cli._ending import end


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
    repeat: Annotated[int, o.option("N", "Launches, back to back. [default: 1]")] = 1,
    skew: o.Skew = 0,
    dynamic: o.Dynamic = False,
    functions: o.Functions = None,
    plot: Annotated[Path | None, o.option("F.png", "Save a plot of each link's load.")] = None,
    firmware: o.Firmware = None,
) -> None:
    """Run a collective or a compiled program, and check its result."""
    from sim.cli.progress import progress_of
    from sim.jobs._run import RunJob
    from sim.jobs.request import Request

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
        dynamic=dynamic,
        functions=functions,
    )
    result, unsaved = RunJob(
        request=request,
        engine=engine,
        seed=seed,
        repeat=repeat,
        skew=skew,
        loss=loss,
        threads=threads,
        output=output,
        trace=trace,
        plot=plot,
        pcap=pcap,
        waves=waves,
        waves_rank=waves_rank,
        waves_cycles=waves_cycles,
        firmware=firmware,
    ).run(progress_of)
    print(json_module.dumps(result.as_json()) if json else result.summary())
    end(unsaved, wrong=bool(result.wrong))
