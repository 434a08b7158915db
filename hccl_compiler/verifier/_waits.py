"""Finds the store that each WAIT synchronises with, and what must hold for that to be so.

The stores to a word have one order, or else they race. A WAIT passed, in the one run, during a
stretch of values that satisfy it. It follows the first store of that stretch in every run,
provided that it is issued after any earlier stretch is over, and that this one outlasts it.
"""

from dataclasses import dataclass

import numpy as np

from hccl_compiler.verifier._accesses import Accesses
from hccl_compiler.verifier._arrays import NONE, Array, kernel, offsets
from hccl_compiler.verifier._events import Events
from hccl_compiler.verifier._flags import Flags
from hccl_compiler.verifier._run import Run, holds
from rtl.spec.wqe import Compare

_GE = int(Compare.GE)


@dataclass(frozen=True)
class Waits:
    """For each word of each WAIT, three accesses, each of which may be NONE."""

    wqe: Array
    follows: Array
    """The store that lets it pass."""
    cleared_by: Array
    """The store that removes the last earlier value that could let it pass."""
    ended_by: Array
    """The next store that would stop it from passing."""

    def sightings(self, events: Events) -> tuple[Array, Array]:
        """The stores that WAITs follow, in order, and the event at which each is seen."""
        stored = np.flatnonzero(self.follows != NONE)
        stored = stored[np.argsort(self.follows[stored])]
        return self.follows[stored], events.issue[self.wqe[stored]] + 1


def resolve_waits(accesses: Accesses, flags: Flags, run: Run) -> Waits:
    # A word's history is its initial value, and then its stores in the order of the run.
    words = len(flags.words)
    word = np.concatenate([np.arange(words), flags.store_word])
    time = np.concatenate([np.full(words, NONE), run.time[accesses.begin[flags.stores]]])
    order = np.lexsort((time, word))
    word, values = word[order], np.concatenate([flags.initial, flags.store_value])[order]
    stores = np.concatenate([np.full(words, NONE), flags.stores])[order]
    bounds = offsets(np.bincount(word, minlength=words))
    rising = flags.initial != NONE
    rising[word[1:][(values[1:] < values[:-1]) & (word[1:] == word[:-1])]] = False

    found = np.full((3, len(flags.waits)), NONE)
    _find_stretches(
        values,
        bounds[flags.wait_word],
        bounds[flags.wait_word + 1],
        run.stores_seen,
        rising[flags.wait_word],
        flags.compare,
        flags.value,
        found,
    )
    follows, cleared_by, ended_by = np.append(stores, NONE)[found]
    return Waits(flags.waits, follows, cleared_by, ended_by)


@kernel
def _find_stretches(
    history: Array,
    low: Array,
    high: Array,
    seen: Array,
    rising: Array,
    compares: Array,
    values: Array,
    found: Array,
) -> None:
    for wait in range(len(low)):
        compare, value = compares[wait], values[wait]
        start = stop = low[wait] + seen[wait]
        if rising[wait] and compare == _GE:  # a counter, whose history can be long
            step = 1 << 31
            while step:
                if start - step >= low[wait] and history[start - step] >= value:
                    start -= step
                step >>= 1
            found[0, wait] = start
            continue
        while start > low[wait] and holds(history[start - 1], compare, value):
            start -= 1
        found[0, wait] = start
        for earlier in range(start - 1, low[wait] - 1, -1):
            if history[earlier] == NONE or holds(history[earlier], compare, value):
                found[1, wait] = earlier + 1
                break
        while stop < high[wait] and holds(history[stop], compare, value):
            stop += 1
        if stop < high[wait]:
            found[2, wait] = stop
