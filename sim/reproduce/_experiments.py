"""One function for each published result. Published figures are shown, and never used."""

from collections.abc import Callable, Iterable, Iterator
from statistics import fmean

from hccl_compiler.builder import ProgramBuilder
from hccl_compiler.collective import Collective, Kind
from hccl_compiler.compiler import compile_program
from hccl_compiler.system import MTIA300
from rtl.spec.wqe import DType
from sim.baseline.overlap import kernel_slowdown
from sim.baseline.system import H100
from sim.inputs.sizes import format_size, parse_size
from sim.model import grid
from sim.model.overlap import overlap
from sim.reproduce._jitter import jitter
from sim.reproduce._report import Row, Settings
from sim.results import plots
from sim.run import run_program
from sim.timing import link_ceiling, time_collective
from sim.workloads import Replay, load_workload, replay
from sim.workloads.report import DLRM_PUBLISHED_US, label

_RACK = MTIA300.network.rack_size
_MAIN_KINDS = (Kind.ALL_REDUCE, Kind.ALL_GATHER, Kind.REDUCE_SCATTER, Kind.ALL_TO_ALL)
_BESIDE_GEMMS = {Kind.ALL_TO_ALL: "400MB", Kind.ALL_REDUCE: "1600MB", Kind.ALL_GATHER: "1600MB"}
_GEMM_SIZE = 4096
_OVERLAP_TRAIN = 16  # the grid books memory a train's time at once, so short ones are slow


def _collective(kind: Kind, ranks: int, size: int) -> Collective:
    return Collective.of_size(kind, ranks, size, dtype=DType.BF16)


def _curve(
    kind: Kind, ranks: int, largest: int, points: int
) -> tuple[list[tuple[int, float]], tuple[str, ...]]:
    """Bus bandwidth by size, each size four times the one before, and the runs' warnings."""
    curve, warnings = list[tuple[int, float]](), dict[str, None]()
    for size in (largest >> 2 * step for step in reversed(range(points))):
        result = time_collective(_collective(kind, ranks, size), MTIA300)
        curve.append((size, result.busbw or 0))
        warnings |= dict.fromkeys(result.warnings)
    return curve, tuple(warnings)


def _rack(settings: Settings) -> Iterator[Row]:
    curves: dict[str, list[tuple[int, float]]] = {}
    for kind in _MAIN_KINDS:
        curves[kind.value], warnings = _curve(kind, _RACK, 1 << 30, 7)
        size, busbw = curves[kind.value][-1]
        yield Row(
            result=f"{kind}, {format_size(size)}, {_RACK} ranks",
            published="up to 940 GB/s",
            ours=busbw,
            unit="GB/s",
            note="Our links and switches are ideal, and lose only headers and ACKs. The published "
            "figure is from hardware, and its collective and size are not known.",
            warnings=warnings,
        )
    if settings.plots:
        ceiling = link_ceiling(MTIA300, _collective(Kind.ALL_GATHER, _RACK, 0))
        title = "One rack of mtia300, on the model. Published: up to 940 GB/s"
        plots.plot_bandwidth(settings.plots / "rack.png", title, curves, ceiling)


def _all_gather(settings: Settings) -> Iterator[Row]:
    curve, warnings = _curve(Kind.ALL_GATHER, 128, 2 << 30, 4 if settings.plots else 1)
    yield Row(
        result="all_gather, 2 GiB, 128 ranks",
        published="838 GB/s",
        ours=curve[-1][1],
        unit="GB/s",
        note="The fabric has its published shape, and carries no other job. The size behind the "
        "published figure is not known.",
        warnings=warnings,
    )
    if settings.plots:
        title = "128 ranks of mtia300, on the model. Published: 838 GB/s"
        plots.plot_bandwidth(settings.plots / "all_gather.png", title, {"all_gather": curve})


def _reduction(settings: Settings) -> Iterator[Row]:
    engines, each = MTIA300.chip.engines, 11 << 19  # two operands nearly fill the SRAM
    builder = ProgramBuilder(MTIA300, 1)
    a, b = (builder.buffer(name, engines * each, memory="sram").address for name in "AB")
    for engine in range(engines):
        at = engine * each
        builder.subgraph(0, engine=engine).reduce(a + at, a + at, b + at, each, DType.BF16)
    result = run_program(builder.build(), engine=settings.quick_engine)
    yield Row(
        result=f"reduction, {engines} NMCs, from SRAM",
        published="2,800 GB/s",
        ours=engines * each / (result.time_us or 0) / 1e3,
        unit="GB/s",
        engine=settings.quick_engine,
        note="The assumed SRAM bandwidth caps this at 2,850 GB/s, so it shows only that the NMCs "
        "keep up with their memory.",
        warnings=result.warnings,
    )


