"""Chooses the words of memory whose values the model follows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.columns import run_starts
from hccl_compiler.program import Program
from rtl.spec.wqe import ALTERNATES, FLAG_BYTES, LAUNCH_FLAG_BYTES, Mode, Opcode
from sim.model._census import in_blocks
from sim.model._limits import require_small_table
from sim.model._records import dtype_of, table
from sim.model._tables import Word

_UNWRITTEN = 0xA5A5_A5A5  # as in the RTL's harness
_Addresses = NDArray[np.int64]


def followed_words(program: Program, launches: int) -> tuple[_Addresses, Any]:
    """Every word that is waited on, set, or moved alone, with its value at the first launch."""
    counter = np.zeros(0, np.int64)
    if program.launch_counter is not None:
        counter = program.launch_counter + np.array([0, FLAG_BYTES])
    # Most runs have only launch 1, and so use half of the words of their launch flags.
    has_even_launch = launches > 1 or bool(initial_values(program, counter).any())
    parts = [counter]
    for block in in_blocks(program.wqes):
        flags = _launch_flags(block)
        parts += [flags, flags + FLAG_BYTES] if has_even_launch else [flags]
        parts += _plain_words(block, has_even_launch)
    addresses = _distinct(np.concatenate(parts))
    require_small_table(
        f"{len(addresses):,} different flags, each followed on {program.ranks:,} ranks,",
        program.ranks * len(addresses) * dtype_of(Word).itemsize,
    )
    values = initial_values(program, addresses)
    return addresses, table(Word, (program.ranks, len(addresses)), value=values)


def guesses_of(addresses: _Addresses) -> NDArray[np.int32]:
    """`State.guesses`, which is sparse enough that few words share a row."""
    guesses = np.zeros(8 << len(addresses).bit_length(), np.int32)
    guesses[addresses // FLAG_BYTES % len(guesses)] = np.arange(len(addresses))
    return guesses


def initial_values(program: Program, addresses: _Addresses) -> NDArray[np.int64]:
    """The words at `addresses`, which ascend, as the host leaves them."""
    values = np.full(len(addresses), _UNWRITTEN, np.int64)
    for buffer in program.buffers:
        low, high = np.searchsorted(addresses, [buffer.address, buffer.address + buffer.bytes])
        values[low:high] = _UNWRITTEN if buffer.initial is None else 0
        for index in range(low, high if buffer.initial else low):
            offset = int(addresses[index]) - buffer.address
            word = (buffer.initial or b"")[offset : offset + FLAG_BYTES]
            values[index] = int.from_bytes(word, "little")
    triggers = [each.trigger for each in program.operations if each.trigger is not None]
    values[np.isin(addresses, triggers)] = 1
    return values


def _plain_words(wqes: Any, has_even_launch: bool) -> list[_Addresses]:
    opcode, alone = wqes["opcode"].copy(), wqes["length"] == FLAG_BYTES
    found: list[_Addresses] = []
    for field, user in (("source", Opcode.WAIT), ("target", Opcode.SET)):
        found.append(_distinct(wqes[field][np.flatnonzero(alone | (opcode == user.value))]))
        if has_even_launch:
            moves = alone & (wqes["mode"] & int(ALTERNATES[field]) != 0)
            found.append(_distinct(wqes[field][moves] + wqes["alternate"][moves]))
    return found


def _launch_flags(wqes: Any) -> _Addresses:
    """The address of each that is raised or awaited."""
    opcode = wqes["opcode"] * (wqes["mode"] & int(Mode.SIGNAL) != 0)
    waits = np.flatnonzero(opcode == Opcode.WAIT.value)
    firsts, which = np.unique(wqes["source"][waits], return_inverse=True)
    counts = np.zeros(len(firsts), np.int64)
    np.maximum.at(counts, which, wqes["count"][waits].astype(np.int64))
    places = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    awaited = np.repeat(firsts.astype(np.int64), counts) + places * LAUNCH_FLAG_BYTES
    written = wqes["operand"][np.flatnonzero(opcode == Opcode.WRITE.value)].astype(np.int64)
    stored = wqes["target"][opcode == Opcode.SET.value].astype(np.int64)
    return _distinct(np.concatenate([awaited, written, stored]))


def _distinct(addresses: NDArray[np.integer]) -> _Addresses:
    ascending = np.sort(addresses.astype(np.int64))
    return ascending[run_starts(ascending)]
