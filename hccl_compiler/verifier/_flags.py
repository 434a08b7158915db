"""The words that WAITs read, and the values that are ever stored in them.

Within one launch, a launch flag is a word that goes from 0 to 1.
"""

import numpy as np

from hccl_compiler.verifier._accesses import Accesses, Role
from hccl_compiler.verifier._arrays import NONE, Array, expand, first, ints
from hccl_compiler.verifier._error import VerificationError
from hccl_compiler.verifier._wqes import Wqes
from rtl.spec.wqe import FLAG_BYTES, LAUNCH_FLAG_BYTES, Compare, Opcode


def awaited_words(wqes: Wqes, accesses: Accesses) -> tuple[Array, Array]:
    """A row for each word that a WAIT reads: the WAIT, and the word's place."""
    waits = np.flatnonzero(wqes.are(Opcode.WAIT))
    signals = wqes.signals[waits]
    count = np.where(signals, wqes.few("count", waits), 1)
    length = np.where(signals, count * LAUNCH_FLAG_BYTES, FLAG_BYTES)
    start = accesses.checked_places(waits, "source", length)
    rows, nth = expand(np.zeros_like(count), count)
    return waits[rows], start[rows] + nth * LAUNCH_FLAG_BYTES


class Flags:
    def __init__(self, wqes: Wqes, accesses: Accesses, waits: Array, places: Array) -> None:
        """`waits` and `places` are the rows of `awaited_words`."""
        self._wqes, self._accesses = wqes, accesses
        self.waits, signals = waits, wqes.signals[waits]
        self.compare: Array = np.where(signals, Compare.GE.value, wqes["compare"][waits])
        self.value: Array = np.where(signals, 1, wqes["value"][waits])
        self.words, self.wait_word = np.unique(places, return_inverse=True)
        self.initial = accesses.memory.initial_words(self.words)
        """For each word; NONE if it is undefined."""
        self.stores, self.store_word = self._writes_to(self.words)
        """The accesses that write to a word, and the word of each."""
        role = accesses.role[self.stores]
        whole = self._is_word(self.stores, self.words[self.store_word])
        self._refuse(~whole | ~np.isin(role, [Role.MOVE, Role.SET, Role.TRIGGER, Role.SIGNAL]))

        self.store_value: Array = np.ones(len(self.stores), np.int64)
        self.store_value[role == Role.SET] = self._value_set(self.stores[role == Role.SET])
        self.staged_by: Array = np.full(len(self.stores), NONE)
        """For a store that copies a word, the SET that must have written that word first."""
        moves = role == Role.MOVE
        self.store_value[moves], self.staged_by[moves] = self._value_moved(self.stores[moves])
        self._refuse(self.store_value == NONE)
        self._check_triggers(self.store_word[role == Role.TRIGGER])
        self._check_signals()

    def _writes_to(self, words: Array) -> tuple[Array, Array]:
        """Pairs of a write and a word that it touches. A long write is paired with only its first
        few words: that is enough to refuse it, and all the pairs could be millions squared."""
        writes = np.flatnonzero(self._accesses.role != Role.READ)
        low = np.searchsorted(words, self._accesses.start[writes] - FLAG_BYTES, side="right")
        high = np.searchsorted(words, self._accesses.stop[writes])
        rows, word = expand(low, np.minimum(high, low + 2 * FLAG_BYTES))
        return writes[rows], word

    def _count_writes_to(self, words: Array) -> Array:
        accesses = self._accesses
        writes = np.flatnonzero(accesses.role != Role.READ)
        begun = np.searchsorted(np.sort(accesses.start[writes]), words + FLAG_BYTES)
        return begun - np.searchsorted(np.sort(accesses.stop[writes]), words, side="right")

    def _is_word(self, accesses: Array, words: Array) -> Array:
        start, stop = self._accesses.start[accesses], self._accesses.stop[accesses]
        return (start == words) & (stop == words + FLAG_BYTES)

    def _value_set(self, sets: Array) -> Array:
        return self._wqes["value"][self._accesses.wqe[sets]]

    def _value_moved(self, moves: Array) -> tuple[Array, Array]:
        """The constant that each copies, or NONE, and the SET that it comes from, or NONE."""
        accesses = self._accesses
        sources, which = np.unique(accesses.source[moves], return_inverse=True)
        writers = self._count_writes_to(sources)
        value = np.where(writers == 0, accesses.memory.initial_words(sources), NONE)
        stores, word = self._writes_to(sources)
        only = (writers[word] == 1) & (accesses.role[stores] == Role.SET)
        only &= self._is_word(stores, sources[word])
        staged_by = np.full(len(sources), NONE)
        value[word[only]], staged_by[word[only]] = self._value_set(stores[only]), stores[only]
        return value[which], staged_by[which]

    def _refuse(self, unknown: Array) -> None:
        if (row := first(unknown)) is not None:
            word = self.store_word[row]
            raise self._wqes.error(
                self.waits[self.wait_word == word][0],
                "cannot prove",
                f"waits on {self._accesses.memory.name(self.words[word])}, where "
                f"{self._accesses.name(self.stores[row])} leaves an unknown value. A flag takes "
                "only SETs, and 4-byte copies of a word that holds one constant",
            )

    def _check_triggers(self, triggers: Array) -> None:
        """A trigger goes from zero to any other value, for which 1 can then stand."""
        self.initial[triggers] = np.maximum(self.initial[triggers], 0)
        compare, value = self.compare, self.value
        non_zero = ((compare == Compare.NE) & (value == 0)) | (
            (compare == Compare.GE) & (value == 1)
        )
        if (row := first(np.isin(self.wait_word, triggers) & ~non_zero)) is not None:
            problem = "waits on a trigger, which may take any value; compare with NE 0 or GE 1"
            raise self._wqes.error(self.waits[row], "cannot prove", problem)

    def _check_signals(self) -> None:
        memory = self._accesses.memory
        signals = np.unique(
            ints(
                [
                    memory.place(rank, operation.signal)
                    for operation in self._wqes.program.operations
                    for rank in operation.collective.group
                    if operation.signal is not None
                ]
            )
        )
        if not len(signals):
            return
        early = memory.initial_words(signals) > 0
        if (row := first((self._count_writes_to(signals) > 1) | early)) is not None:
            raise VerificationError(
                f"wrong result: the signal at {memory.name(signals[row])} "
                "must start as zero and be written once",
                memory.rank(signals[row]),
            )
