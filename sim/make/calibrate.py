"""Derives the model's constants from the RTL: `make calibrate`."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, fields

import numpy as np
from numpy.typing import NDArray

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
_FIRST_GUESS = 20.0
_ROUNDS, _STEPS = 3, 12
_PROBES = (0, -1, 1, -3, 3, -6, 6, -12, 12)
_DAMPING = 1e-2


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

    values = np.full(len(_NAMES), _FIRST_GUESS)
    for _ in range(_ROUNDS):
        values = _probe(errors, _descend(errors, values))
    return costs_of(values.round(1))


def _best(errors: _Errors, trials: list[_Vector]) -> _Vector:
    """Of equals, the first. No cost is negative."""
    allowed = [np.maximum(trial, 0) for trial in trials]
    return min(allowed, key=lambda trial: float(np.linalg.norm(errors(trial))))


def _descend(errors: _Errors, values: _Vector) -> _Vector:
    """Gauss-Newton. Times are piecewise linear in the costs, so it settles in a few steps."""
    unit = np.eye(len(values))
    for _ in range(_STEPS):
        error = errors(values)
        slopes = np.stack([(errors(values + 2 * each) - error) / 2 for each in unit], axis=1)
        slopes[:, (values == 0) & (error @ slopes > 0)] = 0
        step = np.linalg.solve(slopes.T @ slopes + _DAMPING * unit, -error @ slopes)
        before, values = values, _best(errors, [values + step * part for part in (0, 1, 0.5, 0.2)])
        if np.array_equal(before, values):
            break
    return values


def _probe(errors: _Errors, values: _Vector) -> _Vector:
    """Tries each cost further off, as times jump where a cost changes the order of events."""
    for each in np.eye(len(values)):
        values = _best(errors, [values + offset * each for offset in _PROBES])
    return values


def main() -> None:
    measured = measure(microbenchmarks(SLICE))
    costs = fit(measured)
    print(f"{'microbenchmark':<32}{'RTL':>8}{'model':>8}{'error':>8}")
    for name, result in measured.items():
        ours, theirs = simulate(result.program, costs=costs).result.cycles or 0, result.cycles or 1
        print(f"{name:<32}{theirs:>8}{ours:>8}{ours / theirs - 1:>8.1%}")
    text = json.dumps(asdict(costs), indent=2)
    with replacing(COSTS_FILE) as draft:
        draft.write_text(text + "\n")
    print(f"\nWritten to {COSTS_FILE}:\n{text}")


if __name__ == "__main__":
    main()
