"""Sums of 16-bit floats are rounded as seldom as the chip allows."""

import ml_dtypes
import numpy as np
import pytest

from hccl_compiler import Collective, Kind, compile_program
from hccl_compiler.passes.chunking import pose
from hccl_compiler.passes.tuning import best_of, tune_all
from hccl_compiler.system import MTIA300, SLICE
from hccl_compiler.system_file import override_system
from rtl.spec.wqe import Opcode
from sim.reference.engine import run_reference
from tests.compiler.support import assert_right, collective

SUMS = [Kind.ALL_REDUCE, Kind.REDUCE_SCATTER]


def with_operands(system, operands):
    return override_system(system, {"chip.nmc.operands": operands})


def run_on_normal_data(request, system, **options):
    """The inputs, and the sum as one vector."""
    draw = np.random.default_rng(1)
    shape = request.members, request.input_count(0)
    inputs = draw.standard_normal(shape, np.float32).astype(ml_dtypes.bfloat16)
    [outputs] = run_reference(compile_program(request, system, **options), [list(inputs)])
    return inputs, outputs[-1] if request.kind == Kind.ALL_REDUCE else np.concatenate(outputs)


def error_over_one_rounding(request, system):
    inputs, sums = run_on_normal_data(request, system)
    exact = inputs.sum(axis=0, dtype=np.float64)
    once = exact.astype(ml_dtypes.bfloat16)
    return np.linalg.norm(sums.astype(np.float64) - exact) / np.linalg.norm(once - exact)


@pytest.mark.parametrize("kind", SUMS)
@pytest.mark.parametrize(
    ("ranks", "size", "most"),
    [(16, 4 << 10, 1.05), (16, 4 << 20, 1.05), (128, 4 << 10, 1.6), (128, 64 << 10, 1.6)],
)
def test_autos_error_is_near_that_of_one_rounding(kind, ranks, size, most):
    request = Collective.of_size(kind, ranks, size, dtype="bf16")
    assert error_over_one_rounding(request, MTIA300) <= most


@pytest.mark.parametrize("kind", SUMS)
@pytest.mark.parametrize(("ranks", "roundings"), [(16, 1), (128, 2)])
def test_auto_rounds_as_seldom_at_every_size(kind, ranks, roundings):
    for power in range(12, 35, 2):
        problem = pose(Collective.of_size(kind, ranks, 1 << power, dtype="bf16"), MTIA300)
        assert best_of(tune_all(problem, None, 1 << 37)).roundings == roundings, power


def test_two_operands_round_at_every_level_of_a_binary_tree():
    request = Collective.of_size(Kind.ALL_REDUCE, 16, 4 << 10, dtype="bf16")
    level, sums = run_on_normal_data(request, with_operands(SLICE, 2), algorithm="direct")
    while len(level) > 1:
        level = level[0::2] + level[1::2]
    assert sums.tobytes() == level[0].tobytes()


@pytest.mark.parametrize("operands", [2, 3, 4, 32])
@pytest.mark.parametrize("ranks", [3, 4, 5, 9, 10, 33])
def test_a_fan_in_of_any_width_takes_a_tree_of_the_widest_reduces(ranks, operands):
    request = collective(Kind.ALL_REDUCE, ranks, 70, dtype="fp16")
    program = compile_program(request, with_operands(SLICE, operands), algorithm="one_shot")
    counts = program.wqes["count"][program.wqes["opcode"] == Opcode.REDUCE].clip(2)
    assert counts.max() == min(ranks, operands)
    assert (counts - 1).sum() == ranks * (ranks - 1)
    assert_right(program)
