"""The checks in order. Each relies on those before it."""

import os

from hccl_compiler._binding import Splits, bind, dynamic_operations, sample_splits
from hccl_compiler._printable import quoted
from hccl_compiler.program import Program
from hccl_compiler.verifier._accesses import Accesses
from hccl_compiler.verifier._arrays import NONE
from hccl_compiler.verifier._claims import claims_of, input_places
from hccl_compiler.verifier._counts import Counts
from hccl_compiler.verifier._dataflow import Dataflow
from hccl_compiler.verifier._deadlock import Deadlock
from hccl_compiler.verifier._error import VerificationError
from hccl_compiler.verifier._events import Events
from hccl_compiler.verifier._flags import Flags, awaited_words
from hccl_compiler.verifier._memory import Memory
from hccl_compiler.verifier._messages import match_messages
from hccl_compiler.verifier._races import RaceChecker
from hccl_compiler.verifier._relaunch import check_launches_alike, check_launches_apart
from hccl_compiler.verifier._results import ResultChecker
from hccl_compiler.verifier._run import run_once
from hccl_compiler.verifier._segments import Segments
from hccl_compiler.verifier._tables import check_tables
from hccl_compiler.verifier._tensors import Tensors
from hccl_compiler.verifier._titles import operation_title
from hccl_compiler.verifier._values import final_contents
from hccl_compiler.verifier._waits import resolve_waits
from hccl_compiler.verifier._wqes import Wqes, check_wqes
from rtl.spec.wqe import Mode

_HOST_BYTES_FOR_EACH_WQE = 850
_HOST_BYTES_FOR_EACH_COUNTED = 300
"""For each operand or launch flag of a WQE that has a `count` of them."""

_SPLITS_SHOWN = 4


def prove(program: Program, splits: Splits | None, *, no_rnr: bool, same_bits: bool) -> None:
    packets, tensors = check_tables(program)
    _require_host_memory(program)
    wqes, memory = Wqes(program, packets), Memory(program)
    check_wqes(wqes)
    launch = _Launch(wqes, memory, tensors)
    dynamic = dynamic_operations(program)
    launch.check_for_all_counts(dynamic)
    if not dynamic and splits is None:
        launch.prove(no_rnr=no_rnr, same_bits=same_bits)
        return
    del wqes, launch  # to make room
    for each in sample_splits(program) if splits is None else [splits]:
        bound = bind(program, each)
        try:
            launch = _Launch(Wqes(bound, packets, program.wqes), memory, tensors)
            launch.prove(no_rnr=no_rnr, same_bits=same_bits)
            del launch
        except VerificationError as error:
            message = f"{error}{_with_splits(bound, dynamic)}"
            raise VerificationError(message, error.rank, error.wqe) from None


class _Launch:
    """What one launch does. To list that checks its QPs, and the bounds of its accesses."""

    def __init__(self, wqes: Wqes, memory: Memory, tensors: Tensors) -> None:
        self._wqes, self._memory, self._program = wqes, memory, wqes.program
        self._messages = match_messages(wqes)
        self._events = Events(wqes, self._messages)
        self._accesses = Accesses(wqes, self._messages, self._events, memory, tensors)
        self._awaited = awaited_words(wqes, self._accesses)
        has_tensors = bool(self._program.tensors)
        self._dataflow = Dataflow(wqes, self._accesses, tensors) if has_tensors else None

    def check_for_all_counts(self, dynamic: list[int]) -> None:
        """The checks that need no splits for the operations `dynamic`."""
        if (counter := self._program.launch_counter) is not None:
            check_launches_alike(self._wqes, self._accesses, counter, *self._awaited)
        if self._dataflow:
            self._dataflow.check_users()
        if dynamic or len(self._wqes.sized):
            counts = Counts(self._wqes, self._memory, dynamic)
            counts.check_caps()
            counts.check_flags(self._accesses, self._awaited[1])

    def prove(self, *, no_rnr: bool, same_bits: bool) -> None:
        """The rest, for which every WQE must be plain."""
        wqes, messages, events, accesses = self._wqes, self._messages, self._events, self._accesses
        dataflow, launches_again = self._dataflow, self._program.launch_counter is not None
        if dataflow:
            dataflow.check_slots()
        flags = Flags(wqes, accesses, *self._awaited)

        run = run_once(wqes, events, accesses, flags)
        if (run.time == NONE).any():
            raise Deadlock(wqes, messages, events, accesses, flags, run).error()

        claims = claims_of(self._program)
        inputs = input_places(claims, self._memory)
        segments = Segments(accesses, inputs.ravel(), run.time)
        waits = resolve_waits(accesses, flags, run)
        races = RaceChecker(wqes, events, accesses, waits, run.time, retries=not no_rnr)
        if no_rnr:
            races.check_receives_come_first(messages)
        for earlier, later in segments.conflicts():
            races.check_accesses(earlier, later)
            if dataflow:
                dataflow.check_order(earlier, later)
        races.check_waits(flags)
        races.check_barriers()
        if launches_again:
            check_launches_apart(wqes, messages, events, accesses, waits, run.time)

        if claims:
            read = dataflow.inputs_read(messages, claims, inputs) if dataflow else None
            contents = final_contents(wqes, accesses, segments, claims, inputs, read)
            results = ResultChecker(wqes, self._memory, contents, claims, inputs, same_bits)
            for number in range(len(claims)):
                results.check(number)


def _with_splits(bound: Program, dynamic: list[int]) -> str:
    lines = [
        f"\n  with the splits {quoted(bound.operations[number].collective.splits)} "
        f"for {operation_title(bound, number)}"
        for number in dynamic
    ]
    return "".join(lines[:_SPLITS_SHOWN])


def _require_host_memory(program: Program) -> None:
    plain = program.wqes["mode"] & Mode.SIZED.value == 0
    wqes, counted = len(program.wqes), int(program.wqes["count"].sum(where=plain))
    needed = wqes * _HOST_BYTES_FOR_EACH_WQE + counted * _HOST_BYTES_FOR_EACH_COUNTED
    present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > present:
        raise VerificationError(
            f"cannot prove: {wqes:,} WQEs take about {needed / 1e9:,.1f} GB of memory to verify, "
            f"and this machine has {present / 1e9:,.1f} GB"
        )
