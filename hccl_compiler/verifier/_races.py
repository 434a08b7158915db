"""Shows that accesses, WAITs and RECVs are ordered in every run as they were in one."""

import numpy as np

from hccl_compiler.collective import Kind
from hccl_compiler.verifier._accesses import AFTER_ALL, BEFORE_ALL, Accesses, Role, user_events
from hccl_compiler.verifier._arrays import NONE, Array, Int, expand, first, ints
from hccl_compiler.verifier._error import VerificationError
from hccl_compiler.verifier._events import Events, joined
from hccl_compiler.verifier._flags import Flags
from hccl_compiler.verifier._messages import Messages
from hccl_compiler.verifier._order import Order
from hccl_compiler.verifier._waits import Waits
from hccl_compiler.verifier._wqes import Wqes


class RaceChecker:
    def __init__(
        self,
        wqes: Wqes,
        events: Events,
        accesses: Accesses,
        waits: Waits,
        time: Array,
        *,
        retries: bool,
    ) -> None:
        """Without `retries`, a SEND is not taken to wait for its RECV."""
        self._wqes, self._events, self._accesses, self._waits = wqes, events, accesses, waits
        self._seen_store, self._seen_at = waits.sightings(events)
        edges = [events.edges, (accesses.begin[self._seen_store], self._seen_at)]
        self._order = Order(events, joined(*edges, *[events.retry_edges] * retries), time)

    def check_receives_come_first(self, messages: Messages) -> None:
        rows = np.flatnonzero(messages.receive != NONE)
        posted = self._events.issue[messages.receive[rows]]
        for row in rows[self._order.unordered(posted, self._events.landing[rows])]:
            problem = f"can arrive before {self._wqes.name(messages.receive[row])} is posted"
            raise self._wqes.error(messages.send[row], "receiver not ready", problem)

    def check_waits(self, flags: Flags) -> None:
        accesses, waits, wqes = self._accesses, self._waits, self._wqes
        issue = self._events.issue[waits.wqe]
        rows = np.flatnonzero(waits.cleared_by != NONE)
        for row in rows[self._not_over(waits.cleared_by[rows], issue[rows])]:
            store = accesses.name(waits.cleared_by[row])
            problem = f"may pass on a stale or undefined value, before {store}"
            raise wqes.error(waits.wqe[row], "data race", problem)
        rows = np.flatnonzero(waits.ended_by != NONE)
        for row in rows[
            self._order.unordered(issue[rows] + 1, accesses.begin[waits.ended_by[rows]])
        ]:
            problem = f"may miss its value, which {accesses.name(waits.ended_by[row])} replaces"
            raise wqes.error(waits.wqe[row], "deadlock", problem)
        rows = np.flatnonzero(flags.staged_by != NONE)
        sets, stores = flags.staged_by[rows], flags.stores[rows]
        for row in self._not_over(sets, accesses.begin[stores]):
            problem = (
                f"may come after {accesses.name(stores[row])}, which copies its word to a flag"
            )
            raise wqes.error(accesses.wqe[sets[row]], "cannot prove", problem)

    def check_accesses(self, earlier: Array, later: Array) -> None:
        """For a batch of `Segments.conflicts`."""
        for row in self._not_over(earlier, self._accesses.begin[later]):
            raise self._race(earlier[row], later[row])

    def check_barriers(self) -> None:
        claims = dict.fromkeys(  # those with no trigger, signal or packets all make the same one
            self._barrier(number)
            for number, operation in enumerate(self._wqes.program.operations)
            if operation.collective.kind == Kind.BARRIER
        )
        for group, arrivals, departures in claims:
            leaves = ints(departures)
            for rank, arrives in zip(group, arrivals, strict=True):
                if (member := first(~self._order.reaches(arrives, leaves))) is not None:
                    raise VerificationError(
                        f"wrong result: rank {group[member]} can leave the barrier "
                        f"before rank {rank} has reached it",
                        group[member],
                    )

    def _barrier(self, number: int) -> tuple[tuple[int, ...], ...]:
        """Its group, the event at which each member reaches it, and that at which each leaves."""
        events, packets = self._events, self._wqes.packets
        operation = self._wqes.program.operations[number]
        group = operation.collective.group
        ready, done = user_events(self._wqes, events, operation)
        ours = np.flatnonzero(packets.operation == number)
        for member, rank in enumerate(group):
            starts = events.packet_start[ours[packets.rank[ours] == rank]].tolist()
            if operation.trigger is None:
                ready[member] = starts[0] if starts else int(events.launch[rank])
            if operation.signal is None and starts:
                done[member] = starts[-1] + 1
        return group, tuple(ready), tuple(done)

    def _not_over(self, accesses: Array, events: Array) -> Array:
        """The index of one access that may outlast its event, if there is any."""
        end = self._accesses.end[accesses]
        if (row := first(end == AFTER_ALL)) is not None:
            return ints([row])
        # A store is also over once a WAIT has seen it, which may be before it is known complete.
        low = np.searchsorted(self._seen_store, accesses)
        high = np.searchsorted(self._seen_store, accesses, side="right")
        rows = np.flatnonzero((low == high) & (end != BEFORE_ALL))
        if len(failed := rows[self._order.unordered(end[rows], events[rows])]):
            return failed
        rows = np.flatnonzero(low < high)
        rows = rows[self._order.unordered(end[rows], events[rows], most=len(rows))]
        which, sighting = expand(low[rows], high[rows])
        missed = self._order.unordered(
            self._seen_at[sighting], events[rows[which]], most=len(which)
        )
        return rows[np.bincount(which[missed], minlength=len(rows)) == (high - low)[rows]][:1]

    def _race(self, earlier: Int, later: Int) -> VerificationError:
        accesses = self._accesses
        place = max(accesses.start[earlier], accesses.start[later])
        size = min(accesses.stop[earlier], accesses.stop[later]) - place
        message = (
            f"data race: nothing orders {accesses.name(later)} after {accesses.name(earlier)}, "
            f"on {size} bytes at {accesses.memory.name(place)}"
        )
        if accesses.role[earlier] == Role.RELEASE:
            message = (
                f"data race: {accesses.name(later)} can come after {accesses.name(earlier)}, "
                f"on {size} bytes at {accesses.memory.name(place)}"
            )
        wqe = int(accesses.wqe[later if accesses.wqe[later] != NONE else earlier])
        if wqe == NONE:
            return VerificationError(message, accesses.memory.rank(place))
        return VerificationError(message, int(self._wqes.rank[wqe]), wqe)
