"""Compiled programs can be launched again and again, and share their scratch space."""

import numpy as np
import pytest

from hccl_compiler import Kind, compile_program
from hccl_compiler.system import FPGA, MTIA300, SLICE
from hccl_compiler.verifier import verify
from rtl.spec.wqe import Opcode
from tests.compiler.support import KIND_AND_ALGORITHM, collective, racks_of
from tests.relaunchable import wrong_launches

MIB = 1 << 20


def bytes_in(program, name):
    return sum(buffer.bytes for buffer in program.buffers if name in buffer.name)


@pytest.mark.parametrize(("kind", "algorithm"), KIND_AND_ALGORITHM)
def test_every_algorithm_is_right_with_ranks_far_apart(kind, algorithm):
    request = collective(kind, 5, 100, root=3)
    assert not wrong_launches(compile_program(request, racks_of(3), algorithm=algorithm), 5, 1)


@pytest.mark.parametrize("kind", [Kind.ALL_REDUCE, Kind.REDUCE_SCATTER, Kind.REDUCE])
def test_later_waves_wait_for_room_that_collectives_share(kind):
    groups = range(4), (3, 1, 0), range(4)
    stream = [collective(kind, group, 12_000, in_place=len(group) == 3) for group in groups]
    program = compile_program(stream, FPGA, chunk_bytes=1000)
    assert bytes_in(program, "landing") and bytes_in(program, "0.scratch")
    assert not bytes_in(program, "2.scratch")
    verify(program, no_rnr=True, same_bits=True)
    assert not wrong_launches(program, 5, 2)


def test_a_long_list_needs_the_scratch_space_of_one_collective():
    request = collective(Kind.ALL_REDUCE, 16, 256 * MIB)
    one, five = (compile_program([request] * count, MTIA300) for count in (1, 5))
    assert 0 < bytes_in(five, "scratch") == bytes_in(one, "scratch") < 1024 * MIB
    assert not bytes_in(five, "landing")  # to wait for the peers is nothing beside 2 ms


def test_a_collective_that_only_just_fits_does_not_alternate():
    program = compile_program(collective(Kind.REDUCE_SCATTER, 4, 31 * MIB), FPGA)
    assert not bytes_in(program, "landing")
    verify(program)


def test_a_small_all_reduce_takes_one_wqe_a_peer_and_three_more():
    request = collective(Kind.ALL_REDUCE, 16, 16)
    program = compile_program(request, SLICE, algorithm="one_shot")
    first = program.wqes[: program.subgraphs["count"][0]]
    assert first["opcode"].tolist() == [
        Opcode.SET,
        *[Opcode.WRITE] * 15,
        Opcode.WAIT,
        Opcode.REDUCE,
    ]
    assert first["count"][-2:].tolist() == [15, 16]


def test_a_wait_for_very_many_is_split_at_its_limit_and_at_pages():
    program = compile_program(collective(Kind.GATHER, 700, 1), racks_of(700), algorithm="direct")
    root = program.wqes[: program.subgraphs["count"][program.subgraphs["rank"] == 0].sum()]
    counts = root["count"][root["opcode"] == Opcode.WAIT].astype(np.int64)
    assert (counts.sum(), counts.max()) == (699, 128)
    verify(program)


@pytest.mark.parametrize(("count", "times"), [(1024, 35), (8192, 10)])
def test_landing_space_leaves_sram_to_the_outputs_of_a_list(count, times):
    stream = [collective(Kind.ALL_REDUCE, 2, count)] * times
    program = compile_program(stream, FPGA, memory="sram")
    assert all(each.outputs[0] < FPGA.memory.sram.end for each in program.operations)
    verify(program)
