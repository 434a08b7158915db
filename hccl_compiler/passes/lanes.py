"""Shares a collective among engines and NICs.

A lane is one subgraph on every member, with QPs, scratch space and flags of its own. It performs
the whole algorithm on its share of the data, and never waits for another lane.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hccl_compiler.columns import Floats
from hccl_compiler.system import System

_SLIVER = 1e-3
_GOLDEN_RATIO = 0.618  # any run of its multiples spreads evenly, modulo 1


@dataclass(frozen=True, kw_only=True)
class Lane:
    share: float
    engine: int
    nic: int
    """For peers in the rack."""
    bridge: int
    """The scale-out NIC for peers in other racks."""


def make_lanes(
    system: System, nics: int, *, local: float, remote: float, handicap: float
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
    return on_engines(lanes, system.chip.engines)


def _merged_edges(cuts: Floats) -> Floats:
    edges = [0.0]
    for cut in sorted(cuts):
        if edges[-1] + _SLIVER < cut < 1 - _SLIVER:
            edges.append(float(cut))
    return np.array([*edges, 1.0])


def on_all_engines(lanes: Sequence[Lane], engines: int) -> tuple[Lane, ...]:
    """Halves the largest lanes, at most once each, to give idle engines a half."""
    by_share = sorted(range(len(lanes)), key=lambda index: -round(lanes[index].share, 9))
    largest = by_share[: max(engines - len(lanes), 0)]
    halved = [replace(x, share=x.share / 2) if i in largest else x for i, x in enumerate(lanes)]
    return on_engines(halved + [halved[index] for index in largest], engines)


def on_engines(lanes: Sequence[Lane], engines: int) -> tuple[Lane, ...]:
    load = [0.0] * engines
    assigned: list[Lane] = []
    for lane in lanes:
        engine = load.index(min(load))
        load[engine] += lane.share
        assigned.append(replace(lane, engine=engine))
    return tuple(assigned)


def engines_used(lanes: Sequence[Lane]) -> int:
    return len({lane.engine for lane in lanes})


def wave_edges(lanes: Sequence[Lane], number: int, waves: int, *, staggered: bool) -> Floats:
    """Where a lane's waves begin and end, as fractions of the whole.

    Staggered lanes finish their waves at different times, so that their NMCs take turns at memory.
    """
    ends = [0, *np.cumsum([lane.share for lane in lanes[:-1]]), 1]
    edges = np.linspace(ends[number], ends[number + 1], waves + 1)
    if staggered:
        edges[1:-1] += (number * _GOLDEN_RATIO % 1 - 0.5) * (edges[1] - edges[0])
    return edges
