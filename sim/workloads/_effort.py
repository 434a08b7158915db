"""How much work it is to compile and to simulate something, in seconds of a typical core.

The figures only choose between methods. They are counted and never timed, so that every machine
makes the same choice.
"""

from collections import Counter

import numpy as np

from hccl_compiler.collective import Collective
from hccl_compiler.grid import PES
from hccl_compiler.system import System
from sim.inputs.sizes import bus_factor, size_of
from sim.workloads._conditions import Tasks
from sim.workloads._parts import Parts
from sim.workloads._roofline import hbm_bytes_per_us
from sim.workloads._workload import Communication

_TUNING_S = 0.03  # to choose an algorithm for a collective that is new
_LANE_S = 2e-3  # to compile one collective for one engine
_WQE_S = 1.2e-6  # to compile one, and as long to simulate it
_NODE_S = 3e-4
_SET_UP_S = 5e-3  # of a run of the model
_TRAIN_S = 1e-6  # to move one train, which is a few events
_LOAD_S = 2e-7  # to move a train's worth of a task's bytes
_SINGLE_PACKETS = 2 << 20  # beyond so many the model moves trains, of up to this many:
_TRAIN_PACKETS = 16
_PACKETS_FOR_A_WQE = 4
_MOST_PEERS = 64  # a larger group is split by racks


def of_alone(collective: Collective, system: System) -> tuple[float, float]:
    """To compile one collective, and to simulate it."""
    packets = _packets(collective, system)
    wqes_s = _WQE_S * _wqes(collective, system)
    running_s = _SET_UP_S + wqes_s + _TRAIN_S * packets / _train(packets)
    return _TUNING_S + _LANE_S * system.chip.engines + wqes_s, running_s


def of_whole(parts: Parts, tasks: Tasks, system: System) -> float:
    """To compile and to simulate the whole graph."""
    uses, distinct = Counter[int](), dict[int, Collective]()
    for node in parts.nodes:
        if isinstance(node, Communication):
            for each in node.collectives:
                uses[id(each)] += node.step.repeat
                distinct[id(each)] = each
    packets = sum(_packets(distinct[key], system) * count for key, count in uses.items())
    wqes = sum(_wqes(distinct[key], system) * count for key, count in uses.items())
    streamed = tasks.time_us[tasks.streams] * hbm_bytes_per_us(system)
    loads = np.maximum(streamed / system.mtu / _train(packets), PES).sum()
    nodes = len(parts.nodes) + len(np.unique(streamed))
    compiling = _NODE_S * nodes + _TUNING_S * len(set(distinct.values()))
    compiling += _LANE_S * system.chip.engines * uses.total()
    return float(
        compiling + 2 * _WQE_S * wqes + _TRAIN_S * packets / _train(packets) + _LOAD_S * loads
    )


def _packets(collective: Collective, system: System) -> float:
    if collective.splits is None:
        sent = collective.members * size_of(collective) * bus_factor(collective)
    else:
        sent = sum(map(sum, collective.splits)) * collective.element_bytes
    return sent / system.mtu


def _wqes(collective: Collective, system: System) -> float:
    """A few for each pair of members on each engine, and more as the data is cut into chunks."""
    pairs = collective.members * min(collective.members, _MOST_PEERS)
    return 4 * pairs * system.chip.engines + _packets(collective, system) / _PACKETS_FOR_A_WQE


def _train(packets: float) -> float:
    return min(max(packets / _SINGLE_PACKETS, 1), _TRAIN_PACKETS)
