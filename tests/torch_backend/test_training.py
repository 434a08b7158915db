"""The common ways to train in parallel give gloo's losses."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tests.torch_backend.jobs import run_job

RANKS, STEPS = 2, 3


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


def batches(seed, steps=STEPS):
    random = torch.Generator().manual_seed(seed)
    return [tuple(torch.randn(4, n, generator=random) for n in (6, 3)) for _ in range(steps)]


def fit(model, data):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.3), []
    for inputs, targets in data:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def ddp_with_join(rank):
    model = DistributedDataParallel(network())
    with model.join():
        losses = fit(model, batches(rank, STEPS - 1 + 2 * rank))
    return losses + fit(model, batches(9, 1))  # rank 0 must have been given rank 1's last weights


def ddp_with_sparse_gradients(rank):
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.EmbeddingBag(9, 3, sparse=True))
    return fit(model, [((3 * x).long().abs() % 9, y) for x, y in batches(rank)])


def fsdp(rank, folder):
    """It also saves a checkpoint in the background while it trains, and goes back to that."""
    model, mesh = network(), init_device_mesh("cpu", (RANKS,))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    where = {"checkpoint_id": folder, "process_group": dist.new_group()}
    saved = checkpoint.async_save(model.state_dict(), **where)
    losses = fit(model, batches(rank))
    saved.result()
    checkpoint.load(model.state_dict(), **where)
    return losses + fit(model, batches(rank, 1))


def older_fsdp(rank):
    return fit(FullyShardedDataParallel(network(), device_id=torch.device("cpu")), batches(rank))


def tensor_parallel(rank):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return fit(parallelize_module(network(), init_device_mesh("cpu", (RANKS,)), plan), batches(0))


def pipeline(schedule_type, rank):
    part = (network()[:2], network()[2:])[rank]
    stage = PipelineStage(part, rank, RANKS, torch.device("cpu"))
    schedule = schedule_type(stage, 2, loss_fn=nn.functional.mse_loss)
    optimizer, losses = torch.optim.SGD(part.parameters(), lr=0.3), []
    for inputs, targets in batches(0):
        optimizer.zero_grad()
        if rank:
            schedule.step(target=targets, losses=(found := []))
            losses += [loss.item() for loss in found]
        else:
            schedule.step(inputs)
        optimizer.step()
    return losses


def train_every_way(folder, rank):
    return {
        "DDP with join": ddp_with_join(rank),
        "DDP with sparse gradients": ddp_with_sparse_gradients(rank),
        "FSDP2": fsdp(rank, folder / "checkpoint"),
        "FSDP1": older_fsdp(rank),
        "tensor parallel": tensor_parallel(rank),
        "GPipe": pipeline(ScheduleGPipe, rank),
        "1F1B": pipeline(Schedule1F1B, rank),
    }


def test_losses_on_the_rtl_match_gloo(tmp_path):
    expected, found = (
        run_job(folder, partial(train_every_way, folder), RANKS, backend=name, MTIA_ENGINE="rtl")
        for name in ("gloo", "mtia")
        if (folder := tmp_path / name)
    )
    assert all(len(losses) >= STEPS for losses in expected[1].values())
    assert expected[1]["FSDP2"][-1] == pytest.approx(expected[1]["FSDP2"][0])
    assert found == expected  # a sum of two does not depend on the order
