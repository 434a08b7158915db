"""Records small jobs on gloo with both of PyTorch's profilers: `python gloo_jobs.py FOLDER`."""

import sys
from pathlib import Path

import torch
import torch._dynamo  # imported once here, and not by each rank
import torch.distributed as dist
from torch import nn, ones
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.profiler import ExecutionTraceObserver, profile, record_function, schedule

WORLD = 3


def every_collective(rank):
    def step():
        dist.broadcast(ones(10, dtype=torch.long), 2)
        dist.all_gather([ones(5) for _ in range(WORLD)], ones(5))
        dist.reduce_scatter(ones(8), [ones(8) for _ in range(WORLD)])
        dist.all_to_all_single(ones((rank + 1) * WORLD, 4), ones(6, 4), [rank + 1] * 3, [1, 2, 3])
        dist.reduce(ones(11, dtype=torch.bfloat16), 1)
        dist.gather(ones(12), [ones(12) for _ in range(WORLD)] if rank == 2 else None, 2)
        dist.scatter(ones(13), [ones(13) for _ in range(WORLD)] if rank == 1 else None, 1)
        dist.barrier()

    return step


def messages(rank):
    def step():
        if rank:
            dist.recv(ones(100 * rank), rank - 1 if rank == 1 else None)
        if rank < WORLD - 1:
            dist.send(ones(100 * (rank + 1)), rank + 1)
        ring = [(dist.isend, (rank + 1) % WORLD), (dist.irecv, (rank - 1) % WORLD)]
        for work in dist.batch_isend_irecv([dist.P2POp(op, ones(7), peer) for op, peer in ring]):
            work.wait()

    return step


def layers():
    return nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 3))


def training(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        model(ones(4, 6)).sum().backward()
        optimizer.step()

    return step


def ddp(rank):
    return training(nn.parallel.DistributedDataParallel(layers()))


def fsdp(rank):
    model, mesh = layers(), init_device_mesh("cpu", (WORLD,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    return training(model)


def subgroup(rank):
    ends = dist.new_group([0, 2])

    def step():
        if rank != 1:
            dist.all_reduce(ones(20), group=ends)
        dist.all_reduce(ones(30))

    return step


def run(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=WORLD)
    for job in (every_collective, messages, ddp, fsdp, subgroup):
        kineto, execution = (folder / job.__name__ / each for each in ("kineto", "execution"))
        kineto.mkdir(parents=True, exist_ok=True)
        execution.mkdir(exist_ok=True)
        step = job(rank)
        observer = ExecutionTraceObserver().register_callback(f"{execution}/rank{rank}.json")
        with profile(
            record_shapes=True,
            schedule=schedule(wait=1, warmup=1, active=2, repeat=1),
            on_trace_ready=torch.profiler.tensorboard_trace_handler(str(kineto), use_gzip=True),
            execution_trace_observer=observer,
        ) as profiler:
            for _ in range(4):
                with record_function('a "label" in C:\\jobs'):  # PyTorch does not escape it
                    step()
                profiler.step()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run, (Path(sys.argv[1]),), WORLD, start_method="fork")
