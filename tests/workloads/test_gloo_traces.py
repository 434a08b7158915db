"""Traces that the installed PyTorch records of real jobs give the calls that the jobs made."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from hccl_compiler.collective import Collective
from sim.baseline.system import H100
from sim.workloads import load_workload, replay


def on_all(kind, **fields):
    return Collective(kind=kind, group=range(3), **fields)


def message(sender, receiver, count):
    return Collective(kind="all_to_all_v", group=(sender, receiver), splits=[[0, count], [0, 0]])


CALLS = {
    "every_collective": [
        on_all("broadcast", count=80, dtype="uint8", root=2),
        on_all("all_gather", count=5),
        on_all("reduce_scatter", count=8),
        on_all("all_to_all_v", splits=[[4, 8, 12]] * 3),
        on_all("reduce", count=11, dtype="bf16", root=1),
        on_all("gather", count=12, root=2),
        on_all("scatter", count=13, root=1),
        on_all("barrier"),
    ],
    "messages": [
        message(0, 1, 100),
        message(1, 2, 200),
        *(message(rank, (rank + 1) % 3, 7) for rank in range(3)),
    ],
    "ddp": [on_all("all_reduce", count=42 + 21)],
    "fsdp": [on_all(kind, count=n) for kind in ("all_gather", "reduce_scatter") for n in (14, 7)],
    "subgroup": [
        Collective(kind="all_reduce", group=(0, 2), count=20),
        on_all("all_reduce", count=30),
    ],
}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gloo")
    command = [sys.executable, Path(__file__).with_name("gloo_jobs.py"), folder]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        command, env=os.environ | settings, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return folder


def test_each_job_gives_its_calls_from_either_profiler_or_both(recorded):
    for job, calls in CALLS.items():
        for part in ("kineto", "execution", ""):
            for step, times in ((3, 1), (None, 2)):
                workload = load_workload(recorded / job / part, step=step)
                found = Counter(each.collective for each in workload.steps)
                assert found == Counter(calls * times), (job, part, step)
                assert not workload.skipped
                done = replay(workload, H100)
                assert (done.compute_us > 0) == (part != "execution")


def test_one_rank_s_execution_trace_may_join_the_kineto_traces_of_all(recorded):
    paths = [recorded / "fsdp" / "kineto", recorded / "fsdp" / "execution" / "rank1.json"]
    found = Counter(each.collective for each in load_workload(paths, step=2).steps)
    assert found == Counter(CALLS["fsdp"])
