"""Trains a small recommendation model: sharded embeddings, and dense layers under DDP.

    torchrun --standalone --nproc-per-node 4 docs/examples/train_recommender.py

Nothing here is particular to open-mtia but the name of the backend.
"""

import argparse
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

ITEMS, FEATURES, WIDTH, DENSE, BATCH = 64, 3, 8, 4, 32


def exchange(rows: Tensor, sends: list[int], receives: list[int]) -> Tensor:
    received = rows.new_empty(sum(receives), *rows.shape[1:])
    dist.all_to_all_single(received, rows.contiguous(), receives, sends)
    return received


class Exchange(torch.autograd.Function):
    """An AllToAllv whose gradients go back the way that the rows came."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sends: list[int], receives: list[int]) -> Tensor:
        ctx.way_back = receives, sends
        return exchange(rows, sends, receives)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # DDP averages the dense gradients over the ranks, so do likewise.
        return exchange(gradient, *ctx.way_back) / dist.get_world_size(), None, None


class ShardedEmbedding(nn.Module):
    """Item i lives on rank i % ranks, so the splits depend on the batch."""

    def __init__(self) -> None:
        super().__init__()
        self.ranks = dist.get_world_size()
        self.shard = nn.Embedding(ITEMS // self.ranks + 1, WIDTH)

    def forward(self, items: Tensor) -> Tensor:
        owners, order = (items.flatten() % self.ranks).sort(stable=True)
        counts, one_each = owners.bincount(minlength=self.ranks), [1] * self.ranks
        asks, serves = counts.tolist(), exchange(counts, one_each, one_each).tolist()
        wanted = exchange(items.flatten()[order], asks, serves)
        rows = Exchange.apply(self.shard(wanted // self.ranks), serves, asks)
        return rows[order.argsort()].view(len(items), -1)


def train(steps: int) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    embedding = ShardedEmbedding()
    layers = nn.Sequential(nn.Linear(DENSE + FEATURES * WIDTH, 32), nn.ReLU(), nn.Linear(32, 1))
    dense = DistributedDataParallel(layers)
    optimizer = torch.optim.Adam([*embedding.parameters(), *dense.parameters()], lr=0.05)

    for step in range(steps):
        items = (ITEMS * torch.rand(BATCH, FEATURES) ** 2).long()  # low numbers are popular
        context = torch.randn(BATCH, DENSE)
        clicked = (context[:, 0] + 2 * (items[:, 0] % 2) > 1).float()

        scores = dense(torch.cat([context, embedding(items)], dim=1)).squeeze(1)
        loss = nn.functional.binary_cross_entropy_with_logits(scores, clicked)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        total = loss.detach().clone()
        dist.all_reduce(total)
        if rank == 0:
            print(f"step {step}: loss {total.item() / ranks:.7f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trains a small recommendation model.")
    parser.add_argument("--backend", default="mtia", help="mtia or gloo")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    dist.init_process_group(arguments.backend)
    train(arguments.steps)
    dist.destroy_process_group()
