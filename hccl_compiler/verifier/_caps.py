"""Checks that no count above a capacity goes unnoticed, and that none within it is a fault."""

import numpy as np

from hccl_compiler.verifier._arrays import NONE, Array, find, first, ints
from hccl_compiler.verifier._error import VerificationError
from hccl_compiler.verifier._memory import Memory
from hccl_compiler.verifier._tensors import COUNT_BYTES
from hccl_compiler.verifier._titles import operation_title
from hccl_compiler.verifier._wqes import Wqes, element_bytes
from rtl.spec.wqe import GRANULE_BYTES, SIZING_FIELDS, Mode

_NO_LIMIT = 1 << 62


def check_caps(wqes: Wqes, memory: Memory, dynamic: list[int]) -> None:
    """`dynamic` are the operations whose splits are not known, and `wqes` are not bound."""
    program = wqes.program

    def words(number: int, address: int | None) -> Array:
        """By member, and then by its peer."""
        group = ints(program.operations[number].collective.group)
        start = memory.places(group, np.full(len(group), address), len(group) * COUNT_BYTES)
        return (start[:, None] + COUNT_BYTES * np.arange(len(group))).ravel()

    sent = [words(number, program.operations[number].counts) for number in dynamic]
    received = [words(number, program.operations[number].received) for number in dynamic]
    capacities = [program.operations[number].collective.capacity or 0 for number in dynamic]
    known = np.unique(np.concatenate([ints([]), *sent, *received]))
    room = np.full(len(known), _NO_LIMIT)
    for places, capacity in zip(sent + received, capacities * 2, strict=True):
        np.minimum.at(room, find(known, places), capacity)

    word = find(known, memory.places(wqes.rank[wqes.sized], wqes.count_address, COUNT_BYTES))
    if (row := first(word == NONE)) is not None:
        problem = (
            f"reads its count at {int(wqes.count_address[row]) % 2**64:#x}, which is not among the "
            "counts or the received counts of a dynamic all_to_all_v"
        )
        raise wqes.error(wqes.sized[row], "cannot prove", problem)

    capped = wqes.mode[wqes.sized] & Mode.CAPPED.value != 0
    chosen, word = wqes.sized[capped], word[capped]
    skipped = wqes.few(SIZING_FIELDS["skipped_granules"], chosen) * GRANULE_BYTES
    cap = (skipped + wqes["length"][chosen]) // element_bytes(wqes["dtype"][chosen])
    if (row := first(cap < room[word])) is not None:
        problem = (
            f"is CAPPED at {cap[row]:,} elements, but its pair has room for {room[word[row]]:,}"
        )
        raise wqes.error(chosen[row], "capacity", problem)
    lowest = np.full(len(known), _NO_LIMIT)
    np.minimum.at(lowest, word, cap)
    for number, places, capacity in zip(dynamic, sent, capacities, strict=True):
        if (pair := first(lowest[find(known, places)] > capacity)) is not None:
            group = program.operations[number].collective.group
            sender, receiver = (group[member] for member in divmod(pair, len(group)))
            raise VerificationError(
                f"capacity: in {operation_title(program, number)}, no WQE of rank {sender} is "
                f"CAPPED at the {capacity:,} elements that it may send to rank {receiver}, so a "
                "larger count would be no fault",
                sender,
            )
