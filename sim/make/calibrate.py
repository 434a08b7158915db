"""Derives the model's constants from the RTL: `make calibrate`."""

import argparse
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, fields

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import approx_fprime, least_squares

from hccl_compiler._tabulate import render_table
from hccl_compiler.program import Program
from hccl_compiler.system import SLICE
from sim.model.costs import COSTS_FILE, Costs
from sim.model.engine import simulate
from sim.model.microbenchmarks import _splits_of, microbenchmarks
from sim.native.session import RtlSession
from sim.results.result import Result
from sim.tools.files import replacing

_Vector = NDArray[np.float64]
_Errors = Callable[[_Vector], _Vector]

_NAMES = tuple(field.name for field in fields(Costs))
_FIRST_GUESS = 20.0  # for a new constant
_ROUNDS = 2
_SLOPE_CYCLES = 2.0  # timelines are in whole cycles, so a smaller step would find no slope
_TOLERANCE = 1e-4
_PROBES = (0, -1, 1, -3, 3, -6, 6, -12, 12)  # cycles; of equally good ones, the first is kept


def measure(programs: Mapping[str, Program]) -> dict[str, Result]:
    """Runs each on the RTL, with its timeline."""
    with RtlSession(SLICE, 2) as session:
        return {
            name: session.run(program, check=False, trace=True)
            for name, program in programs.items()
        }


def _on_model(program: Program, costs: Costs | None = None) -> Result:
    return simulate(program, trace=True, costs=costs, splits=_splits_of(program)).result


def _moments(result: Result) -> _Vector:
    """The end, and those of every WQE and task, with their starts. Runs have equal weights."""
    assert result.timeline is not None and result.cycles is not None
    tasks = [] if result.task_cycles is None else result.task_cycles[:, 2:].T
    moments = np.concatenate([*result.timeline, *tasks])
    return np.append(moments / np.sqrt(len(moments)), result.cycles)


def fit(measured: Mapping[str, Result], names: Sequence[str] = _NAMES) -> Costs:
    """The costs with which the model's timelines come nearest the RTL's, by least squares.

    Only those in `names` are fitted. The others keep their values.
    """
    wanted = np.concatenate([_moments(result) for result in measured.values()])
    known = json.loads(COSTS_FILE.read_text())

    def costs_of(values: _Vector) -> Costs:
        return Costs(**known | dict(zip(names, values.tolist(), strict=True)))

    def errors(values: _Vector) -> _Vector:
        runs = (_on_model(result.program, costs_of(values)) for result in measured.values())
        return np.concatenate([_moments(run) for run in runs]) - wanted

    # There are many local minima, so the search starts from the best that is known.
    values = np.array([known.get(name, _FIRST_GUESS) for name in names], float)
    for _ in range(_ROUNDS):
        values = _probe(errors, _descend(errors, values))
    return costs_of(values.round(1))


def _descend(errors: _Errors, values: _Vector) -> _Vector:
    """Finds the nearest minimum at which no cost is negative."""
    return least_squares(
        errors,
        values,
        jac=lambda at: approx_fprime(at, errors, _SLOPE_CYCLES),  # pyright: ignore[reportArgumentType]
        bounds=(0, np.inf),
        xtol=_TOLERANCE,
        ftol=_TOLERANCE,
    ).x


def _probe(errors: _Errors, values: _Vector) -> _Vector:
    """Tries each cost further off, as times jump where a cost changes the order of events."""
    for direction in np.eye(len(values)):
        trials = [np.maximum(values + offset * direction, 0) for offset in _PROBES]
        values = min(trials, key=lambda trial: float(np.linalg.norm(errors(trial))))
    return values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=_NAMES, default=_NAMES, metavar="NAME", help="fit only these"
    )
    names = list(dict.fromkeys(parser.parse_args().only))
    measured = measure(microbenchmarks(SLICE))
    costs = fit(measured, names)
    rows = []
    for name, result in measured.items():
        ours, theirs = _on_model(result.program, costs).cycles or 0, result.cycles or 1
        rows.append((name, theirs, ours, f"{ours / theirs - 1:+.1%}"))
    print(render_table(("microbenchmark", "RTL", "model", "error"), rows, right=(1, 2, 3)))
    text = json.dumps(asdict(costs), indent=2)
    with replacing(COSTS_FILE) as draft:
        draft.write_text(text + "\n")
    print(f"\nWritten to {COSTS_FILE}:\n{text}")


if __name__ == "__main__":
    main()
