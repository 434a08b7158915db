"""The compiler gives the same programs from commit to commit, byte for byte.

A change that is meant to alter programs must say so by changing these digests.
"""

import hashlib
import random

import pytest

from hccl_compiler import Kind, algorithms_for, compile_program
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
    "all_reduce": "88887151fe529846",
    "reduce_scatter": "11e3ecf6a37461b2",
    "all_gather": "82093b68ee79c0f2",
    "all_to_all": "ab014a18aad0823d",
    "all_to_all_v": "02f4c1632e6d788d",
    "broadcast": "35fc9940237d95dc",
    "reduce": "bd630a6a81de1ac4",
    "gather": "ff7e7adfda2ab645",
    "scatter": "7a860683c310bdd0",
    "send_recv": "40f33145fa4905ee",
    "barrier": "f6f953d1d06f6aae",
    "stream": "81cb358e09507d3b",
}


def digest(programs):
    together = hashlib.sha256()
    for each in programs:
        for table in (each.wqes, each.subgraphs, each.connections):
            together.update(table.tobytes())
        together.update(repr((each.buffers, each.regions, each.code_address)).encode())
    return together.hexdigest()[:16]


def programs_of(kind):
    for system, group, count, fields, options in SETTINGS:
        for algorithm in ("auto", *algorithms_for(kind)):
            request = collective(kind, group, count, **fields)
            yield compile_program(request, system, algorithm=algorithm, **options)


@pytest.mark.parametrize("kind", Kind)
def test_every_algorithm_compiles_to_the_recorded_bytes(kind):
    assert digest(programs_of(kind)) == DIGESTS[kind]


def stream_on_many_racks():
    """On so many racks, waves take whole blocks."""
    stream = [collective(kind, 64, 4096) for kind in (Kind.ALL_TO_ALL, Kind.REDUCE_SCATTER)]
    return [compile_program(stream, racks_of(2))]


def test_a_stream_on_many_racks_compiles_to_the_recorded_bytes():
    assert digest(stream_on_many_racks()) == DIGESTS["stream"]
