"""What goes wrong on one rank is an error on the others, never a hang."""

import json
import logging
import os
import signal
import threading
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

from sim.torch_backend import _lanes, _meetings
from tests.torch_backend.jobs import error_of, run_job


def make_mistakes(rank):
    """Only rank 2 errs. The errors are keyed by what they must say."""
    odd, ones = rank == 2, torch.ones
    errors = {
        "but rank 2 called barrier": (
            error_of(dist.barrier) if odd else error_of(dist.all_reduce, ones(4))
        ),
        "of 4 float32, but rank 2 called all_reduce (SUM) of 5": error_of(
            dist.all_reduce, ones(4 + odd)
        ),
        "rank 2 called broadcast of 4 int32": error_of(
            dist.broadcast, ones(4).int() if odd else ones(4), 0
        ),
        "rank 2 called broadcast of 4 float32 with root 1": error_of(
            dist.broadcast, ones(4), int(odd)
        ),
        "rank 2 called all_reduce (MAX)": error_of(
            dist.all_reduce, ones(4), dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM
        ),
        "rank 2: torch.float32 cannot be reduced by BAND": error_of(
            dist.all_reduce, ones(4), dist.ReduceOp.BAND if odd else dist.ReduceOp.SUM
        ),
        "rank 2 called all_reduce (SUM) of 4 int64": error_of(
            dist.all_reduce, ones(4).long() if odd else ones(4)
        ),
        "member 2 sends 2 elements to member 0, which expects 1": error_of(
            dist.all_to_all_single, ones(3), ones(3 + odd), [1, 1, 1], [1 + odd, 1, 1]
        ),
        "rank 2: 4 rows cannot be split": error_of(dist.all_to_all_single, ones(3), ones(3 + odd)),
        "rank 2: it needs 3 blocks of 2": error_of(dist.all_gather_single, ones(6 + odd), ones(2)),
        "rank 2: tensors must be dense": error_of(
            dist.broadcast, ones(4).to_sparse() if odd else ones(4), 0
        ),
        "rank 2 called all_reduce (SUM) of sparse float32 [4]": error_of(
            dist.all_reduce, ones(4).to_sparse() if odd else ones(4)
        ),
        "of [1, 2, 3] float32, but rank 2 called all_gather of [2, 1, 3]": error_of(
            dist.all_gather, [ones(1 + odd), ones(2 - odd), ones(3)], ones(rank + 1)
        ),
        "the peer must be another of the group's 3 members": error_of(dist.isend, ones(1), rank),
    }
    if rank:
        errors["rank 1 called send of 1 float32, but rank 2 called recv of 2"] = error_of(
            dist.recv if odd else dist.send, ones(rank), 3 - rank
        )
    dist.all_reduce(tensor := ones(1))
    return errors, tensor.item()


def test_a_refused_collective_fails_on_every_rank_and_the_job_goes_on(tmp_path):
    for errors, total in run_job(tmp_path, make_mistakes, 3):
        assert {wanted: error for wanted, error in errors.items() if wanted not in error} == {}
        assert total == 3


def lose_a_rank(victim, how, rank):
    dist.barrier()
    if rank != victim:
        if rank == 1:
            return error_of(dist.recv, torch.ones(4), victim), error_of(dist.barrier)
        return error_of(dist.all_reduce, torch.ones(4)), error_of(dist.barrier)
    if how == "has died":
        os.kill(os.getpid(), signal.SIGKILL)
    return None


@pytest.mark.parametrize("how", ["has died", "has left the job"])
@pytest.mark.parametrize("victim", [0, 2])
def test_a_lost_rank_is_named_on_the_others(tmp_path, victim, how):
    path = tmp_path / "report.json"
    outcomes = run_job(tmp_path, partial(lose_a_rank, victim, how), 3, MTIA_REPORT=str(path))
    assert outcomes.pop(victim) is None
    for first, later in outcomes:
        assert f"rank {victim} {how}" in first
        assert f"rank {victim} {how}" in later
    if (victim, how) == (2, "has died"):
        assert 2 in json.loads(path.read_text())["missing_ranks"]


def call_groups_in_opposite_orders(rank):
    groups = [dist.group.WORLD, dist.new_group([0, 1])]
    return error_of(dist.barrier, groups[rank])


def test_ranks_that_wait_for_each_other_in_different_groups_are_told(tmp_path):
    for error in run_job(tmp_path, call_groups_in_opposite_orders, 2):
        assert "the ranks wait for each other" in error


