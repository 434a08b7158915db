"""`mtia board`."""

import json as json_module
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sim.cli import bench as b
from sim.cli import options as o
from sim.cli._ending import end

if TYPE_CHECKING:
    from sim.jobs._boards import BoardChoice

app = typer.Typer(help="Test real boards, and run collectives on them.", no_args_is_help=True)

_Port = Annotated[
    list[str] | None, o.option("DEVICE", "A serial device; once a rank. [default: all found]")
]
_Window = Annotated[
    list[str] | None,
    o.option("REGISTERS,MEMORY", "Map a chip from two files, each FILE[@OFFSET]; once a rank."),
]
_Simulate = Annotated[int | None, o.option("N", "Simulate 1 or 2 boards.", min=1, max=2)]
_System = Annotated[
    str | None, o.option("NAME|FILE", "What the bitstream was built for. [default: ecpix5]")
]
_Ranks = Annotated[int | None, o.option("N", "Boards that take part. [default: all]")]
_Rank = Annotated[
    int | None, o.option("RANK", "Of this host's first board, if other hosts have the rest.", min=0)
]
_Generation = Annotated[
    int | None, o.option("N", "Chooses the PSNs; hosts share a new one. [default: random]")
]


def _choice(
    port: list[str] | None, window: list[str] | None, **others: int | None
) -> "BoardChoice":
    from sim.jobs._boards import BoardChoice

    return BoardChoice(port=port or (), window=window or (), **others)


@app.command("list")
def list_(
    port: _Port = None, window: _Window = None, simulate: _Simulate = None, json: o.Json = False
) -> None:
    """Show the boards that answer, and the chip in each."""
    from hccl_compiler._tabulate import render_table
    from sim.results._warnings import warning_lines

    boards, warnings = _choice(port, window, simulate=simulate).describe()
    if json:
        print(json_module.dumps({"boards": boards, "warnings": warnings}))
    else:
        header = ("board", "system", "hash", "clock", "memory", "Ethernet")
        table = render_table(header, map(_cells, boards)) if boards else "No board answers."
        print(table, *warning_lines(warnings), sep="\n")
    end((), wrong=bool(warnings and (port or window)))


def _cells(board: dict[str, Any]) -> tuple[str, ...]:
    is_mapped = board["memory_bytes"] is None
    return (
        board["board"],
        board["system"] or "no preset",
        f"{board['config_hash']:#010x}",
        f"{board['clock_hz'] / 1e6:g} MHz",
        "unknown" if is_mapped else f"{board['memory_bytes'] >> 20:,} MiB",
        "unknown" if is_mapped else board["ethernet_fault"] or "up",
    )


@app.command("self-test")
def self_test(
    port: _Port = None,
    window: _Window = None,
    simulate: _Simulate = None,
    system: _System = None,
    json: o.Json = False,
) -> None:
    """Test each board's link, DRAM, engine and NIC. It needs no Ethernet cable."""
    from sim import hardware
    from sim.jobs._board_jobs import board_system
    from sim.results._warnings import warning_lines

    built_for, choice = board_system(system), _choice(port, window, simulate=simulate)
    with choice.opened() as boards:
        tests = [hardware.self_test(board, built_for) for board in boards]
    passed = all(test.passed for test in tests)
    if json:
        warnings = choice.warnings + [warning for test in tests for warning in test.warnings]
        found = [test.as_json() for test in tests]
        print(json_module.dumps({"passed": passed, "boards": found, "warnings": warnings}))
    else:
        print(*(test.summary() for test in tests), *warning_lines(choice.warnings), sep="\n")
    end((), wrong=not passed)


