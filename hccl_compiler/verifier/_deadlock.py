"""Explains a run that stopped, by following what waits for what."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hccl_compiler.verifier._accesses import Accesses
from hccl_compiler.verifier._arrays import NONE, Groups, Int, ints
from hccl_compiler.verifier._error import VerificationError
from hccl_compiler.verifier._events import Events
from hccl_compiler.verifier._flags import Flags
from hccl_compiler.verifier._messages import Messages
from hccl_compiler.verifier._run import Run, holds
from hccl_compiler.verifier._wqes import Wqes
from rtl.spec.wqe import Compare

_STALLS_SHOWN = 6
"""Of a program with one stream, and for each stream of any other."""


@dataclass(frozen=True)
class _Stall:
    awaited: int
    """An event that never happened, or NONE if no event could help."""
    text: str = ""
    rank: int | None = None
    wqe: int | None = None


@dataclass(frozen=True)
class Deadlock:
    wqes: Wqes
    messages: Messages
    events: Events
    accesses: Accesses
    flags: Flags
    run: Run

    def error(self) -> VerificationError:
        stuck = np.flatnonzero(self.run.time == NONE)
        chains, first = np.unique(self.events.chain[stuck], return_index=True)
        frontier = dict(zip(chains.tolist(), stuck[first].tolist(), strict=True))
        trail: dict[int, _Stall] = {}
        event = int(stuck[0])
        while event != NONE and (event := frontier[self.events.chain[event]]) not in trail:
            trail[event] = self._stall(event)
            event = trail[event].awaited
        cause = list(trail.values())[-1 if event == NONE else list(trail).index(event) :]
        stalls = [
            each
            for stall in cause
            for each in (stall, self._behind(stall.awaited, frontier))
            if each.text
        ]
        shown = _STALLS_SHOWN * len(np.unique(self.wqes.packets.stream))
        lines = [stall.text for stall in stalls[:shown]]
        if len(stalls) > len(lines):
            lines.append(f"and so on, round a cycle of {len(stalls)}")
        return VerificationError("deadlock: " + ";\n  ".join(lines), stalls[0].rank, stalls[0].wqe)

    # A cycle can pass through every subgraph, so no step along it may search a whole table.
    @cached_property
    def _unmet_edges(self) -> Groups:
        """For each event, those before it that never happened."""
        before, after = self.events.edges
        unmet = self.run.time[before] == NONE
        return Groups(after[unmet], before[unmet])

    @cached_property
    def _stores_to_come(self) -> Groups:
        """For each flag word, its rows of `Flags.stores` that never happened."""
        rows = np.flatnonzero(self.run.time[self.accesses.begin[self.flags.stores]] == NONE)
        return Groups(self.flags.store_word[rows], rows)

    @cached_property
    def _packet_at(self) -> dict[int, int]:
        """By its start, and by its end."""
        starts = self.events.packet_start.tolist()
        return {start + end: row for row, start in enumerate(starts) for end in range(2)}

    def _behind(self, awaited: int, frontier: dict[int, int]) -> _Stall:
        """Says so if an awaited packet has not had its turn in its stream."""
        packets, row = self.wqes.packets, self._packet_at.get(awaited)
        if row is None or not packets.listed:
            return _Stall(NONE)
        ahead, rank = self._packet_at[frontier[self.events.chain[awaited]]], int(packets.rank[row])
        text = (
            f"rank {rank}, {packets.name(row)} is behind {packets.name(ahead)} "
            f"in {packets.stream_name(row)}"
        )
        return _Stall(NONE, text * (row != ahead), rank)

    def _no_semaphore(self, row: int, end: int) -> _Stall:
        packets, awaited = self.wqes.packets, self._packet_at[end]
        text = (
            f"rank {packets.rank[row]}, {packets.name(row)} in {packets.stream_name(row)} waits "
            f"for the semaphore of {packets.stream_name(awaited)} to reach "
            f"{packets.place[awaited] + 1}, at the end of {packets.name(awaited)}"
        )
        return _Stall(end, text, int(packets.rank[row]))

    def _stall(self, event: int) -> _Stall:
        """Why the first event of a chain that did not happen did not."""
        events, time = self.events, self.run.time
        missing = self._unmet_edges.of(event)
        chain = int(events.chain[event])
        if chain < len(events.subgraph_start) and not len(missing):
            if event == events.subgraph_start[chain]:
                return self._no_slot(chain)
            return self._no_flag(event - 1 - chain)
        if (packet := self._packet_at.get(event)) is not None and event == events.packet_start[
            packet
        ]:
            return self._no_semaphore(packet, int(missing[0]))
        row = int(np.searchsorted(events.landing, event, side="right")) - 1
        if row < 0:
            return _Stall(int(missing[0]))
        send, receive = int(self.messages.send[row]), int(self.messages.receive[row])
        if time[events.issue[send]] != NONE:
            return self._no_partner(send, receive)
        if receive != NONE and time[events.issue[receive]] != NONE:
            return self._no_partner(receive, send)
        return (
            self._no_partner(receive, send, "cannot complete before")
            if receive != NONE
            else _Stall(int(events.issue[send]))
        )

    def _at(self, wqe: Int, awaited: Int, text: str) -> _Stall:
        return _Stall(int(awaited), f"{self.wqes.name(wqe)} {text}", int(self.wqes.rank[wqe]), wqe)

    def _no_partner(self, wqe: int, partner: int, verb: str = "waits for") -> _Stall:
        text = f"{verb} {self.wqes.name(partner)}, which is never issued"
        return self._at(wqe, self.events.issue[partner], text)

    def _no_flag(self, wqe: int) -> _Stall:
        flags = self.flags
        wait = int(np.searchsorted(flags.waits, wqe))
        while self.run.stores_seen[wait] != NONE:
            wait += 1
        word, compare, value = flags.wait_word[wait], flags.compare[wait], flags.value[wait]
        text = f"waits for {self.accesses.memory.name(flags.words[word])} "
        text += (
            "to be raised" if self.wqes.signals[wqe] else f"to be {Compare(compare).name} {value}"
        )
        for row in self._stores_to_come.of(word).tolist():
            if holds(flags.store_value[row], compare, value):
                store = flags.stores[row]
                text += f", which needs {self.accesses.name(store)}"
                return self._at(wqe, self.accesses.begin[store], text)
        undefined = " (it starts undefined)" if flags.initial[word] == NONE else ""
        return self._at(wqe, NONE, f"{text}, and no store that is left makes it so{undefined}")

    def _no_slot(self, subgraph: int) -> _Stall:
        program = self.wqes.program
        table, chip = program.subgraphs, program.system.chip
        rank = int(table["rank"][subgraph])
        blocked = int(self.run.next_subgraph[rank])
        engine = int(table["engine"][blocked])
        unfinished = self.run.time[self.events.subgraph_end] == NONE
        rivals = unfinished & (ints(table["rank"]) == rank) & (ints(table["engine"]) == engine)
        text = (
            f"{self.wqes.subgraph_name(blocked)} cannot start, as earlier ones hold engine "
            f"{engine}'s {chip.engine.subgraph_slots} slots or {chip.engine_credits} credits"
        )
        return _Stall(int(self.events.subgraph_end[rivals.argmax()]), text, rank)
