"""Every read and write of memory, and the two events between which it happens.

A WAIT's reads are not among them: they are meant to race, and `_flags` deals with them.
"""

import enum

import numpy as np

from hccl_compiler.program import Operation
from hccl_compiler.verifier._arrays import NONE, Array, Int, first, ints
from hccl_compiler.verifier._error import VerificationError
from hccl_compiler.verifier._events import Events
from hccl_compiler.verifier._memory import Memory
from hccl_compiler.verifier._messages import Messages
from hccl_compiler.verifier._tables import user_ranges
from hccl_compiler.verifier._wqes import Wqes
from rtl.spec.wqe import FLAG_BYTES, Opcode, ReduceOp

BEFORE_ALL, AFTER_ALL = -2, -3
"""In place of an event: before any rank is launched, and after all have finished."""


class Role(enum.IntEnum):
    """All but READ write."""

    READ = 0
    MOVE = 1  # a copy, or a message landing
    REDUCE = 2
    SET = 3
    PREPARE = 4  # the user's last use of an operation's memory before it starts
    TRIGGER = 5
    RELEASE = 6  # the user's first use of it afterwards


_USER_ACTIONS = {
    Role.PREPARE: "the user's use of the buffer before the operation starts",
    Role.TRIGGER: "the store to the trigger",
    Role.RELEASE: "the user's use of the buffer once that rank says it is done",
}
_COLUMNS = ("role", "wqe", "start", "length", "begin", "end", "source", "operand")


class Accesses:
    """One row for each access that is not empty."""

    def __init__(self, wqes: Wqes, messages: Messages, events: Events, memory: Memory) -> None:
        self._wqes, self._events, self.memory = wqes, events, memory
        self._parts: list[list[Array]] = []
        self._add_local()
        self._add_messages(messages)
        self._add_users()
        columns = dict(
            zip(_COLUMNS, map(np.concatenate, zip(*self._parts, strict=True)), strict=True)
        )
        self._parts.clear()
        self.role: Array = columns["role"]
        self.wqe: Array = columns["wqe"]
        """NONE for what the user does."""
        self.start: Array = columns["start"]
        self.stop: Array = self.start + columns["length"]
        self.begin: Array = columns["begin"]
        self.end: Array = columns["end"]
        self.source: Array = columns["source"]
        """The place that a MOVE or a REDUCE reads."""
        self.operand: Array = columns["operand"]

    def name(self, access: Int) -> str:
        role = Role(int(self.role[access]))
        if role in _USER_ACTIONS:
            return _USER_ACTIONS[role]
        return (
            f"the {'read' if role == Role.READ else 'write'} by {self._wqes.name(self.wqe[access])}"
        )

    def checked_places(
        self, chosen: Array, field: str, length: Array | int, rank: Array | None = None
    ) -> Array:
        """The places that an address field of some WQEs names, at their own rank by default."""
        address = self._wqes[field][chosen]
        places = self.memory.places(
            self._wqes.rank[chosen] if rank is None else rank, address, length
        )
        if (row := first(places == NONE)) is not None:
            size = np.broadcast_to(length, len(chosen))[row]
            raise self._wqes.error(
                chosen[row],
                "out of bounds",
                f"has a {field} of {size} bytes at {int(address[row]) % 2**64:#x}, "
                "which do not lie within one buffer",
            )
        return places

    def _add(
        self,
        role: Role,
        chosen: Array,
        start: Array,
        length: Array | int,
        *,
        at: Array | None = None,
        source: Array | int = NONE,
        operand: Array | int = NONE,
    ) -> None:
        """An access lasts from its WQE's issue to its completion, unless it is `at` one event."""
        begin = self._events.issue[chosen] if at is None else at
        end = self._events.completed[chosen] if at is None else at
        columns = (int(role), chosen, start, length, begin, end, source, operand)
        self._parts.append([np.broadcast_to(column, len(chosen)) for column in columns])

    def _add_local(self) -> None:
        wqes = self._wqes
        sets = np.flatnonzero(wqes.are(Opcode.SET))
        self._add(Role.SET, sets, self.checked_places(sets, "target", FLAG_BYTES), FLAG_BYTES)
        local, copies = wqes.are(Opcode.REDUCE) & (wqes["length"] > 0), wqes["op"] == ReduceOp.COPY
        for role, mask, fields in (
            (Role.MOVE, copies, ("source",)),
            (Role.REDUCE, ~copies, ("source", "operand")),
        ):
            chosen = np.flatnonzero(local & mask)
            length = wqes["length"][chosen]
            target = self.checked_places(chosen, "target", length)
            read = [self.checked_places(chosen, field, length) for field in fields]
            self._add(role, chosen, target, length, source=read[0], operand=read[-1])
            for start in read:
                apart = start != target  # otherwise the write stands for the read too
                self._add(Role.READ, chosen[apart], start[apart], length[apart])

    def _add_messages(self, messages: Messages) -> None:
        wqes = self._wqes
        rows = np.flatnonzero(wqes["length"][messages.send] > 0)
        send = messages.send[rows]
        length = wqes["length"][send]
        source = self.checked_places(send, "source", length)
        self._add(Role.READ, send, source, length)
        addressee = np.where(wqes.are(Opcode.SEND)[send], messages.receive[rows], send)
        room = wqes["length"][addressee]
        target = self.checked_places(addressee, "target", room, messages.peer[rows])
        self._add(
            Role.MOVE, addressee, target, length, at=self._events.landing[rows], source=source
        )

    def _add_users(self) -> None:
        events = self._events
        rows = [
            (Role.TRIGGER, rank, address, FLAG_BYTES, event, event)
            for (rank, address), event in events.trigger.items()
        ]
        for operation in self._wqes.program.operations:
            ready, done = user_events(self._wqes, events, operation)
            for member, rank in enumerate(operation.collective.group):
                for start, end in user_ranges(operation, member):
                    rows.append(
                        (Role.PREPARE, rank, start, end - start, ready[member], ready[member])
                    )
                    rows.append((Role.RELEASE, rank, start, end - start, done[member], AFTER_ALL))
        role, rank, address, length, begin, end = ints(rows).reshape(-1, 6).T
        none = np.full(len(rows), NONE)
        start = self.memory.places(rank, address, length)
        self._parts.append([role, none, start, length, begin, end, none, none])


def user_events(wqes: Wqes, events: Events, operation: Operation) -> tuple[list[int], list[int]]:
    """For each member, the event at which it may start, and that at which it says it is done."""
    group, trigger, signal = operation.collective.group, operation.trigger, operation.signal
    ready = [BEFORE_ALL if trigger is None else events.trigger[rank, trigger] for rank in group]
    if signal is None:
        return ready, events.finish[list(group)].tolist()
    sets = wqes.sets_to_one.of(signal)
    by_rank = dict(zip(wqes.rank[sets].tolist(), events.issue[sets].tolist(), strict=True))
    for rank in group:
        if rank not in by_rank:
            raise VerificationError(
                f"wrong result: rank {rank} has no SET of its signal at {signal:#x} to 1", rank
            )
    return ready, [by_rank[rank] for rank in group]
