"""Looks at a run that has ended, and says whether its short cut may have cost more than 2%."""

import numpy as np

from hccl_compiler.program import Program
from rtl.spec.wqe import Opcode
from sim.model._records import NONE
from sim.model._tables import UP, State

# `make model-bench` has runs on both sides of each of these limits.
_BOUND_BY_A_LINK = 0.95  # of the time, for which the busiest link is in use
_BOUND_DESPITE_PAUSES = 0.99
_LONG_WAVE = 1024  # in the times of a packet on a link
_OFTEN_PAUSED = 0.01  # of the time
_EVEN_TRAFFIC = 0.95  # the bytes of the least busy NIC, over those of the busiest


def doubt_about_short_cut(program: Program, m: State) -> str | None:
    """The start of a sentence that names the cause."""
    config, cycles = m.config[0], m.interrupts.max(initial=1)
    if not config["round_packets"] and config["train_bytes"] == config["mtu"]:
        return None
    at_nics, uplinks = np.split(m.links["bytes"], [2 * len(m.nics)])
    busiest = max(
        at_nics.max() / config["link_rate"], uplinks.max(initial=0) / config["uplink_rate"]
    )
    active = cycles - m.delays.sum(axis=0).max()  # links that wait for a late rank prove nothing
    if busiest < _BOUND_DESPITE_PAUSES * active and _has_uneven_pauses(m, cycles):
        return "Oversubscribed uplinks pause senders whose traffic is uneven"
    if busiest < _BOUND_BY_A_LINK * active and _has_short_waves(program, m, cycles):
        return "Many short waits keep the links from filling"
    return None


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


def _has_short_waves(program: Program, m: State, cycles: float) -> bool:
    """With a short cut, a message can land as much as 20 packets' time early or late.

    That shows each time that a subgraph stops, at a WAIT or because its window is full.
    """
    config, subgraphs = m.config[0], program.subgraphs
    waits = np.flatnonzero(program.wqes["opcode"] == Opcode.WAIT)
    first, count = (subgraphs[name].astype(np.int64) for name in ("first", "count"))
    stops = np.searchsorted(waits, first + count) - np.searchsorted(waits, first)
    # The subgraphs of a work packet run side by side, and the packets are taken to run in turn.
    of_packet = np.zeros((program.ranks, subgraphs["packet"].max(initial=0) + 1))
    np.maximum.at(
        of_packet, (subgraphs["rank"], subgraphs["packet"]), stops + count / subgraphs["window"]
    )
    waves = len(m.delays) * of_packet.sum(axis=1).max()
    return bool(cycles < waves * _LONG_WAVE * config["packet_bytes"] / config["link_rate"])
