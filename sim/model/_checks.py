"""The faults that leave a WQE with no meaning to time. The verifier finds more."""

from typing import Any

import numpy as np

from rtl.spec.work import Status
from rtl.spec.wqe import (
    ALTERNATE_ALIGNMENT,
    ELEMENT_BYTES,
    FLAG_BYTES,
    FLAG_PAGE_BYTES,
    LAUNCH_FLAG_BYTES,
    MAX_AWAITED_FLAGS,
    MAX_LENGTH,
    MODES,
    OPCODES,
    READING_OPCODES,
    REMOTE_WRITE_OPCODES,
    WRITING_OPCODES,
    Compare,
    DType,
    Mode,
    Opcode,
    ReduceOp,
)
from sim.model._launches import number_of, operand_of, source_of, target_of
from sim.model._memory import SIGNAL, is_mapped, word_of_flag
from sim.model._records import compiled
from sim.model._tables import State

_MODES = np.array([int(MODES.get(code, 0)) for code in range(max(Opcode) + 1)])  # pyright: ignore[reportCallIssue, reportArgumentType]
_CAPPED = int(Mode.CAPPED)
_ELEMENT_BYTES = np.array([ELEMENT_BYTES[dtype] for dtype in sorted(DType)])


@compiled
def _has_bad_mode(m: State, entry: Any) -> bool:
    if not m.config[0].has_counter or entry.mode & ~_MODES[entry.opcode]:
        return True
    if entry.mode & _CAPPED:  # without SIZED, as binding has taken both from any WQE that had that
        return True
    if entry.mode & ~SIGNAL and entry.alternate % ALTERNATE_ALIGNMENT:
        return True
    if not entry.mode & SIGNAL:
        return False
    if entry.opcode != Opcode.WAIT:
        flag = entry.target if entry.opcode == Opcode.SET else entry.operand
        return flag % LAUNCH_FLAG_BYTES != 0
    return (
        entry.source % LAUNCH_FLAG_BYTES != 0
        or not 1 <= entry.count <= MAX_AWAITED_FLAGS
        or entry.source % FLAG_PAGE_BYTES + entry.count * LAUNCH_FLAG_BYTES > FLAG_PAGE_BYTES
    )


@compiled
def _has_bad_operands(m: State, entry: Any) -> bool:
    """For a sum, min or max whose `count` is not 0."""
    return (
        not 2 <= entry.count <= m.config[0].nmc_operands
        or entry.place >= entry.count
        or entry.dtype >= len(_ELEMENT_BYTES)
        or entry.value % _ELEMENT_BYTES[entry.dtype] != 0
    )


@compiled
def _is_bad(m: State, wqe: int) -> bool:
    entry = m.wqes[wqe]
    opcode = entry.opcode
    if opcode not in OPCODES or entry.length > MAX_LENGTH:
        return True
    if entry.spare0 != 0 or entry.spare1 != 0 or entry.spare2 != 0:
        return True
    if entry.wqe_sync > wqe - m.subgraphs[m.subgraph_of[wqe]].first:
        return True
    if entry.mode and _has_bad_mode(m, entry):
        return True
    if opcode == Opcode.SET:
        return entry.target % FLAG_BYTES != 0
    if opcode == Opcode.WAIT and not entry.mode:
        return entry.source % FLAG_BYTES != 0 or entry.compare > Compare.LT
    if opcode == Opcode.REDUCE and entry.op != ReduceOp.COPY and entry.count:
        return _has_bad_operands(m, entry)
    return False


@compiled
def _may_write(m: State, rkey: int, address: int, length: int) -> bool:
    for index in range(len(m.regions)):
        region = m.regions[index]
        if region.rkey == rkey:
            return region.address <= address <= region.end - length
    return False


@compiled
def status_of(m: State, wqe: int) -> Status:
    entry = m.wqes[wqe]
    opcode, length = entry.opcode, entry.length
    if _is_bad(m, wqe):
        return Status.BAD_WQE
    if opcode == Opcode.SET or opcode == Opcode.WAIT:
        address = entry.target if opcode == Opcode.SET else entry.source
        size = entry.count * LAUNCH_FLAG_BYTES if opcode == Opcode.WAIT and entry.mode else 0
        is_good = is_mapped(m, address, max(size, FLAG_BYTES))
        return Status.SUCCESS if is_good else Status.MEMORY_ERROR
    target = target_of(m, wqe)
    if opcode in REMOTE_WRITE_OPCODES and length and not _may_write(m, entry.rkey, target, length):
        return Status.REMOTE_ACCESS_ERROR
    if opcode in READING_OPCODES and not is_mapped(m, source_of(m, wqe), length):
        return Status.MEMORY_ERROR
    if opcode in WRITING_OPCODES and not is_mapped(m, target, length):
        return Status.MEMORY_ERROR
    if entry.mode & SIGNAL:
        word = word_of_flag(entry.operand, number_of(m, wqe))
        if not _may_write(m, entry.value, word, FLAG_BYTES):
            return Status.REMOTE_ACCESS_ERROR
    if opcode == Opcode.REDUCE and entry.op != ReduceOp.COPY:
        operand = operand_of(m, wqe)
        for index in range(max(entry.count - 1, 1)):
            if not is_mapped(m, operand + index * entry.value, length):
                return Status.MEMORY_ERROR
    return Status.SUCCESS
