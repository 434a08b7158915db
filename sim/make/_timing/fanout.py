"""Gives each net a tree of inverters, with its most urgent loads nearest to the driver."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from sim.make._timing.liberty import MAX_INPUTS
from sim.make._timing.netlist import Floats, Netlist
from sim.make._timing.sizing import estimate, required_ps, resize

_ROUNDS = 3
_LIGHT_FF = 1.3
"""No tree would drive so light a load sooner."""
_INVERTER_FF = 0.45, 4.6
"""The inputs of the least inverter that is worth having, and of the greatest."""
_UNLOADED_PS, _PS_PER_GAIN = 4.5, 3.3
"""An inverter's delay, by its gain: its load divided by its own input."""
_GAINS = 3, 5
_TICK_PS = 8
"""Loads whose times are this close are treated alike."""
_MOST_TICKS = 24

Loads = tuple[tuple[int, bool, float], ...]
"""Groups of loads: the ticks that they can wait, whether they are inverted, and femtofarads."""


def buffer_and_size(gates: Netlist, inverted: NDArray[np.bool_]) -> Netlist:
    """The first trees know of no times. Each later round builds on those of the round before."""
    required = np.zeros(gates.sources.shape)
    slack = np.zeros(len(gates.cells))
    weights = np.ones(len(gates.ends))
    netlist = gates
    for _ in range(_ROUNDS):
        netlist = _with_trees(gates, inverted, required, slack)
        resize(netlist, weights)
        timing = estimate(netlist)
        at_inputs = required_ps(netlist, timing)
        kept = slice(len(gates.cells))
        required = at_inputs[kept]
        slack = (at_inputs[:, 0] + timing.delay_ps[:, 0] - timing.arrival_ps)[kept]
        gates = replace(gates, cells=netlist.cells[kept])
    return netlist


def _with_trees(
    gates: Netlist, inverted: NDArray[np.bool_], required: Floats, slack: Floats
) -> Netlist:
    catalogue = gates.catalogue
    sources = gates.sources.ravel()
    load_ff = catalogue.input_ff[gates.cells].ravel()
    is_heavy = np.bincount(sources, load_ff) > _LIGHT_FF
    needs_tree = is_heavy | (np.bincount(sources, inverted.ravel()) > 0)
    needs_tree[0] = False
    pins = np.flatnonzero(needs_tree[sources])
    pins = pins[np.lexsort((required.ravel()[pins], sources[pins]))]
    columns = (sources, required.ravel(), inverted.ravel(), load_ff)
    # By driver, the most urgent first: each load's pin, its time, its inversion and its size.
    nets: dict[int, list[tuple[int, float, bool, float]]] = defaultdict(list)
    for pin, row, *about in zip(pins.tolist(), *(c[pins].tolist() for c in columns), strict=True):
        nets[row].append((pin, *about))

    ps_per_ff = catalogue.ps_per_ff[gates.cells].round().tolist()
    # A path has many nets, so each may spend only a part of its slack on being smaller.
    spare_ps = (2 + 4 * (slack.clip(0, 320) // 32)).tolist()  # in steps, so that plans recur
    new_sources: list[int] = sources.tolist()
    inverter_ff: list[float] = []
    for row, sinks in nets.items():
        first = sinks[0][1]
        keys = [
            (min(int((due - first) / _TICK_PS), _MOST_TICKS), flip) for _, due, flip, _ in sinks
        ]
        groups: dict[tuple[int, bool], float] = defaultdict(float)
        for key, sink in zip(keys, sinks, strict=True):
            groups[key] += sink[3]
        loads = tuple((*key, round(ff, 1)) for key, ff in groups.items())
        depths, gain = _plan(loads, ps_per_ff[row], spare_ps[row])

        tiers: list[list[tuple[int, float]]] = [[] for _ in range(1 + max(depths.values()))]
        for key, (pin, _, _, ff) in zip(keys, sinks, strict=True):
            tiers[depths[key]].append((pin, ff))
        # From the leaves up. A pin stays on the driver unless an inverter takes it over.
        while len(tiers) > 1:
            for bunch in _bunches(tiers.pop(), gain * _INVERTER_FF[1]):
                for pin, _ in bunch:
                    new_sources[pin] = len(new_sources) // MAX_INPUTS
                inverter_ff.append(max(sum(ff for _, ff in bunch) / gain, _INVERTER_FF[0]))
                tiers[-1].append((len(new_sources), inverter_ff[-1]))
                new_sources += [row, *[0] * (MAX_INPUTS - 1)]

    misfit = np.abs(np.array(inverter_ff)[:, None] - catalogue.input_ff[catalogue.inverters, 0])
    cells = np.concatenate([gates.cells, catalogue.inverters[misfit.argmin(axis=1)]])
    return replace(gates, cells=cells, sources=np.reshape(new_sources, (-1, MAX_INPUTS)))


def _bunches(tier: list[tuple[int, float]], most_ff: float) -> Iterator[list[tuple[int, float]]]:
    """Runs of about equal load."""
    total = sum(ff for _, ff in tier)
    share = total / math.ceil(total / most_ff)
    first, load = 0, 0.0
    for index, (_, ff) in enumerate(tier, start=1):
        load += ff
        if load >= share or index == len(tier):
            yield tier[first:index]
            first, load = index, 0.0


@functools.lru_cache(maxsize=1 << 16)
def _plan(
    loads: Loads, ps_per_ff: float, spare_ps: float
) -> tuple[dict[tuple[int, bool], int], int]:
    """How many inverters each group is behind, and their gain.

    It is the shallowest tree that is within `spare_ps` of the fastest.
    """
    total = sum(ff for *_, ff in loads)
    plans: list[tuple[float, dict[tuple[int, bool], int], int]] = []
    for deepest in range(3 + int(math.log(max(total, 1), _GAINS[0]))):
        for gain in reversed(_GAINS):
            ticks_a_tier = (_UNLOADED_PS + _PS_PER_GAIN * gain) / _TICK_PS
            for most_urgent in range(deepest + 1):
                depths: dict[tuple[int, bool], int] = {}
                for ticks, inverted, _ in loads:
                    depth = min(most_urgent + int(ticks / ticks_a_tier), deepest)
                    depths[ticks, inverted] = abs(depth - (depth + inverted) % 2)
                plans.append((_lateness_ps(loads, depths, gain, ps_per_ff), depths, gain))
    best = min(lateness for lateness, _, _ in plans)
    return next((depths, gain) for lateness, depths, gain in plans if lateness <= best + spare_ps)


def _lateness_ps(
    loads: Loads, depths: dict[tuple[int, bool], int], gain: int, ps_per_ff: float
) -> float:
    tier_ff = [0.0] * (1 + max(depths.values()))
    tier_ps = [-math.inf] * len(tier_ff)
    for ticks, inverted, ff in loads:
        depth = depths[ticks, inverted]
        tier_ff[depth] += ff
        tier_ps[depth] = max(tier_ps[depth], -ticks * _TICK_PS)
    for depth in range(len(tier_ff) - 1, 0, -1):
        input_ff = max(tier_ff[depth] / gain, _INVERTER_FF[0])
        delay = _UNLOADED_PS + _PS_PER_GAIN * tier_ff[depth] / input_ff
        tier_ff[depth - 1] += input_ff
        tier_ps[depth - 1] = max(tier_ps[depth - 1], tier_ps[depth] + delay)
    return tier_ps[0] + ps_per_ff * tier_ff[0]
