"""Runs tasks in the background: those of one channel in order, and channels side by side."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from weakref import WeakSet

from sim.torch_backend._post import Meeting

_FIRST_CALL_S = 10
"""A daemon thread that makes no call in so long a wait is taken to make none, like tqdm's."""


@dataclass(eq=False)
class Task:
    """One call of this rank, from when it is made until its tensors hold the result."""

    meeting: Meeting
    timeout: timedelta
    run: Callable[["Task"], None]
    outcome: Future[None] = field(default_factory=Future)
    awaited_since: float | None = None
    """Set while a thread waits for it with no timeout of its own."""
    leads_to_calls: bool = False
    """Whether it may make further calls, as the callbacks of a future can."""
    is_from_any_rank: bool = False


class _Worker(threading.Thread):
    channel: str


class Lanes:
    """A channel has a thread for as long as it has tasks."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queues: dict[str, deque[Task]] = {}
        self._callers = WeakSet[threading.Thread]()

    def add(self, task: Task) -> None:
        """A task's callbacks run on its channel's thread, and their calls go before the queue.

        So the ranks make those calls in the same order, whether the task ended before a callback
        was attached or after. A callback can also wait for its calls, as PowerSGD's do.
        """
        channel, caller = task.meeting.channel, threading.current_thread()
        if _runs_on(channel):
            _run(task)
            return
        with self._lock:
            self._callers.add(caller)
            if channel in self._queues:
                self._queues[channel].append(task)
                return
            self._queues[channel] = deque([task])
        worker = _Worker(target=self._serve, args=(channel,), name="mtia", daemon=True)
        worker.channel = channel
        worker.start()

    def catch_up(self, task: Task) -> None:
        """A callback that waits for a task behind it must run the queue that it holds up."""
        channel = task.meeting.channel
        if _runs_on(channel):
            with self._lock:
                queue = list(self._queues[channel])
            if task in queue:
                for each in queue[: queue.index(task) + 1]:
                    _run(each)

    def tasks(self) -> list[Task]:
        with self._lock:
            return [task for queue in self._queues.values() for task in queue]

    @contextmanager
    def awaiting(self, task: Task) -> Iterator[None]:
        with self._lock:
            self._callers.add(threading.current_thread())
        task.awaited_since = time.monotonic()
        try:
            yield
        finally:
            task.awaited_since = None

    def blocks_the_rank(self, channel: str) -> bool:
        """Whether this rank can make no further call before `channel` moves on."""
        tasks = self.tasks()
        waits = (task.awaited_since for task in tasks if task.meeting.channel == channel)
        since = min(filter(None, waits), default=None)
        if since is None or any(task.leads_to_calls for task in tasks):
            return False
        threads = [each for each in threading.enumerate() if not isinstance(each, _Worker)]
        if time.monotonic() - since > _FIRST_CALL_S:
            threads = [each for each in threads if not each.daemon or each in self._callers]
        return len(threads) == 1

    def join(self, seconds: float) -> bool:
        """Whether all threads have ended within that time."""
        deadline = time.monotonic() + seconds
        workers = [each for each in threading.enumerate() if isinstance(each, _Worker)]
        for worker in workers:
            if worker is not threading.current_thread():
                worker.join(deadline - time.monotonic())
        return not self.tasks()

    def _serve(self, channel: str) -> None:
        queue = self._queues[channel]
        while True:
            _run(queue[0])
            with self._lock:
                queue.popleft()
                if not queue:
                    del self._queues[channel]
                    return


def _runs_on(channel: str) -> bool:
    thread = threading.current_thread()
    return isinstance(thread, _Worker) and thread.channel == channel


def _run(task: Task) -> None:
    if task.outcome.done():  # by `catch_up`
        return
    try:
        task.run(task)
    except Exception as error:
        task.outcome.set_exception(error)
    else:
        task.outcome.set_result(None)
