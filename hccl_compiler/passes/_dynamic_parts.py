"""Cuts the slots of a dynamic AllToAllv into parts, each of which travels in its own way.

The cuts depend on the capacity and never on a count, which fills the parts from the first on. With
room for 1 MiB a pair on 16 ranks of `mtia300`, they are:

>>> parts = cut_slots(load_system("mtia300"), np.arange(16), 1 << 20, room=1 << 30)
>>> [(part.start >> 10, part.length >> 10, part.nics[0], part.is_early) for part in parts]
[(0, 464, 0, True), (464, 356, 0, False), (820, 104, 8, True), (924, 100, 0, False)]
"""

import math
from dataclasses import dataclass

import numpy as np

from hccl_compiler.columns import Ints, Mask
from hccl_compiler.errors import HcclError
from hccl_compiler.passes._hardware import Costs
from hccl_compiler.system import System
from rtl.spec.wqe import GRANULE_BYTES, MAX_LENGTH, SIZING_FIELDS, WQE_DTYPE

_LAST_START = int(np.iinfo(WQE_DTYPE[SIZING_FIELDS["skipped_granules"]]).max) * GRANULE_BYTES
_SIZING_CYCLES = 35  # what a sized WQE takes beside the latency of its count

# These are in hops, the time from a WRITE's issue until its data has landed.
_ONE_HEAD = 0.45  # for the NICs to send one full head
_ALL_HEADS = 8  # and to send all of them
_ALL_COPIES = 1.5  # for the NMCs to copy all heads, most of which the last ACK hides
_ONE_COPY = 0.7  # for one NMC to copy its piece of one head

_DETOUR_AT = 0.8
_DETOUR = 0.1


@dataclass(frozen=True, kw_only=True, eq=False)
class Part:
    """A range of bytes in the slots of some pairs."""

    pairs: Mask
    """By member and peer. It is symmetric."""
    start: int
    length: int
    nics: range
    slices: int
    """The WRITEs that share its filled bytes, each on another of those NICs."""
    is_early: bool
    """Whether it leaves at once, for landing space. Otherwise it waits, and goes to the output."""
    copies: int
    """The COPYs that share the way from landing space to the output."""

    @property
    def is_head(self) -> bool:
        return self.start == 0


def cut_slots(system: System, group: Ints, slot: int, *, room: int) -> list[Part]:
    """The parts of slots of `slot` bytes, whose heads may take about `room` bytes in all."""
    network, rack = system.network, group // system.network.rack_size
    scale_up, scale_out = range(network.scale_up_nics), range(network.scale_up_nics, network.nics)
    others = ~np.eye(len(group), dtype=bool)
    near = others & (rack[:, None] == rack) & bool(scale_up)
    far = others & ~near
    if far.any() and not scale_out:
        raise HcclError(f"the group spans several racks, but {system.name} has no scale-out NIC")
    parts: list[Part] = []
    if far.any():
        parts += _Cutter(system, far, slot).cut(scale_out, range(0), room)
    if near.any():
        parts += _Cutter(system, near, slot).cut(
            scale_up, range(0) if far.any() else scale_out, room
        )
    return parts


class _Cutter:
    def __init__(self, system: System, pairs: Mask, slot: int) -> None:
        self._system, self._costs, self._pairs, self._slot = system, Costs(system), pairs, slot
        self._peers = int(pairs.sum(axis=1).max())
        self._parts: list[Part] = []
        self._end = 0

    def cut(self, nics: range, idle: range, room: int) -> list[Part]:
        """`nics` are the quickest way to these peers, and the `idle` ones a slower way."""
        self._take(min(self._head(nics), room / self._peers), nics, is_early=True)
        if idle:
            self._take(_DETOUR_AT * (1 << 20) - self._end, nics)
            self._take(_DETOUR * (1 << 20), idle, is_early=True)
        self._take(MAX_LENGTH, nics)
        return self._parts

    def _hop(self, nics: range) -> float:
        is_near = self._system.network.is_scale_up(nics[0])
        return self._costs.hop_in_rack if is_near else self._costs.hop_between_racks

    def _head(self, nics: range) -> float:
        costs = self._costs
        sent = len(nics) * costs.link_rate * min(_ONE_HEAD, _ALL_HEADS / self._peers)
        copy_rate = min(self._system.chip.engines * costs.nmc_rate, costs.memory_rate)
        return self._hop(nics) * min(sent, copy_rate * _ALL_COPIES / self._peers)

    def _take(self, size: float, nics: range, *, is_early: bool = False) -> None:
        """Makes a part of about `size` of the bytes that are left."""
        system, costs, start = self._system, self._costs, self._end
        if self._parts and start == self._slot:
            return
        end = start + max(1, round(size / GRANULE_BYTES)) * GRANULE_BYTES
        self._end = min(end, self._slot)
        length = self._end - start
        granules = -(-length // GRANULE_BYTES)
        # More slices take less time on the wire, but more to issue.
        sizing = system.memory.sram.latency_ns + _SIZING_CYCLES * 1e9 / system.chip.clock_hz
        slices = math.ceil(math.sqrt(length / costs.link_rate / sizing))
        copies = math.ceil(length / (costs.nmc_rate * _ONE_COPY * self._hop(nics)))
        self._parts.append(
            Part(
                pairs=self._pairs,
                start=start,
                length=length,
                nics=nics,
                slices=max(1, min(slices, len(nics), granules)),
                is_early=is_early,
                copies=min(copies, system.chip.engines, granules) if is_early else 0,
            )
        )
