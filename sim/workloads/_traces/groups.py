"""Finds the process group of each call that does not name its ranks, as gloo's do not."""

from collections import defaultdict
from statistics import fmean

from sim.inputs.names import ROOTED
from sim.workloads._traces.calls import MESSAGES, RECEIVE, SEND, Call, Group
from sim.workloads._traces.trace import Job, Trace

_GUESSED = "the trace does not say which of the rank's process groups is used, so that is inferred"
_MADE_UP = "the trace gives only the size of the process group, so its ranks are guessed"
_UNKNOWN = "the trace does not say which ranks its process group has"

_Signature = tuple[str | None, object]


def find_groups(job: Job) -> None:
    """Gives each call a `group`, or a reason why it is `left_out`."""
    finder = _Finder(job)
    for rank, trace in job.traces.items():
        for turn, calls in enumerate(_sharing_a_group(trace)):
            finder.place(rank, calls, turn)
    finder.settle_choices()
    finder.leave_out_strays()


def _sharing_a_group(trace: Trace) -> list[list[Call]]:
    """The calls that lack a group, in sets that are taken to have the same one."""
    found = defaultdict[object, list[Call]](list)
    for call in trace.calls:
        if not call.kind:
            call.left_out = call.left_out or "HCCL has no such collective"
        elif not call.group and call.kind in MESSAGES:
            found[call.group_name, call.signature, call.peer].append(call)
        elif not call.group:
            found[call.group_name or call.worker or (call.signature, call.members)].append(call)
    # A stream may serve groups of several sizes, if it is the caller's own.
    shared = list[list[Call]]()
    for calls in found.values():
        sizes = dict.fromkeys(call.members for call in calls)
        is_mixed = len(sizes.keys() - {None}) > 1
        shared += [[c for c in calls if c.members == n] for n in sizes] if is_mixed else [calls]
    return shared


class _Finder:
    def __init__(self, job: Job) -> None:
        self._job, self._everyone = job, tuple(range(job.world))
        self._users = defaultdict[str, set[int]](set)
        """The ranks that use each name of a group."""
        self._alike = defaultdict[tuple[int, _Signature], list[Call]](list)
        self._named: set[Group | None] = set()
        for rank, trace in job.traces.items():
            for call in trace.calls:
                self._users[call.group_name].add(rank)
                self._alike[rank, call.signature].append(call)
                self._named.add(call.group)
        self._choices: dict[Call, list[Group]] = {}
        """Of the collectives that several groups fit."""
        self._assumed: list[tuple[int, list[Call]]] = []
        self._strays: set[int] = set()

    def place(self, rank: int, calls: list[Call], turn: int) -> None:
        """`turn` counts the rank's groups in the order of their first use."""
        trace, name = self._job.traces[rank], calls[0].group_name
        size = next((call.members for call in calls if call.members), None)
        group = trace.groups.get(name) or self._job.groups.get(name)
        if not group and name and len(self._job.traces) == self._job.world:
            users = tuple(sorted(self._users[name]))
            is_all = len(users) > 1 or trace.format == "Chakra"  # elsewhere a name may be local
            group = users if is_all and _fits(users, rank, calls, size) else None
        groups, doubt = ([group], None) if group else self._candidates(rank, calls, size)
        if not groups:
            self._strays.add(turn)
        elif not (group or trace.groups or size) and calls[0].member is not None:
            self._assumed.append((turn, calls))
        for call in calls:
            call.group, call.left_out = (groups[0], None) if groups else (None, _UNKNOWN)
            if doubt:
                call.doubt(doubt)
            if len(groups) > 1 and call.kind not in MESSAGES:
                self._choices[call] = groups

    def settle_choices(self) -> None:
        """All the members of a group must choose it, so they choose together, the best first."""
        options = dict.fromkeys(
            (group, call.signature) for call, groups in self._choices.items() for group in groups
        )
        settled: set[tuple[int, _Signature]] = set()
        for group, signature in sorted(options, key=lambda option: self._badness(*option)):
            members = [(rank, signature) for rank in group if rank in self._job.traces]
            free = [
                [call for call in self._alike[each] if group in self._choices.get(call, ())]
                for each in members
            ]
            if all(calls or each not in settled for each, calls in zip(members, free, strict=True)):
                settled.update(members)
                for call in (call for calls in free for call in calls):
                    call.group = group
                    del self._choices[call]

    def leave_out_strays(self) -> None:
        """A group is not the whole job on one rank if its like is a smaller one on another."""
        for turn, calls in self._assumed:
            if turn in self._strays:
                for call in calls:
                    call.group, call.left_out = None, _UNKNOWN

    def _candidates(
        self, rank: int, calls: list[Call], size: int | None
    ) -> tuple[list[Group], str | None]:
        """The groups that fit, and the doubt that goes with them."""
        trace, world, first = self._job.traces[rank], self._job.world, calls[0]
        if trace.format == "Chakra":  # no name means all ranks
            return [self._everyone], None if first.group_name in ("", "0") else _GUESSED
        known = dict.fromkeys([self._everyone, *trace.groups.values()])
        groups = [group for group in known if _fits(group, rank, calls, size)]
        if len(groups) > 1:
            groups = [each for each in groups if self._is_answered(rank, calls, each)] or groups
        if len({each if first.peer is None else each[first.peer] for each in groups}) == 1:
            return groups[:1], None
        if groups:
            return [each for each in groups if each in first.likely_groups] or groups, _GUESSED
        if size and world % size == 0:
            for stride in (1, world // size):
                start = rank - rank // stride % size * stride
                if _fits(group := tuple(range(start, world, stride)[:size]), rank, calls, size):
                    return [group], _MADE_UP
        return [], None

    def _is_answered(self, rank: int, calls: list[Call], group: Group) -> bool:
        """Whether the other traced ranks of the group made the calls that go with these."""
        first = calls[0]
        if first.kind in MESSAGES:
            if first.peer is None or (other := group[first.peer]) not in self._job.traces:
                return True
            answers = self._alike[other, (RECEIVE if first.kind == SEND else SEND, first.block)]
            return not {group.index(rank), None}.isdisjoint(call.peer for call in answers)
        signatures = {call.signature for call in calls}
        others = [each for each in group if each in self._job.traces]
        return all(self._alike[other, each] for other in others for each in signatures)

    def _badness(self, group: Group, signature: _Signature) -> tuple[bool, bool, int, float, bool]:
        """Best is the largest group whose members made such calls equally often, and together."""
        lists = [self._alike[rank, signature] for rank in group if rank in self._job.traces]
        is_apart, spreads = False, [0.0]
        for calls in zip(*lists, strict=False):
            ends = [call.end_us for call in calls if call.end_us is not None]
            if len(ends) == len(calls) and signature[0] not in ROOTED:
                is_apart |= min(ends) < max(call.start_us or 0 for call in calls)
                spreads.append(max(ends) - min(ends))
        is_uneven = len(set(map(len, lists))) > 1
        return is_uneven, is_apart, -len(group), fmean(spreads), group in self._named


def _fits(group: Group, rank: int, calls: list[Call], size: int | None) -> bool:
    if rank not in group or size not in (None, len(group)):
        return False
    member = group.index(rank)
    return all(
        call.member in (None, member)
        and max(call.root or 0, call.peer or 0) < len(group)
        and (call.peer != member or len(group) == size)
        for call in calls
    )
