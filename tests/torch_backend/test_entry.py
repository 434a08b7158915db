"""The model runs beside a user's package `sim`. tests/package tries the RTL, from a wheel."""

import importlib
import sys
from functools import partial

import torch
import torch.distributed as dist

from tests.torch_backend.jobs import run_job


def start_beside(folder, rank):
    dist.destroy_process_group()
    for name in [*sys.modules]:  # as if no job had loaded the backend
        if name.partition(".")[0] in ("sim", "rtl", "hccl_compiler"):
            del sys.modules[name]
    sys.path.insert(0, str(folder))
    for _ in range(2):
        dist.init_process_group("mtia", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(torch.ones(4))
        dist.destroy_process_group()
    was_run = "sim" in sys.modules
    return was_run, [importlib.import_module(name).OWNER for name in ("sim.model", "sim.plots")]


def test_the_model_neither_runs_nor_hides_a_users_package(tmp_path):
    (tmp_path / "sim").mkdir()
    for name in ("__init__", "model", "plots"):
        (tmp_path / "sim" / f"{name}.py").write_text("OWNER = 'user'")
    outcomes = run_job(tmp_path, partial(start_beside, tmp_path), 1, MTIA_ENGINE="model")
    assert outcomes == [(False, ["user", "user"])]
