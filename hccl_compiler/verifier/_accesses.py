"""Every read and write of memory, and the two events between which it happens.

A WAIT's reads are not among them: they are meant to race, and `_flags` deals with them.
The addresses are those of an odd launch, and `_relaunch` shows that even ones mirror it.
"""

import enum

import numpy as np

from hccl_compiler.program import Operation
from hccl_compiler.verifier._arrays import NONE, Array, Int, expand, first, ints
from hccl_compiler.verifier._error import VerificationError
from hccl_compiler.verifier._events import Events
from hccl_compiler.verifier._memory import Memory
from hccl_compiler.verifier._messages import Messages
from hccl_compiler.verifier._tables import user_ranges
from hccl_compiler.verifier._tensors import COUNT_BYTES, Tensors
from hccl_compiler.verifier._titles import task_title
from hccl_compiler.verifier._wqes import Wqes
from rtl.spec.wqe import FLAG_BYTES, LAUNCH_FLAG_BYTES, Opcode, ReduceOp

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
    SIGNAL = 7  # raises a launch flag
    TASK = 8


_USER_ACTIONS = {
    Role.PREPARE: "the user's use of the buffer before the operation starts",
    Role.TRIGGER: "the store to the trigger",
    Role.RELEASE: "the user's use of the buffer once that rank says it is done",
}
_COLUMNS = ("role", "wqe", "start", "length", "begin", "end", "source", "operand", "alternates")


