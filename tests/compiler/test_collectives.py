"""Compiled programs are right: proved by the verifier, and run against plain NumPy."""

import hashlib
import itertools
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hccl_compiler import Kind, algorithms_for, compile_program, save_program
from hccl_compiler.collective import REDUCING
from hccl_compiler.system import FPGA, MTIA300, SLICE
from hccl_compiler.system_file import override_system
from hccl_compiler.verifier import verify
from rtl.spec.wqe import MAX_LENGTH, MOVE_ONLY_DTYPES, DType, Opcode, ReduceOp
from tests.compiler.support import KIND_AND_ALGORITHM, assert_right, collective, racks_of


@st.composite
def cases(draw, kind):
    ranks = draw(st.integers(1, 8) | st.integers(1, 40))
    group = draw(st.just(range(ranks)) | st.permutations(range(ranks + 3)))[:ranks]
    count = draw(st.sampled_from([0, 1, ranks - 1, ranks + 1, 1023, 1025]) | st.integers(0, 3000))
    dtypes = [dtype for dtype in DType if dtype not in MOVE_ONLY_DTYPES or kind not in REDUCING]
    request = collective(
        kind,
        group,
        count,
        seed=draw(st.integers(0, 99)),
        dtype=draw(st.sampled_from(dtypes)),
        op=draw(st.sampled_from([ReduceOp.SUM, ReduceOp.MIN, ReduceOp.MAX])),
        root=draw(st.integers(0, ranks - 1)),
        in_place=draw(st.booleans()),
    )
    system = draw(st.just(SLICE) | st.integers(1, 16).map(racks_of))
    chunk_bytes = draw(st.none() | st.just(max(4, count // 2))) if ranks <= 8 else None
    return request, system, chunk_bytes


@pytest.mark.parametrize(("kind", "algorithm"), KIND_AND_ALGORITHM + [(k, "auto") for k in Kind])
@settings(max_examples=8, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data(), seed=st.integers(0, 2**16))
def test_agrees_with_numpy_under_shuffled_schedules(kind, algorithm, data, seed):
    request, system, chunk_bytes = data.draw(cases(kind))
    program = compile_program(request, system, algorithm=algorithm, chunk_bytes=chunk_bytes)
    assert_right(program, seed)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(("kind", "algorithm"), KIND_AND_ALGORITHM)
def test_large_collectives_on_uneven_racks_are_proved(kind, algorithm, in_place):
    request = collective(kind, 7, 3_000_017, root=4, in_place=in_place)
    program = compile_program(request, racks_of(3), algorithm=algorithm)
    verify(program, no_rnr=True, same_bits=True)


@pytest.mark.parametrize("kind", list(Kind))
def test_lanes_and_waves_agree_with_numpy(kind):
    request = collective(kind, 4, 400_009, root=1, dtype=DType.INT32)
    program = compile_program(request, MTIA300)
    assert kind == Kind.BARRIER or len(np.unique(program.subgraphs["engine"])) > 1
    assert_right(program)


@pytest.mark.parametrize("kind", [Kind.ALL_GATHER, Kind.REDUCE_SCATTER, Kind.ALL_TO_ALL_V])
def test_many_racks_take_whole_blocks_a_lane(kind):
    request = collective(kind, 95, 20_001, dtype=DType.INT32)
    program = compile_program(request, racks_of(2), algorithm="hierarchical", chunk_bytes=1 << 20)
    assert len(np.unique(program.subgraphs["engine"])) > 1
    verify(program, no_rnr=True)


@pytest.mark.parametrize("kind", [Kind.ALL_REDUCE, Kind.BROADCAST, Kind.REDUCE, Kind.BARRIER])
def test_many_racks_meet_by_a_tree(kind):
    request = collective(kind, 37, 1009, root=20)
    assert_right(compile_program(request, racks_of(3), algorithm="hierarchical"))


@pytest.mark.parametrize("size", [2**31 - 4, 2**31, 2**31 + 4, 2**32 - 4, 2**32, 2**32 + 4])
@pytest.mark.parametrize("chunk_bytes", [None, 2**33])
def test_sizes_around_32_bits_compile_and_verify(size, chunk_bytes):
    kinds = [Kind.ALL_REDUCE, Kind.ALL_GATHER, Kind.ALL_TO_ALL_V, Kind.SEND_RECV]
    stream = [collective(kind, 2, size // 4, in_place=kind == Kind.SEND_RECV) for kind in kinds]
    program = compile_program(stream, SLICE, chunk_bytes=chunk_bytes)
    assert program.wqes["length"].max() <= MAX_LENGTH
    verify(program)


def test_merged_chunks_stay_within_the_longest_message():
    request = collective(Kind.ALL_REDUCE, 16, 2**31)
    program = compile_program(request, SLICE, algorithm="halving_doubling", chunk_bytes=2**33)
    assert MAX_LENGTH // 4 < program.wqes["length"].max() <= MAX_LENGTH
    verify(program)


def test_halving_doubling_merges_neighbouring_chunks():
    request = collective(Kind.ALL_REDUCE, 32, 32 * 256)
    wqes = compile_program(request, SLICE, algorithm="halving_doubling", chunk_bytes=1024).wqes
    data = (wqes["opcode"] == Opcode.WRITE) & (wqes["length"] > 4)
    assert data.sum() / 32 < 2 * 2 * 5  # a range may wrap; unmerged, it would take 2 * 31


@pytest.mark.parametrize("system", [SLICE, FPGA, racks_of(2)], ids=lambda system: system.name)
@pytest.mark.parametrize("triggered", [False, True])
def test_a_stream_runs_on_subgroups_and_the_whole(system, triggered):
    groups = itertools.cycle([(3, 1), range(5), (4,), (2, 4, 0)])
    stream = [
        collective(kind, next(groups), 301, in_place=i % 3 == 0) for i, kind in enumerate(Kind)
    ]
    program = compile_program(stream, system, ranks=6, triggered=triggered)
    assert program.ranks == 6
    assert all((op.trigger is not None) == triggered for op in program.operations)
    assert_right(program)


@pytest.mark.parametrize(
    "overrides",
    [
        {"chip.engines": 2, "chip.nics_per_chiplet": 2, "network.scale_up_nics": 2},
        {"chip.engines": 3},
        {"chip.nics_per_chiplet": 5, "network.scale_up_nics": 5, "chip.engine.subgraph_slots": 2},
        {"chip.nics_per_chiplet": 4, "network.scale_out_nics": 3, "network.rack_size": 2},
        {"network.scale_up_nics": 0, "network.scale_out_nics": 1, "network.rack_size": 2},
        {"chip.nic.work_requests": 16, "chip.nic.regions": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("algorithm", algorithms_for(Kind.ALL_REDUCE))
def test_other_shapes_of_chip_are_right(overrides, algorithm):
    request = collective(Kind.ALL_REDUCE, 5, 1_000_003)
    program = compile_program(request, override_system(SLICE, overrides), algorithm=algorithm)
    verify(program, no_rnr=True, same_bits=True)


def test_buffers_can_be_in_sram():
    program = compile_program(collective(Kind.ALL_REDUCE, 3, 100_000), SLICE, memory="sram")
    sram = SLICE.memory.sram
    assert all(sram.base <= buffer.address < sram.end for buffer in program.buffers)
    assert_right(program)


def test_peers_cannot_write_to_inputs():
    stream = [collective(kind, 3, 1000) for kind in (Kind.ALL_REDUCE, Kind.ALL_GATHER)]
    program = compile_program(stream, SLICE)
    for operation, region in itertools.product(program.operations, program.regions):
        assert not region.address <= operation.inputs[0] < region.address + region.bytes


def test_another_process_compiles_the_same_bytes(tmp_path):
    script = (
        "import sys; import hccl_compiler as h; "
        "stream = [h.Collective(kind=kind, group=tuple(range(20)), count=99_999) "
        "for kind in (h.Kind.ALL_REDUCE, h.Kind.ALL_TO_ALL)]; "
        "h.save_program(h.compile_program(stream, h.load_system('mtia300')), sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "there.hccl"], check=True, timeout=300)
    stream = [collective(kind, 20, 99_999) for kind in (Kind.ALL_REDUCE, Kind.ALL_TO_ALL)]
    save_program(compile_program(stream, MTIA300), tmp_path / "here.hccl")
    assert len({hashlib.sha256(path.read_bytes()).digest() for path in tmp_path.iterdir()}) == 1
