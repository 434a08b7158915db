"""Chooses how many packets the model moves at once. docs/model.md calls these its short cuts."""

import math
from dataclasses import dataclass

from hccl_compiler.errors import HcclError
from hccl_compiler.program import Program
from sim.model._census import Census

LONGEST_TRAIN = 32
_MOST_PACKETS = 1024
_AFFORDABLE_TRAINS = 2 << 20  # about a second's work; a run with more packets has longer trains
_LONGEST_CLOSE_TRAIN = 16  # longer ones make bursts that fill switches which single packets do not
_TRAINS_IN_SWITCH_BUFFER = 7  # at least, or PFC would act in steps that are too coarse


@dataclass(frozen=True)
class Pace:
    train: int
    """The packets of one message that move as one, at most."""
    round: int = 0
    """If the NICs send rounds, the most packets in one. A train is then one flow's share."""


def packets_in_train(program: Program, census: Census) -> int:
    """One if the run can afford it. A train stays a small part of a switch's buffer."""
    system = program.system
    buffer_packets = system.network.switch_buffer_bytes // system.mtu
    longest = min(_LONGEST_CLOSE_TRAIN, buffer_packets // _TRAINS_IN_SWITCH_BUFFER)
    packets = census.sent_bytes / system.mtu
    return max(1, min(longest, math.ceil(packets / _AFFORDABLE_TRAINS)))


def choose_pace(program: Program, census: Census, train: int | None, rounds: int | None) -> Pace:
    train = packets_in_train(program, census) if train is None else train
    if not 1 <= train <= _MOST_PACKETS:
        raise HcclError(f"a train has 1 to {_MOST_PACKETS:,} packets, not {train}")
    return Pace(train, rounds or 0)
