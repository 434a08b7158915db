"""What a call returns: a handle with which to wait for it."""

# Torch's stubs mark the parameters of these methods as fixed by its bindings.
# pyright: reportIncompatibleMethodOverride=false

from collections.abc import Mapping
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from sim.torch_backend._lanes import Task
from sim.torch_backend._meetings import Meetings
from sim.torch_backend._profiling import event


class Work(dist.Work):
    """`tasks` are keyed by their ids in a profile, and `ranks` are those of the group."""

    def __init__(
        self,
        meetings: Meetings,
        tasks: Mapping[int, Task],
        tensors: list[Tensor],
        ranks: tuple[int, ...],
    ) -> None:
        super().__init__()
        self._meetings, self._tasks, self._tensors, self._ranks = meetings, tasks, tensors, ranks
        self._future: torch.futures.Future[list[Tensor]] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """After a timeout the call still stands, and can be waited for again. Zero is none."""
        for number, task in self._tasks.items():
            with event("wait", {"id": number}):
                self._meetings.wait(task, timeout or None)
            if task.is_from_any_rank:
                with event("source", {"id": number, "peer": self._source_rank()}):
                    pass
        if self._future is not None:
            self._future.wait()  # another thread completes it, just after the last task
        return True

    def synchronize(self) -> None:
        """On the CPU there is no stream to order."""

    def is_completed(self) -> bool:
        return self._unfinished() is None and (self._future is None or self._future.done())

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        ended = (task.outcome for task in self._tasks.values() if task.outcome.done())
        return next(filter(None, (outcome.exception() for outcome in ended)), None)

    def result(self) -> list[Tensor]:
        if self._unfinished():
            raise dist.DistBackendError("the work has no result yet; call wait() first")
        if error := self.exception():
            raise error
        return self._tensors

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        if self._future is None:
            for task in self._tasks.values():
                task.leads_to_calls = True
            # Only an error that a callback raises is one to C++, where DDP waits.
            ended = torch.futures.Future[None]()
            self._future = ended.then(lambda _: self.result())
            self._set_when_completed(ended)
        return self._future

    def _source_rank(self) -> int:
        [task] = self._tasks.values()
        if task.meeting.is_collective or not task.meeting.number:
            raise dist.DistBackendError("only a receive that has found its send has a source")
        return self._ranks.index(task.meeting.ranks[0])

    source_rank = _source_rank

    def _unfinished(self) -> Task | None:
        return next((task for task in self._tasks.values() if not task.outcome.done()), None)

    def _set_when_completed(self, future: torch.futures.Future[None]) -> None:
        if task := self._unfinished():
            task.outcome.add_done_callback(lambda _: self._set_when_completed(future))
        else:
            future.set_result(None)
