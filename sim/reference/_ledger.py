"""Checks launch after launch, from outputs that come a rank at a time."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.program import Program
from sim.reference._ports import output_ports
from sim.reference.dtypes import Tensors, bits_of
from sim.reference.engine import run_reference
from sim.reference.scoreboard import _rejected

HELD_LAUNCHES = 4
"""If ranks drift further apart, a launch is checked in parts, so that memory stays bounded."""

Outputs = Mapping[tuple[int, int], NDArray[Any]]
"""By output port and member."""


class Ledger:
    """`wrong` counts as `count_wrong` does, over all launches but the last.

    The last is left in `last_outputs`, for a caller that may first free the chips' memory.
    """

    def __init__(
        self, program: Program, inputs_of: Callable[[int], Tensors], launches: int, *, check: bool
    ) -> None:
        self.inputs_of = inputs_of
        self.wrong = 0
        self._program, self._last_launch, self._check = program, launches - 1, check
        self._last: dict[tuple[int, int], NDArray[Any]] = {}
        self._held: dict[int, dict[tuple[int, int], NDArray[Any]]] = {}
        self._ranks_ended = Counter[int]()

    def add(self, launch: int, outputs: Outputs) -> None:
        """Each rank calls this once for each launch, which are counted from 0."""
        if launch == self._last_launch:
            self._last |= outputs
        elif self._check:
            self._held.setdefault(launch, {}).update(outputs)
            self._ranks_ended[launch] += 1
            if self._ranks_ended[launch] == self._program.ranks:
                del self._ranks_ended[launch]
                self._judge(launch)
            elif len(self._held) > HELD_LAUNCHES:
                self._judge(max(self._held))  # the quickest ranks; the rest may yet be joined

    @property
    def last_outputs(self) -> Tensors:
        return [
            [self._last[index, member] for member in range(len(port.ranks))]
            for index, port in enumerate(output_ports(self._program))
        ]

    def _judge(self, launch: int) -> None:
        if not (held := self._held.pop(launch)):
            return
        inputs = [list(members) for members in self.inputs_of(launch)]
        references = run_reference(self._program, inputs)
        outputs = [
            [held.get((index, member), own) for member, own in enumerate(arrays)]
            for index, arrays in enumerate(references)
        ]
        for index, masks in enumerate(_rejected(self._program, inputs, outputs)):
            for member, mask in enumerate(masks):
                if (index, member) in held:
                    differs = bits_of(held[index, member]) != bits_of(references[index][member])
                    self.wrong += int(np.count_nonzero(mask | differs))
