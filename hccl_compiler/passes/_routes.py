"""Moves traffic off the NICs and uplinks that have failed.

Lanes are planned as on a whole network, and each pair of ranks is rerouted afterwards. Here NIC 2
of rank 1 has failed, so its whole rack uses the first spare in place of that plane:

>>> from hccl_compiler import override_system
>>> damaged = override_system(load_system("mtia300"), {"network.failed_nics": [[1, 2]]})
>>> Routes(damaged, 32).nics(np.array([0, 4, 16]), np.array([1, 5, 17]), np.full(3, 2), turn=0)
array([10, 10,  2])
"""

import numpy as np

from hccl_compiler._topology import Topology
from hccl_compiler.columns import Ints
from hccl_compiler.system import System


class Routes:
    def __init__(self, system: System, ranks: int) -> None:
        self.topology = topology = Topology(system, ranks)
        network = self._network = system.network
        self._is_whole = topology.nic_works.all() and topology.uplink_works.all()
        self.in_rack: Ints = np.tile(np.arange(network.nics), (topology.racks, 1))
        """By rack and plane, the NIC that carries that plane's traffic within the rack."""
        firsts = np.arange(0, ranks, topology.rack_size)
        is_intact = np.logical_and.reduceat(topology.nic_works, firsts)
        for rack in np.flatnonzero(~is_intact.all(axis=1)):
            failed = np.flatnonzero(~is_intact[rack, : network.nics])
            spares = network.nics + np.flatnonzero(is_intact[rack, network.nics :])
            self.in_rack[rack, failed[: len(spares)]] = spares[: len(failed)]

    def nics(self, rank: Ints, peer: Ints, planned: Ints, *, turn: int) -> Ints:
        """The NIC by which each pair talks, in both directions.

        Pairs that cannot use the planned one take the others in turns, which `turn` shifts. Raises
        `HcclError` for a pair that has none.
        """
        if self._is_whole:
            return planned
        rack, other = rank // self.topology.rack_size, peer // self.topology.rack_size
        nic = np.where(rack == other, self.in_rack[rack, planned], planned)
        lost = np.flatnonzero(~self.topology.joins(rank, peer, nic))
        nic[lost] = self._others(rank[lost], peer[lost], turn)
        return nic

    def _others(self, rank: Ints, peer: Ints, turn: int) -> Ints:
        every = np.arange(self.topology.nics)
        usable = self.topology.joins(rank[:, None], peer[:, None], every)
        if len(cut := np.flatnonzero(~usable.any(axis=1))):
            raise self.topology.cut_between(int(rank[cut[0]]), int(peer[cut[0]]))
        # Scale-out NICs are slower to answer, and may be busy with other racks.
        near = usable & [self._network.is_scale_up(nic) for nic in range(len(every))]
        so_far = np.where(near.any(axis=1, keepdims=True), near, usable).cumsum(axis=1)
        nth = (rank + peer + turn) % so_far[:, -1]
        return (so_far > nth[:, None]).argmax(axis=1)
