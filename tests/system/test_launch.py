"""Ranks that start at different times, and collectives that the device itself triggers."""

import pytest

from hccl_compiler import Collective, Kind, ProgramBuilder, compile_program
from hccl_compiler.system import SLICE
from sim.native.session import RtlSession
from sim.reference.scoreboard import count_wrong, seeded_inputs

RANKS = (0, 1, 2)


@pytest.mark.parametrize("kind", [Kind.ALL_REDUCE, Kind.ALL_TO_ALL, Kind.BROADCAST])
def test_a_late_rank_causes_no_back_off(kind):
    program = compile_program(Collective(kind=kind, group=RANKS, count=20_000), SLICE)
    inputs = seeded_inputs(program, 1)
    with RtlSession(SLICE, len(RANKS)) as session:
        cluster, driver = session.cluster, session.driver
        cluster.run(driver.load(program))
        driver.write_inputs(inputs)
        for rank in RANKS:
            cluster.run(driver.start([rank]))
            cluster.run(cluster.idle(6000))
        cluster.run(driver.wait())
        assert count_wrong(program, inputs, driver.read_outputs()) == 0
        for counters in cluster.run(driver.read_counters()).values():
            assert counters["rnr_naks_sent"] == counters["retransmits"] == 0


def test_a_triggered_collective_waits_for_its_word_and_then_signals():
    collective = Collective(kind=Kind.ALL_REDUCE, group=RANKS, count=5000)
    program = compile_program(collective, SLICE, triggered=True)
    [operation] = program.operations
    inputs = seeded_inputs(program, 1)
    with RtlSession(SLICE, len(RANKS)) as session:
        cluster, driver = session.cluster, session.driver

        def signals():
            return [cluster.load(rank, operation.signal, 4).any() for rank in RANKS]

        cluster.run(driver.load(program))
        cluster.run(driver.start(RANKS))
        assert cluster.run(cluster.interrupts(RANKS, 10_000)) == {}
        assert not any(signals())
        assert cluster.link_counters(0, 0)["frames"] == 0

        driver.write_inputs(inputs)  # as a compute kernel would, long after the launch
        cluster.run(driver.wait())
        assert all(signals())
        assert count_wrong(program, inputs, driver.read_outputs()) == 0


@pytest.mark.parametrize("triggered", [False, True])
def test_a_loaded_program_can_be_launched_again(triggered):
    collective = Collective(kind=Kind.ALL_REDUCE, group=RANKS, count=5000)
    program = compile_program(collective, SLICE, algorithm="ring", triggered=triggered)
    with RtlSession(SLICE, len(RANKS)) as session:
        cluster, driver = session.cluster, session.driver
        cluster.run(driver.load(program))
        for seed in (1, 2):
            inputs = seeded_inputs(program, seed)
            driver.write_inputs(inputs)
            cluster.run(driver.launch())
            assert count_wrong(program, inputs, driver.read_outputs()) == 0


def test_a_peer_that_goes_on_writing_does_not_hold_up_the_end_of_a_run():
    builder = ProgramBuilder(SLICE, 2)
    data = builder.buffer("data", 2 << 20, initial=b"")
    own = builder.buffer("own", 1 << 20, initial=b"")
    end, _ = builder.connect(0, 1)
    builder.subgraph(0).write(end, data.address, data.address, data.bytes, builder.region(data))
    builder.subgraph(1).copy(own.address, own.address + (1 << 19), 1 << 19)
    with RtlSession(SLICE, 2) as session:
        _, launch = session.cluster.run(session.driver.run(builder.build()))
    sender, receiver = (launch.interrupts[rank] - launch.started for rank in (0, 1))
    assert 4096 < receiver < 6500  # the copy, and then at most one write's latency
    assert sender > 40_000
