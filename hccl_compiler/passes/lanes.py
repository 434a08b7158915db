"""Shares a collective among engines and NICs.

A lane is one subgraph on every member, with QPs, scratch space and flags of its own. It performs
the whole algorithm on its share of the data, and never waits for another lane.
"""

from dataclasses import dataclass, replace

import numpy as np

from hccl_compiler.columns import Floats
from hccl_compiler.system import System

_SLIVER = 1e-3


@dataclass(frozen=True, kw_only=True)
class Lane:
    share: float
    engine: int
    nic: int
    """For peers in the rack."""
    bridge: int
    """The scale-out NIC for peers in other racks."""


def make_lanes(
    system: System, nics: int, *, local: float, remote: float, handicap: float, all_engines: bool
) -> tuple[Lane, ...]:
    """Lanes with which the first `nics` NICs finish together.

    `local` and `remote` are a member's bytes within and between racks. `handicap` is the bytes
    that a scale-up NIC sends while a scale-out NIC waits out its longer latency.
    """
    network = system.network
    up = min(nics, network.scale_up_nics)
    bridges = min(nics, network.scale_out_nics) if remote else 0
    out = nics - up
    out_share = 1 / nics
    if up and out and local:
        extra = (remote / bridges if remote else 0) + handicap
        out_share = max(0, (1 - up * extra / local) / nics)
    # Interleaving the tiers makes a bridge's share end where a NIC's does, if they divide evenly.
    spread = np.append((np.arange(up) + 0.5) / max(up, 1), (np.arange(out) + 0.5) / max(out, 1))
    nic = np.argsort(spread, kind="stable")
    ends = np.cumsum(np.where(nic < up, (1 - out * out_share) / max(up, 1), out_share))

    edges = _merged_edges(np.concatenate([ends, np.arange(1, bridges) / max(bridges, 1)]))
    middles = (edges[:-1] + edges[1:]) / 2
    lanes = [
        Lane(
            share=float(share),
            engine=0,
            nic=int(nic[np.searchsorted(ends, middle)]),
            bridge=network.scale_up_nics + int(middle * bridges),
        )
        for share, middle in zip(np.diff(edges), middles, strict=True)
    ]
    if all_engines:
        lanes = _halve_largest(lanes, system.chip.engines - len(lanes))
    return _assign_engines(lanes, system.chip.engines)


def _merged_edges(cuts: Floats) -> Floats:
    edges = [0.0]
    for cut in sorted(cuts):
        if edges[-1] + _SLIVER < cut < 1 - _SLIVER:
            edges.append(float(cut))
    return np.array([*edges, 1.0])


def _halve_largest(lanes: list[Lane], count: int) -> list[Lane]:
    largest = sorted(range(len(lanes)), key=lambda i: -round(lanes[i].share, 9))[: max(count, 0)]
    halved = [replace(x, share=x.share / 2) if i in largest else x for i, x in enumerate(lanes)]
    return halved + [halved[i] for i in largest]


def _assign_engines(lanes: list[Lane], engines: int) -> tuple[Lane, ...]:
    load = [0.0] * engines
    assigned: list[Lane] = []
    for lane in lanes:
        engine = load.index(min(load))
        load[engine] += lane.share
        assigned.append(replace(lane, engine=engine))
    return tuple(assigned)
