import json
from pathlib import Path

import pytest

ALGORITHMS = """
def star(plan):
    plan.reduce(plan.rank, 0)
    plan.copy(0, plan.rank)

def forgetful(plan):
    plan.reduce(plan.rank, 0)

def broken(plan):
    plan.redcue(plan.rank, 0)

def quits(plan):
    raise SystemExit(0)

from hccl_compiler import Algorithm
uncounted = Algorithm("uncounted", star, chunks=lambda kind, rack: None)
"""


@pytest.fixture(autouse=True)
def algorithms(mtia):
    Path("mine.py").write_text(ALGORITHMS)


def test_run_and_bench_take_an_algorithm_from_a_file(mtia):
    options = "all_reduce --algorithm mine.py:star --engine reference --json"
    run = json.loads(mtia(f"run {options} --size 4K").out)
    runs = json.loads(mtia(f"bench {options} -b 4K").out)["runs"]
    assert [(each["algorithm"], each["wrong"]) for each in (run, *runs)] == [("star", 0)] * 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("mine.py:stra", "did you mean star"),
        ("mine.py", "name the algorithm in the file too"),
        ("mine.py:broken", "mine.py, line 10: broken raised AttributeError"),
        ("mine.py:quits", "line 13: quits raised SystemExit"),
        ("mine.py:uncounted", "uncounted raised TypeError"),
        ("mine.py:forgetful", "rank"),
        ("mine.py:star --output mine.py", "would overwrite mine.py"),
    ],
)
def test_a_bad_algorithm_is_refused_by_its_cause(mtia, options, cause):
    done = mtia(f"run all_reduce --size 4K --engine reference --algorithm {options}")
    assert (done.status, cause in done.err) == (2, True), done.err
