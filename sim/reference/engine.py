"""The reference engine: what a program computes, bit for bit, with no notion of time."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from hccl_compiler.program import Program
from sim.reference._host import Host
from sim.reference._machine import Machine
from sim.reference._schedule import Schedule
from sim.reference._state import ProgramFaultError
from sim.reference.dtypes import Tensors
from sim.reference.memory import RankMemory

__all__ = ["ProgramFaultError", "run_launches", "run_on_memories", "run_reference"]

_STALLS = 1 / 32
"""The share of steps that stall, when launches are shuffled."""


def run_on_memories(
    program: Program, memories: Sequence[RankMemory], *, seed: int | None = None
) -> None:
    """Run `program` on one memory for each rank, which the caller fills first and reads after.

    If the program has a launch counter, another call on the same memories is the next launch.
    With a seed, steps happen in a random order among those that the hardware allows.
    Raises `ProgramFaultError` on a deadlock, a bad WQE, a count over capacity or an access out of
    bounds, and `HcclError` if a task's function is missing or fails.
    """
    if len(memories) != program.ranks:
        raise ValueError(f"the program has {program.ranks} ranks, but got {len(memories)} memories")
    schedule = Schedule(seed)
    machine = Machine(program, memories, schedule)
    for rank in range(program.ranks):
        machine.launch(rank)
    schedule.run()
    machine.require_finished()


def run_reference(
    program: Program, inputs: Sequence[Sequence[NDArray[Any]]], *, seed: int | None = None
) -> list[list[NDArray[Any]]]:
    """Run `program` as `run_on_memories` does, and return its outputs.

    Inputs and outputs hold, for each operation, one flat array for each member. If the program has
    tensors, they hold one for each rank of each input tensor, and of every tensor. The inputs are
    left alone; the outputs are read-only. An operation with a trigger gets its input and its
    trigger only once nothing else can happen, so a program that starts early reads poison.
    """
    [outputs] = Host(program, iter([inputs]), Schedule(seed), seed, in_flight=1).run()
    return outputs


def run_launches(
    program: Program,
    inputs_by_launch: Iterable[Tensors] | Callable[[int], Tensors | None],
    *,
    seed: int | None = None,
) -> Iterator[list[list[NDArray[Any]]]]:
    """Launch `program` again and again, and yield each launch's outputs once all ranks have them.

    `inputs_by_launch` gives the inputs of each launch, as `run_reference` takes them. If it is a
    function, it is called once with each of 0, 1, 2 and so on, until it returns None.

    A rank that has ended hands over its outputs, takes its next inputs and starts again, without
    waiting for the others. With a seed, ranks stall at random, and the others get as far ahead as
    the program lets them. So that memory stays bounded, at most 2 launches are under way at once,
    or 8 with a seed. The input arrays are read in place, so each launch needs its own.
    """
    if callable(inputs_by_launch):
        inputs_by_launch = _until_none(inputs_by_launch)
    schedule = Schedule(seed, stalls=_STALLS)
    in_flight = 2 if seed is None else 8
    return Host(program, iter(inputs_by_launch), schedule, seed, in_flight=in_flight).run()


def _until_none(inputs_of: Callable[[int], Tensors | None]) -> Iterator[Tensors]:
    for launch in itertools.count():
        if (inputs := inputs_of(launch)) is None:
            return
        yield inputs