def send_before_receiving(rank):
    _lanes._FIRST_CALL_S = 0
    threading.Thread(target=threading.Event().wait, daemon=True).start()  # as tqdm has one
    return error_of(dist.send, torch.ones(1), 1 - rank)


def test_ranks_that_both_send_first_are_told(tmp_path):
    for error in run_job(tmp_path, send_before_receiving, 2):
        assert "the ranks wait for each other" in error


def stay_away(rank):
    store = dist.distributed_c10d._get_default_store()
    if rank:
        store.wait(["timed out"])
    error = error_of(dist.barrier, timeout=timedelta(seconds=0.5 + 600 * rank))
    store.set("timed out", "")
    return error


def test_a_rank_that_stays_away_times_out(tmp_path):
    for error in run_job(tmp_path, stay_away, 2):
        assert "timed out after 0.5 s: rank 1 has not called it" in error


def come_once_told(rank):
    store, handler = dist.distributed_c10d._get_default_store(), logging.Handler()
    if rank:
        store.wait(["told"])
    else:
        handler.emit = lambda record: store.set("told", record.getMessage())
        logging.getLogger("mtia").addHandler(handler)
        _meetings._LONG_WAIT_S = 0
    dist.barrier()
    dist.all_reduce(torch.ones(1 + rank), async_op=True)
    return store.get("told").decode()


def test_a_long_wait_and_a_failure_that_nobody_waits_for_are_not_silent(tmp_path):
    path = tmp_path / "report.json"
    notice, _ = run_job(tmp_path, come_once_told, 2, MTIA_REPORT=str(path))
    assert notice.endswith("and fails after 1800 s: rank 1 has not called it")
    [warning] = json.loads(path.read_text())["warnings"]
    assert warning.startswith("A call failed, and is not counted: mismatched collectives")


def stay_away_from_a_group_made_again(rank):
    store, short = dist.distributed_c10d._get_default_store(), timedelta(seconds=0.3)
    dist.barrier(first := dist.new_group([0, 1], use_local_synchronization=True))
    dist.destroy_process_group(first)
    again = dist.new_group([0, 1], timeout=short, use_local_synchronization=True)
    error = store.wait(["timed out"]) if rank else error_of(dist.barrier, again)
    store.set("timed out", "")
    dist.all_reduce(tensor := torch.ones(1))
    return again.group_name == first.group_name, error, tensor.item()


def test_a_group_made_again_times_out_and_the_others_go_on(tmp_path):
    [(same_name, error, total), _] = run_job(tmp_path, stay_away_from_a_group_made_again, 2)
    assert (same_name, total) == (True, 2)
    assert "timed out after 0.3 s: rank 1 has not called it" in error


def start_again(rank):
    store, totals = dist.distributed_c10d._get_default_store(), []
    for life in (1, 2):
        dist.all_reduce(tensor := torch.tensor(rank + 1.0 * life))
        totals.append(tensor.item())
        dist.destroy_process_group()
        dist.init_process_group("mtia", store=store, rank=rank, world_size=2)
    return totals


def test_a_job_can_start_again_on_the_same_store(tmp_path):
    assert run_job(tmp_path, start_again, 2) == [[3, 5]] * 2


def start_again_on_own_system(folder, rank):
    store, path = dist.distributed_c10d._get_default_store(), folder / f"{rank}.toml"
    dist.destroy_process_group()
    path.write_text(f'name = "mine"\nbase = "slice"\nchip.nmc.operands = {2 + rank}\n')
    os.environ["MTIA_SYSTEM"] = str(path)
    dist.init_process_group("mtia", store=store, rank=rank, world_size=2)


def test_ranks_whose_systems_differ_only_in_their_operands_are_refused(tmp_path):
    for error in run_job(tmp_path, partial(start_again_on_own_system, tmp_path), 2):
        assert "MTIA_SYSTEM must be the same" in str(error)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("MTIA_ENGINE", "rlt", "choose from rtl, reference, model"),
        ("MTIA_SYSTEM", "mtia30", "mtia300"),
        ("MTIA_REPORT", ".", "not a regular file"),
        ("MTIA_WORKLOAD", "no/such/folder.csv", "cannot write"),
        ("MTIA_WORKLOAD", "job.json", "must name a .csv file"),
    ],
)
def test_a_bad_setting_is_refused_at_the_start(tmp_path, name, value, message):
    [error] = run_job(tmp_path, int, 1, **{name: value})
    assert message in str(error)
