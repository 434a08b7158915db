"""Derives the baseline's parameters: `python -m sim.make.fit_baseline FOLDER [--write]`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from numpy.typing import NDArray

from hccl_compiler.collective import Kind
from hccl_compiler.errors import HcclError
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
_ROUNDS = 12
_NUDGE = 1e-4
_LONGEST_STEP = 0.5


def fit(rows: Sequence[Measurement]) -> Fitted:
    """Least squares on the logarithm of time: rates from 1 GiB up, and latencies from the rest.

    SendRecv is left out, as its rate between nodes differs threefold from log to log.
    """
    rows = [row for row in rows if row.kind is not Kind.SEND_RECV]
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


def _improved(fitted: Fitted, names: list[str], rows: list[Measurement]) -> Fitted:
    """One Gauss-Newton step, on the logarithms of the parameters so that they stay positive."""

    def scaled(logarithms: NDArray[np.float64]) -> Fitted:
        pairs = zip(names, np.exp(logarithms).tolist(), strict=True)
        return replace(fitted, **{name: getattr(fitted, name) * factor for name, factor in pairs})

    errors = np.log(time_ratios(fitted, rows))
    nudged = [np.log(time_ratios(scaled(nudge), rows)) for nudge in np.eye(len(names)) * _NUDGE]
    slopes = (np.array(nudged) - errors) / _NUDGE
    for name, slope in zip(names, slopes, strict=True):
        if not slope.any():
            raise HcclError(f"no row of these logs depends on {name}, so it cannot be derived")
    step = np.linalg.lstsq(slopes.T, -errors, rcond=None)[0]
    return scaled(step.clip(-_LONGEST_STEP, _LONGEST_STEP))


def _report(fitted: Fitted, rows: list[Measurement]) -> str:
    errors: defaultdict[tuple[str, int, int], list[list[float]]] = defaultdict(lambda: [[], []])
    for row, ratio in zip(rows, time_ratios(fitted, rows), strict=True):
        shape = row.kind.value, row.ranks // row.node_gpus, row.node_gpus
        errors[shape][row.size < LARGE_BYTES].append(ratio - 1)
    lines = [f"{'error in time':<16}{'nodes x GPUs':>12}{'1 GiB and above':>20}{'below':>20}"]
    for (kind, nodes, gpus), parts in sorted(errors.items()):
        spans = (f"{min(part):+.1%} to {max(part):+.1%}" if part else "" for part in parts)
        lines.append(f"{kind:<16}{f'{nodes} x {gpus}':>12}" + "".join(f"{s:>20}" for s in spans))
    return "\n".join(lines)


def _calibrate(
    folder: Annotated[Path, typer.Argument(help="Logs of nccl-tests.")],
    write: Annotated[bool, typer.Option("--write", help="Replace fitted.csv.")] = False,
) -> None:
    """Derive the h100 baseline's parameters, and show how well they fit."""
    rows = read_logs(folder)
    fitted = fit(rows)
    table = "parameter,value\n" + "".join(f"{k},{v:g}\n" for k, v in asdict(fitted).items())
    print(table, _report(fitted, rows), sep="\n")
    if write:
        with replacing(FITTED_FILE) as draft:
            draft.write_text(table)


if __name__ == "__main__":
    _app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    _app.command()(_calibrate)
    main(_app)
