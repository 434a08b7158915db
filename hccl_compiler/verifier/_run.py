"""Runs the program once, without data, to find one order in which all its events can happen.

If that run ends, every run does. Nothing that an event waits for can be taken away again, except
the value of a flag, and `_waits` shows that no WAIT can miss its value.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hccl_compiler.verifier._accesses import Accesses
from hccl_compiler.verifier._arrays import NONE, Array, Int, ints, kernel, offsets, run_starts
from hccl_compiler.verifier._events import Events, joined
from hccl_compiler.verifier._flags import Flags
from hccl_compiler.verifier._wqes import Wqes
from rtl.spec.wqe import Compare

_EQ, _NE, _GE = int(Compare.EQ), int(Compare.NE), int(Compare.GE)


@dataclass(frozen=True)
class Run:
    time: Array
    """The step at which each event happened, or NONE if it never did."""
    stores_seen: Array
    """For each word of each WAIT, how many stores it had taken when it passed, or NONE."""
    next_subgraph: Array
    """For each rank, the first subgraph that did not get a slot."""


class _Agenda(NamedTuple):
    unmet: Array  # for each event, how many things it still waits for
    queue: Array  # events that wait for nothing
    length: Array  # of the queue, as its only element


class _Subgraphs(NamedTuple):
    start: Array
    rank: Array
    engine: Array  # numbered over all ranks
    window: Array
    next: Array  # by rank
    slots: Array  # free, by engine
    credits: Array


class _Words(NamedTuple):
    value: Array
    stores: Array
    first_waiter: Array
    store_word: Array
    store_value: Array


class _Waits(NamedTuple):
    event: Array
    word: Array
    compare: Array
    value: Array
    next_waiter: Array
    stores_seen: Array


def run_once(wqes: Wqes, events: Events, accesses: Accesses, flags: Flags) -> Run:
    program = wqes.program
    table, chip = program.subgraphs, program.system.chip
    before, after = joined(events.edges, events.retry_edges, events.along_chains())
    wait_events = events.issue[flags.waits]
    unmet = np.bincount(after, minlength=events.count)
    unmet[events.subgraph_start] += 1  # for a slot
    np.add.at(unmet, wait_events + 1, 1)  # for each comparison

    def numbered(chosen: Array) -> Array:
        """For each event, the first of its rows in `chosen`, which lie together."""
        numbers, rows = np.full(events.count, NONE), np.flatnonzero(run_starts(chosen))
        numbers[chosen[rows]] = rows
        return numbers

    rank = ints(table["rank"])
    slots, credits = chip.engine.subgraph_slots, chip.engine_credits
    if wqes.packets.several_streams:  # which are known to fit side by side
        slots, credits = len(table), int(table["window"].sum())
    subgraphs = _Subgraphs(
        start=events.subgraph_start.copy(),
        rank=rank,
        engine=rank * chip.engines + ints(table["engine"]),
        window=ints(table["window"]),
        next=np.searchsorted(rank, np.arange(program.ranks)),
        slots=np.full(program.ranks * chip.engines, slots),
        credits=np.full(program.ranks * chip.engines, credits),
    )
    words = _Words(
        value=flags.initial.copy(),
        stores=np.zeros(len(flags.words), np.int64),
        first_waiter=np.full(len(flags.words), NONE),
        store_word=flags.store_word,
        store_value=flags.store_value,
    )
    waits = _Waits(
        event=wait_events,
        word=flags.wait_word,
        compare=flags.compare,
        value=flags.value,
        next_waiter=np.full(len(flags.waits), NONE),
        stores_seen=np.full(len(flags.waits), NONE),
    )
    ready = np.flatnonzero(unmet == 0)
    time = np.full(events.count, NONE)
    _run(
        _Agenda(unmet, np.resize(ready, events.count), ints([len(ready)])),
        offsets(np.bincount(before, minlength=events.count)),
        after[np.argsort(before, kind="stable")],
        numbered(events.subgraph_end),
        numbered(accesses.begin[flags.stores]),
        numbered(wait_events),
        subgraphs,
        words,
        waits,
        time,
    )
    return Run(time, waits.stores_seen, subgraphs.next)


@kernel
def holds(word: Int, compare: Int, value: Int) -> bool:
    """Whether a WAIT surely passes. It may not if the word is undefined."""
    if word == NONE:
        return False
    if compare == _EQ:
        return word == value
    if compare == _NE:
        return word != value
    return word >= value if compare == _GE else word < value


@kernel
def _meet(agenda: _Agenda, event: Int) -> None:
    agenda.unmet[event] -= 1
    if agenda.unmet[event] == 0:
        agenda.queue[agenda.length[0]] = event
        agenda.length[0] += 1


@kernel
def _start_subgraphs(agenda: _Agenda, subgraphs: _Subgraphs, rank: Int) -> None:
    """One of the next packet may take its slot early: all before it have theirs by then."""
    index = subgraphs.next[rank]
    while index < len(subgraphs.rank) and subgraphs.rank[index] == rank:
        engine = subgraphs.engine[index]
        if subgraphs.slots[engine] == 0 or subgraphs.credits[engine] < subgraphs.window[index]:
            break
        subgraphs.slots[engine] -= 1
        subgraphs.credits[engine] -= subgraphs.window[index]
        _meet(agenda, subgraphs.start[index])
        index += 1
    subgraphs.next[rank] = index


@kernel
def _poll(agenda: _Agenda, words: _Words, waits: _Waits, wait: Int) -> None:
    word = waits.word[wait]
    if holds(words.value[word], waits.compare[wait], waits.value[wait]):
        waits.stores_seen[wait] = words.stores[word]
        _meet(agenda, waits.event[wait] + 1)
    else:
        waits.next_waiter[wait] = words.first_waiter[word]
        words.first_waiter[word] = wait


@kernel
def _run(
    agenda: _Agenda,
    first_successor: Array,
    successors: Array,
    subgraph_ended: Array,
    store_made: Array,
    wait_issued: Array,
    subgraphs: _Subgraphs,
    words: _Words,
    waits: _Waits,
    time: Array,
) -> None:
    for rank in range(len(subgraphs.next)):
        _start_subgraphs(agenda, subgraphs, rank)
    step = 0
    while step < agenda.length[0]:
        event = agenda.queue[step]
        time[event] = step
        step += 1
        for edge in range(first_successor[event], first_successor[event + 1]):
            _meet(agenda, successors[edge])
        ended, store = subgraph_ended[event], store_made[event]
        if ended != NONE:
            subgraphs.slots[subgraphs.engine[ended]] += 1
            subgraphs.credits[subgraphs.engine[ended]] += subgraphs.window[ended]
            _start_subgraphs(agenda, subgraphs, subgraphs.rank[ended])
        wait = wait_issued[event]
        while wait != NONE and wait < len(waits.event) and waits.event[wait] == event:
            _poll(agenda, words, waits, wait)
            wait += 1
        if store != NONE:
            word = words.store_word[store]
            words.value[word] = words.store_value[store]
            words.stores[word] += 1
            waiter = words.first_waiter[word]
            words.first_waiter[word] = NONE
            while waiter != NONE:
                following = waits.next_waiter[waiter]
                _poll(agenda, words, waits, waiter)
                waiter = following
