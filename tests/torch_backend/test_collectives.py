"""Every collective gives what gloo gives, and the report accounts for it."""

import json
import math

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
        (torch.float32, "PRODUCT"),
        (torch.float64, "SUM"),
        (torch.int64, "MAX"),
        (torch.uint8, "SUM"),
        (torch.int32, "BXOR"),
        (torch.bool, "SUM"),
        (torch.bool, "MIN"),
    ]:
        dist.all_reduce(tensor := data(37, dtype=dtype), getattr(dist.ReduceOp, op))
        keep(f"all_reduce {dtype} {op}", tensor)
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
    dist.reduce_scatter_single(tensor := data(5).long(), data(5 * RANKS).long())
    keep("reduce_scatter on the host", tensor)
    dist.reduce(tensor := data(9).double(), dst=1)
    keep("reduce on the host", *[tensor] * (rank == 1))
    dist.all_reduce(tensor := (data(6, 2) * (data(6, 1) < 15 * rank)).to_sparse(1))
    keep("sparse", tensor.to_dense())
    with torch.inference_mode():
        dist.all_reduce(tensor := data(37))
    keep("inference", tensor)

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

    right, left = (rank + 1) % RANKS, (rank - 1) % RANKS
    ring = [(dist.isend, data(3, 3).long(), right), (dist.irecv, tensor := data(3, 3).long(), left)]
    for work in dist.batch_isend_irecv([dist.P2POp(*each) for each in ring]):
        work.wait()
    keep("ring", tensor)
    sends = [dist.isend(sent := data(4), right, tag=tag) for tag in (7, 8, 7)]
    for place, tag in enumerate((8, 7, 7)):
        dist.recv(tensor := data(4), left, tag=tag)
        keep(f"tags {place}", tensor, sent)
    for work in sends:
        work.wait()
    if rank == 1:
        arrived = {dist.recv(tensor := data(2) * 0, tag=3): tensor for _ in range(2)}
        keep("any source", arrived[0], arrived[2])
        dist.send_object_list([{"a": 1}, "b"], 2)
    else:
        dist.send(data(2), 1, tag=3)
    if rank == 2:
        found["object list"] = dist.recv_object_list(objects := [None, None], 1), objects
    dist.barrier()
    return found


def test_collectives_on_the_rtl_match_gloo(tmp_path):
    expected = run_job(tmp_path / "gloo", every_collective, RANKS, backend="gloo")
    assert all(isinstance(found, dict) for found in expected), expected
    assert run_job(tmp_path / "mtia", every_collective, RANKS, MTIA_ENGINE="rtl") == expected


def beyond_gloo(rank):
    """What NCCL has and gloo lacks. Each value is (found, right)."""
    found, shares = {}, [2, 0, 3]

    def reduced(tensor, op):
        dist.all_reduce(tensor, op)
        return tensor.tolist()

    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        large = torch.tensor([1, -1], dtype=dtype) * 2.0 ** int(
            math.log2(torch.finfo(dtype).max) - 1e-6
        )
        found[f"average of {dtype}"] = reduced(large.clone(), dist.ReduceOp.AVG), large.tolist()
    whole = torch.tensor([2**31 - 1, -rank * rank], dtype=torch.int32)
    found["average of int32"] = reduced(whole, dist.ReduceOp.AVG), [2**31 - 1, -1]
    found["premultiplied"] = reduced(torch.ones(1), dist.ReduceOp.PREMUL_SUM(rank / 2)), [1.5]

    blocks = [torch.zeros(share) for share in shares]
    dist.all_gather(blocks, torch.arange(shares[rank]) + 10.0 * rank)
    found["uneven all_gather"] = [each.tolist() for each in blocks], [[0, 1], [], [20, 21, 22]]
    for dtype, op, factor in [(torch.float32, "AVG", 2), (torch.int64, "SUM", 6)]:
        whole, share = torch.arange(5).to(dtype), torch.zeros(shares[rank], dtype=dtype)
        dist.reduce_scatter(
            share, list((whole * (rank + 1)).split(shares)), getattr(dist.ReduceOp, op)
        )
        right = (whole * factor).split(shares)[rank]
        found[f"uneven reduce_scatter of {dtype}"] = share.tolist(), right.tolist()
    return found


def test_uneven_shares_and_averages_that_do_not_overflow(tmp_path):
    path = tmp_path / "report.json"
    for found in run_job(tmp_path, beyond_gloo, RANKS, MTIA_REPORT=str(path)):
        assert isinstance(found, dict), found
        assert {name: pair for name, pair in found.items() if pair[0] != pair[1]} == {}

    report = json.loads(path.read_text())
    assert [(r["collective"], r["host_reduced"], r["calls"]) for r in report["collectives"]] == [
        ("all_gather", False, 1),
        ("all_reduce", False, 4),
        ("all_reduce", True, 2),
        ("reduce_scatter", False, 1),
        ("reduce_scatter", True, 1),
    ]
    left_to_host = ["float64 by AVG", "int32 by AVG", "int64 by SUM"]
    for what, warning in zip(left_to_host, report["warnings"], strict=True):
        assert f"cannot reduce {what}, so they gathered the operands and the host" in warning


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
