"""A request that makes no sense is refused, naming the cause."""

import subprocess
import sys

import numpy as np
import pytest

import hccl_compiler
from hccl_compiler import Collective, HcclError, Kind, agreed_splits, compile_program
from hccl_compiler.system import SLICE
from rtl.spec.wqe import DType, ReduceOp
from tests.compiler.support import assert_right

VARIABLE = {"kind": Kind.ALL_TO_ALL_V}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"kind": "shuffle"}, "kind must be a Kind"),
        ({"group": ()}, "a group has 1 to 4096 ranks"),
        ({"group": (0, 4096)}, "a rank must be a whole number from 0 to 4,095"),
        ({"group": (0, -1)}, "a rank must be"),
        ({"group": (1, 0, 1)}, "rank 1 is in the group 2 times"),
        ({"count": -1}, "count must be"),
        ({"count": 1.5}, "count must be"),
        ({"count": 2**70}, "count must be"),
        ({"root": 2}, "root must be a whole number from 0 to 1"),
        ({"dtype": 9}, "dtype must be a DType"),
        ({"dtype": "bf61"}, "dtype must be a DType .*did you mean bf16"),
        ({"dtype": DType.UINT8}, "cannot reduce uint8"),
        ({"op": ReduceOp.COPY}, "needs sum, min or max"),
        ({"splits": ((1, 1), (1, 1))}, "only all_to_all_v takes splits"),
        (VARIABLE, "needs splits"),
        ({**VARIABLE, "splits": ((1, 1),)}, "a row for each of 2 members"),
        ({**VARIABLE, "splits": ((1, 1), (1,))}, "row 1 of the splits has 1 counts"),
        ({**VARIABLE, "splits": ((1, -1), (1, 1))}, "row 0, column 1 of the splits"),
        ({**VARIABLE, "splits": ((1, 1), (0.5, 1))}, "row 1, column 0 of the splits"),
    ],
)
def test_a_bad_collective_is_refused(fields, message):
    request = Collective(**{"kind": Kind.ALL_REDUCE, "group": (0, 1), "count": 4, **fields})
    with pytest.raises(HcclError, match=message):
        compile_program(request, SLICE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algorithm": "rnig"}, r"unknown algorithm 'rnig' \(did you mean ring\?\)"),
        ({"algorithm": "one_shot"}, "one_shot cannot perform all_gather; choose from auto, direct"),
        ({"ranks": 2}, "includes rank 2, but there are only 2 ranks"),
        ({"ranks": 5000}, "1 to 4096 ranks"),
        ({"memory": "dram"}, "memory must be hbm or sram"),
        ({"chunk_bytes": 0}, "cannot hold an element"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(HcclError, match=message):
        compile_program(Collective(kind=Kind.ALL_GATHER, group=(0, 2), count=4), SLICE, **options)


def test_an_empty_stream_is_refused():
    with pytest.raises(HcclError, match="no collective"):
        compile_program([], SLICE)


def test_splits_that_disagree_name_the_pair():
    sends = [[1, 2, 3], [4, 5, 6], [7, 8, 9]]
    receives = np.array(sends).T.tolist()
    assert agreed_splits(sends, receives) == ((1, 2, 3), (4, 5, 6), (7, 8, 9))
    receives[2][1] = 60
    with pytest.raises(HcclError, match="member 1 sends 6 elements to member 2, which expects 60"):
        agreed_splits(sends, receives)


def test_numpy_integers_and_other_spellings_are_accepted():
    request = Collective(kind=Kind.ALL_REDUCE, group=tuple(np.arange(3)), count=np.int32(7))
    assert_right(compile_program(request, SLICE, algorithm="Halving-Doubling"))


def test_the_package_imports_its_api_on_first_use():
    script = "import sys, hccl_compiler; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
    assert all(getattr(hccl_compiler, name).__name__ == name for name in dir(hccl_compiler))


def test_the_supported_api_imports():
    names = {}
    exec("from hccl_compiler import *", names)
    assert names.keys() - {"__builtins__"} == set(hccl_compiler.__all__)
    assert (names["DType"], names["ReduceOp"]) == (DType, ReduceOp)


def test_names_stand_for_kinds_types_and_reductions():
    named = Collective(kind="AllReduce", group=(0, 1), count=8, dtype="bfloat16", op="max")
    assert named.kind is Kind.ALL_REDUCE and named.dtype is DType.BF16 and named.op is ReduceOp.MAX
    by_name, by_member = (hccl_compiler.ProgramBuilder(SLICE, 1).subgraph(0) for _ in range(2))
    by_name.reduce(0, 0, 0, 8, "bf16", "max")
    by_member.reduce(0, 0, 0, 8, DType.BF16, ReduceOp.MAX)
    assert by_name.rows() == by_member.rows()


def test_a_size_is_rounded_as_nccl_tests_rounds_it():
    gather = Collective.of_size("all_gather", 40, 32 << 20, dtype="bf16")
    assert gather.output_count(0) * 2 == 33_553_920  # as its logs print for 40 ranks
    assert Collective.of_size("all_reduce", (2, 5), 1001).count == 250
    assert Collective.of_size("barrier", 4, 1024).count == 0
    splits = np.array(Collective.of_size("all_to_all_v", 4, 1024, seed=3).splits)
    assert splits.shape == (4, 4) and 0 <= splits.min() < splits.max() <= 128
