"""Chooses the size of each cell, by Lagrangian relaxation on straight-line delays.

Each end has a weight, which grows while the end is late. The weight flows back along the late
paths, and then prices a picosecond at each pin. A cell takes the size for which its area, its own
delay and the delay of the cells that drive it cost least.
"""

from dataclasses import dataclass

import numpy as np

from sim.make._timing.assumptions import PERIOD_PS
from sim.make._timing.netlist import Floats, Netlist

_GOAL_PS = PERIOD_PS - 50
"""Early, as the straight lines are only near the tables."""
_STEPS = 8
_AREA_PRICE = 50
"""Of a square micrometre, in picoseconds at an end of weight 1."""
_WEIGHT_PS = 30
"""An end that is this late has its weight multiplied by e."""
_NEARLY_LATEST_PS = 8
"""An input that is this much earlier than another gets 1/e of its weight."""
_CAUTION_PS = 20
"""A cell with this much slack has a weight of 1 of its own, and with twice as much, a half."""
_WEIGHTS = 1e-2, 1e5


@dataclass(frozen=True)
class Estimate:
    load_ff: Floats
    delay_ps: Floats
    """From each input."""
    arrival_ps: Floats


def estimate(netlist: Netlist) -> Estimate:
    catalogue, cells, sources = netlist.catalogue, netlist.cells, netlist.sources
    load = np.bincount(sources.ravel(), catalogue.input_ff[cells].ravel(), len(cells))
    delay = catalogue.unloaded_ps[cells] + (catalogue.ps_per_ff[cells] * load)[:, None]
    arrival = np.zeros(len(cells))
    for rows in netlist.levels:
        arrival[rows] = (arrival[sources[rows]] + delay[rows]).max(axis=1)
    return Estimate(load.astype(float), delay, arrival)


def required_ps(netlist: Netlist, timing: Estimate) -> Floats:
    """When each input of each cell must have arrived."""
    at_outputs = np.full(len(netlist.cells), _GOAL_PS)
    for rows in reversed(netlist.levels):
        at_inputs = at_outputs[rows, None] - timing.delay_ps[rows]
        np.minimum.at(at_outputs, netlist.sources[rows].ravel(), at_inputs.ravel())
    return at_outputs[:, None] - timing.delay_ps


def resize(netlist: Netlist, weights: Floats) -> None:
    """Changes the netlist's cells, and the `weights` of its ends, in place."""
    catalogue, cells = netlist.catalogue, netlist.cells
    choices = [(sizes, np.flatnonzero(np.isin(cells, sizes))) for sizes in catalogue.sizes]
    # Cells that all changed at once would each answer a neighbour that had already gone.
    turns = np.zeros(len(cells), dtype=int)
    for number, rows in enumerate(netlist.levels):
        turns[rows] = number % 2
    prices = None
    for step in range(_STEPS):
        timing = estimate(netlist)
        lateness = (
            timing.arrival_ps[netlist.ends.start : netlist.ends.stop] - _GOAL_PS
        ) / _WEIGHT_PS
        # The ceiling stops a slightly late end from ever weighing as much as a very late one.
        ceiling = np.minimum(np.exp(np.clip(4 + 2 * lateness, 0, 20)), _WEIGHTS[1])
        weights[:] = np.clip(weights * np.exp(np.clip(lateness, -0.5, 1.5)), _WEIGHTS[0], ceiling)
        latest = _prices(netlist, timing, weights)
        prices = latest if prices is None else 0.6 * prices + 0.4 * latest
        at_outputs = prices.sum(axis=1)
        per_ff = at_outputs * catalogue.ps_per_ff[cells]
        per_ff[0] = 0
        for sizes, rows in choices:
            rows = rows[turns[rows] == step % 2]
            if len(sizes) > 1 and len(rows):
                cost = (
                    _AREA_PRICE * catalogue.area[sizes]
                    + prices[rows] @ np.maximum(catalogue.unloaded_ps[sizes], 0).T
                    + np.outer(at_outputs[rows] * timing.load_ff[rows], catalogue.ps_per_ff[sizes])
                    + per_ff[netlist.sources[rows]] @ catalogue.input_ff[sizes].T
                )
                cells[rows] = sizes[cost.argmin(axis=1)]


def _prices(netlist: Netlist, timing: Estimate, weights: Floats) -> Floats:
    """Of a picosecond, at each input of each cell."""
    earliness = timing.arrival_ps[netlist.sources] + timing.delay_ps - timing.arrival_ps[:, None]
    shares = np.exp(np.clip(earliness / _NEARLY_LATEST_PS, -30, 0))
    shares /= shares.sum(axis=1, keepdims=True)
    flow = np.zeros(len(netlist.cells))
    flow[netlist.ends.start : netlist.ends.stop] = weights
    for rows in reversed(netlist.levels):
        np.add.at(flow, netlist.sources[rows].ravel(), (flow[rows, None] * shares[rows]).ravel())
    # A cell off the late paths gets no flow, but must not shrink until it is on one.
    slack = (required_ps(netlist, timing) - timing.arrival_ps[netlist.sources]).min(axis=1)
    return (flow + _CAUTION_PS / np.maximum(slack, _CAUTION_PS))[:, None] * shares
