"""The short cut for racks that behave alike: the model runs a few of them, which stand in for all.

A program folds if it stays the same when every rank's work moves some racks on, and perhaps one
place on within its rack. What a rank sends beyond the racks that are kept then goes, by the same
uplinks, to the kept rank that stands in for its peer. That rank thereby receives just what the
other racks would have sent it.

Nothing is assumed of the compiler: every rank's WQEs are compared with those of its stand-in.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from hccl_compiler._topology import Topology
from hccl_compiler.columns import Ints, offsets_in_runs, run_starts
from hccl_compiler.program import Program
from rtl.spec.wqe import WQE_DTYPE, Mode, Opcode

_SAME_FIELDS = ("opcode", "flow", "wqe_sync", "dtype", "op", "nic", "count")
_FLAG_FIELDS = {"source": Opcode.WAIT, "operand": Opcode.WRITE, "target": Opcode.SET}
"""The addresses of a WQE, each with the opcode for which it may name a launch flag."""
_LENGTH_TOLERANCE = 0.01  # of a WQE, as the last chunk takes what is left over


@dataclass(frozen=True)
class Fold:
    """One turn moves a rank `racks` racks on, and `places` places on within its rack."""

    topology: Topology
    racks: int
    """So many racks are kept."""
    places: int = 0

    @property
    def ranks(self) -> int:
        """Those that are kept, which come first."""
        return min(self.racks * self.topology.rack_size, self.topology.ranks)

    @property
    def stand_ins(self) -> Ints:
        """For each rank, the kept one that behaves as it does."""
        rank = np.arange(self.topology.ranks)
        return self.turned_back(rank, rank // self.ranks)

    def turned_back(self, rank: Ints, turns: Ints | int) -> Ints:
        size = self.topology.rack_size
        rack = (rank // size - turns * self.racks) % self.topology.racks
        return rack * size + (rank - turns * self.places) % size

    def kept_part(self, program: Program) -> Program:
        """Its connections still name the peers that are left out."""
        if self.ranks == program.ranks:
            return program
        subgraphs = program.subgraphs[program.subgraphs["rank"] < self.ranks]
        wqes = program.wqes[: int(subgraphs["count"].sum())]
        return replace(program, ranks=self.ranks, subgraphs=subgraphs, wqes=wqes)

    def rows_for(self, ranks: Ints) -> Ints:
        """Given the rank of each row of a table that is sorted by rank, its stand-in's row."""
        return np.searchsorted(ranks, self.stand_ins)[ranks] + offsets_in_runs(run_starts(ranks))


def unfolded(topology: Topology) -> Fold:
    return Fold(topology, topology.racks)


def find_fold(program: Program, topology: Topology, delays: NDArray[np.float64]) -> Fold:
    """A slow rank, a failure or a smaller last rack leaves the program unfolded."""
    racks, size = topology.racks, topology.rack_size
    is_even = racks * size == program.ranks and (delays == delays[:, :1]).all()
    is_whole = topology.nic_works.all() and topology.uplink_works.all()
    if racks > 1 and is_even and is_whole and program.operations and not len(program.packets):
        folds = [Fold(topology, 1)]
        if size > 1 and racks % size == 0:
            folds.append(Fold(topology, racks // size, places=1))
        behaviours = _Behaviours(program)
        for fold in folds:
            if behaviours.repeat_under(fold):
                return fold
    return unfolded(topology)


class _Behaviours:
    """Compares all that the time of a rank depends on. Of where data lies, that is the tier."""

    def __init__(self, program: Program) -> None:
        self._program, ends = program, program.connections
        self._firsts = np.searchsorted(program.subgraphs["rank"], np.arange(program.ranks + 1))
        self._qps = int(ends["qp"].max(initial=0)) + 1
        self._peers = np.zeros((program.ranks, program.system.cabled_nics * self._qps), np.int32)
        qp = ends["nic"].astype(np.int64) * self._qps + ends["qp"]
        self._peers[ends["rank"], qp] = ends["peer"]

        self._same = np.zeros(1, WQE_DTYPE)
        """Has all bits set in the fields that must be equal."""
        for name in _SAME_FIELDS:
            self._same[name] = np.iinfo(WQE_DTYPE[name]).max
        self._same["mode"] = Mode.SIGNAL.value

    def repeat_under(self, fold: Fold) -> bool:
        stand_ins = fold.stand_ins
        return all(
            self._are_alike(np.flatnonzero(stand_ins == kept), fold) for kept in range(fold.ranks)
        )

    def _are_alike(self, ranks: Ints, fold: Fold) -> bool:
        """`ranks` has one for each turn, and so the first is the one that is kept."""
        shape, wqes = self._work_of(ranks[0])
        wqes = wqes.copy()
        opcode, signals = wqes["opcode"], wqes["mode"] & Mode.SIGNAL.value != 0
        same = np.repeat(self._same, len(wqes))
        for name, user in _FLAG_FIELDS.items():
            same[name][signals & (opcode == user)] = np.iinfo(WQE_DTYPE[name]).max
        mask, bits = same.view(np.uint64), wqes.view(np.uint64) & same.view(np.uint64)
        writes = np.flatnonzero(opcode == Opcode.WRITE)
        tiers, lengths = self._tiers(wqes), wqes["length"].astype(np.int64)
        slack = (_LENGTH_TOLERANCE * lengths).astype(np.int64)
        qps, firsts, shared = np.unique(self._qps_of(wqes, writes), True, True)
        peers = self._peers[ranks[0], qps]

        for turns, rank in enumerate(ranks[1:].tolist(), start=1):
            its_shape, its = self._work_of(rank)
            if its_shape != shape or not np.array_equal(its.view(np.uint64) & mask, bits):
                return False
            if self._tiers(its) != tiers or (np.abs(its["length"] - lengths) > slack).any():
                return False
            # QPs are numbered differently on each rank, but the same WRITEs must share one.
            used = self._qps_of(its, writes)
            qps = used[firsts]
            if not np.array_equal(qps[shared], used) or np.bincount(qps).max(initial=0) > 1:
                return False
            if not np.array_equal(fold.turned_back(self._peers[rank, qps], turns), peers):
                return False
        return True

    def _work_of(self, rank: int) -> tuple[list[tuple[int, ...]], NDArray[np.void]]:
        """The shape of its subgraphs, and its WQEs."""
        subgraphs = self._program.subgraphs[self._firsts[rank] : self._firsts[rank + 1]]
        first = int(subgraphs["first"][0]) if len(subgraphs) else 0
        wqes = self._program.wqes[first : first + int(subgraphs["count"].sum())]
        return subgraphs[["packet", "engine", "window", "count"]].tolist(), wqes

    def _tiers(self, wqes: NDArray[np.void]) -> list[bytes]:
        sram = self._program.system.memory.sram  # below it, the unsigned difference is huge
        return [(wqes[name] - np.uint64(sram.base) < sram.bytes).tobytes() for name in _FLAG_FIELDS]

    def _qps_of(self, wqes: NDArray[np.void], writes: Ints) -> Ints:
        """Columns of `_peers`. The run itself reports a QP that is not connected."""
        qps = (wqes["nic"].astype(np.int32) * self._qps + wqes["qp"])[writes]
        return np.minimum(qps, self._peers.shape[1] - 1)
