"""The compiler's ways to save work must not change what it finds."""

import numpy as np
import pytest

from hccl_compiler.algorithms import BUILT_IN, algorithms_for
from hccl_compiler.collective import Collective
from hccl_compiler.columns import stable_order
from hccl_compiler.passes import survey, tuning
from hccl_compiler.passes.chunking import pose
from hccl_compiler.program import MAX_WQES
from hccl_compiler.system_file import load_system, override_system

ROOM = 1 << 36


def on_uneven_racks(kind, size, **settings):
    network = {f"network.{name}": value for name, value in {"rack_size": 4, **settings}.items()}
    return pose(
        Collective.of_size(kind, 10, size), override_system(load_system("mtia300"), network)
    )


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("rows", [0, 1, 257, 1023, 1024])
def test_stable_order_is_pythons_for_keys_of_every_size(rows, dtype):
    random = np.random.default_rng(rows)
    for bits in range(np.iinfo(dtype).bits - 1):
        key = random.choice(np.array([-(1 << bits), -1, 0, 1, 1 << bits], dtype), rows)
        assert stable_order(key).tolist() == sorted(range(rows), key=key.tolist().__getitem__)


@pytest.mark.parametrize("kind", ["all_reduce", "reduce", "all_gather", "all_to_all"])
def test_one_stripe_of_a_flat_algorithm_stands_for_many(kind, monkeypatch):
    problem = on_uneven_racks(kind, 40_040)

    def surveys():
        algorithms = (BUILT_IN[name] for name in algorithms_for(problem.collective.kind))
        with np.printoptions(floatmode="unique"):
            return [repr(survey.survey(problem, each, MAX_WQES)) for each in algorithms]

    quick = surveys()
    monkeypatch.setattr(survey, "_ALIKE_IN_EVERY_STRIPE", ())
    assert quick == surveys()


@pytest.mark.parametrize("settings", [{}, {"spines": 2}, {"failed_nics": [[3, 0], [5, 9]]}])
@pytest.mark.parametrize("size", [400, 40 << 20])
@pytest.mark.parametrize("kind", ["all_reduce", "all_to_all"])
def test_no_option_beats_the_bound_by_which_its_lanes_may_be_passed_over(kind, size, settings):
    problem = on_uneven_racks(kind, size, **settings)
    for name in ("direct", "hierarchical"):
        for series in tuning._Search(problem, BUILT_IN[name], None, ROOM, MAX_WQES).series:
            assert min(option.score for option in series.options) >= series.least_score
