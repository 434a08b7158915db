"""By the model, `auto` chooses well and knows what to expect. `make auto-bench` has more."""

import pytest

from hccl_compiler import Collective
from hccl_compiler.system import MTIA300
from sim.make._auto_bench import Point, draw_points, judge, time_us
from tests.compiler.support import racks_of

KIB, MIB = 1 << 10, 1 << 20


def all_reduce(ranks, size, system=MTIA300):
    return Point(Collective.of_size("all_reduce", ranks, size, dtype="bf16"), size, system)


@pytest.mark.parametrize(
    "point",
    [
        all_reduce(8, 256 * KIB),
        all_reduce(32, 64 * KIB),
        *[each for each in draw_points(seed=1) if each.size * each.collective.members < MIB][:8],
    ],
    ids=lambda point: f"{point.collective.kind}-{point.collective.members}-{point.size}",
)
def test_the_choice_is_near_the_best_and_the_estimate_near_the_model(point):
    verdict = judge(point)
    assert verdict.loss <= 0.05
    assert abs(verdict.error) <= 0.2


@pytest.mark.parametrize(
    ("point", "most_us"),
    [
        (all_reduce(16, 4 * KIB), 3.4),
        (all_reduce(16, 256 * KIB), 6.2),
        (all_reduce(16, MIB), 7.5),
        (all_reduce(64, KIB), 9),
        (all_reduce(64, 64 * MIB, racks_of(16, scale_out_nics=4)), 123.3),
        (all_reduce(128, 64 * MIB), 145.1),
    ],
    ids=lambda value: value if isinstance(value, float | int) else value.collective.members,
)
def test_auto_is_this_quick_on_the_model(point, most_us):
    assert time_us(point, "auto", None) <= most_us


def test_the_benchmark_has_ten_large_points_among_a_hundred():
    ranks = [point.collective.members for point in draw_points(seed=1)]
    assert (len(ranks), sum(count > 128 for count in ranks)) == (100, 10)
    assert 2 <= min(ranks) < max(ranks) <= 1024
