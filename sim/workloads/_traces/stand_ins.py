"""Lets each rank that has no trace do as a traced rank does."""

from bisect import bisect_right
from collections import Counter, defaultdict
from functools import cache

from sim.workloads._limits import MAX_PARTS
from sim.workloads._traces.calls import Group
from sim.workloads._traces.meetings import Meeting
from sim.workloads._traces.trace import Job

_MOST_COPIED = MAX_PARTS // 4


class StandIns:
    def __init__(self, job: Job, meetings: list[Meeting]) -> None:
        self._world = job.world
        self.ranks_like: dict[int, Group] = {rank: (rank,) for rank in job.traces}
        """For each traced rank, itself and those that do as it does."""
        self.groups_like = cache(self._groups_like)
        tasks = max(len(trace.tasks) for trace in job.traces.values())
        groups = {each.group for each in meetings}
        untraced = {rank for group in groups for rank in group} - job.traces.keys()
        how = "the others' records stand in"
        if job.has_compute and len(job.traces) < job.world:
            untraced = set(range(job.world)) - job.traces.keys()
            if tasks * len(untraced) <= _MOST_COPIED:
                self._choose_models(list(job.traces), groups)
                how = "each does as a traced rank does, so waiting for slow ranks is missed"
            else:
                how = "they run no compute, so the means over all ranks are not a traced rank's"
        if untraced:
            job.guesses.append(f"no record from {len(untraced):,} of the ranks; {how}")

    def pairs_like(self, sender: int, receiver: int) -> list[Group]:
        """Those that lie as far apart, and do as these two do."""
        receivers = set(self.ranks_like.get(receiver, ()))
        pairs = [(each, each + receiver - sender) for each in self.ranks_like.get(sender, ())]
        others = [pair for pair in pairs if pair[1] in receivers and pair[0] != sender]
        return [(sender, receiver), *others]

    def _groups_like(self, group: Group, traced: Group) -> list[Group]:
        """The group, and the others along its axis of the mesh whose ranks do as `traced` do."""
        size, start = len(group), min(group)
        stride = (max(group) - start) // max(size - 1, 1)
        if not stride or group != tuple(range(start, self._world, stride)[:size]):
            return [group]
        ranks = {rank for each in traced for rank in self.ranks_like[each]} - set(group)
        firsts = sorted(rank for rank in ranks if rank // stride % size == 0)
        others = (tuple(range(first, first + size * stride, stride)) for first in firsts)
        return [group, *(each for each in others if ranks.issuperset(each))]

    def _choose_models(self, traced: list[int], groups: set[Group]) -> None:
        """The traced rank with which it shares most groups, and of those the nearest below it."""
        shared = defaultdict[int, Counter[int]](Counter)
        for group in groups:
            if 2 < len(group) < self._world or (len(group) == 2 and len(traced) > 1):
                models = [rank for rank in group if rank in self.ranks_like]
                for rank in set(group) - set(models):
                    shared[rank].update(models)
        followers = {rank: [rank] for rank in traced}
        for rank in set(range(self._world)) - followers.keys():
            most = max(shared[rank].values(), default=0)
            best = sorted(each for each, count in shared[rank].items() if count == most) or traced
            followers[best[max(bisect_right(best, rank) - 1, 0)]].append(rank)
        self.ranks_like = {rank: tuple(sorted(each)) for rank, each in followers.items()}
