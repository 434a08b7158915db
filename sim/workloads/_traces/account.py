"""Says what was left out or guessed, and how much of the traffic that touches."""

from collections import Counter

from sim.workloads._traces.meetings import TO_ITSELF
from sim.workloads._traces.records import IDLE
from sim.workloads._traces.trace import Job
from sim.workloads._workload import Skipped

_LOSSLESS = (*IDLE.values(), TO_ITSELF)
"""Records that are left out for these reasons take nothing from the times."""


def account_for(job: Job) -> tuple[tuple[Skipped, ...], list[str], list[str]]:
    """The skipped records, a note for each guess, and a warning for each loss.

    A count is that of the rank which has most. A share is of the bytes of all traced ranks' calls.
    """
    doubted, left_out = Counter[str](), Counter[tuple[str, str]]()
    bytes_of, total = Counter[object](), 0
    for trace in job.traces.values():
        doubts, losses = Counter[str](), Counter[tuple[str, str]]()
        for call in (*trace.calls, *trace.lost):
            if call.left_out:
                losses[call.name, call.left_out] += 1
            else:
                doubts.update(call.doubts)
            if call.left_out not in _LOSSLESS:
                total += call.bytes
                for key in [(call.name, call.left_out)] if call.left_out else call.doubts:
                    bytes_of[key] += call.bytes
        doubted |= doubts
        left_out |= losses

    def share(key: object) -> str:
        if not bytes_of[key]:
            return "an unknown share of the bytes"
        percent = 100 * bytes_of[key] / total
        return f"{'under 0.1' if percent < 0.1 else f'{percent:.1f}'}% of the bytes"

    skipped = tuple(Skipped(name=name, count=n, reason=why) for (name, why), n in left_out.items())
    guesses = [
        f"for {count:,} call{'s' * (count > 1)} ({share(doubt)}), {doubt}"
        for doubt, count in doubted.items()
    ]
    losses = [
        f"The times leave out {count:,} x {name} ({share((name, why))}), because {why}."
        for (name, why), count in left_out.items()
        if why not in _LOSSLESS
    ]
    return skipped, job.guesses + guesses, losses
