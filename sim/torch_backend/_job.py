"""One rank's part in a job. The first member of a group simulates that group's collectives."""

import atexit
import json
import os
import sys
import threading
from contextlib import suppress
from dataclasses import asdict, astuple
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from hccl_compiler._files import require_writable
from hccl_compiler.errors import HcclError
from hccl_compiler.system_file import load_system
from sim.errors import SimulationError
from sim.inputs.names import choose
from sim.run import ENGINES
from sim.tools.files import replacing
from sim.torch_backend._calls import Call, agree
from sim.torch_backend._post import Meeting, Post
from sim.torch_backend._report import Tally, format_report, make_report
from sim.torch_backend._simulator import Simulator


class Job:
    """Lasts from `init_process_group` to `destroy_process_group`, or to the process's end."""

    def __init__(self, store: Store, rank: int, ranks: int, timeout: timedelta) -> None:
        engine = os.environ.get("MTIA_ENGINE") or "rtl"
        self._engine = choose("MTIA_ENGINE", engine, {name: name for name in ENGINES})
        system = os.environ.get("MTIA_SYSTEM") or "slice"
        self._system = load_system(system)
        report = os.environ.get("MTIA_REPORT")
        self._report_path = Path(report).absolute() if report and rank == 0 else None
        if self._report_path:
            require_writable(self._report_path)  # now, and not after the training
            if Path(system).is_file() and Path(system).resolve() == self._report_path.resolve():
                raise HcclError(f"MTIA_REPORT would overwrite {report}, which is MTIA_SYSTEM")
        fields = repr(astuple(self._system))  # its own `repr` leaves some out
        settings = {"MTIA_ENGINE": self._engine, "MTIA_SYSTEM": fields}
        self._post = Post(store, rank, ranks, settings)
        self._rank, self._ranks, self._timeout = rank, ranks, timeout
        self._simulator = Simulator(self._system, ranks, self._engine)
        self._tally = Tally()
        self._lock = threading.Lock()
        self._failure: str | None = None
        self._pid = os.getpid()
        atexit.register(self.end)

    def perform(self, meeting: Meeting, call: Call, data: bytes, timeout: timedelta) -> bytes:
        """This rank's output. A collective that is refused fails on every member alike."""
        with self._lock:
            if self._failure:
                raise dist.DistBackendError(f"the job cannot go on, as {self._failure}")
            try:
                error, output = self._meet(meeting, call, data, timeout)
            except BaseException as cause:
                self._failure = str(cause) or f"it met {type(cause).__name__}"
                with suppress(dist.DistError):  # the store may be what has failed
                    self._post.give_up(self._failure)
                if isinstance(cause, SimulationError):
                    raise dist.DistBackendError(self._failure) from None
                raise
        if error:
            raise dist.DistBackendError(error)
        return output

    def end(self) -> None:
        """Rank 0 waits for the others, as it may hold the store, and then reports."""
        atexit.unregister(self.end)
        if os.getpid() != self._pid:  # a forked child is no rank
            return
        failed = self._failure or hasattr(sys, "last_value")  # the latter: an uncaught exception
        self._failure = "its process group has been destroyed"
        self._simulator.close()
        share = {
            "rows": self._tally.rows(),
            "compiled": self._simulator.compiled,
            "warnings": self._simulator.warnings,
        }
        try:
            self._post.leave(share)
            if self._rank:
                return
            patience = timedelta(0) if failed else self._timeout
            shares = [self._post.last_words(rank, patience) for rank in range(self._ranks)]
        except dist.DistError:  # the store has gone, and with it everyone who could listen
            return
        self._publish(make_report(shares, self._system, self._engine))

    def _publish(self, report: dict[str, Any]) -> None:
        """If either the terminal or the file fails, the other still gets the figures."""
        try:
            print(format_report(report), file=sys.stderr, flush=True)
        finally:
            if self._report_path:
                with replacing(self._report_path) as draft:
                    draft.write_text(json.dumps(report, indent=2) + "\n")

    def _meet(
        self, meeting: Meeting, call: Call, data: bytes, timeout: timedelta
    ) -> tuple[Any, bytes]:
        """An error's message or None, and the output."""
        post, (leader, *others) = self._post, meeting.ranks
        if self._rank != leader:
            post.send(meeting, leader, asdict(call), data)
            post.arrive(meeting)
            return post.receive(meeting, leader, timeout)

        post.arrive(meeting)
        requests = [post.receive(meeting, rank, timeout) for rank in others]
        error, outputs = None, [b""] * len(meeting.ranks)
        try:
            collective = agree([call, *(Call(**fields) for fields, _ in requests)], meeting.ranks)
            outputs, cycles = self._simulator.run(collective, [data, *(d for _, d in requests)])
            self._tally.add(collective, cycles)
        except (HcclError, SimulationError) as refusal:
            error = str(refusal)
        for rank, output in zip(others, outputs[1:], strict=True):
            post.send(meeting, rank, error, output)
        return error, outputs[0]
