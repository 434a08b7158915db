"""Programs with a launch counter. The reference engine, with ranks far apart, is the judge."""

import random
import re
from dataclasses import replace

import numpy as np
import pytest

from hccl_compiler.collective import Collective, Kind
from hccl_compiler.program import Operation
from hccl_compiler.system import MTIA300
from hccl_compiler.system_file import override_system
from rtl.spec.wqe import LAUNCH_FLAG_BYTES, DType, Flow, Mode
from sim.reference.engine import ProgramFaultError, run_launches
from sim.reference.scoreboard import seeded_inputs
from tests.relaunchable import SIZE, Mesh, all_reduce, broadcast, fails_with_skew
from tests.verifier.programs import verdict, with_fields_changed, without

TARGET, SOURCE = {"mode": Mode.ALTERNATE_TARGET}, {"mode": Mode.ALTERNATE_SOURCE}


@pytest.mark.parametrize(
    "program", [all_reduce(2), all_reduce(5), all_reduce(3, triggered=True), broadcast(4)]
)
def test_programs_that_alternate_or_grant_pass(program):
    assert verdict(program, no_rnr=True, same_bits=True) == "right"


def one_way(*, paced=False, awaited=True, sender=0, receiver=1, mesh=None):
    mesh = mesh or Mesh(2)
    mesh.put(sender, receiver)
    if awaited:
        mesh.wqes[receiver].wait_for_signals(mesh.flag(mesh.flags, sender, receiver))
    if paced:
        mesh.signal(receiver, sender, mesh.grants)
        mesh.wqes[sender].wait_for_signals(mesh.flag(mesh.grants, receiver, sender))
    return mesh.builder.build()


@pytest.mark.parametrize(
    ("program", "complaint"),
    [
        (all_reduce(3, alternate=False), "inbox.*is still in the launch before"),
        (broadcast(3, granted=False), "out.*is still in the launch before"),
        (one_way(), "two launches early, because rank 0 can end a launch that rank 1 has not"),
    ],
)
def test_a_write_that_can_meet_another_launch_is_refused_and_does_go_wrong(program, complaint):
    assert re.match(f"relaunch: .*{complaint}", verdict(program))
    assert fails_with_skew(program)


def test_a_write_must_arrive_within_the_launch_of_its_peer():
    assert verdict(one_way(paced=True)) == "right"
    assert "after rank 1 has ended" in verdict(one_way(paced=True, awaited=False))


@pytest.mark.parametrize(("sender", "receiver"), [(0, 63), (63, 64), (65, 1)])
def test_ranks_are_told_apart_across_passes_of_64(sender, receiver):
    def mesh():
        """All ranks but the receiver pace the sender, which must not count for the receiver."""
        mesh = Mesh(66, override_system(MTIA300, {"network.rack_size": 66}))
        for peer in set(mesh.peers(sender)) - {receiver}:
            mesh.signal(peer, sender, mesh.grants)
            mesh.wqes[sender].wait_for_signals(mesh.flag(mesh.grants, peer, sender))
            mesh.signal(sender, peer, mesh.grants)
            mesh.wqes[peer].wait_for_signals(mesh.flag(mesh.grants, sender, peer))
        return mesh

    ends = {"sender": sender, "receiver": receiver}
    assert verdict(one_way(paced=True, mesh=mesh(), **ends)) == "right"
    assert f"that rank {receiver} has not begun" in verdict(one_way(mesh=mesh(), **ends))


@pytest.mark.parametrize(("immediate", "expected"), [(None, "right"), (1, "relaunch")])
def test_a_recv_grants_a_send_but_not_a_write_with_immediate(immediate, expected):
    mesh = Mesh(2)
    if immediate:
        mesh.wqes[0].write(mesh.ends[0, 1], mesh.data, mesh.out, 4, mesh.out_region, immediate=1)
    else:
        mesh.wqes[0].send(mesh.ends[0, 1], mesh.data, 4)
    mesh.wqes[1].recv(mesh.ends[1, 0], mesh.out, 4)
    assert verdict(mesh.builder.build()).startswith(expected)


@pytest.mark.parametrize(
    ("add", "complaint"),
    [
        (lambda m, w: w.wait(m.builder.buffer("word", 4, initial=b"").address, 0), "neither"),
        (lambda m, w: w.set(m.flags + 4, 0), "touches a launch flag"),
        (lambda m, w: w.copy(m.out, m.builder.launch_counter() + 7, 1), "touches a launch flag"),
        (lambda m, w: w.signal(m.flags), "raises the same launch flag"),
        (lambda m, w: w.signal(m.builder.buffer("flag", 8).address), "must start as zero"),
        (lambda m, w: w.signal(m.builder.buffer("f", 8, initial=b"\0\0\0\0\2").address), "zero"),
        (lambda m, w: w.copy(m.out, m.inbox + m.half, 4), "must alternate by 64"),
        (lambda m, w: w.copy(m.inbox, m.inbox, 4, alternate=64, **TARGET), "must alternate by 64"),
        (lambda m, w: w.copy(m.out, m.inbox + 1, 64, alternate=64, **SOURCE), "within that many"),
        (lambda m, w: w.copy(m.out, m.inbox, 4, alternate=128, **SOURCE), "within the buffer"),
        (lambda m, w: w.copy(m.out, m.inbox, 4, alternate=0, **SOURCE), "alternates by 0"),
    ],
)
def test_every_launch_must_be_like_the_first(add, complaint):
    mesh = Mesh(2)
    add(mesh, mesh.wqes[1])
    assert re.match(f"relaunch: .*{complaint}", verdict(one_way(paced=True, mesh=mesh)))


