"""Compiles only once those lanes of a large AllReduce that are alike.

Every member has the same part in an AllReduce. So a lane stays right when each member's WQEs go to
the member some racks on, and its addresses move to other data and to buffers of its own. On equal
racks, `hierarchical` routes one lane in just that way from another.

Of ten racks of two, a lane that is one stripe on has each member's part seven racks on:

>>> pairs = override_system(load_system("mtia300"), {"network.rack_size": 2})
>>> members_after(pose(Collective.of_size("all_reduce", 20, 4096), pairs), stripes=1)[:8]
array([14, 15, 16, 17, 18, 19,  0,  1])
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.algorithms._strides import scattering_stride
from hccl_compiler.algorithms.hierarchical import HIERARCHICAL
from hccl_compiler.collective import Kind
from hccl_compiler.columns import Floats, Ints
from hccl_compiler.passes.assembly import RAW_WQE
from hccl_compiler.passes.chunking import Problem, units_in_block
from hccl_compiler.passes.encode import Links
from hccl_compiler.passes.schedule import FEW_RACKS
from hccl_compiler.passes.tuning import Tuning
from rtl.spec.wqe import WQE_DTYPE, Mode, Opcode

_LEAST_UNITS_IN_WAVE = 64  # so that one more or less hardly changes a lane's share
_BLOCK_WQES = 1 << 13  # which stay in the processor's cache while field after field is changed


def can_repeat(problem: Problem, tuning: Tuning) -> bool:
    stripes = len(tuning.lanes) * tuning.waves
    is_symmetric = problem.collective.kind == Kind.ALL_REDUCE and tuning.algorithm is HIERARCHICAL
    if not is_symmetric or problem.racks <= FEW_RACKS or tuning.estimate.staggered:
        return False
    in_equal_racks = np.arange(problem.members) * problem.racks // problem.members
    return (
        problem.members % problem.racks == 0
        and np.array_equal(problem.rack, in_equal_racks)
        and units_in_block(problem, tuning.parts, stripes) >= _LEAST_UNITS_IN_WAVE * stripes
    )


def alike_edges(problem: Problem, tuning: Tuning, number: int, edges: Floats) -> Floats:
    """Moves a lane's edges a little, so that lanes with equal shares have equal chunks.

    The last lane takes what is left over.
    """
    units = units_in_block(problem, tuning.parts, len(tuning.lanes) * tuning.waves)
    sizes = [int(round(lane.share, 9) * units) for lane in tuning.lanes[:-1]]
    sizes.append(units - sum(sizes))
    first, last = float(edges[0]), float(edges[-1])
    within = np.round((edges - first) / (last - first), 9)
    # Half a unit on, each is safe from the rounding of floats.
    return np.minimum((sum(sizes[:number]) + np.floor(within * sizes[number]) + 0.5) / units, 1)


def members_after(problem: Problem, stripes: int) -> Ints:
    """For each member, the one that has its part in the lane so many stripes on."""
    racks = stripes * scattering_stride(problem.racks) % problem.racks
    return np.roll(np.arange(problem.members), -racks * problem.members // problem.racks)


class Unlinked:
    """`Links` that leave the peer in place of its QP, and no key, for `Pattern.placed` to fill."""

    def between(self, member: Ints, peer: Ints) -> tuple[Ints, Ints]:
        return np.zeros_like(peer), peer

    def rkey(self, address: Ints) -> Ints:
        return np.zeros_like(address)


class Pattern:
    """The WQEs of a lane that was encoded with `Unlinked`."""

    def __init__(self, wqes: NDArray[np.void], counts: Ints, starts: Sequence[int]) -> None:
        """`starts` has the first address of each space that the lane uses. Its flags come last."""
        self.counts, self._wqes, self._starts = counts, wqes, np.array([0, *starts])
        members = len(counts)
        is_write = wqes["opcode"] == Opcode.WRITE.value
        pair = np.repeat(np.arange(members, dtype=np.int32) * members, counts) + wqes["qp"]
        talks = np.zeros(members * members, bool)
        talks[pair[is_write]] = True
        pairs = np.flatnonzero(talks)
        self._member, self._peer = np.divmod(pairs, members)
        self._pair = (np.searchsorted(pairs, pair) + 1) * is_write
        """For each WRITE, its row of those two, from 1."""
        self._signals = is_write & (wqes["mode"] & Mode.SIGNAL.value != 0)
        self._is_write = is_write
        order = np.argsort(self._starts)
        self._spaces = {
            name: order[
                np.searchsorted(self._starts[order], wqes[name].view(np.int64), "right") - 1
            ]
            for name in ("source", "operand", "target")
        }

    def placed(self, starts: Sequence[int], members: Ints, links: Links) -> NDArray[np.void]:
        """With its spaces at `starts`, and each member's part given to its entry in `members`."""
        shifts = (np.array([0, *starts]) - self._starts).view(np.uint64)
        keys = links.rkey(np.array([0, *starts])).astype(np.uint32)
        nic, qp = (
            np.append(0, each) for each in links.between(members[self._member], members[self._peer])
        )
        wqes = np.empty(len(self._wqes), WQE_DTYPE)
        for first in range(0, len(wqes), _BLOCK_WQES):
            rows = slice(first, first + _BLOCK_WQES)
            block = wqes[rows]
            block.view(RAW_WQE)[:] = self._wqes[rows].view(RAW_WQE)
            for name, spaces in self._spaces.items():
                block[name] += shifts[spaces[rows]]
            block["nic"], block["qp"] = nic[self._pair[rows]], qp[self._pair[rows]]
            block["rkey"] = keys[self._spaces["target"][rows]] * self._is_write[rows]
            block["value"] += keys[-1] * self._signals[rows]
        return wqes
