"""`make bench`: measures docs/performance.md on the RTL, and exits 1 if a target is missed."""

import resource
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated

import ml_dtypes
import numpy as np
import typer

from hccl_compiler.algorithms import algorithms_for
from hccl_compiler.algorithms.hierarchical import HIERARCHICAL, SPREAD
from hccl_compiler.builder import ProgramBuilder
from hccl_compiler.collective import Collective, Kind
from hccl_compiler.compiler import compile_program
from hccl_compiler.system import MTIA300, SLICE, System
from hccl_compiler.system_file import override_system
from rtl.spec.wqe import DType
from sim.cli import main
from sim.cli.progress import progress_of
from sim.errors import SimulationError
from sim.inputs.names import choose
from sim.inputs.sizes import parse_size
from sim.make import _graph_bench
from sim.make._figure import Figure
from sim.native.session import RtlOptions, RtlSession
from sim.reference.oracle import random_inputs
from sim.results.result import Result
from sim.run import run_program

TWO_RACKS = override_system(MTIA300, {"network.rack_size": 4})
TWELVE_UP = override_system(MTIA300, {"network.scale_up_nics": 12, "network.scale_out_nics": 0})


def _run(kind: Kind, system: System, ranks: int, size: str, algorithm: str = "auto") -> Result:
    collective = Collective.of_size(kind, ranks, parse_size(size), dtype=DType.BF16)
    program = compile_program(collective, system, algorithm=algorithm)
    with progress_of(program) as progress:
        result = run_program(program, options=RtlOptions(progress=progress))
    print(result.summary(), flush=True)
    if result.wrong:
        raise SimulationError(f"{kind} by {algorithm} got {result.wrong} elements wrong")
    return result


def bandwidth(kind: Kind, system: System, ranks: int, size: str, least: float) -> Iterator[Figure]:
    busbw = _run(kind, system, ranks, size).busbw or 0
    yield Figure(f"{kind}, {size}, {ranks} x {system.name}", busbw, "GB/s", at_least=least)


def latency() -> Iterator[Figure]:
    for size, most in (("4K", 3.4), ("256K", 6.2), ("1M", 7.5)):
        time_us = _run(Kind.ALL_REDUCE, MTIA300, 16, size).time_us or 0
        yield Figure(f"all_reduce, {size}, 16 x mtia300", time_us, "us", at_most=most)


def two_racks() -> Iterator[Figure]:
    ring, best = (
        _run(Kind.ALL_REDUCE, TWO_RACKS, 8, "16M", algorithm).cycles or 0
        for algorithm in ("ring", "hierarchical")
    )
    yield Figure("all_reduce, 16M, two racks of 4", ring / best, "times a ring", at_least=2)


def hierarchical() -> Iterator[Figure]:
    names = {algorithm.name for algorithm in (HIERARCHICAL, SPREAD)}
    with RtlSession(TWO_RACKS, 8) as session:
        for kind in Kind:
            collective = Collective.of_size(kind, 8, 600 << 10, dtype=DType.INT32)
            for algorithm in sorted(names.intersection(algorithms_for(kind))):
                result = session.run(compile_program(collective, TWO_RACKS, algorithm=algorithm))
                yield Figure(f"{kind} by {algorithm}", result.wrong or 0, "wrong", at_most=0)


def reduction(bytes_each: int = 11 << 19) -> Iterator[Figure]:
    """Every NMC of one chip adds one buffer in SRAM to another; launch and interrupt count."""
    engines = MTIA300.chip.engines
    builder = ProgramBuilder(MTIA300, 1)
    a, b = (builder.buffer(name, engines * bytes_each, memory="sram") for name in "AB")
    for engine in range(engines):
        at = engine * bytes_each
        wqes = builder.subgraph(0, engine=engine)
        wqes.reduce(a.address + at, a.address + at, b.address + at, bytes_each, DType.BF16)
    pair = Collective(kind=Kind.ALL_REDUCE, group=(0, 1), count=a.bytes // 2, dtype=DType.BF16)
    x, y = random_inputs(pair, seed=1)

    with RtlSession(MTIA300, 1) as session:
        session.cluster.store(0, a.address, x.view(np.uint8))
        session.cluster.store(0, b.address, y.view(np.uint8))
        result = session.run(builder.build())
        sums = session.cluster.load(0, a.address, a.bytes)
    expected = (x.astype(np.float32) + y.astype(np.float32)).astype(ml_dtypes.bfloat16)
    if not np.array_equal(sums, expected.view(np.uint8)):
        raise SimulationError("the NMCs' sums are wrong")
    rate = a.bytes / (result.time_us or 0) / 1e3
    yield Figure(f"{engines} NMCs from SRAM", rate, "GB/s", at_least=2800)


BENCHMARKS: dict[str, Callable[[], Iterator[Figure]]] = {
    "slice": partial(bandwidth, Kind.ALL_REDUCE, SLICE, 4, "8M", 94),
    "reduction": reduction,
    "latency": latency,
    "hierarchical": hierarchical,
    "two_racks": two_racks,
    "moe": _graph_bench.moe,
    "overlap": _graph_bench.overlap,
    "kernels": _graph_bench.kernels,
    "dynamic": _graph_bench.dynamic,
    "tokens": _graph_bench.tokens,
    "graphs": _graph_bench.graphs,
    "twelve_nics": partial(bandwidth, Kind.ALL_GATHER, TWELVE_UP, 4, "256M", 1130),
    "medium": partial(bandwidth, Kind.ALL_REDUCE, MTIA300, 16, "16M", 865),
    "all_reduce": partial(bandwidth, Kind.ALL_REDUCE, MTIA300, 16, "128M", 960),
    "all_gather": partial(bandwidth, Kind.ALL_GATHER, MTIA300, 16, "128M", 940),
    "reduce_scatter": partial(bandwidth, Kind.REDUCE_SCATTER, MTIA300, 16, "128M", 940),
    "all_to_all": partial(bandwidth, Kind.ALL_TO_ALL, MTIA300, 16, "128M", 940),
}

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
def measure(names: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    figures: list[Figure] = []
    for benchmark in [choose("benchmark", name, BENCHMARKS) for name in names or BENCHMARKS]:
        began = time.monotonic()
        for figure in benchmark():
            figures.append(figure)
            print(figure, flush=True)
        usage = resource.getrusage(resource.RUSAGE_SELF)
        print(
            f"took {time.monotonic() - began:,.0f} s; so far {usage.ru_utime:,.0f} CPU-seconds "
            f"and at most {usage.ru_maxrss * 1024 / 1e9:.1f} GB\n"
        )
    print(*figures, sep="\n")
    raise typer.Exit(not all(figure.met for figure in figures))


if __name__ == "__main__":
    main(app)
