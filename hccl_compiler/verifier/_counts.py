"""What must hold of the sized WQEs for every count, and can be shown without binding them."""

from itertools import pairwise

import numpy as np

from hccl_compiler.verifier._accesses import Accesses, Role
from hccl_compiler.verifier._arrays import NONE, Array, find, first, ints, run_starts
from hccl_compiler.verifier._error import VerificationError
from hccl_compiler.verifier._memory import Memory
from hccl_compiler.verifier._tensors import COUNT_BYTES
from hccl_compiler.verifier._titles import operation_title
from hccl_compiler.verifier._wqes import Wqes, element_bytes
from rtl.spec.wqe import GRANULE_BYTES, SIZING_FIELDS, SLICES, Mode, Opcode, sized_part

_NO_LIMIT = 1 << 62
_SKIPPED = SIZING_FIELDS["skipped_granules"]
_SLICING = SIZING_FIELDS["first_slice"], SIZING_FIELDS["omitted_slices"]
_SHAPE = "opcode", "dtype", "length", _SKIPPED, *_SLICING


class Counts:
    """The words that hold the counts of the operations `dynamic`. `wqes` are not bound."""

    def __init__(self, wqes: Wqes, memory: Memory, dynamic: list[int]) -> None:
        self._wqes = wqes
        operations = {number: wqes.program.operations[number] for number in dynamic}

        def places(number: int, address: int | None) -> Array:
            """By member, and then by its peer."""
            group = ints(operations[number].collective.group)
            start = memory.places(group, np.full(len(group), address), len(group) * COUNT_BYTES)
            return start[:, None] + COUNT_BYTES * np.arange(len(group))

        sent = [places(number, each.counts).ravel() for number, each in operations.items()]
        received = [places(number, each.received).T.ravel() for number, each in operations.items()]
        words = np.unique(np.concatenate([ints([]), *sent, *received]))
        self._sent = {number: find(words, each) for number, each in zip(dynamic, sent, strict=True)}
        origin = np.arange(len(words))
        for number, each in zip(dynamic, received, strict=True):
            origin[find(words, each)] = self._sent[number]
        for _ in range(len(dynamic).bit_length()):
            origin = origin[origin]
        self._origin: Array = origin
        """For each word, the one that the host or a task wrote, and of which it is a copy."""
        self._room = np.full(len(words), _NO_LIMIT)
        """By origin."""
        for number, each in self._sent.items():
            np.minimum.at(self._room, origin[each], operations[number].collective.capacity or 0)

        self._word = find(
            words, memory.places(wqes.rank[wqes.sized], wqes.count_address, COUNT_BYTES)
        )
        """For each sized WQE."""
        if (row := first(self._word == NONE)) is not None:
            problem = (
                f"reads its count at {wqes.count_address[row]:#x}, which is not among the counts "
                "or the received counts of a dynamic all_to_all_v"
            )
            raise wqes.error(wqes.sized[row], "cannot prove", problem)

    def check_caps(self) -> None:
        """A count over its capacity is a fault at its sender, and one within all is none."""
        wqes, program = self._wqes, self._wqes.program
        capped = wqes.mode[wqes.sized] & Mode.CAPPED.value != 0
        chosen, word = wqes.sized[capped], self._word[capped]
        end = wqes.few(_SKIPPED, chosen) * GRANULE_BYTES + wqes["length"][chosen]
        cap, room = end // element_bytes(wqes["dtype"][chosen]), self._room[self._origin[word]]
        if (row := first(cap < room)) is not None:
            problem = f"is CAPPED at {cap[row]:,} elements, but its pair has room for {room[row]:,}"
            raise wqes.error(chosen[row], "capacity", problem)
        lowest = np.full(len(self._origin), _NO_LIMIT)
        np.minimum.at(lowest, word, cap)
        for number, sent in self._sent.items():
            collective = program.operations[number].collective
            if (pair := first(lowest[sent] > (collective.capacity or 0))) is not None:
                sender, receiver = (collective.group[m] for m in divmod(pair, collective.members))
                raise VerificationError(
                    f"capacity: in {operation_title(program, number)}, no WQE of rank {sender} is "
                    f"CAPPED at the {collective.capacity:,} elements that it may send to rank "
                    f"{receiver}, so a larger count would be no fault",
                    sender,
                )

    def check_flags(self, accesses: Accesses, awaited: Array) -> None:
        """No count raises a launch flag twice, or leaves one at `awaited` down."""
        wqes = self._wqes
        signals = np.flatnonzero(accesses.role == Role.SIGNAL)
        by_sized = accesses.start[signals[wqes.is_sized[accesses.wqe[signals]]]]
        signals = signals[np.isin(accesses.start[signals], by_sized)]
        signals = signals[np.argsort(accesses.start[signals], kind="stable")]
        flag, wqe = accesses.start[signals], accesses.wqe[signals]
        sized, starts = wqes.is_sized[wqe], run_starts(flag)
        origin = np.where(sized, self._origin[self._word[find(wqes.sized, wqe)]], NONE)
        if (row := first(run_starts(origin) & ~starts)) is not None:
            problem = (
                f"raises the same launch flag as {wqes.name(wqe[row - 1])}, "
                "but they do not go by the same count"
            )
            raise wqes.error(wqe[row], "relaunch", problem)

        # A large program has very many flags, but they are raised in only a few ways.
        needed, room = np.isin(flag, awaited), self._room[origin]
        shapes = np.column_stack([needed, room, *(wqes.few(field, wqe) for field in _SHAPE)])
        bounds = pairwise([*np.flatnonzero(starts).tolist(), len(flag)])
        ways = {shapes[low:high].tobytes(): (low, high) for low, high in bounds}
        for low, high in ways.values():
            counts, raises = self._raises(wqe[low:high], room[low])
            where = f"the launch flag at {accesses.memory.name(flag[low])}"
            if (case := first(raises.sum(axis=1) > 1)) is not None:
                one, other = wqe[low:high][raises[case]][:2]
                problem = (
                    f"raises {where} for a count of {counts[case]:,}, as {wqes.name(one)} does"
                )
                raise wqes.error(other, "relaunch", problem)
            if needed[low] and (case := first(raises.sum(axis=1) == 0)) is not None:
                problem = (
                    f"does not raise {where} for a count of {counts[case]:,}, and nothing else "
                    "does, but a WAIT needs it"
                )
                raise wqes.error(wqe[low], "deadlock", problem)

    def _raises(self, chosen: Array, room: int) -> tuple[Array, Array]:
        """Each count at which one of some WQEs may start or stop being empty, and which signal."""
        rows = self._wqes.program.wqes[chosen]
        element = element_bytes(rows["dtype"])
        # With a granule for every slice, none is empty any more.
        granules = ints(rows[_SKIPPED]) + np.arange(SLICES)[:, None]
        counts = np.unique(np.append(granules * GRANULE_BYTES // element + 1, 0))
        counts = counts[counts <= room]
        _, length, _ = sized_part(rows, counts[:, None], element)
        return counts, (length == 0) == (rows["opcode"] == Opcode.SET)
