"""A job can be replayed, from the workload that it saves and from PyTorch's two profilers."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.profiler import ExecutionTraceObserver, ProfilerActivity, profile

from hccl_compiler import load_system
from sim.torch_backend._calls import Call
from sim.torch_backend._profiling import Profile
from sim.torch_backend._requests import Request
from sim.workloads import load_workload, replay
from tests.torch_backend.jobs import run_job

RANKS = 3


def make_calls(rank, pair):
    """Each depends on the one before, so none can overlap."""
    dist.all_reduce(torch.ones(1024).bfloat16(), async_op=True).wait()
    dist.all_gather([torch.ones(size) for size in (100, 0, 300)], torch.ones((100, 0, 300)[rank]))
    if rank:
        dist.broadcast(torch.ones(64), src=2, group=pair)
    if rank == 2:
        dist.send(torch.ones(50), 0)
    if rank == 0:
        dist.recv(torch.ones(50))
    dist.all_reduce(torch.ones(8).long())
    dist.barrier()


def record(folder, rank):
    pair = dist.new_group([1, 2])
    (folder / "kineto").mkdir(exist_ok=True)
    (folder / "execution").mkdir(exist_ok=True)
    observer = ExecutionTraceObserver().register_callback(f"{folder}/execution/{rank}.json")
    with profile(activities=[ProfilerActivity.CPU], execution_trace_observer=observer) as profiler:
        make_calls(rank, pair)
    profiler.export_chrome_trace(f"{folder}/kineto/{rank}.json")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    paths = {"MTIA_WORKLOAD": f"{folder}/job.csv", "MTIA_REPORT": f"{folder}/report.json"}
    outcomes = run_job(folder, partial(record, folder), RANKS, MTIA_ENGINE="model", **paths)
    assert outcomes == [None] * RANKS
    return folder


def moved(workload):
    """The kind, the group, and the bytes of a block or of each pair."""
    return [
        (each.kind, each.group, [[n * each.element_bytes for n in row] for row in each.splits])
        if each.splits
        else (each.kind, each.group, each.count * each.element_bytes)
        for each in (step.collective for step in workload.steps)
    ]


CALLS = [
    ("all_reduce", (0, 1, 2), 2048),
    ("all_to_all_v", (0, 1, 2), [[400] * 3, [0] * 3, [1200] * 3]),
    ("broadcast", (1, 2), 256),
    ("all_to_all_v", (2, 0), [[0, 200], [0, 0]]),
    ("all_gather", (0, 1, 2), 64),
    ("barrier", (0, 1, 2), 0),
]


def test_the_saved_workload_holds_what_the_chips_ran(folder):
    workload = load_workload(folder / "job.csv")
    assert moved(workload) == CALLS
    assert workload.steps[2].collective.root == 1
    rows = json.loads((folder / "report.json").read_text())["collectives"]
    in_turn = sum(row["time_us"] for row in rows)
    assert replay(workload, load_system("slice")).total_us == pytest.approx(in_turn, rel=0.05)


@pytest.mark.parametrize("profiler", ["kineto", "execution"])
def test_a_profile_holds_every_call(folder, profiler):
    """As the script made it, so the sum of int64 is still an AllReduce."""
    workload = load_workload(folder / profiler)
    assert moved(workload) == [*CALLS[:4], ("all_reduce", (0, 1, 2), 64), CALLS[5]]
    assert any("cannot reduce int64" in warning for warning in workload.warnings)


def test_a_call_that_the_profiler_may_miss_is_a_warning():
    calls, request = Profile(), Request(Call(kind="barrier"))
    with ThreadPoolExecutor() as other_thread, profile() as profiler:
        calls.record(request, {})
        assert not calls.warnings
        other_thread.submit(calls.record, request, {}).result()
    assert len(calls.warnings) == len(profiler.events()) == 1
