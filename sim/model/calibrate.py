"""Derives the model's constants from the RTL: `make calibrate`."""

import json
from collections.abc import Mapping
from dataclasses import asdict, fields

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.program import Program
from hccl_compiler.system import SLICE
from sim.files import replacing
from sim.model.costs import COSTS_FILE, Costs
from sim.model.engine import simulate
from sim.model.microbenchmarks import microbenchmarks
from sim.result import Result
from sim.session import RtlSession

_NAMES = [field.name for field in fields(Costs)]
_FIRST_GUESS = 20.0
_STEPS = 25
_DAMPING = 1e-2


def measure(programs: Mapping[str, Program]) -> dict[str, Result]:
    """Runs each on the RTL, with its timeline."""
    with RtlSession(SLICE, 2) as session:
        return {
            name: session.run(program, check=False, trace=True)
            for name, program in programs.items()
        }


def _moments(result: Result) -> NDArray[np.float64]:
    """The end, and every WQE's issue and completion. Each run has the same weight in a fit."""
    assert result.timeline is not None and result.cycles is not None
    wqes = np.concatenate(result.timeline) / np.sqrt(2 * len(result.program.wqes))
    return np.append(wqes, result.cycles)


def fit(measured: Mapping[str, Result]) -> Costs:
    """The costs with which the model's timelines come nearest the RTL's, by least squares."""
    wanted = np.concatenate([_moments(result) for result in measured.values()])

    def costs_of(values: NDArray[np.float64]) -> Costs:
        return Costs(**dict(zip(_NAMES, values.tolist(), strict=True)))

    def errors(values: NDArray[np.float64]) -> NDArray[np.float64]:
        runs = (simulate(r.program, trace=True, costs=costs_of(values)) for r in measured.values())
        return np.concatenate([_moments(run.result) for run in runs]) - wanted

    # Gauss-Newton: times are piecewise linear in the costs, so it settles in a few steps.
    values, unit = np.full(len(_NAMES), _FIRST_GUESS), np.eye(len(_NAMES))
    error = errors(values)
    for _ in range(_STEPS):
        slopes = np.stack([(errors(values + 2 * each) - error) / 2 for each in unit], axis=1)
        slopes[:, (values == 0) & (error @ slopes > 0)] = 0  # no cost is negative
        step = np.linalg.solve(slopes.T @ slopes + _DAMPING * unit, -error @ slopes)
        trials = [np.maximum(values + step / 2**halvings, 0) for halvings in range(5)]
        best = min(trials, key=lambda trial: float(np.linalg.norm(errors(trial))))
        if np.linalg.norm(errors(best)) >= np.linalg.norm(error):
            break
        values, error = best, errors(best)
    return costs_of(values.round(1))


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
