"""Runs that are just large enough for the model's short cuts, and small enough to do without."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from hccl_compiler.collective import Collective, Kind
from hccl_compiler.compiler import compile_program
from hccl_compiler.system import MTIA300
from hccl_compiler.system_file import override_system
from sim.model.engine import Simulation, simulate

_MIB = 1 << 20


@dataclass(frozen=True)
class Case:
    kind: Kind
    ranks: int
    mebibytes: int
    about: str = ""
    network: Mapping[str, object] = field(default_factory=dict[str, object])
    algorithm: str = "auto"
    late_us: float = 0
    """By which one rank starts after the others."""

    def __str__(self) -> str:
        what = f"{self.kind} of {self.mebibytes:,} MiB on {self.ranks} ranks"
        return f"{what}, {self.about}" if self.about else what

    def run(self) -> tuple[Simulation, Simulation]:
        """Packet by packet, and then as the model chooses."""
        fields = {f"network.{name}": value for name, value in self.network.items()}
        system = override_system(MTIA300, fields)
        program = compile_program(self._collective(), system, algorithm=self.algorithm)
        delays = np.zeros((1, self.ranks))
        delays[0, 1] = system.cycles(1000 * self.late_us)
        return simulate(program, delays=delays, train_packets=1), simulate(program, delays=delays)

    def _collective(self) -> Collective:
        size = self.mebibytes * _MIB
        if self.kind != Kind.ALL_TO_ALL_V:
            return Collective.of_size(self.kind, self.ranks, size)
        random = np.random.default_rng(1)
        weights = np.outer(*random.lognormal(sigma=0.7, size=(2, self.ranks)))
        splits = (weights * size / 4 / weights.sum(axis=1).mean()).astype(np.int64)
        group = tuple(range(self.ranks))
        return Collective(kind=self.kind, group=group, splits=tuple(map(tuple, splits.tolist())))


_LOST_UPLINKS = [[rack, 0, 8 * rack + spine] for rack in range(4) for spine in range(8)]

CASES = (
    Case(Kind.ALL_REDUCE, 16, 512),
    Case(Kind.ALL_REDUCE, 16, 512, "ring", algorithm="ring"),
    Case(Kind.ALL_REDUCE, 40, 256),
    Case(Kind.ALL_REDUCE, 64, 128),
    Case(Kind.ALL_REDUCE, 64, 128, "tree", algorithm="tree"),
    Case(Kind.ALL_REDUCE, 64, 128, "an ideal switch", {"spines": 0}),
    Case(Kind.ALL_REDUCE, 64, 128, "4 spines", {"spines": 4}),
    Case(Kind.ALL_REDUCE, 64, 128, "one 100 us late", late_us=100),
    Case(Kind.ALL_REDUCE, 64, 128, "a failed NIC", {"failed_nics": [[3, 8]]}),
    Case(Kind.ALL_REDUCE, 64, 256, "ECMP", {"routing": "ecmp"}),
    Case(Kind.ALL_REDUCE, 128, 128, "racks of 4", {"rack_size": 4}),
    Case(Kind.ALL_REDUCE, 256, 64),
    Case(Kind.ALL_REDUCE, 288, 16),
    Case(Kind.ALL_GATHER, 64, 256),
    Case(Kind.ALL_GATHER, 256, 40),
    Case(Kind.REDUCE_SCATTER, 64, 256),
    Case(Kind.BROADCAST, 64, 256),
    Case(Kind.GATHER, 40, 16384),
    Case(Kind.ALL_TO_ALL, 64, 256),
    Case(Kind.ALL_TO_ALL, 256, 64),
    Case(Kind.ALL_TO_ALL, 64, 256, "16 spines", {"spines": 16}),
    Case(Kind.ALL_TO_ALL, 64, 256, "failed uplinks", {"failed_uplinks": _LOST_UPLINKS}),
    Case(Kind.ALL_TO_ALL, 32, 512, "ECMP, 4 spines", {"routing": "ecmp", "spines": 4}),
    Case(Kind.ALL_TO_ALL_V, 16, 1024, "skewed"),
    Case(Kind.ALL_TO_ALL_V, 40, 256, "skewed"),
    Case(Kind.ALL_TO_ALL_V, 72, 128, "skewed, 4 spines", {"spines": 4}),
    Case(Kind.ALL_TO_ALL_V, 40, 256, "skewed, small buffers", {"switch_buffer_bytes": 400_000}),
)
