"""Compiled programs pass, and damage to them is caught. The reference engine is the judge."""

import random
from dataclasses import replace

import numpy as np
import pytest

from hccl_compiler import Collective, Kind, algorithms_for, compile_program
from hccl_compiler.system import MTIA300, SLICE
from hccl_compiler.system_file import override_system
from rtl.spec.wqe import DType, Flow, Opcode, ReduceOp
from sim.reference.engine import ProgramFaultError, run_reference
from sim.reference.oracle import random_inputs, wrong_elements
from tests.verifier.programs import edited, one_shot, verdict

TWO_RACKS = override_system(MTIA300, {"network.rack_size": 2})
each_algorithm = pytest.mark.parametrize("algorithm", algorithms_for(Kind.ALL_REDUCE))


def all_reduce(algorithm):
    collective = Collective(kind=Kind.ALL_REDUCE, group=(0, 1, 2, 3), count=64, dtype=DType.INT32)
    system = TWO_RACKS if algorithm == "hierarchical" else SLICE
    return compile_program(collective, system, algorithm=algorithm, chunk_bytes=32)


def some(indices, most=25):
    indices = list(indices)
    assert indices
    return random.Random(0).sample(indices, min(most, len(indices)))


def ever_fails(program, seeds=range(4)):
    collective = program.operations[0].collective
    inputs = random_inputs(collective, 0)
    try:
        runs = [run_reference(program, [inputs], seed=seed)[0] for seed in seeds]
    except ProgramFaultError:
        return True
    return any(np.any(wrong_elements(collective, inputs, outputs)) for outputs in runs)


def assert_caught_unless_harmless(mutants):
    passed = [mutant for mutant in mutants if verdict(mutant) == "right"]
    assert not any(ever_fails(mutant) for mutant in passed)
    assert len(passed) < len(mutants)


def without_dependencies(program):
    wqes = program.wqes
    waits = np.flatnonzero(wqes["opcode"] == Opcode.WAIT)
    return [
        *(edited(program, "wqes", i, wqe_sync=0) for i in np.flatnonzero(wqes["wqe_sync"])),
        *(edited(program, "wqes", i, flow=0) for i in np.flatnonzero(wqes["flow"])),
        *(edited(program, "wqes", i, opcode=Opcode.NOP) for i in waits),
    ]


def with_wqe_twice(program, index):
    """The copy runs alone, so that only the result can be wrong."""
    wqes = np.insert(program.wqes, index, program.wqes[index])
    wqes["flow"][index : index + 2] = Flow.SYNC | Flow.FENCE
    subgraphs = program.subgraphs.copy()
    own = np.searchsorted(subgraphs["first"], index, side="right") - 1
    after = np.arange(index + 1, subgraphs["first"][own] + subgraphs["count"][own] + 1, dtype=int)
    wqes["wqe_sync"][after] += wqes["wqe_sync"][after] >= after - index
    subgraphs["count"][own] += 1
    subgraphs["first"][own + 1 :] += 1
    return replace(program, wqes=wqes, subgraphs=subgraphs)


@pytest.mark.parametrize("kind", Kind)
@pytest.mark.parametrize("in_place", [False, True])
def test_compiled_programs_pass_every_check(kind, in_place):
    splits = tuple(tuple((a * b) % 4 * 50 for b in range(5)) for a in range(5))
    collective = Collective(
        kind=kind,
        group=(4, 0, 2, 1, 5),
        count=1009,
        root=2,
        splits=splits if kind == Kind.ALL_TO_ALL_V else None,
        in_place=in_place,
    )
    for algorithm in algorithms_for(kind):
        program = compile_program(
            [collective] * 2, TWO_RACKS, algorithm=algorithm, triggered=in_place
        )
        assert verdict(program, no_rnr=True, same_bits=True) == "right", algorithm


@pytest.mark.parametrize("size", [2**31 - 4, 2**31 + 4, 2**32 - 4, 2**32 + 4])
@pytest.mark.parametrize("kind", [Kind.ALL_REDUCE, Kind.ALL_GATHER, Kind.SEND_RECV])
def test_sizes_either_side_of_32_bits_verify(kind, size):
    collective = Collective(kind=kind, group=(0, 1), count=size // 4)
    program = compile_program(collective, SLICE, chunk_bytes=size)
    assert verdict(program, no_rnr=True) == "right"
    [operation] = program.operations
    longest = program.wqes["length"].argmax()
    assert verdict(edited(program, "wqes", longest, length=4)) != "right", operation.algorithm


def test_every_dependency_of_a_program_with_none_to_spare_is_missed():
    for mutant in without_dependencies(one_shot(4)):
        assert verdict(mutant).startswith("data race")


@each_algorithm
def test_dropping_a_needed_dependency_is_caught(algorithm):
    assert_caught_unless_harmless(some(without_dependencies(all_reduce(algorithm)), 40))


@each_algorithm
@pytest.mark.parametrize("field", ["source", "target"])
def test_swapping_two_offsets_is_caught(algorithm, field):
    program = all_reduce(algorithm)
    wqes = program.wqes
    alike = (wqes["opcode"][1:] == wqes["opcode"][:-1]) & (wqes[field][1:] != wqes[field][:-1])
    assert_caught_unless_harmless(
        [
            edited(program, "wqes", [i, i + 1], **{field: wqes[field][[i + 1, i]]})
            for i in some(np.flatnonzero(alike))
        ]
    )


def test_removing_a_recv_is_caught():
    program = one_shot(4)
    for index in some(np.flatnonzero(program.wqes["opcode"] == Opcode.RECV)):
        assert verdict(edited(program, "wqes", index, opcode=Opcode.NOP)).startswith("deadlock")


@each_algorithm
def test_removing_a_message_or_the_waits_that_receive_it_is_caught(algorithm):
    program = all_reduce(algorithm)
    wqes = program.wqes
    data = np.isin(wqes["opcode"], [Opcode.SEND, Opcode.WRITE]) & (wqes["length"] > 4)
    for index in some(np.flatnonzero(data)):
        assert verdict(edited(program, "wqes", index, opcode=Opcode.NOP)) != "right"
    for subgraph in program.subgraphs:
        own = np.arange(subgraph["first"], subgraph["first"] + subgraph["count"], dtype=int)
        if len(waits := own[wqes["opcode"][own] == Opcode.WAIT]):
            assert verdict(edited(program, "wqes", waits, opcode=Opcode.NOP)) != "right"


@each_algorithm
def test_reducing_twice_is_caught(algorithm):
    program = all_reduce(algorithm)
    wqes = program.wqes
    adds = (wqes["opcode"] == Opcode.REDUCE) & (wqes["op"] == ReduceOp.SUM)
    for index in some(np.flatnonzero(adds)):
        wqe = wqes[index]
        other = wqe["source"] if wqe["operand"] == wqe["target"] else wqe["operand"]
        twice = with_wqe_twice(program, index)
        mutant = edited(twice, "wqes", index + 1, source=wqe["target"], operand=other)
        assert "counts an input twice" in verdict(mutant)