def _overlap(settings: Settings) -> Iterator[Row]:
    gemm_work = {"flops": 2 * _GEMM_SIZE**3, "memory_bytes": 3 * 4 * _GEMM_SIZE**2}
    kernels = {
        "GEMM": (grid.gemm(_GEMM_SIZE), gemm_work, ("under 0.5%", "over 20%")),
        "vector add": (grid.vector_add(), {"flops": 1, "memory_bytes": 12}, (None, None)),
    }
    shared = (
        "Kernel and collective share only memory. The GEMM reuses its operands from SRAM, which "
        "is assumed; the vector add is bound by HBM, and shows the contention."
    )
    names, ours, theirs = list[str](), list[float](), list[float]()
    for kind, size in _BESIDE_GEMMS.items():
        collective = _collective(kind, _RACK, parse_size(size))
        program = compile_program(collective, MTIA300)
        for name, (kernel, work, published) in kernels.items():
            names.append(f"{name} beside {kind}")
            found = overlap(program, kernel, train_packets=_OVERLAP_TRAIN)
            ours.append(100 * found.kernel_slowdown)
            theirs.append(100 * kernel_slowdown(collective, H100, **work))
            yield Row(
                result=f"slowdown of {names[-1]}, mtia300",
                published=published[0],
                ours=ours[-1],
                unit="%",
                note=shared,
                warnings=found.warnings,
            )
            yield Row(
                result=f"slowdown of {kind} beside {name}, mtia300",
                ours=100 * found.collective_slowdown,
                unit="%",
                note=shared,
                warnings=found.warnings,
            )
            yield Row(
                result=f"slowdown of {names[-1]}, h100",
                published=published[1],
                ours=theirs[-1],
                unit="%",
                engine="analytic",
                note=f"On h100, the GEMM's slowdown follows directly from the assumption that a "
                f"collective holds {H100.collective_units} of {H100.compute_units} compute units. "
                "The vector add gets the HBM bandwidth that the collective leaves.",
                warnings=time_collective(collective, H100).warnings,
            )
    if settings.plots:
        series = {MTIA300.name: ours, H100.name: theirs}
        title = f"Kernels beside collectives on {_RACK} ranks"
        plots.plot_times(settings.plots / "overlap.png", title, names, series, "slowdown (%)")


def _latency(settings: Settings) -> Iterator[Row]:
    for ranks in (8, 16):
        collective = _collective(Kind.ALL_REDUCE, ranks, 4096)
        result = time_collective(collective, MTIA300, engine=settings.quick_engine)
        yield Row(
            result=f"all_reduce, 4 KiB, {ranks} ranks",
            published="5 to 6 us",
            ours=result.time_us or 0,
            unit="us",
            engine=settings.quick_engine,
            note="From the host's launch, with an assumed 1 us from NIC to NIC. The published "
            "collectives are issued by processing elements.",
            warnings=result.warnings,
        )


def _launch(settings: Settings) -> Iterator[Row]:
    builder = ProgramBuilder(MTIA300, 1)
    builder.subgraph(0).nop()
    result = run_program(builder.build(), engine=settings.quick_engine)
    yield Row(
        result="launch to interrupt, one NOP",
        published="2.9 + 1.1 us",
        ours=result.time_us or 0,
        unit="us",
        engine=settings.quick_engine,
        note="For comparison only: the published times are the control core's and the message "
        "engine's, and our control block is a state machine. Copying a program to the device "
        "(17.1 us, usually hidden) is not simulated.",
        warnings=result.warnings,
    )


def _warnings(found: Iterable[Replay]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(warning for each in found for warning in each.warnings))


def _iteration(settings: Settings) -> Iterator[Row]:
    workloads = [load_workload("dlrm", seed=1 + seed) for seed in range(settings.seeds)]
    runs = [[replay(workload, system) for system in (MTIA300, H100)] for workload in workloads]
    note = (
        "The published times were taken inside a training run, so they probably include waiting "
        "for other ranks, which pulls a ratio towards 1; ours are of an idle network. Our compiler "
        "also relays uneven exchanges through a whole rack's scale-out NICs, which the baseline "
        "does not. Pairwise sizes and the placement of ranks are not published: we draw the "
        "sizes, and fill racks in order."
    )
    for replays in zip(*runs, strict=True):
        system = replays[0].system
        yield Row(
            result=f"iteration on {label(replays[0])}",
            published=f"{DLRM_PUBLISHED_US[system.name] / 1e3:.1f} ms",
            ours=fmean(each.total_us for each in replays) / 1e3,
            unit="ms",
            engine="analytic" if system is H100 else "model",
            note=note,
            warnings=_warnings(replays),
        )
    ratios = [theirs.total_us / ours.total_us for ours, theirs in runs]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f} over {len(runs)} seeds"
    yield Row(
        result=f"their ratio ({spread if len(runs) > 1 else 'one seed'})",
        published="3.9 times",
        ours=fmean(ratios),
        unit="times",
        note=note,
        warnings=_warnings(each for run in runs for each in run),
    )
    if settings.plots:
        names = [f"{step.name} {step.collective.kind}" for step in workloads[0].steps]
        series = {label(each): [op.time_us for op in each.ops] for each in runs[0]}
        title = "One iteration of the recommendation model, 40 ranks"
        plots.plot_times(settings.plots / "iteration.png", title, names, series)


EXPERIMENTS: dict[str, Callable[[Settings], Iterator[Row]]] = {
    "rack": _rack,
    "all_gather": _all_gather,
    "reduction": _reduction,
    "overlap": _overlap,
    "latency": _latency,
    "launch": _launch,
    "iteration": _iteration,
    "jitter": jitter,
}
PLOTTED = frozenset({"rack", "all_gather", "overlap", "iteration", "jitter"})
"""Each of these saves NAME.png after its last row."""
