"""Compiled programs pass, and damage to them is caught. The reference engine is the judge."""

import random
import re
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from hccl_compiler import Collective, Kind, algorithms_for, compile_program
from hccl_compiler.system import MTIA300, SLICE
from hccl_compiler.system_file import override_system
from rtl.spec.wqe import ALTERNATES, DType, Flow, Opcode, ReduceOp
from tests.relaunchable import fails_with_skew
from tests.verifier.programs import edited, one_shot, verdict, with_fields_changed, without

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


def assert_caught_unless_harmless(mutants):
    passed = [mutant for mutant in mutants if verdict(mutant) == "right"]
    assert not any(fails_with_skew(mutant, seeds=2, launches=4) for mutant in passed)
    assert len(passed) < len(mutants)


def without_dependencies(program):
    wqes = program.wqes
    waits = np.flatnonzero(wqes["opcode"] == Opcode.WAIT)
    return [
        *(edited(program, "wqes", i, wqe_sync=0) for i in np.flatnonzero(wqes["wqe_sync"])),
        *(edited(program, "wqes", i, flow=0) for i in np.flatnonzero(wqes["flow"])),
        *(without(program, i) for i in waits),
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
    pairs = [
        [a, b]
        for opcode in (Opcode.WRITE, Opcode.REDUCE)
        for a, b in pairwise(np.flatnonzero((wqes["opcode"] == opcode) & (wqes["length"] > 0)))
        if wqes[field][a] != wqes[field][b]
    ]
    assert_caught_unless_harmless(
        [edited(program, "wqes", pair, **{field: wqes[field][pair[::-1]]}) for pair in some(pairs)]
    )


def test_removing_a_recv_is_caught():
    program = one_shot(4)
    for index in some(np.flatnonzero(program.wqes["opcode"] == Opcode.RECV)):
        assert verdict(without(program, index)).startswith("deadlock")


@each_algorithm
def test_removing_a_message_or_the_waits_that_receive_it_is_caught(algorithm):
    program = all_reduce(algorithm)
    wqes = program.wqes
    data = np.isin(wqes["opcode"], [Opcode.SEND, Opcode.WRITE]) & (wqes["length"] > 4)
    for index in some(np.flatnonzero(data)):
        assert verdict(without(program, index)) != "right"
    for subgraph in program.subgraphs:
        own = np.arange(subgraph["first"], subgraph["first"] + subgraph["count"], dtype=int)
        if len(waits := own[wqes["opcode"][own] == Opcode.WAIT]):
            assert verdict(without(program, waits)) != "right"


@each_algorithm
def test_reducing_twice_is_caught(algorithm):
    program = all_reduce(algorithm)
    wqes = program.wqes
    adds = (wqes["opcode"] == Opcode.REDUCE) & (wqes["op"] == ReduceOp.SUM)
    for index in some(np.flatnonzero(adds)):
        wqe = wqes[index]
        other = "source" if wqe["operand"] == wqe["target"] else "operand"
        copied = {"source": "target", "operand": other, "target": "target"}
        fields = {field: wqe[old] for field, old in copied.items()}
        mode = sum(ALTERNATES[x] for x, old in copied.items() if int(wqe["mode"]) & ALTERNATES[old])
        twice = with_wqe_twice(program, index)
        mutant = edited(twice, "wqes", index + 1, count=0, mode=mode, **fields)
        assert "counts an input twice" in verdict(mutant)


@each_algorithm
def test_changing_a_mode_a_count_a_place_or_a_stride_is_caught(algorithm):
    assert_caught_unless_harmless(some(with_fields_changed(all_reduce(algorithm)), 60))


@pytest.mark.parametrize("kind", [Kind.BROADCAST, Kind.ALL_GATHER, Kind.ALL_REDUCE])
def test_dropping_a_grant_is_caught(kind):
    collective = Collective(kind=kind, group=(0, 1, 2), count=1 << 26)
    program = compile_program(collective, SLICE, algorithm="direct")
    wqes = program.wqes
    grants = wqes["operand"][(wqes["opcode"] == Opcode.WRITE) & (wqes["length"] == 0)]
    waits = np.flatnonzero((wqes["opcode"] == Opcode.WAIT) & np.isin(wqes["source"], grants))
    for index in some(waits, 5):
        assert re.match("relaunch|data race", verdict(without(program, index)))
