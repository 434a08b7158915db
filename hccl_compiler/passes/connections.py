"""Numbers the QPs of a program. The collectives of one stream share them.

In the example, the root needs a QP for each of its two peers, and each peer needs one for the root:

>>> connections = Connections(system, ranks=3)
>>> connections.qps(lane=0, rank=np.array([1, 2]), peer=np.zeros(2, int), nic=np.zeros(2, int))
array([0, 0])
>>> ends = connections.table()
>>> table(rank=ends["rank"], qp=ends["qp"], peer=ends["peer"], peer_qp=ends["peer_qp"])
row    rank      qp    peer peer_qp
  0       0       0       1       0
  1       0       1       2       0
  2       1       0       0       0
  3       2       0       0       1
"""

from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from hccl_compiler.columns import Ints, joined, offsets_in_runs, run_starts, stable_order
from hccl_compiler.errors import HcclError
from hccl_compiler.passes._routes import Routes
from hccl_compiler.program import CONNECTION_DTYPE
from hccl_compiler.system import System


class Connections:
    """A pair of QPs for each two ranks that talk, in each lane and on each NIC."""

    def __init__(self, system: System, ranks: int) -> None:
        self._system = system
        self._routes = Routes(system, ranks)
        self._nics = system.cabled_nics
        self._shape = (ranks, ranks, self._nics)
        """A pair's key is its index in an array of this shape: lower rank, higher rank and the
        planned NIC. So a pair that is rerouted still shares its QPs with no other."""
        self._used = np.zeros(ranks * self._nics, np.int64)
        """The QPs taken so far on each NIC of each rank."""
        self.owner: Hashable = 0
        """Whose QPs `qps` gives. No two owners share one."""
        self._lanes: dict[tuple[Hashable, int], tuple[Ints, Ints]] = {}
        """For each lane, the sorted keys of its pairs. And for each pair, the QPs at its low and
        high ends, and its NIC."""

    def qps(self, lane: int, rank: Ints, peer: Ints, nic: Ints) -> Ints:
        """The QP at `rank` of each pair, which is made if it is new."""
        return self.links(lane, rank, peer, nic)[1]

    def links(self, lane: int, rank: Ints, peer: Ints, planned: Ints) -> tuple[Ints, Ints]:
        """The NIC of each pair, which is the planned one unless that has failed, and its QP."""
        low, high = np.minimum(rank, peer), np.maximum(rank, peer)
        key = np.ravel_multi_index((low, high, planned), self._shape)
        wanted = np.sort(key)
        wanted = wanted[run_starts(wanted)]
        none_yet = np.zeros(0, np.int64), np.zeros((0, 3), np.int64)
        keys, ends = self._lanes.get((self.owner, lane), none_yet)
        new = wanted[~np.isin(wanted, keys, assume_unique=True)]
        if len(new):
            keys, ends = joined(keys, new), np.concatenate([ends, self._number(new, lane)])
            order = stable_order(keys)
            keys, ends = self._lanes[self.owner, lane] = keys[order], ends[order]
        row = np.searchsorted(keys, key)
        return ends[row, 2], ends[row, (rank == high).astype(np.int64)]

    def table(self) -> NDArray[np.void]:
        """Both ends of every pair, by rank, NIC and QP."""
        keys = joined(*(keys for keys, _ in self._lanes.values()))
        ends = joined(*(ends.ravel() for _, ends in self._lanes.values())).reshape(-1, 3)
        low, high, _ = np.unravel_index(keys, self._shape)
        ends, nic = ends[:, :2], ends[:, 2]
        rank, nic, qp = joined(low, high), joined(nic, nic), ends.T.ravel()
        table = np.zeros(len(rank), CONNECTION_DTYPE)
        row = (np.cumsum(self._used) - self._used)[rank * self._nics + nic] + qp
        table["rank"][row], table["nic"][row], table["qp"][row] = rank, nic, qp
        table["peer"][row], table["peer_qp"][row] = joined(high, low), ends.T[::-1].ravel()
        return table

    def _number(self, keys: Ints, lane: int) -> Ints:
        """Takes the next free QP at both ends of each new pair."""
        low, high, planned = np.unravel_index(keys, self._shape)
        nic = self._routes.nics(low, high, planned, turn=lane)
        port = (np.stack([low, high], axis=1) * self._nics + nic[:, None]).ravel()
        order = stable_order(port)
        qp = self._used[port]
        qp[order] += offsets_in_runs(run_starts(port[order]))
        self._used += np.bincount(port, minlength=len(self._used))
        limit = self._system.chip.nic.qps
        if self._used.max() > limit:
            rank, full = divmod(int(self._used.argmax()), self._nics)
            raise HcclError(
                f"rank {rank} needs at least {self._used.max():,} QPs on NIC {full}, "
                f"and a NIC of {self._system.name} has {limit:,}"
            )
        return np.column_stack([qp.reshape(-1, 2), nic])
