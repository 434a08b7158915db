"""Reads the traces of real jobs. docs/traces.md describes the formats, and what is guessed.

Each file becomes a `Trace` of one rank's tasks (`files`). The traces get their ranks (`ranks`),
and their calls get groups (`groups`). The calls of different ranks are then matched into meetings
(`meetings`), each of which is one collective or message (`collectives`) of the graph (`graph`).
"""

from collections.abc import Sequence
from pathlib import Path

from hccl_compiler.errors import HcclError
from sim.workloads._archives import holds_traces
from sim.workloads._traces.account import account_for
from sim.workloads._traces.clocks import align_clocks
from sim.workloads._traces.collectives import describe_meetings
from sim.workloads._traces.files import read_traces
from sim.workloads._traces.graph import build_graph
from sim.workloads._traces.groups import find_groups
from sim.workloads._traces.meetings import find_meetings
from sim.workloads._traces.ranks import place_traces
from sim.workloads._traces.trace import Job
from sim.workloads._workload import Communication, Workload, sentence

__all__ = ["holds_traces", "load_traces"]


def load_traces(
    source: Path | Sequence[Path], ranks: int | None, step: int | None = None
) -> Workload:
    paths = [source] if isinstance(source, Path) else list(source)
    others = f" and {len(paths) - 1} more" * (len(paths) > 1)
    job = Job(name=f"{paths[0]}{others}")
    place_traces(job, read_traces(job, paths, step), ranks)
    find_groups(job)
    meetings = find_meetings(job)
    describe_meetings(job, meetings)
    align_clocks(job, meetings)
    nodes = build_graph(job, meetings)
    skipped, guesses, losses = account_for(job)
    if not meetings:
        why = "".join(f"\n  {each.count} x {each.name}: {each.reason}" for each in skipped)
        raise HcclError(f"{job.name} holds no collective that can be replayed{why}")
    traces = job.traces.values()
    notes = [*(note for trace in traces for note in trace.notes), *job.notes, *guesses]
    warnings = [warning for trace in traces for warning in trace.warnings]
    return Workload(
        name=f"{paths[0].name or paths[0].resolve().name}{others}",
        steps=tuple(node.step for node in nodes if isinstance(node, Communication)),
        nodes=() if job.is_a_list else nodes,
        min_ranks=job.world,
        skipped=skipped,
        notes=tuple(dict.fromkeys(notes)),
        warnings=tuple(dict.fromkeys([*map(sentence, guesses), *losses, *warnings])),
    )
