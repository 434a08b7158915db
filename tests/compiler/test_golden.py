"""The compiler writes the same .hccl files from commit to commit, byte for byte.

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
    "all_reduce": "50f8b59752c5510a",
    "reduce_scatter": "8a893a84cbaae696",
    "all_gather": "9f0ceb7d20b13a23",
    "all_to_all": "50337b92d151ef4b",
    "all_to_all_v": "9a241f6277ce923f",
    "broadcast": "8f9c5bb8d57e99f7",
    "reduce": "ee9f704cf075f71d",
    "gather": "f7e4ed4c0f10c552",
    "scatter": "9a4cd7b32e39c699",
    "send_recv": "fdba42368b2506ed",
    "barrier": "eee06bf5656c5a3b",
    "stream": "33869f42e0cc1b36",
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
def test_every_algorithm_compiles_to_the_recorded_bytes(kind, tmp_path):
    assert digest(programs_of(kind), tmp_path / "program.hccl") == DIGESTS[kind]


def stream_on_many_racks():
    """On so many racks, waves take whole blocks."""
    stream = [collective(kind, 64, 4096) for kind in (Kind.ALL_TO_ALL, Kind.REDUCE_SCATTER)]
    return [compile_program(stream, racks_of(2))]


def test_a_stream_on_many_racks_compiles_to_the_recorded_bytes(tmp_path):
    assert digest(stream_on_many_racks(), tmp_path / "program.hccl") == DIGESTS["stream"]
