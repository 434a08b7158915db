"""Streams and tasks, and the judging of programs that have tensors."""

from dataclasses import replace

import numpy as np
import pytest

from hccl_compiler.builder import ProgramBuilder
from hccl_compiler.collective import Collective
from hccl_compiler.errors import HcclError
from hccl_compiler.system import FPGA, SLICE
from sim.reference._ledger import Ledger
from sim.reference.engine import ProgramFaultError, run_launches, run_reference
from sim.reference.scoreboard import count_wrong, seeded_inputs


def chain(*, function=lambda rank, x: x // 2 + rank, joins=((0,), (1,)), copied=16):
    """On each of two ranks, in three streams: y = f(x), z = a copy of y, and w = -z."""
    builder = ProgramBuilder(SLICE, 2)
    builder.launch_counter()
    buffers = [builder.buffer(name, 16) for name in "xyzw"]
    x, y, z, w = (builder.tensor(b, "int32", is_input=b.name == "x") for b in buffers)
    first = builder.task("first", function, reads=(x,), writes=(y,))
    last = builder.task("last", lambda rank, z: -z, reads=(z,), writes=(w,))
    for rank in range(2):
        alone = Collective(kind="all_gather", group=[rank], count=4, dtype="int32")
        builder.operation(alone, buffers[y].address, buffers[z].address)
        builder.packet(rank, 0, stream=2, task=first)
        builder.packet(rank, 1, stream=1, after=joins[0], operation=rank)
        builder.subgraph(rank, packet=1).copy(buffers[z].address, buffers[y].address, copied)
        builder.packet(rank, 2, stream=3, after=joins[1], task=last)
    return builder.build()


def wrong_by_seed(program):
    inputs = seeded_inputs(program, 1)
    runs = (run_reference(program, inputs, seed=seed) for seed in range(10))
    return [count_wrong(program, inputs, outputs, against_reference=False) for outputs in runs]


@pytest.mark.parametrize("seed", [None, 1, 2, 3])
def test_semaphores_order_streams_in_every_launch(seed):
    program = chain()
    inputs = [seeded_inputs(program, launch) for launch in range(5)]
    for [x], outputs in zip(inputs, run_launches(program, inputs, seed=seed), strict=True):
        assert np.array_equal(outputs[3], [-(x[rank] // 2 + rank) for rank in range(2)])
        assert count_wrong(program, [x], outputs) == 0


@pytest.mark.parametrize("joins", [((), (1,)), ((0,), ())])
def test_shuffling_exposes_a_missing_dependency(joins):
    assert any(wrong_by_seed(chain(joins=joins)))


def test_a_deadlock_says_which_semaphore_each_stream_waits_for():
    program = replace(chain(joins=((2,), (1,))), streams=("a", "b", "c", "d"))
    message = r"rank 0, stream 1 \(b\), packet 1 .* of stream 3 \(d\), now 0, to reach 1"
    with pytest.raises(ProgramFaultError, match=message):
        run_reference(program, seeded_inputs(program, 1))


def test_a_stream_that_the_chip_lacks_is_a_fault():
    program = replace(chain(), system=FPGA)
    with pytest.raises(ProgramFaultError, match=r"stream 2, packet 0: .* no such stream"):
        run_reference(program, seeded_inputs(program, 1))


def test_streams_share_an_engines_slots():
    builder = ProgramBuilder(SLICE, 1)
    flag = builder.buffer("flag", 4, initial=b"").address
    for _ in range(SLICE.chip.engine.subgraph_slots):
        builder.subgraph(0, packet=0, engine=0, window=1).wait(flag, 1)
    builder.packet(0, 1, stream=1)
    builder.subgraph(0, packet=1, engine=0).set(flag, 1)
    with pytest.raises(ProgramFaultError, match=r"stream 1, .* waits for a slot"):
        run_reference(builder.build(), [])


def test_a_fault_is_counted_where_it_is_made_and_not_in_what_follows():
    assert set(wrong_by_seed(chain(copied=12))) == {2}


@pytest.mark.parametrize(("tensor", "wrong"), [(0, 2), (1, 2), (2, 2), (3, 1)])
def test_numpy_alone_rejects_a_changed_element_of_any_tensor(tensor, wrong):
    program = chain()
    inputs = seeded_inputs(program, 1)
    outputs = [[array.copy() for array in arrays] for arrays in run_reference(program, inputs)]
    outputs[tensor][1][2] ^= 4
    assert count_wrong(program, inputs, outputs, against_reference=False) == wrong

    ledger = Ledger(program, lambda launch: inputs, 2, check=True)
    for rank in range(2):
        ledger.add(0, {(index, rank): arrays[rank] for index, arrays in enumerate(outputs)})
    assert ledger.wrong == wrong


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda rank, x: 1 // 0, "raised ZeroDivisionError"),
        (lambda rank, x: x[:3], r"shape \(3,\) for tensor 'y', which has 4 elements"),
        (lambda rank, x: (x, x), "writes 1 tensor, but its function returned 2"),
        (lambda rank, x: None, "returned 0"),
        (lambda rank, x: "text", "no array of real numbers"),
        (lambda rank, x: np.full(4, 0.5), "returned 0.5 for tensor 'y', which holds int32"),
        (lambda rank, x: np.full(4, 2**31), "which holds int32"),
    ],
)
def test_a_function_that_fails_is_named(function, message):
    program = chain(function=function)
    with pytest.raises(HcclError, match=f"task 'first' on rank 0 .*{message}"):
        run_reference(program, seeded_inputs(program, 1))


def test_a_task_with_no_function_writes_zeros_and_a_missing_one_is_an_error():
    program = chain(function=None)
    inputs = seeded_inputs(program, 1)
    assert not np.any(run_reference(program, inputs)[1])
    with pytest.raises(HcclError, match="needs the function 'last'"):
        run_reference(replace(program, functions={}), inputs)
