"""Runs a function on every rank of a job. The ranks fork from one process, which imports torch."""

import multiprocessing
import os
import pickle
import traceback
from datetime import timedelta

import torch.distributed as dist

PATIENCE = timedelta(minutes=30)  # the first run on the RTL may have to build it

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch._dynamo", "pytest", "sim.torch_backend._group"])


def run_job(folder, function, ranks, *, backend="mtia", **environment):
    """What each rank returned or raised; None for one that died."""
    folder.mkdir(exist_ok=True)
    environment = {"MTIA_ENGINE": "reference", "GLOO_SOCKET_IFNAME": "lo"} | environment
    processes = [
        _CONTEXT.Process(target=_rank, args=(folder, function, rank, ranks, backend, environment))
        for rank in range(ranks)
    ]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(PATIENCE.total_seconds())
            assert not process.is_alive(), "a rank hangs"
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
    paths = [folder / f"{rank}.pickle" for rank in range(ranks)]
    return [pickle.loads(path.read_bytes()) if path.exists() else None for path in paths]


def error_of(function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except dist.DistBackendError as error:
        return str(error)
    return "no error"


def _rank(folder, function, rank, ranks, backend, environment):
    os.environ.update(environment)
    try:
        store = dist.FileStore(str(folder / "store"))
        dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=PATIENCE)
        outcome = function(rank)
        if dist.is_initialized():
            dist.destroy_process_group()
    except Exception as error:
        traceback.print_exc()
        outcome = error
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(outcome))