class Accesses:
    """One row for each access that is not empty. The first are the sized WQEs' reads of counts."""

    def __init__(
        self, wqes: Wqes, messages: Messages, events: Events, memory: Memory, tensors: Tensors
    ) -> None:
        self._wqes, self._events, self.memory = wqes, events, memory
        self._parts: list[list[Array]] = []
        self._add_counts()
        self._add_sets()
        self._add_reduces()
        self._add_messages(messages)
        self._add_signals(messages)
        self._add_tasks(tensors)
        self._add_users(tensors)
        columns = dict(
            zip(_COLUMNS, map(np.concatenate, zip(*self._parts, strict=True)), strict=True)
        )
        self._parts.clear()
        self.role: Array = columns["role"]
        self.wqe: Array = columns["wqe"]
        """NONE for what the user or a task does."""
        self.start: Array = columns["start"]
        self.stop: Array = self.start + columns["length"]
        self.begin: Array = columns["begin"]
        self.end: Array = columns["end"]
        self.source: Array = columns["source"]
        """The place that a MOVE or a REDUCE reads."""
        self.operand: Array = columns["operand"]
        self.alternates: Array = columns["alternates"]
        """Whether even launches move it."""

    def name(self, access: Int) -> str:
        role = Role(int(self.role[access]))
        if role in _USER_ACTIONS:
            return _USER_ACTIONS[role]
        what = {Role.READ: "read", Role.SIGNAL: "signal"}.get(role, "write")
        if self.wqe[access] == NONE:
            packets, row = self._wqes.packets, self._events.packet_at(self.begin[access])
            task = task_title(self._wqes.program, packets.task[row])
            return f"the {what} by {task} in {packets.stream_name(row)} of rank {packets.rank[row]}"
        if access < len(self._wqes.sized):
            what = "read of the count"
        return f"the {what} by {self._wqes.name(self.wqe[access])}"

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
            article = "an" if field == "operand" else "a"
            raise self._wqes.error(
                chosen[row],
                "out of bounds",
                f"has {article} {field} of {size} bytes at {int(address[row]) % 2**64:#x}, "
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
        alternates: Array | bool = False,
    ) -> None:
        """An access lasts from its WQE's issue to its completion, unless it is `at` one event."""
        begin = self._events.issue[chosen] if at is None else at
        end = self._events.completed[chosen] if at is None else at
        columns = (int(role), chosen, start, length, begin, end, source, operand, alternates)
        self._parts.append([np.broadcast_to(column, len(chosen)) for column in columns])

    def _add_counts(self) -> None:
        wqes = self._wqes
        start = self.memory.places(wqes.rank[wqes.sized], wqes.count_address, COUNT_BYTES)
        if (row := first(start == NONE)) is not None:
            address = int(wqes.count_address[row]) % 2**64
            problem = f"has its count at {address:#x}, which does not lie within a buffer"
            raise wqes.error(wqes.sized[row], "out of bounds", problem)
        self._add(Role.READ, wqes.sized, start, COUNT_BYTES)

    def _add_sets(self) -> None:
        sets = np.flatnonzero(self._wqes.are(Opcode.SET) & ~self._wqes.signals)
        self._add(Role.SET, sets, self.checked_places(sets, "target", FLAG_BYTES), FLAG_BYTES)

    def _add_reduces(self) -> None:
        wqes = self._wqes
        local, copies = wqes.are(Opcode.REDUCE) & (wqes["length"] > 0), wqes["op"] == ReduceOp.COPY
        for role, mask in ((Role.MOVE, copies), (Role.REDUCE, ~copies)):
            chosen = np.flatnonzero(local & mask)
            length, moves = wqes["length"][chosen], wqes.alternates("target", chosen)
            target = self.checked_places(chosen, "target", length)
            source = operand = self.checked_places(chosen, "source", length)
            self._add_reads(chosen, "source", source, target)
            if role == Role.REDUCE:
                count, stride = wqes.operands(chosen)
                operand = self.checked_places(chosen, "operand", (count - 1) * stride + length)
                rows, nth = expand(np.zeros_like(count), count)
                starts = operand[rows] + nth * stride[rows]
                self._add_reads(chosen[rows], "operand", starts, target[rows])
            self._add(
                role, chosen, target, length, source=source, operand=operand, alternates=moves
            )

    def _add_reads(self, reduces: Array, field: str, start: Array, target: Array) -> None:
        """Where a REDUCE reads its own target, the write stands for the read too."""
        wqes = self._wqes
        moves = wqes.alternates(field, reduces)
        apart = (start != target) | (moves != wqes.alternates("target", reduces))
        chosen = reduces[apart]
        self._add(Role.READ, chosen, start[apart], wqes["length"][chosen], alternates=moves[apart])

    def _add_messages(self, messages: Messages) -> None:
        wqes = self._wqes
        rows = np.flatnonzero(wqes["length"][messages.send] > 0)
        send = messages.send[rows]
        length = wqes["length"][send]
        source = self.checked_places(send, "source", length)
        self._add(Role.READ, send, source, length, alternates=wqes.alternates("source", send))
        addressee = np.where(wqes.are(Opcode.SEND)[send], messages.receive[rows], send)
        room = wqes["length"][addressee]
        target = self.checked_places(addressee, "target", room, messages.peer[rows])
        landing, moves = self._events.landing[rows], wqes.alternates("target", addressee)
        self._add(Role.MOVE, addressee, target, length, at=landing, source=source, alternates=moves)

    def _add_signals(self, messages: Messages) -> None:
        wqes = self._wqes
        sets = np.flatnonzero(wqes.are(Opcode.SET) & wqes.signals)
        flag = self.checked_places(sets, "target", LAUNCH_FLAG_BYTES)
        self._add(Role.SIGNAL, sets, flag, FLAG_BYTES)
        rows = np.flatnonzero(wqes.signals[messages.send])
        send, accepted = messages.send[rows], self._events.landing[rows] + 1
        flag = self.checked_places(send, "operand", LAUNCH_FLAG_BYTES, messages.peer[rows])
        self._add(Role.SIGNAL, send, flag, FLAG_BYTES, at=accepted)

    def _add_tasks(self, tensors: Tensors) -> None:
        for role, pairs in ((Role.READ, tensors.task_reads), (Role.TASK, tensors.task_writes)):
            packet, row = pairs.T
            begin = self._events.packet_start[packet]
            place = tensors.rank[row], tensors.address[row], tensors.bytes[row]
            self._add_others(np.column_stack([np.full(len(row), role), *place, begin, begin + 1]))

    def _add_users(self, tensors: Tensors) -> None:
        events, program = self._events, self._wqes.program
        rows = [
            (Role.TRIGGER, rank, address, FLAG_BYTES, event, event)
            for (rank, address), event in events.trigger.items()
        ]

        def lend(rank: int, address: int, size: int, ready: int, done: int) -> None:
            rows.append((Role.PREPARE, rank, address, size, ready, ready))
            rows.append((Role.RELEASE, rank, address, size, done, AFTER_ALL))

        places = np.column_stack([tensors.rank, tensors.address, tensors.bytes])
        whole_launch = np.ones(len(places), np.bool_)
        for number, operation in enumerate(program.operations):
            group = operation.collective.group
            if program.tensors and operation.trigger is None and operation.signal is None:
                continue
            times = dict(
                zip(
                    group,
                    zip(*user_events(self._wqes, events, operation), strict=True),
                    strict=True,
                )
            )
            if program.tensors:
                whole_launch[tensors.used_by[number]] = False
                for rank, address, size in places[tensors.used_by[number]].tolist():
                    lend(rank, address, size, *times[rank])
                continue
            for member, rank in enumerate(group):
                for start, end in user_ranges(operation, member):
                    lend(rank, start, end - start, *times[rank])
        for rank, address, size in places[whole_launch].tolist():
            lend(rank, address, size, BEFORE_ALL, int(events.finish[rank]))
        self._add_others(ints(rows).reshape(-1, 6))

    def _add_others(self, rows: Array) -> None:
        """Accesses that no WQE makes."""
        role, rank, address, length, begin, end = rows.T
        none = np.full(len(rows), NONE)
        start = self.memory.places(rank, address, length)
        stays = np.zeros(len(rows), np.bool_)
        self._parts.append([role, none, start, length, begin, end, none, none, stays])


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
