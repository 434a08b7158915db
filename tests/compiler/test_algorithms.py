"""Algorithms that users write."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hccl_compiler import Algorithm, Collective, HcclError, Kind, compile_program
from hccl_compiler.system import MTIA300, SLICE
from hccl_compiler.verifier import VerificationError
from tests.compiler.support import assert_right, collective, examples, racks_of


def test_the_manuals_example_runs():
    scope = {}
    exec(examples("algorithms.md")[0], scope)
    assert scope["program"].operations[0].algorithm == "two_way_ring"
    for ranks in (1, 2, 5, 8):
        request = collective(Kind.ALL_REDUCE, ranks, 1001)
        assert_right(compile_program(request, MTIA300, algorithm=scope["two_way_ring"]))


def test_the_compilers_manual_shows_what_auto_prints(capsys):
    exec(examples("compiler.md")[0], {})
    page = (Path(__file__).parents[2] / "docs" / "compiler.md").read_text()
    assert capsys.readouterr().out in page


def test_recursive_doubling_gives_every_rank_the_same_bits():
    def butterfly(plan):
        for bit in (1, 2, 4):
            plan.reduce(plan.rank, plan.rank ^ bit)

    algorithm = Algorithm("butterfly", butterfly, chunks=lambda kind, rack: 1)
    request = collective(Kind.ALL_REDUCE, 8, 1000, in_place=True)
    assert_right(compile_program(request, SLICE, algorithm=algorithm))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    kind=st.sampled_from([kind for kind in Kind if kind != Kind.BARRIER]),
    ranks=st.integers(2, 6),
    count=st.sampled_from([1, 50, 200_000]),
    in_place=st.booleans(),
    seed=st.integers(0, 999),
)
def test_any_right_route_compiles_to_a_right_program(kind, ranks, count, in_place, seed):
    def wander(plan):
        """Reduces in a random order, then takes a detour that may pass through the owner."""
        draw, here = np.random.default_rng(seed), plan.owner
        if plan.reduces:
            order = draw.permutation(ranks)
            for index in range(ranks - 1):
                plan.reduce(
                    (here + order[index]) % ranks, (here + draw.choice(order[index + 1 :])) % ranks
                )
            here = (here + order[-1]) % ranks
        for _ in range(3):
            here, before = (here + draw.integers(ranks)) % ranks, here
            plan.copy(before, here)
        plan.copy(here, plan.rank if plan.shares else plan.destination)

    request = collective(kind, ranks, count, in_place=in_place, root=1, seed=seed)
    assert_right(compile_program(request, racks_of(4), algorithm=wander, verify=False), seed)


def reduces_twice(plan):
    plan.reduce(plan.rank, plan.owner)
    plan.reduce((plan.owner + 1) % plan.ranks, plan.owner)
    plan.copy(plan.owner, plan.rank)


def forgets_to_share(plan):
    plan.reduce(plan.rank, plan.owner)


@pytest.mark.parametrize("algorithm", [reduces_twice, forgets_to_share])
def test_a_wrong_algorithm_is_caught_by_default(algorithm):
    request = collective(Kind.ALL_REDUCE, 4, 100)
    with pytest.raises(VerificationError):
        compile_program(request, SLICE, algorithm=algorithm)
    assert len(compile_program(request, SLICE, algorithm=algorithm, verify=False).wqes)


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (lambda plan: None, "rank 1 needs chunk 0 of rank 0, but never gets it"),
        (lambda plan: plan.copy(2, 1), "in step 0, rank 2 sends chunk 0 of rank 0 before it has"),
        (lambda plan: plan.copy(plan.rank, 0), "ranks 1 and 2 both copy chunk 0 to rank 0"),
        (lambda plan: plan.copy(plan.owner, plan.owner + 1), "step 0: there is no rank 3 among 3"),
        (lambda plan: plan.copy(plan.owner, -1), "there is no rank -1"),
        (lambda plan: plan.copy(plan.owner, plan.owner / 2), "ranks must be whole numbers"),
        (lambda plan: plan.copy(plan.owner, [0, 1]), "do not broadcast with a last axis of 3"),
        (lambda plan: plan.reduce(0, 1), "step 0 reduces, but all_gather does not"),
    ],
)
def test_a_slip_in_an_algorithm_is_named(algorithm, message):
    with pytest.raises(HcclError, match=message):
        compile_program(collective(Kind.ALL_GATHER, 3, 10), SLICE, algorithm=algorithm)


def test_an_algorithm_need_not_be_hashable():
    def route(plan):
        plan.copy(plan.owner, plan.rank)

    algorithm = Algorithm("fan out", route, kinds={Kind.BROADCAST})
    request = Collective(kind=Kind.BROADCAST, group=(0, 1), count=8)
    assert compile_program(request, SLICE, algorithm=algorithm).operations[0].algorithm == "fan out"
