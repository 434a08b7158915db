"""Every collective gives what gloo gives, and the report accounts for it."""

import json

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

from hccl_compiler import Collective, Kind, compile_program, load_system
from sim.run import run_program
from tests.torch_backend.jobs import run_job

RANKS = 3


def every_collective(rank):
    """Small whole numbers make each order of reduction exact."""
    torch.manual_seed(rank)
    found = {}

    def data(*shape, dtype=torch.float32):
        return torch.randint(0, 2 if dtype == torch.bool else 40, shape).to(dtype)

    def keep(name, *tensors):
        found[name] = [tensor.tolist() for tensor in tensors]

    for dtype, op in [
        (torch.float32, "SUM"),
        (torch.bfloat16, "SUM"),
        (torch.float16, "MIN"),
        (torch.int32, "MAX"),
    ]:
        dist.all_reduce(tensor := data(37, dtype=dtype), getattr(dist.ReduceOp, op))
        keep(f"all_reduce {dtype}", tensor)
    dist.all_reduce(tensor := 3 * data(37), dist.ReduceOp.AVG)
    keep("average", tensor)
    dist.all_reduce(tensor := data(), async_op=True).get_future().wait()
    keep("scalar", tensor)
    dist.all_reduce(data(0))
    keep("functional", functional.all_reduce(data(37), "sum", dist.group.WORLD) + 0)

    dist.reduce_scatter_single(tensor := data(5), data(5 * RANKS))
    keep("reduce_scatter_single", tensor)
    dist.reduce_scatter(tensor := data(5), [data(5) for _ in range(RANKS)])
    keep("reduce_scatter", tensor)
    dist.reduce(tensor := data(9), dst=1)
    keep("reduce", *[tensor] * (rank == 1))

    for dtype in (torch.bool, torch.float64, torch.complex64):
        dist.broadcast(tensor := data(3, 5, dtype=dtype).t(), src=2)
        keep(f"broadcast {dtype}", tensor)
    dist.all_gather(tensors := [data(7).long() for _ in range(RANKS)], data(14).long()[::2])
    keep("all_gather", *tensors)
    dist.all_gather_single(tensor := data(2 * RANKS, 3), data(2, 3))
    keep("all_gather_single", tensor)
    dist.all_gather_object(objects := [None] * RANKS, "x" * rank)
    found["objects"] = objects
    tensors = [data(3) for _ in range(RANKS)] if rank == 2 else None
    dist.gather(data(3), tensors, dst=2)
    dist.scatter(tensor := data(3), tensors and tensors[::-1], src=2)
    keep("gather and scatter", tensor)

    dist.all_to_all_single(tensor := data(2 * RANKS), data(2 * RANKS))
    keep("even all_to_all", tensor)
    rows = torch.tensor([[1, 0, 4], [0, 0, 0], [3, 2, 5]])
    sends, receives = rows[rank].tolist(), rows[:, rank].tolist()
    tensor, source = (data(sum(side), 3, dtype=torch.int8) for side in (receives, sends))
    dist.all_to_all_single(tensor, source, receives, sends)
    keep("uneven all_to_all", tensor)
    dist.all_to_all(tensors := [data(2) for _ in range(RANKS)], [data(2) for _ in range(RANKS)])
    keep("all_to_all", *tensors)

    for members in ([1, 2], [0, 2], [1]):
        group = dist.new_group(members)
        if rank in members:
            dist.all_reduce(tensor := data(6), group=group)
            dist.broadcast(other := data(6), src=members[-1], group=group)
            keep(f"group {members}", tensor, other)
    dist.barrier()
    return found


def test_collectives_on_the_rtl_match_gloo(tmp_path):
    expected = run_job(tmp_path / "gloo", every_collective, RANKS, backend="gloo")
    assert all(isinstance(found, dict) for found in expected), expected
    assert run_job(tmp_path / "mtia", every_collective, RANKS, MTIA_ENGINE="rtl") == expected


def reduce_in_two_groups(rank):
    for _ in range(3):
        dist.all_reduce(tensor := torch.full((256,), rank + 1.0))
    group = dist.new_group([1, 2])
    if rank:
        dist.all_reduce(tensor, group=group)
    return tensor[0].item()


@pytest.mark.parametrize("engine", ["rtl", "model"])
def test_the_report_has_the_engines_time_for_every_group(tmp_path, engine):
    path = tmp_path / "report.json"
    settings = {"MTIA_ENGINE": engine, "MTIA_REPORT": str(path)}
    assert run_job(tmp_path, reduce_in_two_groups, RANKS, **settings) == [6, 12, 12]

    def alone(*group):
        collective = Collective(kind=Kind.ALL_REDUCE, group=group, count=256, in_place=True)
        program = compile_program(collective, load_system("slice"), ranks=RANKS)
        return run_program(program, engine=engine).time_us

    report = json.loads(path.read_text())
    rows = [(row["group"], row["calls"], row["bytes"]) for row in report["collectives"]]
    assert rows == [([0, 1, 2], 3, 3072), ([1, 2], 1, 1024)]
    assert (report["programs_compiled"], report["missing_ranks"]) == (2, [])
    assert report["time_us"] == pytest.approx(3 * alone(0, 1, 2) + alone(1, 2), rel=0.02)


def broadcast_several_pieces(rank):
    numbers = torch.arange(1_200_001)
    dist.broadcast(tensor := numbers * rank, src=1)
    return torch.equal(tensor, numbers), psutil.Process().net_connections("inet")


def test_a_large_tensor_arrives_whole_with_no_socket_of_ours(tmp_path):
    assert run_job(tmp_path, broadcast_several_pieces, 2) == [(True, [])] * 2
