"""Derives the model's constants from the RTL: `make calibrate`."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, fields

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import approx_fprime, least_squares

from hccl_compiler._tabulate import render_table
from hccl_compiler.program import Program
from hccl_compiler.system import SLICE
from sim.model.costs import COSTS_FILE, Costs
from sim.model.engine import simulate
from sim.model.microbenchmarks import microbenchmarks
from sim.native.session import RtlSession
from sim.results.result import Result
from sim.tools.files import replacing

_Vector = NDArray[np.float64]
_Errors = Callable[[_Vector], _Vector]

_NAMES = [field.name for field in fields(Costs)]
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


def _moments(result: Result) -> _Vector:
    """The end, and every WQE's issue and completion. Each run has the same weight in a fit."""
    assert result.timeline is not None and result.cycles is not None
    wqes = np.concatenate(result.timeline) / np.sqrt(2 * len(result.program.wqes))
    return np.append(wqes, result.cycles)


def fit(measured: Mapping[str, Result]) -> Costs:
    """The costs with which the model's timelines come nearest the RTL's, by least squares."""
    wanted = np.concatenate([_moments(result) for result in measured.values()])

    def costs_of(values: _Vector) -> Costs:
        return Costs(**dict(zip(_NAMES, values.tolist(), strict=True)))

    def errors(values: _Vector) -> _Vector:
        runs = (simulate(r.program, trace=True, costs=costs_of(values)) for r in measured.values())
        return np.concatenate([_moments(run.result) for run in runs]) - wanted

    # There are many local minima, so the search starts from the best that is known.
    known = json.loads(COSTS_FILE.read_text())
    values = np.array([known.get(name, _FIRST_GUESS) for name in _NAMES], float)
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
    measured = measure(microbenchmarks(SLICE))
    costs = fit(measured)
    rows = []
    for name, result in measured.items():
        ours, theirs = simulate(result.program, costs=costs).result.cycles or 0, result.cycles or 1
        rows.append((name, theirs, ours, f"{ours / theirs - 1:+.1%}"))
    print(render_table(("microbenchmark", "RTL", "model", "error"), rows, right=(1, 2, 3)))
    text = json.dumps(asdict(costs), indent=2)
    with replacing(COSTS_FILE) as draft:
        draft.write_text(text + "\n")
    print(f"\nWritten to {COSTS_FILE}:\n{text}")


if __name__ == "__main__":
    main()
