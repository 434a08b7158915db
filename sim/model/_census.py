"""Counts what a program's WQEs ask for, in one pass, as they can fill gigabytes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rtl.spec.wqe import SENDING_OPCODES, Opcode, ReduceOp

_BLOCK_WQES = 1 << 14


def in_blocks(wqes: NDArray[np.void]) -> Iterator[NDArray[np.void]]:
    """Each fits in the processor's cache, so to read one column after another costs little."""
    for first in range(0, max(len(wqes), 1), _BLOCK_WQES):
        yield wqes[first : first + _BLOCK_WQES]


@dataclass(frozen=True, kw_only=True)
class Census:
    """Of one launch, over all ranks."""

    sent_bytes: int
    reduced_bytes: int
    """Counted once for each pass of the NMC."""
    only_writes_and_flags: bool
    """Whether every message is a WRITE, and every WAIT is for launch flags."""


def census_of(wqes: NDArray[np.void]) -> Census:
    is_sending = np.isin(np.arange(256), SENDING_OPCODES)
    sent = reduced = others = 0
    for block in in_blocks(wqes):
        opcode, length = block["opcode"].copy(), block["length"].astype(np.int64)
        sends, reduces = is_sending[opcode], np.flatnonzero(opcode == Opcode.REDUCE.value)
        others += np.count_nonzero(sends & (opcode != Opcode.WRITE.value))
        others += np.count_nonzero(opcode == Opcode.RECV.value)
        others += np.count_nonzero(block["mode"][opcode == Opcode.WAIT.value] == 0)
        sent += int(length @ sends)
        passes = np.maximum(block["count"][reduces], 2).astype(np.int64) - 1
        passes[block["op"][reduces] == ReduceOp.COPY.value] = 1
        reduced += int(length[reduces] @ passes)
    return Census(
        sent_bytes=sent,
        reduced_bytes=reduced,
        only_writes_and_flags=not others,
    )
