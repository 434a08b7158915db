import numpy as np
import pytest

from hccl_compiler.collective import Collective, Kind
from rtl.spec.wqe import DType, ReduceOp
from sim.reference.arithmetic import reduce_many
from sim.reference.dtypes import FLOATS, NUMPY_DTYPE, bits_of
from sim.reference.oracle import expected_outputs, random_inputs, wrong_elements
from tests.reference.values import awkward_values


def reduce_in_random_order(collective, inputs, seed):
    rng = np.random.default_rng(seed)
    parts = [x.copy().view(np.uint8) for x in inputs]
    while len(parts) > 1:
        count = rng.integers(2, len(parts) + 1) if seed % 2 else 2  # which is rounded only once
        operands = [parts.pop(rng.integers(len(parts))) for _ in range(count)]
        reduce_many(collective.op, collective.dtype, operands, operands[0])
        parts.append(operands[0])
    return parts[0].view(inputs[0].dtype)


def all_reduce(members, count, dtype, op=ReduceOp.SUM):
    group = tuple(range(members))
    return Collective(kind=Kind.ALL_REDUCE, group=group, count=count, dtype=dtype, op=op)


@pytest.mark.parametrize(
    ("kind", "inputs", "outputs"),
    [
        (Kind.ALL_REDUCE, [[1], [2], [4]], [[7], [7], [7]]),
        (Kind.REDUCE, [[1], [2], [4]], [[], [7], []]),
        (Kind.REDUCE_SCATTER, [[1, 2], [10, 20]], [[11], [22]]),
        (Kind.ALL_GATHER, [[1], [2]], [[1, 2], [1, 2]]),
        (Kind.GATHER, [[1], [2]], [[], [1, 2]]),
        (Kind.SCATTER, [[], [1, 2]], [[1], [2]]),
        (Kind.BROADCAST, [[], [5]], [[5], [5]]),
        (Kind.ALL_TO_ALL, [[1, 2], [3, 4]], [[1, 3], [2, 4]]),
        (Kind.ALL_TO_ALL_V, [[1, 2], [3, 4, 5, 6]], [[3, 4, 5], [1, 2, 6]]),
        (Kind.SEND_RECV, [[1], [2], [3]], [[3], [1], [2]]),
        (Kind.BARRIER, [[], []], [[], []]),
    ],
)
def test_each_collective_moves_what_its_definition_says(kind, inputs, outputs):
    collective = Collective(
        kind=kind,
        group=tuple(range(len(inputs))),
        count=1,
        dtype=DType.INT32,
        root=1,
        splits=((0, 2), (3, 1)) if kind == Kind.ALL_TO_ALL_V else None,
    )
    inputs = [np.array(x, np.int32) for x in inputs]
    expected = expected_outputs(collective, inputs)
    assert [x.tolist() for x in expected] == outputs
    assert not any(mask.any() for mask in wrong_elements(collective, inputs, expected))
    assert all(mask.all() for mask in wrong_elements(collective, inputs, [x + 1 for x in expected]))


@pytest.mark.parametrize("dtype", sorted(FLOATS))
@pytest.mark.parametrize("op", [ReduceOp.SUM, ReduceOp.MIN, ReduceOp.MAX])
@pytest.mark.parametrize("members", [1, 2, 3, 7])
def test_no_order_of_reduction_is_wrong_even_on_awkward_values(dtype, op, members):
    collective = all_reduce(members, 20_000, dtype, op)
    inputs = list(awkward_values(dtype, (members, collective.count), seed=members))
    outputs = [reduce_in_random_order(collective, inputs, seed) for seed in range(members)]
    assert not np.any(wrong_elements(collective, inputs, outputs))


@pytest.mark.parametrize("dtype", sorted(FLOATS))
def test_the_bound_admits_rounding_but_not_a_lost_member(dtype):
    collective = all_reduce(8, 5000, dtype)
    inputs = random_inputs(collective, 3)
    outputs = [reduce_in_random_order(collective, inputs, seed) for seed in range(8)]
    outputs[5] = reduce_in_random_order(collective, inputs[1:], 0)
    wrong = np.mean(wrong_elements(collective, inputs, outputs), axis=1)
    assert wrong[5] > 0.98
    assert not np.delete(wrong, 5).any()


@pytest.mark.parametrize(
    ("addends", "right", "wrong"),
    [
        ([6e4, 6e4, -6e4], [6e4, np.inf], [-np.inf, np.nan, 0]),
        ([6e4, 6e4, -6e4, -6e4], [0, np.inf, -np.inf, np.nan], [-0.0, 1000]),
        ([np.inf, 1, 1], [np.inf], [np.nan, 2, -np.inf]),
        ([np.inf, -6e4, -6e4], [np.inf, np.nan], [-np.inf]),
        ([np.inf, -np.inf, 1], [np.nan], [np.inf, -np.nan, 1]),
        ([-0.0, -0.0, -0.0], [-0.0], [0.0]),
        ([6e-8, 6e-8, 6e-8], [1.8e-7], [0, 1.2e-7]),
        ([2048, 1, 1], [2048, 2050], [2046, 2054, np.inf]),
    ],
)
def test_special_sums_admit_only_what_some_order_gives(addends, right, wrong):
    results = np.array(right + wrong, np.float16)
    collective = all_reduce(len(addends), len(results), DType.FP16)
    inputs = [np.full(len(results), x, np.float16) for x in addends]
    masks = wrong_elements(collective, inputs, [results] * len(addends))
    assert masks[0].tolist() == [False] * len(right) + [True] * len(wrong)


@pytest.mark.parametrize("dtype", list(DType))
def test_random_inputs_follow_the_seed_and_differ_between_members(dtype):
    collective = all_reduce(2, 1001, dtype)
    first, second = random_inputs(collective, 7)
    assert first.dtype == NUMPY_DTYPE[dtype]
    assert np.array_equal(bits_of(first), bits_of(random_inputs(collective, 7)[0]))
    assert np.mean(bits_of(first) == bits_of(second)) < 0.02
    assert np.mean(first == random_inputs(collective, 8)[0]) < 0.02
    if dtype in FLOATS:
        assert 0.125 <= np.abs(first).min() < np.abs(first).max() < 2
