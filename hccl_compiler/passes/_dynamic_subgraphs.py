"""Writes the subgraphs of a dynamic AllToAllv, one step at a time for all members and engines.

A run of 200 launch flags takes two WAITs:

>>> subgraphs, assembly, zero = Subgraphs(members=1), Assembly(system, ranks=1), np.zeros(1, int)
>>> subgraphs.wait(zero, zero, start=zero + 4096, end=zero + 4096 + 200 * LAUNCH_FLAG_BYTES)
>>> subgraphs.hand_to(assembly, group=zero)
>>> assembly.finish([]).wqes[["source", "count"]][1:].tolist()
[(4096, 128), (5120, 72)]
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.columns import Ints, joined, offsets_in_runs, run_starts, stable_order
from hccl_compiler.passes.assembly import RAW_WQE, Assembly
from rtl.spec.wqe import (
    LAUNCH_FLAG_BYTES,
    MAX_AWAITED_FLAGS,
    SIZING_FIELDS,
    WQE_DTYPE,
    Mode,
    Opcode,
)

Fields = dict[str, Ints | int]


class Subgraphs:
    """A subgraph for each member and engine, to all of which WQEs are appended at once."""

    def __init__(self, members: int) -> None:
        self._members = members
        self._steps: defaultdict[int, list[tuple[Ints, NDArray[np.void]]]] = defaultdict(list)

    def append(self, member: Ints, engine: Ints, *kinds: Mapping[str, Ints | int]) -> None:
        """Appends a WQE of each kind for each row."""
        wqes = np.zeros((len(member), len(kinds)), WQE_DTYPE)
        for column, fields in enumerate(kinds):
            for name, value in fields.items():
                wqes[SIZING_FIELDS.get(name, name)][:, column] = value
        for each in np.unique(engine).tolist():
            rows = engine == each
            step = np.repeat(member[rows], len(kinds)), wqes.view(RAW_WQE)[rows].ravel()
            self._steps[each].append(step)

    def wait(self, member: Ints, engine: Ints, start: Ints, end: Ints) -> None:
        """Appends the WAITs for the launch flags between two addresses."""
        span = MAX_AWAITED_FLAGS * LAUNCH_FLAG_BYTES  # an aligned one lies within a page
        waits = np.where(start < end, -(-end // span) - start // span, 0)
        row = np.repeat(np.arange(len(waits)), waits)
        aligned = (start[row] // span + offsets_in_runs(run_starts(row))) * span
        start, end = np.maximum(start[row], aligned), np.minimum(end[row], aligned + span)
        count = (end - start) // LAUNCH_FLAG_BYTES
        fields = {"opcode": Opcode.WAIT, "mode": Mode.SIGNAL, "source": start, "count": count}
        self.append(member[row], engine[row], fields)

    def hand_to(self, assembly: Assembly, group: Ints) -> None:
        for engine in sorted(self._steps):
            members, wqes = zip(*self._steps.pop(engine), strict=True)
            member = joined(*members)
            in_order = np.concatenate(wqes)[stable_order(member)].view(WQE_DTYPE)
            counts = np.bincount(member, minlength=self._members)
            assembly.add(group, counts, in_order, engine=engine, window=assembly.window(1))
