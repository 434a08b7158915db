"""Derives the baseline's parameters: `python -m sim.make.fit_baseline FOLDER [--write]`."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from numpy.typing import NDArray
from scipy.optimize import least_squares

from hccl_compiler._files import require_writable
from hccl_compiler._tabulate import render_table
from hccl_compiler.collective import Kind
from hccl_compiler.errors import HcclError
from sim.baseline._coverage import COVERAGE_FILE, SIZE_SLACK, Covered
from sim.baseline.collectives import estimate
from sim.baseline.logs import Measurement, read_logs
from sim.baseline.system import FITTED_FILE, Fitted, GpuSystem
from sim.cli import main
from sim.tools.files import replacing

LARGE_BYTES = (1 << 30) - (1 << 20)
"""1 GiB, less what nccl-tests may round away."""

# Near the data sheets' rates, and such that each parameter limits some logged collective.
_START = Fitted(
    nvlink_gb_per_s=400,
    switch_gb_per_s=400,
    nic_gb_per_s=50,
    exchange_gb_per_s=50,
    node_gb_per_s=300,
    launch_us=10,
    network_step_us=1,
    peer_us=1,
)
_FIRST_STEP = 0.1
_ROUNDS = 4  # each set of parameters moves the other's optimum, by less in every round


def fit(rows: Sequence[Measurement]) -> Fitted:
    """Least squares on the logarithm of time: rates from 1 GiB up, and latencies from the rest."""
    rows = _usable(rows)
    rates = [name for name in asdict(_START) if name.endswith("gb_per_s")]
    latencies = [name for name in asdict(_START) if name not in rates]
    fitted = _START
    for _ in range(_ROUNDS):
        fitted = _improved(fitted, rates, [row for row in rows if row.size >= LARGE_BYTES])
        fitted = _improved(fitted, latencies, [row for row in rows if row.size < LARGE_BYTES])
    return Fitted(**{name: float(f"{value:.3g}") for name, value in asdict(fitted).items()})


def time_ratios(fitted: Fitted, rows: Sequence[Measurement]) -> NDArray[np.float64]:
    """The baseline's time over the logged time, for each row."""
    systems = {n: GpuSystem(rack_size=n, fitted=fitted) for n in {row.node_gpus for row in rows}}
    return np.array(
        [estimate(row.collective, systems[row.node_gpus]).time_us / row.time_us for row in rows]
    )


def _usable(rows: Sequence[Measurement]) -> list[Measurement]:
    """SendRecv is left out, as its rate between nodes differs threefold from log to log."""
    return [row for row in rows if row.kind is not Kind.SEND_RECV]


def _improved(fitted: Fitted, names: list[str], rows: list[Measurement]) -> Fitted:
    """Fits the parameters in `names`. It varies their logarithms, so that they stay positive."""

    def scaled(logarithms: NDArray[np.float64]) -> Fitted:
        pairs = zip(names, np.exp(logarithms).tolist(), strict=True)
        return replace(fitted, **{name: getattr(fitted, name) * factor for name, factor in pairs})

    def errors(logarithms: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.log(time_ratios(scaled(logarithms), rows))

    if not rows:
        raise HcclError("the logs need sizes both below 1 GiB and from 1 GiB up")
    # A long first step could make another algorithm the quickest, and hide a parameter for good.
    solution = least_squares(errors, np.zeros(len(names)), x_scale=_FIRST_STEP, ftol=1e-6)
    for name, slopes in zip(names, solution.jac.T, strict=True):
        if not slopes.any():
            raise HcclError(f"no row of these logs depends on {name}, so it cannot be derived")
    return scaled(solution.x)


def _coverage(rows: Sequence[Measurement]) -> list[Covered]:
    sizes: defaultdict[tuple[str, int, int], list[int]] = defaultdict(list)
    for row in _usable(rows):
        sizes[_shape(row)].append(_nominal(row.size))
    return [Covered(*shape, min(each), max(each)) for shape, each in sorted(sizes.items())]


def _shape(row: Measurement) -> tuple[str, int, int]:
    return row.kind.value, row.ranks // row.node_gpus, row.node_gpus


def _nominal(size: int) -> int:
    """The power of two that nccl-tests rounded down to `size`, if it did."""
    power = 1 << round(math.log2(size))
    return power if math.isclose(size, power, rel_tol=SIZE_SLACK) else size


def _report(fitted: Fitted, rows: list[Measurement]) -> str:
    errors: defaultdict[tuple[str, int, int], list[list[float]]] = defaultdict(lambda: [[], []])
    for row, ratio in zip(rows, time_ratios(fitted, rows), strict=True):
        errors[_shape(row)][row.size < LARGE_BYTES].append(ratio - 1)
    lines: list[tuple[str, ...]] = []
    for (kind, nodes, gpus), parts in sorted(errors.items()):
        spans = (f"{min(part):+.1%} to {max(part):+.1%}" if part else "" for part in parts)
        lines.append((kind, f"{nodes} x {gpus}", *spans))
    header = "error in time", "nodes x GPUs", "1 GiB and above", "below"
    return render_table(header, lines, right=(1, 2, 3))


def _calibrate(
    folder: Annotated[Path, typer.Argument(help="Logs of nccl-tests.")],
    write: Annotated[
        bool, typer.Option("--write", help="Save the parameters, and what the logs cover.")
    ] = False,
) -> None:
    """Derive the h100 baseline's parameters, and show how well they fit."""
    if write:
        require_writable(FITTED_FILE)
    rows = read_logs(folder)
    fitted = fit(rows)
    table = "parameter,value\n" + "".join(f"{k},{v:g}\n" for k, v in asdict(fitted).items())
    print(table, _report(fitted, rows), sep="\n")
    if write:
        coverage = [Covered._fields, *_coverage(rows)]
        with replacing(FITTED_FILE) as parameters:
            parameters.write_text(table)
            with replacing(COVERAGE_FILE) as covered:
                covered.write_text("".join(",".join(map(str, row)) + "\n" for row in coverage))


if __name__ == "__main__":
    _app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    _app.command()(_calibrate)
    main(_app)
