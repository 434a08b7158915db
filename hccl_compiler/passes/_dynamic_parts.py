"""Cuts the slots of a dynamic AllToAllv into parts, each of which travels in its own way.

The cuts depend on the capacity and never on a count, which fills the parts from the first on. With
room for 1 MiB a pair on 16 ranks of `mtia300`, they are:

>>> parts = cut_slots(load_system("mtia300"), np.arange(16), 1 << 20, room=1 << 30)
>>> for part in parts:
...     print(f"{part.way.name} from {part.start >> 10} KiB, on {part.slices} of {part.nics}")
HEAD from 0 KiB, on 8 of range(0, 8)
HEAD from 260 KiB, on 4 of range(0, 8)
BODY from 392 KiB, on 4 of range(0, 8)
DETOUR from 576 KiB, on 2 of range(8, 10)
BODY from 664 KiB, on 4 of range(0, 8)

Every slice of every part takes an engine's time even if it is empty. That is why most parts use
only half of the NICs, in turns.
"""

import enum
import math
from dataclasses import dataclass

import numpy as np

from hccl_compiler.columns import Ints, Mask
from hccl_compiler.errors import HcclError
from hccl_compiler.passes._hardware import Costs
from hccl_compiler.system import System
from rtl.spec.wqe import GRANULE_BYTES, SIZING_FIELDS, WQE_DTYPE

_LAST_START = int(np.iinfo(WQE_DTYPE[SIZING_FIELDS["skipped_granules"]]).max) * GRANULE_BYTES
_MOST_LANDED = _LAST_START // 8  # bytes of one part, from all peers
_SIZING_CYCLES = 35  # what a sized WQE takes beside the latency of its count

# These are in hops, the time from a WRITE's issue until its data has landed.
_ONE_HEAD = 0.25  # for the NICs to send one full head
_ALL_HEADS = 8  # and to send all of them
_ALL_COPIES = 1.0  # for the NMCs to copy all heads, which the last ACK hides
_ONE_COPY = 1.0  # for one NMC to copy its piece of a part

_NECK = 0.5
"""The size of a second head, over that of the first, which is copied while the second arrives."""

_CATCH_UP = 0.8
"""A detour's size, over the most that would pay. A slot that is full alone must wait for it."""

# These are in delays, the time by which a round trip on the slower NICs is longer.
_LOSS_WITHOUT_DETOUR = 0.55  # what even splits may lose before they take the slower NICs
_LEAST_GAIN = 0.7  # what those must save on the last part, to pay for its further WQEs


class Way(enum.Enum):
    """How a part travels."""

    HEAD = enum.auto()  # at once, to landing space, with flags that go even if it is empty
    DETOUR = enum.auto()  # the same, but nothing goes if it is empty
    BODY = enum.auto()  # once the peer has started, to its output; nothing goes if it is empty


@dataclass(frozen=True, kw_only=True, eq=False)
class Part:
    """A range of bytes in the slots of some pairs."""

    pairs: Mask
    """By member and peer. It is symmetric."""
    peers: int
    """The most that any member has."""
    start: int
    length: int
    way: Way
    nics: range
    slices: int
    """The WRITEs that share its filled bytes, each on another of those NICs."""
    turn: int
    """Shifts those NICs, so that a part takes the ones that the part before has left out."""
    copies: int
    """The COPYs that share the way from landing space to the output."""


def cut_slots(system: System, group: Ints, slot: int, *, room: int) -> list[Part]:
    """The parts of slots of `slot` bytes, with about `room` bytes to land in."""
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
    """Cuts the slots of pairs that have the same NICs, from the first byte on."""

    def __init__(self, system: System, pairs: Mask, slot: int) -> None:
        self._system, self._costs, self._pairs, self._slot = system, Costs(system), pairs, slot
        self._peers = int(pairs.sum(axis=1).max())
        self._parts: list[Part] = []
        self._end = 0

    def cut(self, nics: range, slower: range, room: int) -> list[Part]:
        """`nics` are the quickest way to these peers. The `slower` ones would otherwise be idle."""
        costs, peers, engines = self._costs, self._peers, self._system.chip.engines
        rate = len(nics) * costs.link_rate
        half = -(-len(nics) // 2) * max(1, engines // len(self._pairs))  # for each engine of a team
        copy_rate = min(engines * costs.nmc_rate, costs.memory_rate)
        in_a_hop = min(rate * _ONE_HEAD, min(rate * _ALL_HEADS, copy_rate * _ALL_COPIES) / peers)
        head = min(in_a_hop * self._hop(nics), room / peers / 2)
        self._take(head, Way.HEAD, nics)
        if (
            peers <= engines and len(nics) > 2
        ):  # an engine is then idle until its peer's count comes
            self._take(head * _NECK, Way.HEAD, nics, half)
        if not slower:
            self._take(self._slot, Way.BODY, nics)
            return self._parts

        delay = max(0, costs.round_trip(is_far=True) - costs.round_trip(is_far=False))
        share = len(slower) / (len(nics) + len(slower))  # of the time, which they can save
        least_saved = delay * _LEAST_GAIN
        start = min(delay * (1 + _LOSS_WITHOUT_DETOUR / share) * rate / peers, _LAST_START / 2)
        if (self._slot - start) * peers / rate < least_saved:
            self._take(self._slot, Way.BODY, nics)
            return self._parts
        if start > self._end:
            self._take(start - self._end, Way.BODY, nics, half)
        # With this much, the slower NICs would end with the others if all slots were this full.
        detour = (self._end - delay * rate / peers) * len(slower) / len(nics)
        self._take(min(detour * _CATCH_UP, room / peers / 4), Way.DETOUR, slower)
        if (self._slot - self._end) * peers / rate * share < least_saved:
            self._take(self._slot, Way.BODY, nics, half)
        else:
            self._take(self._slot, Way.BODY, range(slower.stop))
        return self._parts

    def _hop(self, nics: range) -> float:
        is_near = self._system.network.is_scale_up(nics[0])
        return self._costs.hop_in_rack if is_near else self._costs.hop_between_racks

    def _take(self, size: float, way: Way, nics: range, most_slices: int | None = None) -> None:
        """Makes a part of about `size` of the bytes that are left."""
        system, costs, start = self._system, self._costs, self._end
        if self._parts and start == self._slot:
            return
        if way is not Way.BODY:
            size = min(size, _MOST_LANDED / self._peers)
        self._end = min(start + max(1, math.ceil(size / GRANULE_BYTES)) * GRANULE_BYTES, self._slot)
        length = self._end - start
        granules = -(-length // GRANULE_BYTES)
        # More slices take less time on the wire, but more to issue.
        sizing = system.memory.sram.latency_ns + _SIZING_CYCLES * 1e9 / system.chip.clock_hz
        slices = math.ceil(math.sqrt(length / costs.link_rate / sizing * 2))
        copies = math.ceil(length / (costs.nmc_rate * _ONE_COPY * self._hop(nics)))
        self._parts.append(
            Part(
                pairs=self._pairs,
                peers=self._peers,
                start=start,
                length=length,
                way=way,
                nics=nics,
                slices=max(1, min(slices, most_slices or slices, len(nics), granules)),
                turn=sum(part.nics == nics for part in self._parts),
                copies=0 if way is Way.BODY else min(copies, system.chip.engines, granules),
            )
        )
