"""`mtia compile` and `mtia show`."""

from pathlib import Path
from typing import Annotated

import typer

from sim.cli import options as o
from sim.cli._streams import reader_left


def compile_(
    collective: o.Collective = None,
    output: Annotated[
        Path | None, o.option("F.hccl", "Where to save it.", "--output", "-o")
    ] = None,
    ranks: o.Ranks = None,
    size: o.Size = None,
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
    msccl: o.Msccl = None,
    seed: o.Seed = 1,
    verify: Annotated[bool, typer.Option("--verify", help="Prove the program right.")] = False,
    explain: Annotated[bool, typer.Option("--explain", help="Say why auto picks what.")] = False,
    dynamic: o.Dynamic = False,
) -> None:
    """Compile a collective into a program file."""
    from hccl_compiler._printable import printable
    from sim.jobs._run import compile_request
    from sim.jobs.request import Request

    request = Request(
        collective=collective,
        msccl=msccl,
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
    )
    for part in compile_request(request, output, seed=seed, verify=verify, explain=explain):
        print(printable(part, keep_newlines=True))


def show(
    path: Annotated[Path, typer.Argument(metavar="F.hccl", show_default=False)],
    rank: Annotated[list[int] | None, o.option("RANK", "List this rank. [default: 0]")] = None,
    everything: Annotated[bool, typer.Option("--all", help="List every WQE of it.")] = False,
) -> None:
    """List a program: its buffers, the bytes on each network tier, and its WQEs."""
    from hccl_compiler.program_file import load_program
    from hccl_compiler.show import _listing_lines

    # Not verified, as a program that fails the verifier is one that people need to read.
    program = load_program(path, verify=False)
    limit = {"limit": None} if everything else {}
    for line in _listing_lines(program, ranks=rank or (0,), **limit):
        print(line)
        if reader_left():
            break
