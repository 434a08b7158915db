"""Saves the frames and waves of a run on the RTL whole or not at all."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from hccl_compiler._files import WriteError, is_stream, require_writable
from hccl_compiler.errors import HcclError
from hccl_compiler.program import Program
from sim.errors import SimulationError
from sim.native.session import RtlOptions, RtlSession
from sim.results.result import Result
from sim.tools._deferred import deferring
from sim.tools.files import replacing


class RecordingError(WriteError):
    """The run finished and gave `result`, but the files in `failures` could not be saved."""

    def __init__(self, result: Result, failures: Sequence[WriteError]) -> None:
        first, *others = failures
        super().__init__(first.filename, str(first.strerror), first.errno)
        self.result, self.failures = result, tuple(failures)
        for other in others:
            self.add_note(str(other))

    def __reduce__(self) -> Any:
        return RecordingError, (self.result, self.failures)


@contextmanager
def recorded_session(
    program: Program, seed: int, options: RtlOptions, unsaved: list[WriteError]
) -> Iterator[RtlSession]:
    """A session that records into drafts. The files that it fails to save are added to `unsaved`.

    They are saved after a fault too, since that is when they are wanted.
    """
    wanted = [Path(path) for path in (options.pcap, options.waves and options.waves.path) if path]
    if len({os.path.realpath(path) for path in wanted}) < len(wanted):
        raise HcclError(f"the frames and the waves cannot both go to {wanted[0]}")
    try:
        with ExitStack() as stack:
            drafts = {path: stack.enter_context(_draft(path, unsaved)) for path in wanted}
            if pcap := options.pcap:
                options = replace(options, pcap=drafts[Path(pcap)])
            if waves := options.waves:
                options = replace(options, waves=replace(waves, path=drafts[Path(waves.path)]))
            session = RtlSession(program.system, program.ranks, seed=seed, options=options)
            stack.callback(_close, session, drafts, unsaved)
            yield session
    except SimulationError as fault:
        for failure in unsaved:
            fault.add_note(str(failure))
        raise


@contextmanager
def _draft(path: Path, unsaved: list[WriteError]) -> Iterator[Path]:
    if is_stream(path):  # such as a pipe that Wireshark reads
        yield path
        return
    require_writable(path)
    with ExitStack() as publishing:
        draft = publishing.enter_context(replacing(path, keep_on_fault=True))
        try:
            yield draft
        except OSError:  # as from a build, so `replacing` must not blame it on this file
            draft.write_bytes(b"")
            publishing.close()
            raise
        with deferring(unsaved):
            publishing.close()


def _close(session: RtlSession, drafts: dict[Path, Path], unsaved: list[WriteError]) -> None:
    """Closing completes the files. The harness removes each that failed, and names the first."""
    try:
        session.cluster.close()
    except OSError as error:
        if str(error.filename) not in map(str, drafts.values()):
            raise
        for path, draft in drafts.items():
            if str(draft) == str(error.filename) or not draft.exists():
                unsaved.append(WriteError(path, str(error.strerror), error.errno))
                if draft != path:
                    draft.write_bytes(b"")  # an empty draft leaves the old file in place
