import csv
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sim.workloads
from sim.inputs.sizes import size_of
from sim.workloads import load_workload
from sim.workloads._pairwise import Spread, draw_splits


@pytest.mark.parametrize("seed", [1, 2])
def test_the_iteration_meets_every_published_total(seed):
    text = Path(sim.workloads.__file__).with_name("dlrm.csv").read_text()
    rows = list(csv.DictReader(line for line in text.splitlines() if not line.startswith("#")))
    *exchanges, reduce, gather = load_workload("dlrm", seed=seed).steps
    assert len(exchanges) == 35
    for step, row in zip(exchanges, rows[:35], strict=True):
        matrix = np.array(step.collective.splits) * step.collective.element_bytes
        assert matrix.shape == (40, 40)
        for side, totals in (("input", matrix.sum(axis=1)), ("output", matrix.sum(axis=0))):
            wanted = [1000 * int(row[f"{side}_{which}_kB"]) for which in ("min", "mean", "max")]
            assert [totals.min(), totals.mean(), totals.max()] == wanted
    assert size_of(reduce.collective) == 1_574_210_000
    assert size_of(gather.collective) == pytest.approx(2_097_153_000, abs=1000)


def test_the_seed_decides_the_pairwise_sizes():
    assert load_workload("dlrm", seed=5).steps == load_workload("DLRM", seed=5).steps
    assert load_workload("dlrm", seed=5).steps[1] != load_workload("dlrm", seed=6).steps[1]


@st.composite
def real_totals(draw):
    members, top = draw(st.integers(1, 12)), draw(st.sampled_from([1, 9, 10**6, 10**12]))
    totals = draw(st.lists(st.integers(0, top), min_size=members, max_size=members))
    totals[0] += -sum(totals) % members
    return members, Spread(min(totals), sum(totals) // members, max(totals))


@settings(derandomize=True, deadline=None, max_examples=300)
@given(real_totals(), st.integers(0, 99))
def test_any_totals_that_can_be_met_are_met_exactly(case, seed):
    members, spread = case
    matrix = np.array(draw_splits(spread, spread, members, np.random.default_rng(seed)))
    assert matrix.min() >= 0
    for totals in (matrix.sum(axis=0), matrix.sum(axis=1)):
        assert (totals.min(), totals.sum() / members, totals.max()) == spread
