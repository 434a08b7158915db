"""Launch flags, alternating addresses, and ranks that launch in their own time."""

from dataclasses import replace

import numpy as np
import pytest

from hccl_compiler.builder import ProgramBuilder
from hccl_compiler.system import SLICE
from sim.errors import SimulationError
from sim.reference.engine import ProgramFaultError, run_launches, run_on_memories
from sim.reference.memory import POISON, RankMemory
from sim.reference.scoreboard import seeded_inputs
from tests.relaunchable import SIZE, Mesh, all_reduce, broadcast, fails_with_skew, wrong_launches


@pytest.mark.parametrize("seed", [None, *range(5)])
def test_programs_that_alternate_or_grant_are_right_in_every_launch(seed):
    for program in (all_reduce(2), all_reduce(4), all_reduce(3, triggered=True), broadcast(3)):
        assert wrong_launches(program, 12, seed) == 0


@pytest.mark.parametrize("program", [all_reduce(3, alternate=False), broadcast(3, granted=False)])
def test_skew_exposes_programs_that_are_right_only_once(program):
    assert not any(wrong_launches(program, 1, seed) for seed in range(10))
    assert fails_with_skew(program, seeds=2)


@pytest.mark.parametrize("last", [0, 1, 2**32 - 2, 2**32 - 1])
def test_the_counter_in_memory_numbers_the_launch_and_chooses_the_half(last):
    mesh = Mesh(2)
    mesh.put(0, 1)
    mesh.wqes[1].wait_for_signals(mesh.flags)
    program, counter = mesh.builder.build(), mesh.builder.launch_counter()
    memories = [RankMemory(program) for _ in range(2)]
    words = np.array([last, last - 1] if last % 2 else [max(last - 1, 0), last], "<u4")
    for memory in memories:
        memory.write(counter, words)
        memory.write(mesh.flags, words)
    halves = np.full((2, SIZE), POISON, np.uint8)
    for step in (1, 2, 3):
        launch = (last + step) % 2**32
        memories[0].write(mesh.data, bytes([step]) * SIZE)
        run_on_memories(program, memories)
        words[1 - launch % 2], halves[1 - launch % 2] = launch, step
        assert memories[1].read(counter, 8).tobytes() == words.tobytes()
        assert memories[1].read(mesh.flags, 8).tobytes() == words.tobytes()
        assert memories[1].read(mesh.inbox, 2 * SIZE).tobytes() == halves.tobytes()


def test_a_wait_needs_all_its_flags():
    mesh = Mesh(3)
    mesh.put(1, 0)
    mesh.wqes[0].wait_for_signals(mesh.flags, 2)
    program = mesh.builder.build()
    with pytest.raises(ProgramFaultError, match=f"{mesh.flags + 8:#x}, now 0, to be the launch's"):
        run_on_memories(program, [RankMemory(program) for _ in range(3)])


@pytest.mark.parametrize(("seed", "most_ahead"), [(None, 2), (1, 8)])
def test_inputs_are_asked_for_only_as_launches_are_handed_back(seed, most_ahead):
    program, asked = replace(all_reduce(2), ranks=3), []  # nothing holds the idle rank back

    def inputs_of(launch):
        asked.append(launch)
        return seeded_inputs(program, launch) if launch < 30 else None

    for launch, _ in enumerate(run_launches(program, inputs_of, seed=seed)):
        assert len(asked) <= launch + most_ahead
    assert asked == list(range(31))


def test_a_program_with_no_counter_is_launched_only_once():
    program = ProgramBuilder(SLICE, 1).build()
    assert list(run_launches(program, [[]])) == [[]]
    with pytest.raises(SimulationError, match="no launch counter"):
        list(run_launches(program, [[], []]))
