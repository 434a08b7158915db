"""Carries out one rank's calls. The members of each hand their bytes to one, which simulates it."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist

from hccl_compiler.errors import HcclError
from sim.errors import SimulationError
from sim.torch_backend._calls import Call, require_agreement
from sim.torch_backend._journal import Journal
from sim.torch_backend._lanes import Lanes, Task
from sim.torch_backend._plans import plan
from sim.torch_backend._post import Deadlock, Meeting, Post, RankLost, poll
from sim.torch_backend._report import Tally
from sim.torch_backend._requests import Request
from sim.torch_backend._simulator import Simulator

_EVERY_GROUP = ""
_GRACE_S = 2  # for threads to see that the job has ended
_LONG_WAIT_S = 60  # not every deadlock can be seen, and torch's usual timeout is half an hour
_LOG = logging.getLogger("mtia")


class Meetings:
    def __init__(self, post: Post, simulator: Simulator, tally: Tally, journal: Journal) -> None:
        self.failures: dict[str, str] = {}
        """Why a group can make no more calls."""
        self._post, self._simulator, self._tally, self._journal = post, simulator, tally, journal
        self._lanes = Lanes()
        self._lock = threading.RLock()
        self._made, self._begun = Counter[str](), Counter[str]()
        self._blocked_on: str | None = None
        self._noticed: set[str] = set()

    def start(self, meeting: Meeting, request: Request, timeout: timedelta) -> Task:
        """Returns at once. A call that is refused fails on every member alike."""
        self._require_usable(meeting)
        with self._lock:
            self._made[meeting.channel] += 1
            meeting = replace(meeting, number=self._made[meeting.channel])
            self._post.arrive(meeting)
        mark = self._journal.mark(request.call.kind)
        task = Task(meeting, timeout, partial(self._perform, request, mark))
        return self._queue(task)

    def start_any(
        self, meeting: Meeting, choices: Sequence[Meeting], request: Request, timeout: timedelta
    ) -> Task:
        """Joins the first of `choices` that another rank calls, which the task then stands for."""
        self._require_usable(meeting)
        task = Task(meeting, timeout, partial(self._choose, choices, request))
        task.is_from_any_rank = task.leads_to_calls = True
        return self._queue(task)

    def wait(self, task: Task, timeout: timedelta | None) -> None:
        """`timeout` is for the members to make the call, as simulating may take far longer."""
        self._lanes.catch_up(task)
        if timeout is not None and not futures.wait([task.outcome], timeout.total_seconds()).done:
            late = self._late(task)
            if late and not task.outcome.done():
                raise dist.DistBackendError(_timed_out(task.meeting, timeout, late))
        with self._lanes.awaiting(task):
            task.outcome.result()
        self._journal.waited_for(task.meeting)

    def finish(self) -> None:
        """Sees through the calls that nobody waited for, but for receives that have no send."""
        for task in self._lanes.tasks():
            with suppress(dist.DistError):
                meeting = task.meeting
                is_receive = not meeting.is_collective and meeting.leader == self._post.rank
                if not (is_receive and self._late(task)):
                    self.wait(task, None)

    def stop(self) -> bool:
        """Fails every call from now on. Returns whether the simulator has come to rest."""
        self.failures[_EVERY_GROUP] = "its process group has been destroyed"
        self._simulator.cancel()
        return self._lanes.join(_GRACE_S)

    def _queue(self, task: Task) -> Task:
        task.outcome.add_done_callback(lambda outcome: self._tally.add_failure(outcome.exception()))
        self._lanes.add(task)
        return task

    def _late(self, task: Task) -> list[int]:
        meeting = task.meeting
        return self._post.late(meeting) if meeting.number else self._others(meeting)

    def _others(self, meeting: Meeting) -> list[int]:
        return [rank for rank in meeting.ranks if rank != self._post.rank]

    def _perform(self, request: Request, mark: Any, task: Task) -> None:
        channel = task.meeting.channel
        self._begun[channel] += 1  # a callback's calls overtake those that were made before them
        task.meeting = replace(task.meeting, number=self._begun[channel])
        error, output = self._or_give_up(task, lambda: self._meet(task, request, mark))
        if error:
            raise dist.DistBackendError(error)
        request.take(output)

    def _choose(self, choices: Sequence[Meeting], request: Request, task: Task) -> None:
        chosen: list[Task] = []

        def join_one() -> list[Task]:
            with self._lock:
                for choice in choices:
                    number = self._made[choice.channel] + 1
                    if self._post.late(replace(choice, number=number)) == [self._post.rank]:
                        chosen.append(self.start(choice, request, task.timeout))
                        break
            return chosen

        def look_out() -> None:
            meeting, others = task.meeting, self._others(task.meeting)
            for _ in poll(join_one):
                if all(self._post.fate(rank, meeting.group) for rank in others):
                    raise RankLost(f"{meeting.what} cannot finish: no other rank is left to send")
                self._watch(task, task.awaited_since, others)

        self._or_give_up(task, look_out)
        task.meeting = chosen[0].meeting
        chosen[0].outcome.result()

    def _or_give_up(self, task: Task, action: Callable[[], Any]) -> Any:
        """If `action` fails, the group is out of step, and its other members must be told."""
        self._require_usable(task.meeting)
        try:
            return action()
        except Exception as cause:
            group = _EVERY_GROUP if isinstance(cause, Deadlock) else task.meeting.group
            if not self._failure(task.meeting):
                self.failures[group] = str(cause) or f"it met {type(cause).__name__}"
                with suppress(dist.DistError):  # the store may be what has failed
                    self._post.give_up(self.failures[group], group)
            if isinstance(cause, SimulationError):
                raise dist.DistBackendError(str(cause)) from None
            raise
        finally:
            self._unblock(task.meeting)

    def _meet(self, task: Task, request: Request, mark: Any) -> tuple[str | None, bytes]:
        """An error's message or None, and the output."""
        post, meeting, began = self._post, task.meeting, time.monotonic()

        def watch(late: list[int]) -> None:
            # As on gloo, a send or receive may stand open for any time before it is waited for.
            self._watch(task, began if meeting.is_collective else task.awaited_since, late)

        mine = [asdict(request.call), mark], request.give()
        if post.rank != meeting.leader:
            post.send(meeting, meeting.leader, *mine)
            return post.receive(meeting, meeting.leader, watch)

        mail = [
            mine if rank == post.rank else post.receive(meeting, rank, watch)
            for rank in meeting.ranks
        ]
        calls, marks = [Call(**call) for (call, _), _ in mail], [mark for (_, mark), _ in mail]
        try:
            error, outputs = None, self._simulate(meeting, calls, marks, [data for _, data in mail])
        except (HcclError, SimulationError) as refusal:
            error, outputs = str(refusal), [b""] * len(mail)
        by_rank = dict(zip(meeting.ranks, outputs, strict=True))
        for rank in self._others(meeting):
            post.send(meeting, rank, error, by_rank[rank])
        return error, by_rank[post.rank]

    def _simulate(
        self, meeting: Meeting, calls: list[Call], marks: list[Any], data: list[bytes]
    ) -> list[bytes]:
        require_agreement(calls, meeting.ranks)
        launches = plan(calls, data, meeting.ranks)
        runs = [self._simulator.run(*launch) for launch in launches]
        collectives = [launch.collective for launch in launches]
        self._tally.add(calls[0], collectives, sum(cycles or 0 for _, cycles in runs))
        self._journal.add(meeting, calls[0].kind, collectives, marks)
        return [b"".join(parts) for parts in zip(*(outputs for outputs, _ in runs), strict=True)]

    def _watch(self, task: Task, since: float | None, late: list[int]) -> None:
        meeting = task.meeting
        self._require_usable(meeting)
        if late and meeting.number and self._lanes.blocks_the_rank(meeting.channel):
            self._blocked_on = meeting.channel
            self._post.block_on(meeting)
        else:
            self._unblock(meeting)
        waited = time.monotonic() - since if late and since else 0
        if waited > task.timeout.total_seconds():
            raise RankLost(_timed_out(meeting, task.timeout, late))
        if waited > _LONG_WAIT_S and meeting.what not in self._noticed:
            self._noticed.add(meeting.what)
            _LOG.warning(_still_waiting(meeting, task.timeout, late))

    def _unblock(self, meeting: Meeting) -> None:
        if self._blocked_on == meeting.channel:
            self._blocked_on = None
            self._post.unblock()

    def _failure(self, meeting: Meeting) -> str | None:
        return self.failures.get(_EVERY_GROUP) or self.failures.get(meeting.group)

    def _require_usable(self, meeting: Meeting) -> None:
        if failure := self._failure(meeting):
            raise dist.DistBackendError(f"the group cannot go on, as {failure}")


def _timed_out(meeting: Meeting, timeout: timedelta, late: list[int]) -> str:
    return f"{meeting.what} timed out after {timeout.total_seconds():g} s: {_absent(meeting, late)}"


def _still_waiting(meeting: Meeting, timeout: timedelta, late: list[int]) -> str:
    return (
        f"mtia: {meeting.what} has waited {_LONG_WAIT_S} s, and fails after "
        f"{timeout.total_seconds():g} s: {_absent(meeting, late)}"
    )


def _absent(meeting: Meeting, late: list[int]) -> str:
    return f"rank {late[0]} has not called it" if meeting.number else "no rank has called it"
