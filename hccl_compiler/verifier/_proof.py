"""The checks in order. Each relies on those before it."""

import os

from hccl_compiler.program import Program
from hccl_compiler.verifier._accesses import Accesses
from hccl_compiler.verifier._arrays import NONE
from hccl_compiler.verifier._deadlock import Deadlock
from hccl_compiler.verifier._error import VerificationError
from hccl_compiler.verifier._events import Events
from hccl_compiler.verifier._flags import Flags, awaited_words
from hccl_compiler.verifier._memory import Memory
from hccl_compiler.verifier._messages import match_messages
from hccl_compiler.verifier._races import RaceChecker
from hccl_compiler.verifier._relaunch import check_launches_alike, check_launches_apart
from hccl_compiler.verifier._results import ResultChecker, input_places
from hccl_compiler.verifier._run import run_once
from hccl_compiler.verifier._segments import Segments
from hccl_compiler.verifier._tables import check_tables
from hccl_compiler.verifier._values import final_contents
from hccl_compiler.verifier._waits import resolve_waits
from hccl_compiler.verifier._wqes import Wqes, check_wqes

_HOST_BYTES_FOR_EACH_WQE = 850
_HOST_BYTES_FOR_EACH_COUNTED = 300
"""For each operand or launch flag of a WQE that has a `count` of them."""


def prove(program: Program, *, no_rnr: bool, same_bits: bool) -> None:
    check_tables(program)
    _require_host_memory(program)
    wqes, memory = Wqes(program), Memory(program)
    check_wqes(wqes)
    messages = match_messages(wqes)
    events = Events(wqes, messages)
    accesses = Accesses(wqes, messages, events, memory)
    awaited = awaited_words(wqes, accesses)
    if program.launch_counter is not None:
        check_launches_alike(wqes, accesses, program.launch_counter, *awaited)
    flags = Flags(wqes, accesses, *awaited)

    run = run_once(wqes, events, accesses, flags)
    if (run.time == NONE).any():
        raise Deadlock(wqes, messages, events, accesses, flags, run).error()

    inputs = input_places(wqes, memory)
    segments = Segments(accesses, inputs.ravel(), run.time)
    waits = resolve_waits(accesses, flags, run)
    races = RaceChecker(wqes, events, accesses, waits, run.time, retries=not no_rnr)
    if no_rnr:
        races.check_receives_come_first(messages)
    races.check_accesses(segments)
    races.check_waits(flags)
    races.check_barriers()
    if program.launch_counter is not None:
        check_launches_apart(wqes, events, accesses, waits, run.time)

    if program.operations:
        contents = final_contents(wqes, accesses, segments, inputs)
        results = ResultChecker(wqes, memory, contents, inputs, same_bits)
        for number, operation in enumerate(program.operations):
            results.check(number, operation)


def _require_host_memory(program: Program) -> None:
    wqes, counted = len(program.wqes), int(program.wqes["count"].sum())
    needed = wqes * _HOST_BYTES_FOR_EACH_WQE + counted * _HOST_BYTES_FOR_EACH_COUNTED
    present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > present:
        raise VerificationError(
            f"cannot prove: {wqes:,} WQEs take about {needed / 1e9:,.1f} GB of memory to verify, "
            f"and this machine has {present / 1e9:,.1f} GB"
        )