@app.command("run")
def run(
    collective: o.Collective = None,
    port: _Port = None,
    window: _Window = None,
    simulate: _Simulate = None,
    system: _System = None,
    ranks: _Ranks = None,
    size: o.Size = None,
    input: Annotated[Path | None, o.option("IN.npy", "Shape (ranks, count): a row a rank.")] = None,
    output: Annotated[Path | None, o.option("OUT.npy", "Save each rank's output.")] = None,
    dtype: o.DType = None,
    op: o.Op = None,
    root: o.Root = None,
    splits: o.Splits = None,
    dynamic: o.Dynamic = False,
    algorithm: o.Algorithm = None,
    memory: o.Memory = None,
    chunk: o.Chunk = None,
    in_place: o.InPlace = False,
    triggered: o.Triggered = False,
    program: o.Program = None,
    functions: o.Functions = None,
    msccl: o.Msccl = None,
    repeat: Annotated[int, o.option("N", "Launches, each on new data. [default: 1]")] = 1,
    skew: o.Skew = 0,
    seed: o.Seed = 1,
    rank: _Rank = None,
    generation: _Generation = None,
    json: o.Json = False,
) -> None:
    """Run a collective or a compiled program on boards, and check its result."""
    from sim.inputs._launches import Launches
    from sim.jobs._board_jobs import run_on_boards
    from sim.jobs.request import Request

    request = Request(
        collective=collective,
        system=system,
        ranks=ranks,
        size=size,
        input=input,
        dtype=dtype,
        op=op,
        root=root,
        splits=splits,
        dynamic=dynamic,
        algorithm=algorithm,
        memory=memory,
        chunk=chunk,
        in_place=in_place,
        triggered=triggered,
        program=program,
        functions=functions,
        msccl=msccl,
    )
    choice = _choice(port, window, simulate=simulate, rank=rank, generation=generation)
    launches = Launches(repeat, skew_us=skew)
    result, unsaved = run_on_boards(request, choice, launches, seed=seed, output=output)
    print(json_module.dumps(result.as_json()) if json else result.summary())
    end(unsaved, wrong=bool(result.wrong))


@app.command("bench")
def bench(
    collective: o.Collective = None,
    port: _Port = None,
    window: _Window = None,
    simulate: _Simulate = None,
    system: _System = None,
    ranks: _Ranks = None,
    first: b._First = "32K",
    last: b._Last = None,
    factor: b._Factor = None,
    step: b._Step = "1M",
    iters: b._Iters = 1,
    warmup_iters: b._WarmupIters = 0,
    dtype: b._DTypes = None,
    op: b._Ops = None,
    root: b._Roots = None,
    placement: b._Placement = "both",
    algorithm: o.Algorithm = None,
    memory: o.Memory = None,
    chunk: o.Chunk = None,
    skew: o.Skew = 0,
    seed: o.Seed = 1,
    rank: _Rank = None,
    generation: _Generation = None,
    plot: o.Plot = None,
    json: o.Json = False,
) -> None:
    """Time a collective on boards over a range of sizes, as nccl-tests does."""
    from sim.jobs._bench import BenchJob
    from sim.jobs._board_jobs import bench_on_boards
    from sim.jobs.request import Request

    request = Request(
        collective=collective,
        system=system,
        ranks=ranks,
        dtype=dtype,
        op=op,
        algorithm=algorithm,
        memory=memory,
        chunk=chunk,
    )
    sizes = {"first": first, "last": last, "factor": factor, "step": step}
    launches = {"iters": iters, "warmup_iters": warmup_iters, "skew": skew}
    options: dict[str, Any] = sizes | launches
    job = BenchJob(request=request, root=root, placement=placement, seed=seed, plot=plot, **options)
    choice = _choice(port, window, simulate=simulate, rank=rank, generation=generation)
    with bench_on_boards(job, choice) as on_boards:
        b.print_table(on_boards, on_boards.rows(), json=json)


@app.command("perftest")
def perftest(
    server: Annotated[
        str | None,
        typer.Argument(
            metavar="SERVER",
            help="Where ib_write_bw waits; the board writes to it. With none, the board waits.",
            show_default=False,
        ),
    ] = None,
    port: _Port = None,
    window: _Window = None,
    system: _System = None,
    size: Annotated[
        str | None, o.option("BYTES", "Of each WRITE. [default: 64K]", "-s", "--size")
    ] = None,
    iters: Annotated[int | None, o.option("N", "WRITEs. [default: 5000]", "-n", "--iters")] = None,
    ip: Annotated[
        str | None, o.option("ADDRESS", "The board's. [default: the system's for rank 0]")
    ] = None,
    peer_mac: Annotated[
        str | None, o.option("ADDRESS", "The peer's. [default: from its ARP request]")
    ] = None,
    bind: Annotated[
        str | None, o.option("ADDRESS", "Where to wait for TCP. [default: 127.0.0.1]")
    ] = None,
    tcp_port: Annotated[
        int, o.option("N", "[default: 18515]", "-p", "--tcp-port", min=0, max=65535)
    ] = 18515,
    json: o.Json = False,
) -> None:
    """Be one end of perftest's ib_write_bw, against a Linux machine."""
    from sim.jobs._board_jobs import PerftestJob

    result = PerftestJob(
        choice=_choice(port, window),
        server=server,
        tcp_port=tcp_port,
        bind=bind,
        size=size,
        iters=iters,
        system=system,
        ip=ip,
        peer_mac=peer_mac,
    ).run(lambda news: print(f"mtia: {news}", file=sys.stderr, flush=True))
    print(json_module.dumps(result.as_json()) if json else result.summary())
