"""Finds the rank of each trace and the size of the job, and joins two traces of one rank."""

import re
from collections import defaultdict
from collections.abc import Sequence
from operator import contains
from pathlib import PurePath

from hccl_compiler.errors import HcclError
from hccl_compiler.system import MAX_RANKS
from sim.workloads._traces.calls import alike_pairs
from sim.workloads._traces.records import fill
from sim.workloads._traces.trace import Job, Trace, listed

_MOST_JOBS_NAMED = 20


def place_traces(job: Job, traces: list[Trace], ranks: int | None) -> None:
    """Fills in the job's `traces` and `world`."""
    kineto, chakra, execution = (
        [trace for trace in traces if trace.format == each]
        for each in ("Kineto", "Chakra", "execution")
    )
    _require_one_job(job, chakra)
    job.traces = _by_rank(job, kineto or chakra or execution)
    used = set(job.traces.values())
    if kineto and execution:
        used |= _join(job, execution)
    if unused := [trace.name for trace in traces if trace not in used]:
        kind = "Kineto" if kineto else "Chakra"
        job.guesses.append(f"the {kind} traces are replayed, and not these: {listed(unused)}")
    job.world = _world_size(job, ranks)


def _require_one_job(job: Job, chakra: list[Trace]) -> None:
    prefixes = [re.sub(r"\.\d+\.et(\.\w+)?$", "", t.name) for t in chakra if t.rank == 0]
    if len(jobs := sorted(set(prefixes))) > 1:
        lines = "".join(f"\n  {each}" for each in jobs[:_MOST_JOBS_NAMED])
        raise HcclError(f"{job.name} holds {len(jobs)} jobs; give one of them:{lines}")


def _by_rank(job: Job, traces: list[Trace]) -> dict[int, Trace]:
    by_rank: dict[int, Trace] = {}
    unknown: list[Trace] = []
    for trace in traces:
        if (rank := _stated_rank(trace)) is None:
            unknown.append(trace)
        elif rank >= MAX_RANKS:
            raise HcclError(f"{trace.name} is of rank {rank}; ranks go from 0 to {MAX_RANKS - 1}")
        elif (other := by_rank.setdefault(rank, trace)) is not trace:
            remedy = "give one trace a rank"
            if other.steps and trace.steps and set(other.steps).isdisjoint(trace.steps):
                remedy += f", or pick a step, such as --step {trace.steps[0]}"
            raise HcclError(f"{other.name} and {trace.name} are both of rank {rank}; {remedy}")
    if named := _ranks_in_names(unknown, set(by_rank)):
        by_rank |= zip(named, unknown, strict=True)
    else:
        for trace in sorted(unknown, key=lambda trace: (trace.process or 0, trace.name)):
            rank = min(_possible_ranks(trace) - by_rank.keys(), default=None)
            if rank is None:
                raise HcclError(f"no rank is left for {trace.name}; give one trace a rank")
            by_rank[rank] = trace
        if any(trace.calls for trace in unknown):
            job.guesses.append(
                "the traces do not say which rank each is of, so they go by the order of their "
                "processes; name them rank0.json, rank1.json and so on"
            )
    return dict(sorted(by_rank.items()))


def _stated_rank(trace: Trace) -> int | None:
    if trace.rank is not None:
        return trace.rank
    # No rank within a group is above the global one, so the largest is the best witness.
    claims = (
        call.group[call.member] if call.group and call.member < len(call.group) else call.member
        for call in trace.calls
        if call.member is not None
    )
    return max(claims, default=None)


def _ranks_in_names(traces: list[Trace], taken: set[int]) -> Sequence[int]:
    """The numbers after the word `rank`, or else the last that could be ranks."""
    # The folders above a lone file say nothing of its rank.
    names = [each.name if len(traces) > 1 else PurePath(each.name).name for each in traces]
    possible = list(map(_possible_ranks, traces))
    for pattern in (r"(?i)rank[-_ =]?(\d{1,9})", r"(?<!\d)\d{1,9}(?!\d)"):
        found = [re.findall(pattern, name)[::-1] for name in names]
        for column in zip(*found, strict=False):
            ranks = list(map(int, column))
            if len(set(ranks) - taken) == len(traces) and all(map(contains, possible, ranks)):
                return ranks
    return ()


def _possible_ranks(trace: Trace) -> set[int]:
    """A rank is in all its groups, and is not the only one with which it exchanges messages."""
    groups, peers = set(trace.groups.values()), set[int]()
    for call in trace.calls:
        if call.group:
            groups.add(call.group)
            peers.update(call.group[call.peer : call.peer + 1] if call.peer is not None else ())
        elif call.peer is not None and len(groups) < 2:
            peers.add(call.peer)
    ranks = set(min(groups, key=len, default=range(trace.world or MAX_RANKS))).intersection(*groups)
    return ranks - peers if len(peers) == 1 else ranks


def _join(job: Job, executions: list[Trace]) -> set[Trace]:
    """Gives the calls of each Kineto trace what only the execution trace has, such as splits."""
    by_process = defaultdict[int | None, list[int]](list)
    for rank, trace in job.traces.items():
        by_process[trace.process].append(rank)
    for trace in executions:
        if trace.process and len(ranks := by_process[trace.process]) == 1:
            trace.rank = ranks[0]
    joined = set[Trace]()
    for rank, execution in _by_rank(job, executions).items():
        if not (timed := job.traces.get(rank)):
            continue
        calls, records = timed.calls, execution.calls
        is_sized = all(call.is_sized for call in calls)
        keys = [[(c.family, is_sized and c.block) for c in each] for each in (calls, records)]
        if [call.family for call in calls] == [record.family for record in records]:
            keys[1] = keys[0]
        for at, other in alike_pairs(*keys):
            fill(calls[at], records[other])
            joined.add(execution)
        timed.groups, timed.world = timed.groups or execution.groups, timed.world or execution.world
    return joined


def _world_size(job: Job, ranks: int | None) -> int:
    traces = job.traces.values()
    calls = [call for trace in traces for call in trace.calls if call.kind]
    groups = {*job.groups.values(), *(call.group for call in calls if call.group)}
    groups |= {group for trace in traces for group in trace.groups.values()}
    if len(sizes := sorted({trace.world for trace in traces if trace.world})) > 1:
        raise HcclError(f"{job.name} holds traces of jobs of {listed(sizes)} ranks; give one job's")
    stated = max(
        [*(trace.world or 0 for trace in traces), *(call.group_size or 0 for call in calls)]
        + [max(group) + 1 for group in groups]
    )
    least = max(stated, max(job.traces) + 1, *((call.peer or 0) + 1 for call in calls))
    if ranks is not None and (ranks < least or (stated and ranks != least)):
        raise HcclError(f"{job.name} was recorded on {least} ranks, not {ranks}")
    if ranks is None and calls and not stated and len(traces) < max(least, 2):
        if any(trace.format == "execution" for trace in traces):
            raise HcclError(f"{job.name} does not say how many ranks there were; give --ranks")
        least = max(least, 2, *(call.members or 0 for call in calls))
        for call in calls:
            call.doubt(f"the job's size is not recorded, and is taken to be {least}; give --ranks")
    if (world := ranks or least) > MAX_RANKS:
        raise HcclError(f"a job has at most {MAX_RANKS:,} ranks, not {world:,}")
    return world
