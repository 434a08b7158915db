"""One rank's part in a job, from its settings to its report."""

import atexit
import json
import os
import sys
from collections import Counter
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from sim.tools.files import replacing
from sim.torch_backend._journal import Journal, save_journals
from sim.torch_backend._meetings import Meetings
from sim.torch_backend._post import Post
from sim.torch_backend._profiling import Profile
from sim.torch_backend._report import Tally, format_report, make_report
from sim.torch_backend._settings import read_settings
from sim.torch_backend._simulator import Simulator


class Job:
    """Lasts from `init_process_group` to `destroy_process_group`, or to the process's end."""

    def __init__(self, store: Store, rank: int, ranks: int, timeout: timedelta) -> None:
        self._settings = settings = read_settings(saves=rank == 0)
        self._post = Post(store, rank, ranks, settings.shared())
        self._ranks, self._timeout = ranks, timeout
        self.simulator = Simulator(settings.system, ranks, settings.engine)
        self._tally = Tally()
        self._journal = Journal(rank, is_kept=settings.workload is not None)
        self.meetings = Meetings(self._post, self.simulator, self._tally, self._journal)
        self.profile = Profile()
        self._groups = Counter[str]()
        self._pid = os.getpid()
        atexit.register(self.end)

    def key_for_group(self, name: str) -> str:
        """Torch gives a name again once its group is destroyed, but the store remembers it."""
        self._groups[name] += 1
        return f"{name}.{self._groups[name]}"

    def end(self, *, aborted: bool = False) -> None:
        """Rank 0 waits for the others, as it may hold the store, and then reports."""
        atexit.unregister(self.end)
        if os.getpid() != self._pid:  # a forked child is no rank
            return
        raised = sys.exception()  # we may be in a `finally`; `last_value` is one that nobody caught
        failed = aborted or hasattr(sys, "last_value") or isinstance(raised, KeyboardInterrupt)
        if not failed and not isinstance(raised, Exception):
            self.meetings.finish()
        patience = timedelta(0) if failed or self.meetings.failures else self._timeout
        if self.meetings.stop():
            self.simulator.close()
        share = {
            "rows": self._tally.rows(),
            "compiled": self.simulator.compiled,
            "warnings": [*self.simulator.warnings, *self._tally.warnings(), *self.profile.warnings],
            "journal": self._journal.entries,
        }
        try:
            self._post.leave(share)
            if self._post.rank:
                return
            shares = [self._post.last_words(rank, patience) for rank in range(self._ranks)]
        except dist.DistError:  # the store has gone, and with it everyone who could listen
            return
        self._publish(shares)

    def _publish(self, shares: list[Any]) -> None:
        """If the terminal or one file fails, the others still get what is theirs."""
        settings = self._settings
        report = make_report(shares, settings.system, settings.engine)
        journals = [share and share["journal"] for share in shares]
        with ExitStack() as afterwards:
            if settings.workload and any(journals):
                afterwards.callback(save_journals, journals, settings.workload)
            elif settings.workload:
                report["warnings"].append("The job completed no call, so it has saved no workload.")
            if settings.report:
                afterwards.callback(_save_report, report, settings.report)
            print(format_report(report), file=sys.stderr, flush=True)


def _save_report(report: dict[str, Any], path: Path) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(report, indent=2) + "\n")
