"""A job of two ranks, run in a folder that has a sim.py and a package rtl of its own."""

import importlib
import json
import os
import sys

import torch
import torch.distributed as dist

OURS = ("open_mtia_torch", "sim", "rtl", "hccl_compiler")

found = {"loaded by torch": [name for name in OURS if name in sys.modules], "other jobs": []}
os.environ.update(GLOO_SOCKET_IFNAME="lo", MTIA_ENGINE="rtl", MTIA_SYSTEM="slice")
for backend in ("cpu:gloo", None):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    found["other jobs"].append(dist.group.WORLD.name())
    dist.destroy_process_group()

early = importlib.import_module("rtl")
rank = int(os.fork() == 0)
dist.init_process_group("mtia", store=dist.FileStore("store"), rank=rank, world_size=2)
dist.all_reduce(tensor := torch.full((2,), rank + 1.0), group=dist.new_group())
dist.destroy_process_group()
assert sys.modules["rtl"] is early

found["sum"] = tensor.tolist()
found["owners"] = [importlib.import_module(name).OWNER for name in ("sim", "rtl", "rtl.spec")]
if rank == 0:
    os.wait()
    print(json.dumps(found))
