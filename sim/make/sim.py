"""`make sim`: compiles a collective or loads a program, runs it under cocotb, and sums it up."""

import json
import tempfile
import time
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from hccl_compiler._files import WriteError, require_writable
from hccl_compiler._printable import printable
from hccl_compiler.collective import Kind
from hccl_compiler.errors import HcclError
from hccl_compiler.program import Program
from hccl_compiler.program_file import save_program
from hccl_compiler.system import SLICE
from sim.cli import main
from sim.cli import options as o
from sim.inputs._data import RunData
from sim.inputs._launches import Launches
from sim.inputs.sizes import size_of
from sim.jobs.request import Request
from sim.run import require_room
from sim.testbench.cluster import build_cluster
from sim.testbench.launcher import BenchFailure, run_testbench
from sim.tools import _fst
from sim.tools.files import replacing

LINE_RATE_GB_PER_S = 94
_MOST_RANKS = 16

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
def simulate(
    collective: o.Collective = None,
    program: o.Program = None,
    algorithm: o.Algorithm = None,
    system: o.System = None,
    ranks: o.Ranks = None,
    size: o.Size = None,
    dtype: o.DType = None,
    op: o.Op = None,
    seed: o.Seed = 1,
    waves: Annotated[Path | None, o.option("F.fst", "Save every signal.")] = None,
    repeat: Annotated[int, o.option("N", "Launches, back to back. [default: 1]")] = 1,
    skew: o.Skew = 0,
    splits: o.Splits = None,
    dynamic: o.Dynamic = False,
    functions: o.Functions = None,
) -> None:
    began, launches = time.monotonic(), Launches(repeat, skew_us=skew)
    usual = Kind.ALL_TO_ALL_V if splits or dynamic else Kind.ALL_REDUCE
    request = Request(
        collective=collective or (None if program else usual),
        program=program,
        algorithm=algorithm,
        system=system,
        ranks=ranks,
        size=size,
        dtype=dtype,
        op=op,
        splits=splits,
        dynamic=dynamic,
        functions=functions,
    )
    compiled, _ = request.build(seed, runs_tasks=True)
    if compiled.ranks > _MOST_RANKS:
        raise HcclError(f"cocotb suits up to {_MOST_RANKS} ranks; use `mtia run` for more")
    launches.require_fit(compiled)
    require_room(compiled, "rtl", launches=launches.count)
    counts = request.counts_for(compiled)
    RunData(compiled, None, seed, counts)  # refuses bad counts, before the build
    asserted = not (program or algorithm) and launches.is_single and _must_fill_links(compiled)
    if waves:
        waves.parent.mkdir(parents=True, exist_ok=True)
        require_writable(waves)
    simulator = build_cluster(compiled.system, compiled.ranks, waves=waves is not None)

    with (
        tempfile.TemporaryDirectory(prefix="mtia-") as folder,
        replacing(waves) if waves else nullcontext() as draft,
    ):
        saved, report = Path(folder, "program.hccl"), Path(folder, "report.json")
        save_program(compiled, saved)
        parameters = {
            "program": str(saved),
            "report": str(report),
            "functions": functions and str(functions.absolute()),
            "splits": counts,
            "launches": asdict(launches),
            "seed": seed,
            "least_gb_per_s": LINE_RATE_GB_PER_S if asserted else None,
        }
        verdict, module = "PASS", "sim.testbench.collective_test"
        try:
            run_testbench(simulator, module, seed=seed, parameters=parameters, waves=draft)
        except BenchFailure:
            verdict = "FAIL"
        if report.exists():
            found = json.loads(report.read_text())
            print(f"\n{found['summary']}\n{'wall time':<15}{time.monotonic() - began:.1f} s")
            print(_links(compiled, found["rates"], asserted))
        for warning in request.warnings:
            print(f"{'warning':<15}{printable(warning)}")
        if waves and draft and not _fst.is_whole(draft):
            print(verdict)
            raise WriteError(waves, _fst.CUT_SHORT)
    print(f"{'waves':<15}{waves}\n{verdict}" if waves else verdict)
    raise typer.Exit(verdict != "PASS")


def _must_fill_links(program: Program) -> bool:
    """Less than 1 MiB ends before the links have settled, and other collectives leave some idle."""
    collective = program.operations[0].collective
    return (
        program.system == SLICE
        and program.ranks > 1
        and collective.kind is Kind.ALL_REDUCE
        and size_of(collective) >= 1 << 20
    )


def _links(program: Program, rates: list[float | None], asserted: bool) -> str:
    measured = [rate for rate in rates if rate is not None]
    if not measured:
        return f"{'links':<15}too few packets to measure"
    ceiling = program.system.link_payload_gb_per_s
    check = f"at least {LINE_RATE_GB_PER_S} required" if asserted else "not checked for this run"
    return (
        f"{'links':<15}{min(measured):.2f} to {max(measured):.2f} GB/s of payload over the middle "
        f"half of their bytes\n{'':<15}(ceiling {ceiling:.2f}; {check})"
    )


if __name__ == "__main__":
    main(app)
