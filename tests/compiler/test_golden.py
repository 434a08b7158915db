"""The compiler writes the same .hccl files as the release did, byte for byte.

A change that is meant to alter programs must say so by changing these digests.
"""

import hashlib
import random

import pytest

from hccl_compiler import Kind, algorithms_for, compile_program, save_program
from hccl_compiler.system import FPGA, MTIA300, SLICE
from rtl.spec.wqe import DType
from tests.compiler.support import collective, racks_of

# The system, the ranks, the count, the collective's other fields, and the compiler's options.
SETTINGS = [
    (SLICE, 4, 1000, {}, {}),
    (FPGA, 3, 5000, {"in_place": True}, {"chunk_bytes": 2048, "memory": "sram"}),
    (MTIA300, 5, 1 << 21, {"dtype": DType.BF16, "root": 2}, {"triggered": True}),
    (racks_of(3), random.Random(1).sample(range(9), 7), 30_001, {"in_place": True}, {}),
]
DIGESTS = {
    "all_reduce": "7aa7ecd7e65d1ba8",
    "reduce_scatter": "3f7879dde9942942",
    "all_gather": "8d5ab013f464023b",
    "all_to_all": "0b5e9e1dd36cae34",
    "all_to_all_v": "3dee82da4280331e",
    "broadcast": "ca32af28ee4db841",
    "reduce": "2db214bea47dcca7",
    "gather": "355ced2fbbea674c",
    "scatter": "12271a7d0e04bab8",
    "send_recv": "0bb0df15c292a1cf",
    "barrier": "b9d6bc02d129af4a",
    "stream": "7343a1cc5c3d30e6",
}


def digest(programs, path):
    together = hashlib.sha256()
    for program in programs:
        save_program(program, path)
        together.update(path.read_bytes())
    return together.hexdigest()[:16]


def programs_of(kind):
    for system, group, count, fields, options in SETTINGS:
        for algorithm in ("auto", *algorithms_for(kind)):
            request = collective(kind, group, count, **fields)
            yield compile_program(request, system, algorithm=algorithm, **options)


@pytest.mark.parametrize("kind", Kind)
def test_every_algorithm_compiles_to_the_released_bytes(kind, tmp_path):
    assert digest(programs_of(kind), tmp_path / "program.hccl") == DIGESTS[kind]


def stream_on_many_racks():
    """On so many racks, waves take whole blocks."""
    stream = [collective(kind, 64, 4096) for kind in (Kind.ALL_TO_ALL, Kind.REDUCE_SCATTER)]
    return [compile_program(stream, racks_of(2))]


def test_a_stream_on_many_racks_compiles_to_the_released_bytes(tmp_path):
    assert digest(stream_on_many_racks(), tmp_path / "program.hccl") == DIGESTS["stream"]
