"""Chooses the words of memory whose values the model follows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.program import Program
from rtl.spec.wqe import ALTERNATES, FLAG_BYTES, LAUNCH_FLAG_BYTES, Mode, Opcode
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
    flags = _launch_flags(program.wqes)
    parts = [counter, flags, *_plain_words(program.wqes, has_even_launch)]
    addresses = np.unique(np.concatenate([*parts, flags + FLAG_BYTES * has_even_launch]))
    require_small_table(
        f"{len(addresses):,} different flags, each followed on {program.ranks:,} ranks,",
        program.ranks * len(addresses) * dtype_of(Word).itemsize,
    )
    values = initial_values(program, addresses)
    return addresses, table(Word, (program.ranks, len(addresses)), value=values)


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
        found.append(np.unique(wqes[field][alone | (opcode == user)]).astype(np.int64))
        if has_even_launch:
            moves = alone & (wqes["mode"] & int(ALTERNATES[field]) != 0)
            found.append(np.unique(wqes[field][moves] + wqes["alternate"][moves]).astype(np.int64))
    return found


def _launch_flags(wqes: Any) -> _Addresses:
    """The address of each that is raised or awaited."""
    opcode = wqes["opcode"] * (wqes["mode"] & int(Mode.SIGNAL) != 0)
    waits = opcode == Opcode.WAIT
    firsts, which = np.unique(wqes["source"][waits], return_inverse=True)
    counts = np.zeros(len(firsts), np.int64)
    np.maximum.at(counts, which, wqes["count"][waits].astype(np.int64))
    places = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    awaited = np.repeat(firsts.astype(np.int64), counts) + places * LAUNCH_FLAG_BYTES
    written = np.unique(wqes["operand"][opcode == Opcode.WRITE]).astype(np.int64)
    stored = np.unique(wqes["target"][opcode == Opcode.SET]).astype(np.int64)
    return np.concatenate([awaited, written, stored])
