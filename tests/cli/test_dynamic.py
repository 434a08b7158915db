"""Dynamic AllToAllvs and graphs on the command line."""

import json
from pathlib import Path

import numpy as np
import pytest

from hccl_compiler import Graph, compile_graph, save_program
from hccl_compiler.system import SLICE

COMPILE = "compile all_to_all_v --dynamic --ranks 2 --size 8K -o d.hccl"


@pytest.fixture
def files(mtia):
    Path("s.txt").write_text("3 1024\n0 7\n")
    Path("over.txt").write_text("3 1025\n0 7\n")
    Path("one.txt").write_text("3\n")
    np.save("in.npy", np.arange(2 * 1027, dtype=np.float32).reshape(2, -1))
    assert not mtia(COMPILE).status

    def double(rank, x):
        raise AssertionError("a file holds only its name")

    graph = Graph(SLICE, 2)
    y, z = graph.tensor("y", 8), graph.tensor("z", 8)
    graph.compute("first", reads=graph.input("x", 8), writes=y, time_us=2, function=double)
    total = graph.all_reduce(y, name="sum", stream="comm")
    graph.compute("last one", reads=total, writes=z, time_us=1, function=lambda rank, x: x)
    save_program(compile_graph(graph), "g.hccl")
    Path("half.py").write_text("def double(rank, x):\n    return 2 * x\n")
    Path("f.py").write_text("from half import double\nFUNCTIONS = {'last one': double}\n")
    Path("broken.py").write_text("def double(:\n")


@pytest.mark.parametrize("what", ["--program d.hccl", "all_to_all_v --dynamic"])
def test_files_are_laid_out_as_for_a_static_program(mtia, files, what):
    common = "--splits s.txt --input in.npy --engine reference --json --repeat 2 --skew 1 --output"
    static, dynamic = mtia(f"run all_to_all_v {common} a.npy"), mtia(f"run {what} {common} b.npy")
    assert Path("a.npy").read_bytes() == Path("b.npy").read_bytes()
    assert json.loads(dynamic.out)["bytes"] == json.loads(static.out)["bytes"] == 4 * 1031


def test_with_seeded_counts_the_output_is_packed_too(mtia, files):
    ran = mtia("run --program d.hccl --engine reference --output o.npy --json")
    assert 0 < np.load("o.npy")[0].nbytes <= json.loads(ran.out)["bytes"] < 8192


def test_a_count_over_capacity_is_a_fault_of_the_device_and_a_refusal_by_the_model(mtia, files):
    for engine, status in (("reference", 1), ("model", 2)):
        ran = mtia(f"run --program d.hccl --splits over.txt --engine {engine}")
        assert ran.status == status
        assert "OVER_CAPACITY" in ran.err
        assert "member 0 sends 1,025 elements to member 1" in ran.err


def test_bench_gives_the_real_bytes_out_of_place(mtia):
    ran = mtia("bench all_to_all_v --dynamic -b 64K -n 2 --engine model --json")
    [run] = json.loads(ran.out)["runs"]
    assert run["bytes"] < 1 << 16
    assert run["algbw"] == pytest.approx(run["bytes"] / run["time_us"] / 1000)
    assert ran.err.splitlines()[-1].split()[0] == str(run["bytes"])


def test_a_graph_takes_its_functions_from_a_file(mtia, files):
    ran = mtia("run --program g.hccl --functions f.py --engine reference")
    assert not ran.status
    assert "sum: all_reduce, 32 B of fp32" in ran.out
    assert "right: agrees with NumPy" in ran.out
    timed = json.loads(mtia("run --program g.hccl --engine model --json --trace t.json").out)
    assert [(task["name"], round(task["time_us"])) for task in timed["tasks"]] == [
        ("first", 2),
        ("last one", 1),
    ]
    assert timed["busbw"] is None
    assert '"name":"last one"' in Path("t.json").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run all_reduce --dynamic", "--dynamic has no meaning with all_reduce"),
        ("run all_to_all_v --dynamic --in-place", "--in-place has no meaning with --dynamic"),
        ("run all_to_all_v --dynamic --system h100", "--dynamic has no meaning with --system"),
        ("run all_to_all_v --dynamic --input in.npy", "with --input needs --splits"),
        ("run all_reduce --functions f.py", "--functions has no meaning"),
        ("run --program d.hccl --dynamic", "--dynamic has no meaning with a compiled"),
        ("run --program d.hccl --splits one.txt", "is for 2 ranks, but --splits gives 1"),
        ("run --program d.hccl --splits over.txt --input in.npy", "needs (2, 1028)"),
        ("run --program d.hccl --functions f.py", "no task of the program names a function"),
        ("run --program g.hccl", "task 'first' needs the function 'double'"),
        ("run --program g.hccl --functions half.py", "which half.py lacks; put it in FUNCTIONS"),
        ("run --program g.hccl --functions broken.py", "raised SyntaxError"),
        ("run --program g.hccl --functions none.py", "cannot read none.py"),
        ("run --program g.hccl --functions f.py --splits s.txt", "one dynamic all_to_all_v"),
        ("run --program g.hccl --functions f.py --output o.npy", "not a graph"),
        ("run --program g.hccl --functions f.py --trace f.py", "f.py"),
        (f"{COMPILE} --splits s.txt", "has no splits"),
        (f"{COMPILE} --explain", "only one algorithm"),
        ("bench all_to_all_v --dynamic --placement in", "never in place"),
    ],
)
def test_options_that_do_not_fit_together_are_refused(mtia, files, line, message):
    ran = mtia(line)
    assert ran.status == 2
    assert message in ran.err
