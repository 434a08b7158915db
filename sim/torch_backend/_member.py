"""One rank's place in a group. It starts the calls that the group's methods describe."""

from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from sim.torch_backend._calls import RECV, SEND, Call
from sim.torch_backend._job import Job
from sim.torch_backend._lanes import Task
from sim.torch_backend._options import Options
from sim.torch_backend._post import Meeting
from sim.torch_backend._profiling import event
from sim.torch_backend._requests import Request, make_request
from sim.torch_backend._work import Work

ANY_MEMBER = -1


class Member:
    def __init__(self, job: Job, options: Any) -> None:
        self.job = job
        self.name: str = options.group_id
        self.timeout: timedelta = options.timeout
        self._ranks = tuple(options.global_ranks_in_group or range(options.group_size))
        self._rank = self._ranks[options.group_rank]
        self._key = job.key_for_group(self.name)
        self._batch: dict[int, Task] | None = None

    def collectives(
        self, requests: Iterable[Request], opts: Options, results: list[Tensor]
    ) -> Work:
        timeout = opts.timeout if opts.timeout > timedelta(0) else self.timeout
        tasks: dict[int, Task] = {}
        for request in requests:
            meeting = Meeting(
                group=self._key,
                channel=self._key,
                ranks=self._ranks,
                leader=self._ranks[0],
                what=f"{request.call.kind} on ranks {list(self._ranks)}",
            )
            start = partial(self.job.meetings.start, meeting, request, timeout)
            tasks |= self._start(request, start, {}, blocks=opts.blocks)
        return self._work(tasks, results)

    def transfer(self, kind: str, tensors: list[Tensor], peer: int | None, tag: int) -> Work:
        """A send or a receive. `peer` is a member, or None to receive from any."""
        [tensor], meetings = tensors, self.job.meetings
        sides = (tensors, []) if kind == SEND else ([], tensors)
        request = make_request(Call(kind=kind, count=tensor.numel()), *sides, members=2)
        if peer is None:
            any_rank = Meeting(
                group=self._key,
                channel=f"{self._key}/any/{tag}",
                ranks=self._ranks,
                leader=self._rank,
                what=f"recv on rank {self._rank} from any rank with tag {tag}",
            )
            choices = [self._message(RECV, rank, tag) for rank in self._ranks if rank != self._rank]
            start = partial(meetings.start_any, any_rank, choices, request, self.timeout)
        elif 0 <= peer < len(self._ranks) and self._ranks[peer] != self._rank:
            meeting = self._message(kind, self._ranks[peer], tag)
            start = partial(meetings.start, meeting, request, self.timeout)
        else:
            raise dist.DistBackendError(
                f"{kind} on rank {self._rank}: the peer must be another of the group's "
                f"{len(self._ranks)} members, not {peer}"
            )
        facts = {"peer": ANY_MEMBER if peer is None else peer, "tag": tag}
        return self._work(self._start(request, start, facts, blocks=False), tensors)

    def begin_batch(self) -> None:
        self._batch = {}

    def end_batch(self) -> Work:
        """One work for all the calls since `begin_batch`."""
        tasks, self._batch = self._batch or {}, None
        return self._work(tasks, [])

    def _message(self, kind: str, peer: int, tag: int) -> Meeting:
        sender, receiver = (self._rank, peer) if kind == SEND else (peer, self._rank)
        return Meeting(
            group=self._key,
            channel=f"{self._key}/{sender} to {receiver}/{tag}",
            ranks=(sender, receiver),
            leader=receiver,
            what=f"{kind} from rank {sender} to rank {receiver} with tag {tag}",
        )

    def _start(
        self,
        request: Request,
        start: Callable[[], Task],
        facts: Mapping[str, object],
        *,
        blocks: bool,
    ) -> dict[int, Task]:
        """The task by its id in a profile, or nothing if it `blocks` and so has ended."""
        place = {"rank": self._rank, "group": self.name, "ranks": self._ranks}
        place |= {**facts, "async": int(not blocks)}
        with event(request.call.kind, {}, request.inputs or request.outputs):
            number = self.job.profile.record(request, place)
            tasks = {number: start()}
            if blocks:
                self._work(tasks, []).wait()
                return {}
        if self._batch is not None:
            self._batch |= tasks
        return tasks

    def _work(self, tasks: Mapping[int, Task], results: list[Tensor]) -> Work:
        work = Work(self.job.meetings, tasks, results, self._ranks)
        if c10d._allow_inflight_collective_as_graph_input():  # a compiled graph will wait for it
            for tensor in results:
                c10d._register_work(tensor, work)
        return work