def test_each_rank_must_raise_its_own_counter():
    program = all_reduce(2)
    uncounted = without(program, 0)
    assert "no SET of its rank raises the launch counter" in verdict(uncounted)
    assert fails_with_skew(uncounted)

    mesh = Mesh(2)
    counter = mesh.builder.launch_counter()
    region = mesh.builder.region(next(b for b in program.buffers if b.address == counter))
    mesh.wqes[1].write_and_signal(mesh.ends[1, 0], 0, 0, 0, region, counter, region)
    stolen = without(mesh.builder.build(), 0)
    assert "raises the launch counter of another rank" in verdict(stolen)
    for address in (counter + 4, counter + LAUNCH_FLAG_BYTES, -1, 2**70):
        assert verdict(replace(program, launch_counter=address)).startswith("bad program")


def test_the_region_must_cover_both_halves_and_both_words():
    program = all_reduce(2)
    for index, size in ((1, 2 * SIZE - 1), (2, LAUNCH_FLAG_BYTES - 1)):
        regions = list(program.regions)
        regions[index] = replace(regions[index], bytes=size)
        mutant = replace(program, regions=tuple(regions))
        assert "not in a region" in verdict(mutant)
        assert fails_with_skew(mutant)


def test_a_deadlock_names_the_flag_that_is_missing():
    mesh = Mesh(4)
    mesh.put(1, 0)
    mesh.put(3, 0)
    mesh.wqes[0].wait_for_signals(mesh.flags, 3)
    assert "waits for flags+8 of rank 0 to be raised" in verdict(mesh.builder.build())


@pytest.mark.parametrize("program", [all_reduce(3, dtype=DType.INT32), broadcast(3)])
def test_every_change_to_a_mode_or_an_operand_is_caught_unless_harmless(program):
    mutants = list(with_fields_changed(program))
    passed = [mutant for mutant in mutants if verdict(mutant) == "right"]
    assert not any(fails_with_skew(mutant, seeds=2) for mutant in passed)
    assert len(passed) < len(mutants) / 4


def random_program(seed):
    """Messages to memory that alternates or not, each of which may lack a grant or a WAIT."""
    rng = random.Random(seed)
    mesh = Mesh(rng.choice([2, 2, 3]))
    flags = mesh.builder.launch_flags("more flags", 16)
    region = mesh.builder.region(flags)
    unused = iter(range(flags.address, flags.address + flags.bytes, LAUNCH_FLAG_BYTES))

    def message(rank, peer, target=0, length=0, key=region, **fields):
        flag, source = next(unused), mesh.data + 4 * rng.randrange(2)
        end = mesh.ends[rank, peer]
        mesh.wqes[rank].write_and_signal(end, source, target, length, key, flag, region, **fields)
        if rng.random() < 0.95:
            mesh.wqes[peer].wait_for_signals(flag)

    for _ in range(rng.randint(2, 4)):
        rank, peer = rng.sample(range(mesh.ranks), 2)
        if rng.random() < 0.4:
            message(peer, rank, flow=rng.choice([0, Flow.SYNC]))
        offset, total = 4 * rng.randrange(4), mesh.out + 16 + 4 * rng.randrange(4)
        way, moved = rng.choice(["alternate", "alternate", "plain", "send"]), {}
        slot = offset + (mesh.inbox if way == "alternate" else mesh.out)
        if way == "alternate":
            message(rank, peer, slot, 4, mesh.inbox_region, alternate=mesh.half, **TARGET)
            moved = {"mode": Mode.ALTERNATE_OPERAND, "alternate": mesh.half}
        elif way == "plain":
            message(rank, peer, slot, 4, mesh.out_region)
        else:
            mesh.wqes[rank].send(mesh.ends[rank, peer], mesh.data, 4)
            mesh.wqes[peer].recv(mesh.ends[peer, rank], slot, 4, flow=Flow.FENCE)
        operands = rng.choice([{}, {"count": 3, "place": rng.randrange(3), "stride": 4}])
        flow = rng.choice([0, Flow.FENCE])
        mesh.wqes[peer].reduce(total, total, slot, 4, DType.INT32, flow=flow, **operands, **moved)
    group, count = tuple(range(mesh.ranks)), SIZE // 4
    window = Operation(
        collective=Collective(kind=Kind.SEND_RECV, group=group, count=count, dtype=DType.INT32),
        algorithm="none: it only lets the host store inputs and read outputs",
        inputs=(mesh.data,) * mesh.ranks,
        outputs=(mesh.out,) * mesh.ranks,
    )
    return mesh.builder.build(), window


def has_one_outcome(program, window):
    program = replace(program, operations=(window,))
    inputs = [seeded_inputs(program, launch) for launch in range(6)]
    try:
        runs = [list(run_launches(program, inputs, seed=seed)) for seed in range(5)]
    except ProgramFaultError:
        return False
    return len({np.array(run).tobytes() for run in runs}) == 1


def test_a_random_program_that_passes_has_one_outcome_in_every_launch():
    passed, refused = 0, []
    for seed in range(200):
        program, window = random_program(seed)
        if (said := verdict(program)) == "right":
            passed += 1
            assert has_one_outcome(program, window), seed
        elif said.startswith("relaunch") and len(refused) < 30:
            refused.append(has_one_outcome(program, window))
    assert passed > 60
    assert refused.count(False) > 15  # so the judge can tell
