"""Calls run in the background, and their work objects behave as gloo's do."""

import threading
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.torch_backend.jobs import PATIENCE, run_job

SHORT = timedelta(milliseconds=20)


def ahead_of_rank_1(rank, name, start, meanwhile):
    """Rank 1 makes its call only once rank 0 has looked at its own unfinished work."""
    store, seen = dist.group.WORLD.get_group_store(), None
    if rank:
        store.wait([name])
    work = start()
    if not rank:
        seen = meanwhile(work)
        store.set(name, "")
    return work, seen


def times_out(work):
    with pytest.raises(RuntimeError, match=r"(?i)timed out"):
        work.wait(SHORT)
    return work.is_completed()


def call_short_forms(group, rank):
    """A group's methods also take bare tensors, a root, an operator and a timeout."""
    blocks = [torch.arange(4.0).view(2, 2) + 10 * (rank + n) for n in range(2)]
    reduced, share, piece = blocks[0].clone(), torch.zeros(2, 2), torch.zeros(2, 2)
    gathered = [torch.zeros(2, 2) for _ in range(2 * rank)]
    group.reduce(reduced, 1, dist.ReduceOp.MIN).wait()
    group.reduce_scatter(share, blocks, op=dist.ReduceOp.MAX, timeout=PATIENCE).wait()
    group.scatter(piece, blocks if rank else [], root=1).wait()
    group.gather(gathered, blocks[1], 1, PATIENCE).wait()
    group.barrier(timeout=PATIENCE).wait()
    return [each.tolist() for each in (share, piece, *gathered, *[reduced] * rank)]


def use_works(rank):
    found, ones = {}, lambda: torch.full((3,), rank + 1.0)

    tensor = ones()
    work, seen = ahead_of_rank_1(
        rank, "wait", lambda: dist.all_reduce(tensor, async_op=True), times_out
    )
    found["wait"] = seen, work.wait(PATIENCE), work.is_completed(), work.result()[0].tolist()

    def chain():
        return dist.all_reduce(ones(), async_op=True).get_future().then(lambda f: f.value()[0] * 2)

    future, seen = ahead_of_rank_1(rank, "future", chain, lambda future: future.done())
    found["future"] = seen, future.wait().tolist()

    for _ in range(20):  # another thread completes the future, so one try may be lucky
        work = dist.all_reduce(ones(), async_op=True)
        future = work.get_future()
        assert work.wait() and future.done()

    def wait_in_a_callback():
        first, second = (dist.all_reduce(ones(), async_op=True) for _ in range(2))
        return first.get_future().then(lambda _: second.wait())

    future, _ = ahead_of_rank_1(rank, "later call", wait_in_a_callback, id)
    found["later call"] = future.wait()

    groups, tensors = [dist.group.WORLD, dist.new_group([0, 1])], [ones(), 10 * ones()]
    works = [dist.all_reduce(tensors[n], group=groups[n], async_op=True) for n in (rank, 1 - rank)]
    found["opposite orders"] = [w.wait() for w in works], [each.tolist() for each in tensors]

    # A receive goes on while its rank is in a collective.
    tensor = ones()
    work = dist.isend(tensor, 0) if rank else dist.irecv(tensor)
    if rank:
        work.wait()
    dist.barrier()
    if not rank:
        work.wait()
        found["any source"] = work._source_rank(), tensor.tolist()

    # Each rank's main thread waits for the other's second thread, which is no deadlock.
    started = threading.Timer(0.6, dist.barrier, [groups[1 - rank]])
    started.start()
    dist.barrier(groups[rank])
    started.join()

    with warnings.catch_warnings(action="ignore"):  # that only gloo and NCCL heed it
        dist.distributed_c10d._set_pg_timeout(PATIENCE)
    dist.group.WORLD.allreduce(tensor := ones(), dist.ReduceOp.MAX).wait()
    dist.group.WORLD.broadcast(other := ones(), 1).wait()
    found["methods"] = tensor.tolist(), other.tolist(), dist.group.WORLD.group_desc
    found["short forms"] = call_short_forms(dist.group.WORLD, rank)
    with dist._coalescing_manager(async_ops=True) as batch:
        for tensor in (tensors := [ones(), 2 * ones()]):
            dist.all_reduce(tensor)
    batch.wait()
    found["coalesced"] = [each.tolist() for each in tensors]
    return found


def test_works_behave_as_on_gloo(tmp_path):
    expected = run_job(tmp_path / "gloo", use_works, 2, backend="gloo")
    assert expected[0]["wait"] == (False, True, True, [3, 3, 3])
    assert run_job(tmp_path / "mtia", use_works, 2) == expected


def go_beyond_gloo(rank):
    found, tensor = {}, torch.full((1,), rank + 1.0)

    start = (lambda: dist.isend(tensor, 0)) if rank else (lambda: dist.irecv(tensor, 1))
    work, _ = ahead_of_rank_1(rank, "receive", start, times_out)
    found["waited again"] = work.wait(), work.is_success(), work.get_future().wait()[0].item()

    def reduce_again(_):
        dist.all_reduce(again := torch.ones(2))
        return again.tolist()

    def overtake():
        """Rank 0 makes its later call before the callback runs, and rank 1 after."""
        work = dist.all_reduce(torch.ones(1), async_op=True)
        if rank:
            work.wait()
        return work.get_future().then(reduce_again), dist.barrier(async_op=True)

    (future, later), _ = ahead_of_rank_1(rank, "callback", overtake, id)
    found["callback"] = future.wait(), later.wait()

    dist.broadcast(copy := torch.zeros(2) if rank else torch.ones(1).expand(2), 0)
    found["expanded root"] = copy.tolist()

    work = dist.all_reduce(torch.ones(1 + rank), async_op=True)
    for way in (work.get_future().wait, work.wait, work.result):
        with pytest.raises(RuntimeError, match="mismatched collectives"):
            way()
    found["refused"] = work.is_completed(), work.is_success(), type(work.exception())

    dist.irecv(torch.ones(1), 1 - rank, tag=9)  # nothing will come
    dist.all_reduce(tensor, async_op=True)
    dist.destroy_process_group()
    found["never waited for"] = tensor.item()
    return found


def test_errors_callbacks_and_calls_that_nobody_waits_for(tmp_path):
    expected = {
        "waited again": (True, True, 2),
        "callback": ([2, 2], True),
        "expanded root": [1, 1],
        "refused": (True, False, dist.DistBackendError),
        "never waited for": 4,
    }
    assert run_job(tmp_path, go_beyond_gloo, 2) == [expected] * 2
