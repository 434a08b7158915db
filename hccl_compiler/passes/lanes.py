"""Shares a collective among engines and NICs.

A lane is one subgraph on every member, with QPs, scratch space and flags of its own. It performs
the whole algorithm on its share of the data, and never waits for another lane.

The example's chip has one NIC, and so one lane:

>>> lanes = make_lanes(system, 1, local=512, remote=0, handicap=0)
>>> lanes
(Lane(share=1.0, engine=0, nic=0, bridge=1),)

On `mtia300`, NICs 8 and 9 are scale-out. If all the traffic stays in the rack, they get a little
less than a tenth each, to make up for their longer latency:

>>> ten = make_lanes(load_system("mtia300"), 10, local=1e8, remote=0, handicap=3e5)
>>> {lane.nic: round(lane.share, 4) for lane in ten if lane.nic in (0, 8)}
{0: 0.1006, 8: 0.0976}
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hccl_compiler.columns import Floats
from hccl_compiler.system import System
from rtl.spec.config import MAX_WINDOW, ChipConfig

_LEAST_SHARE = 1e-3  # a thinner lane would cost more in WQEs than it carries
_GOLDEN_RATIO = 0.618  # any run of its multiples spreads evenly, modulo 1


@dataclass(frozen=True, kw_only=True)
class Lane:
    share: float
    """Its fraction of the data."""
    engine: int
    nic: int
    """The NIC for peers in the rack."""
    bridge: int
    """The scale-out NIC for peers in other racks."""


def make_lanes(
    system: System,
    nics: int,
    *,
    local: float,
    remote: float,
    handicap: float,
    without: Collection[int] = (),
    bridge_speeds: Sequence[float] = (),
) -> tuple[Lane, ...]:
    """Lanes with which the first `nics` NICs finish together, leaving out those in `without`.

    `local` and `remote` are a member's bytes within and between racks. `handicap` is the bytes
    that a scale-up NIC sends while a scale-out NIC waits out its longer latency. `bridge_speeds`
    has the share of its rate at which each scale-out NIC reaches other racks, if that is not all.
    """
    network = system.network
    used = [nic for nic in range(network.nics) if nic not in without][:nics]
    up = sum(map(network.is_scale_up, used))
    out = len(used) - up
    speeds = np.array(bridge_speeds or [1.0] * network.scale_out_nics)
    # The planes that join racks, quickest first.
    planes = np.argsort(-speeds, kind="stable")[: nics if remote else 0]
    crossing = speeds[planes].sum()

    # The local bytes are shared so that a scale-up NIC finishes with a scale-out one, which has
    # `extra` bytes' worth of other work:  up_share * local = out_share * local + extra.
    # The shares also add up to one:       up * up_share + out * out_share = 1.
    out_share = 1 / len(used)
    if up and out and local:
        extra = (remote / crossing if remote else 0) + handicap
        out_share = max(0, (1 - up * extra / local) / len(used))
    up_share = (1 - out * out_share) / max(up, 1)

    # The data, from 0 to 1, is cut once among the NICs for local traffic, and once among those
    # that join racks. Each piece between two cuts is a lane. With the two tiers interleaved, the
    # cuts coincide if the counts divide evenly, which makes fewer lanes.
    position = np.append((np.arange(up) + 0.5) / max(up, 1), (np.arange(out) + 0.5) / max(out, 1))
    nic = np.argsort(position, kind="stable")
    local_cuts = np.cumsum(np.where(nic < up, up_share, out_share))
    remote_cuts = np.cumsum(speeds[planes][:-1]) / (crossing or 1)
    bridges = network.scale_up_nics + (planes if remote else np.zeros(1, int))
    edges = _merged_edges(np.concatenate([local_cuts, remote_cuts]))
    middles = (edges[:-1] + edges[1:]) / 2
    lanes = [
        Lane(
            share=float(share),
            engine=0,
            nic=used[nic[np.searchsorted(local_cuts, middle)]],
            bridge=int(bridges[np.searchsorted(remote_cuts, middle)]),
        )
        for share, middle in zip(np.diff(edges), middles, strict=True)
    ]
    return on_engines(lanes, system.chip.engines)


def _merged_edges(cuts: Floats) -> Floats:
    """0, the cuts in order, and 1, without any cut that is too near to the one before."""
    edges = [0.0]
    for cut in sorted(cuts):
        if edges[-1] + _LEAST_SHARE < cut < 1 - _LEAST_SHARE:
            edges.append(float(cut))
    return np.array([*edges, 1.0])


def on_all_engines(lanes: Sequence[Lane], engines: int) -> tuple[Lane, ...]:
    """Halves the largest lanes, at most once each, to give idle engines a half."""
    by_share = sorted(range(len(lanes)), key=lambda index: -round(lanes[index].share, 9))
    largest = by_share[: max(engines - len(lanes), 0)]
    halved = [replace(x, share=x.share / 2) if i in largest else x for i, x in enumerate(lanes)]
    return on_engines(halved + [halved[index] for index in largest], engines)


def on_more_qps(lanes: Sequence[Lane], ways: int) -> tuple[Lane, ...]:
    """Cuts each lane into several, as each has QPs of its own, which ECMP hashes apart."""
    return tuple(replace(lane, share=lane.share / ways) for lane in lanes for _ in range(ways))


def on_engines(lanes: Sequence[Lane], engines: int) -> tuple[Lane, ...]:
    """Gives each lane in turn to the engine that has the least load so far."""
    load = [0.0] * engines
    assigned: list[Lane] = []
    for lane in lanes:
        engine = load.index(min(load))
        load[engine] += lane.share
        assigned.append(replace(lane, engine=engine))
    return tuple(assigned)


def window_of(chip: ChipConfig, subgraphs: int) -> int:
    """The lanes that run on an engine at once share its credits evenly."""
    live = min(subgraphs, chip.engine.subgraph_slots)
    return max(1, min(MAX_WINDOW, chip.engine_credits // live))


def engines_used(lanes: Sequence[Lane]) -> int:
    return len({lane.engine for lane in lanes})


def wave_edges(
    lanes: Sequence[Lane], number: int, waves: int, *, staggered: bool, sizes: Sequence[float] = ()
) -> Floats:
    """Where a lane's waves begin and end, as fractions of the whole.

    Staggered lanes finish their waves at different times, so that their NMCs take turns at memory.
    If the waves are not to be equal, `sizes` has the size of each over the mean.
    """
    ends = [0, *np.cumsum([lane.share for lane in lanes[:-1]]), 1]
    edges = np.linspace(ends[number], ends[number + 1], waves + 1)
    if sizes:
        edges[1:-1] = edges[0] + np.cumsum(sizes[:-1]) * (edges[1] - edges[0])
    elif staggered:
        phase = number * _GOLDEN_RATIO % 1 - 0.5  # within half a wave either way
        edges[1:-1] += phase * (edges[1] - edges[0])
    return edges
