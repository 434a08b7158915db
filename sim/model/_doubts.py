"""Looks at a run that has ended, and says whether its short cut may have cost more than 2%."""

import numpy as np

from hccl_compiler.program import Program
from rtl.spec.wqe import Opcode
from sim.model._records import NONE
from sim.model._tables import HBM, UP, State

_BOUND_BY_A_RATE = 0.95  # the share of a run's time that one link or HBM must account for
_BOUND_DESPITE_PAUSES = 0.99
_ERROR_OF_A_STOP = 128  # in the times of a packet on a link; the worst that has been seen
_TOLERANCE = 0.02
_OFTEN_PAUSED = 0.01  # of the time
_EVEN_TRAFFIC = 0.95  # the bytes of the least busy NIC, over those of the busiest


def doubt_about_short_cut(program: Program, m: State) -> str | None:
    """The start of a sentence that names the cause."""
    config, cycles = m.config[0], m.interrupts.max(initial=1)
    follows_packets = not config["round_packets"] and config["train_bytes"] == config["mtu"]
    if follows_packets or not m.links["bytes"].any():
        return None
    explained = _least_cycles(m) / cycles
    if explained < _BOUND_DESPITE_PAUSES and _has_uneven_pauses(m, cycles):
        return "Oversubscribed uplinks pause senders whose traffic is uneven"
    if explained < _BOUND_BY_A_RATE and _stops_often(program, m, cycles):
        return "Waits keep the links from filling"
    return None


def _least_cycles(m: State) -> float:
    """What the bytes of one link or HBM take. A NIC's link starts only once its rank has."""
    config = m.config[0]
    at_nics, uplinks = np.split(m.links["bytes"], [2 * len(m.nics)])
    launches, ranks = m.delays.shape
    of_rank = at_nics.reshape(ranks, -1).max(axis=1) / config["link_rate"]
    by_launch = (m.delays + of_rank / launches).max(axis=1)
    of_memory = m.channels["bytes"][:, HBM].max() / m.tiers[HBM]["rate"]
    return max(by_launch.sum(), uplinks.max(initial=0) / config["uplink_rate"], of_memory)


def _has_uneven_pauses(m: State, cycles: float) -> bool:
    """Who is paused when then decides which uplinks starve, and that turns on single packets."""
    config, leaves = m.config[0], m.nics["leaf"]
    has_leaf = leaves != NONE
    offered = np.bincount(leaves[has_leaf], minlength=len(m.widths)) * config["send_rate"]
    is_oversubscribed = offered > m.widths.sum(axis=1) * config["uplink_rate"]
    links = m.links[: 2 * len(m.nics)].reshape(-1, 2)[has_leaf]
    if not is_oversubscribed.any() or links["paused_cycles"][:, UP].max() <= _OFTEN_PAUSED * cycles:
        return False
    return bool(links["bytes"].min() < _EVEN_TRAFFIC * links["bytes"].max())


def _stops_often(program: Program, m: State, cycles: float) -> bool:
    """With a short cut, a message can land early or late.

    That shows each time that a subgraph stops, at a WAIT or because its window is full.
    """
    config, subgraphs = m.config[0], program.subgraphs
    waits = np.flatnonzero(program.wqes["opcode"] == Opcode.WAIT)
    first, count = (subgraphs[name].astype(np.int64) for name in ("first", "count"))
    stops = np.searchsorted(waits, first + count) - np.searchsorted(waits, first)
    # The subgraphs of a work packet run side by side, and the packets are taken to run in turn.
    packets, packet = np.unique(subgraphs[["rank", "packet"]], return_inverse=True)
    of_packet = np.zeros(len(packets))
    np.maximum.at(of_packet, packet, stops + count / subgraphs["window"])
    in_turn = len(m.delays) * np.bincount(packets["rank"], of_packet).max()
    error = in_turn * _ERROR_OF_A_STOP * config["packet_bytes"] / config["link_rate"]
    return bool(error > _TOLERANCE * cycles)
