"""Chooses how many packets the model moves at once. docs/model.md calls these its short cuts."""

import math
from dataclasses import dataclass

import numpy as np

from hccl_compiler._topology import Topology
from hccl_compiler.errors import HcclError
from hccl_compiler.program import Program
from sim.model._census import Census
from sim.model._doubts import doubt_about_short_cut
from sim.model._tables import DOWN, State

LONGEST_TRAIN = 32
"""That has been compared with single packets."""
_MOST_PACKETS = 1024
_AFFORDABLE_TRAINS = 2 << 20  # about a second's work; a run with more packets takes a short cut
_MOST_REPEATED = 32 << 20  # packets or trains; about half a minute's work

# These limits keep a short cut within 2% of single packets, as `make model-bench` checks.
_LONGEST_CLOSE_TRAIN = 8
_TRAINS_OF_A_NIC = 2048  # at least, in a collective
_TRAINS_IN_SWITCH_BUFFER = 7  # at least, or PFC would act in steps that are too coarse
_ROUNDS_OF_A_NIC = 256
_SHORTEST_ROUND, _LONGEST_ROUND = 8, 128
_ROUND_IN_SWITCH_BUFFER = 0.6  # at most
_SHARES_IN_ROUND = 16
_LEAST_FOR_ROUNDS = 768  # packets of a NIC
_ROUND_TRIP = 1.5  # of a read, with its burst, in latencies of memory
_PAUSED_BY_MEMORY = 0.01  # at most, of the time for which the busiest link to a NIC is in use
_NMC_ACCESSES = 3  # two reads and a write


@dataclass(frozen=True)
class Pace:
    train: int
    """The packets of one message that move as one, at most."""
    round: int = 0
    """If the NICs send rounds, the most packets in one. A train is then one flow's share."""

    @property
    def step(self) -> int:
        """The most packets that one event moves."""
        return self.round or self.train


def choose_pace(
    program: Program,
    topology: Topology,
    census: Census,
    *,
    train: int | None,
    rounds: int | None,
    has_kernel: bool,
) -> Pace:
    """`train` and `rounds` are what the user has asked for."""
    if train is not None and not 1 <= train <= _MOST_PACKETS:
        raise HcclError(f"a train has 1 to {_MOST_PACKETS:,} packets, not {train}")
    if rounds is not None and not 0 <= rounds <= _MOST_PACKETS:
        raise HcclError(f"a round has up to {_MOST_PACKETS:,} packets, not {rounds}")
    obstacle = _obstacle_to_rounds(program, topology, census, has_kernel)
    if rounds and obstacle:
        raise HcclError(f"the model cannot send rounds {obstacle}; leave out round_packets")
    if rounds is None and train is None and not obstacle:
        rounds = _packets_in_round(program, census)
    if rounds:
        return Pace(train or max(1, rounds // _SHARES_IN_ROUND), rounds)
    return Pace(train or packets_in_train(program, census))


def packets_in_train(program: Program, census: Census) -> int:
    """One if the run can afford it."""
    system = program.system
    longest = min(
        _LONGEST_CLOSE_TRAIN,
        _packets_of_a_nic(program, census) // _TRAINS_OF_A_NIC,
        _packets_in_buffer(program) // _TRAINS_IN_SWITCH_BUFFER,
    )
    return max(1, min(longest, math.ceil(census.sent_bytes / system.mtu / _AFFORDABLE_TRAINS)))


def has_blocked_trains(m: State) -> bool:
    """Whether trains met pauses between switches, which turn on the order of single packets."""
    has_trains = m.config[0]["train_bytes"] > m.config[0]["mtu"]
    return bool(has_trains and m.links["paused_cycles"][2 * len(m.nics) :].any())


def must_follow_packets(program: Program, census: Census, m: State) -> bool:
    """Whether a run that has ended should be done again, with no short cut."""
    if len(m.delays) * census.sent_bytes // program.system.mtu > _MOST_REPEATED:
        return False
    return has_blocked_trains(m) or doubt_about_short_cut(program, m) is not None


def has_blocked_rounds(m: State) -> bool:
    """Whether memory fell behind the rounds, so that NICs paused their links."""
    config, links = m.config[0], m.links[DOWN : 2 * len(m.nics) : 2]
    allowed = _PAUSED_BY_MEMORY * links["bytes"].max() / config["link_rate"]
    return bool(config["round_packets"] and links["paused_cycles"].max() > allowed)


def must_drop_rounds(program: Program, census: Census, m: State) -> bool:
    """Whether a run that has ended should be done again, in trains."""
    packets = len(m.delays) * census.sent_bytes // program.system.mtu
    return has_blocked_rounds(m) and packets // packets_in_train(program, census) <= _MOST_REPEATED


def _packets_in_round(program: Program, census: Census) -> int:
    """Zero if the run can afford single packets, or is too short to hide the length of a round."""
    packets = _packets_of_a_nic(program, census)
    if census.sent_bytes // program.system.mtu <= _AFFORDABLE_TRAINS or packets < _LEAST_FOR_ROUNDS:
        return 0
    longest = min(_LONGEST_ROUND, int(_ROUND_IN_SWITCH_BUFFER * _packets_in_buffer(program)))
    wanted = max(packets // _ROUNDS_OF_A_NIC, _SHORTEST_ROUND)
    return min(wanted, longest) if longest >= _SHORTEST_ROUND else 0


def _packets_in_buffer(program: Program) -> int:
    return program.system.network.switch_buffer_bytes // program.system.mtu


def _packets_of_a_nic(program: Program, census: Census) -> int:
    """In one collective, as each may end a round late. It is the mean of the connected NICs."""
    ends, system = program.connections, program.system
    is_used = np.zeros((program.ranks, system.cabled_nics), bool)
    is_used[ends["rank"], ends["nic"]] = True
    packets = census.sent_bytes // system.mtu // max(1, int(is_used.sum()))
    return int(packets / _collectives_of_a_rank(program))


def _collectives_of_a_rank(program: Program) -> float:
    """The mean of the ranks that have any. A hand-written program counts as one collective."""
    groups = [each.collective.group for each in program.operations if each.collective.members > 1]
    return sum(map(len, groups)) / len(set[int]().union(*groups)) if groups else 1


def _obstacle_to_rounds(
    program: Program, topology: Topology, census: Census, has_kernel: bool
) -> str | None:
    system = program.system
    if topology.spines and system.network.routing == "ecmp":
        return "under ECMP, whose pauses spread from hop to hop"
    if not census.only_writes_and_flags:
        return "for a program that has SENDs, RECVs, or WAITs for other words than launch flags"
    if has_kernel or any(task.kernel for task in program.tasks):
        return "beside a kernel, which contends for memory in far shorter steps"
    latency = max(system.memory.hbm.latency_ns, system.memory.sram.latency_ns)
    nic = system.chip.nic
    if nic.tx_buffer_bytes < _ROUND_TRIP * system.cycles(latency) * nic.width:
        return "where the latency of memory may limit a NIC"
    nmc_gb_per_s = _NMC_ACCESSES * system.chip.nmc.width * system.chip.clock_hz / 1e9
    links_gb_per_s = 2 * system.network.nics * system.network.link_gbit_per_s / 8  # both ways
    if system.memory.hbm.gb_per_s < nmc_gb_per_s + links_gb_per_s:
        return "where HBM is too slow for the links and one NMC together"
    return None
