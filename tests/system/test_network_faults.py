"""Collectives on the RTL, over a network that loses, mangles, dies or fills up."""

import pytest

from hccl_compiler import Collective, Kind, compile_program
from hccl_compiler.system import SLICE
from hccl_compiler.system_file import override_system
from rtl.spec.work import Status
from rtl.spec.wqe import DType
from sim.fabric import Impairments
from sim.host.diagnosis import DeviceFault
from sim.native.session import RtlOptions, RtlSession
from sim.reference.scoreboard import seeded_inputs


def all_reduce(group, count):
    return Collective(kind=Kind.ALL_REDUCE, group=group, count=count, dtype=DType.BF16)


def ring_program(collectives, system=SLICE):
    return compile_program(collectives, system, algorithm="ring")


def session_for(program, *, seed=1, **impairments):
    options = RtlOptions(impairments=Impairments(**impairments), threads=1)
    return RtlSession(program.system, program.ranks, seed=seed, options=options)


def bits(result):
    return [output.tobytes() for output in result.outputs[0]]


def frames_sent(cluster, rank):
    return cluster.link_counters(rank, 0)["frames"]


@pytest.fixture(scope="module")
def unharmed():
    """A program, its inputs, and its output on a perfect network."""
    program = ring_program(all_reduce((0, 1, 2), 150_001))
    inputs = seeded_inputs(program, 7)
    with session_for(program) as session:
        result = session.run(program, inputs)
    assert (result.wrong, result.retransmits) == (0, 0)
    return program, inputs, bits(result)


@pytest.mark.parametrize(
    ("impairments", "seed", "evidence"),
    [
        *(({"loss": loss}, seed, "retransmits") for loss in (0.01, 0.05) for seed in (1, 2, 3)),
        ({"duplication": 0.2}, 1, "rx_duplicates"),
        ({"reordering": 0.05}, 1, "rx_out_of_sequence"),
        ({"corruption": 0.03}, 1, "rx_bad_icrc"),
        (dict.fromkeys(vars(Impairments()), 0.02), 1, "retransmits"),
    ],
    ids=str,
)
def test_all_reduce_gives_the_same_bits_on_a_bad_network(unharmed, impairments, seed, evidence):
    program, inputs, expected = unharmed
    with session_for(program, seed=seed, **impairments) as session:
        result = session.run(program, inputs, check=False)
    assert bits(result) == expected
    assert result.counters[f"nic.{evidence}"] > 0


def assert_names_the_link(error, program, peers):
    """`peers` gives the far end for each rank that may report the fault."""
    assert error.faults
    for rank, fault in error.faults.items():
        ends = program.connections[program.connections["rank"] == rank]
        (qp,) = ends["qp"][ends["peer"] == peers[rank]]
        assert (fault.status, fault.nic, fault.qp) == (Status.RETRY_EXCEEDED, 0, qp)
        assert f"rank {rank}: RETRY_EXCEEDED" in str(error)
        assert f"QP {qp} of NIC 0, connected to rank {peers[rank]}" in str(error)


def test_a_link_cut_in_mid_run_is_named_and_the_next_run_works():
    program = ring_program(all_reduce((0, 1), 200_001))
    with session_for(program) as session:
        cluster = session.cluster
        cluster.on_progress = lambda: cluster.set_link(1, 0, up=frames_sent(cluster, 1) < 30)
        with pytest.raises(DeviceFault, match="is the link down") as raised:
            session.run(program)
        assert_names_the_link(raised.value, program, {0: 1, 1: 0})

        cluster.on_progress = lambda: None
        cluster.set_link(1, 0, up=True)
        result = session.run(program)
    assert (result.wrong, result.retransmits) == (0, 0)


def test_a_dead_link_is_named_and_the_next_run_works_amid_stale_packets():
    network = {"link_gbit_per_s": 200, "scale_up_latency_ns": 4000, "switch_buffer_bytes": 200_000}
    system = override_system(SLICE, {"network": network})
    program = ring_program([all_reduce((1, 2), 50_001), all_reduce((0, 1), 9)], system)
    with session_for(program) as session:
        cluster, driver = session.cluster, session.driver

        async def fail_with_packets_under_way():
            """Ranks 1 and 2 start only when rank 0 has given up, so the abort finds them busy."""
            await driver.load(program)
            driver.write_inputs(seeded_inputs(program, 100))
            await driver.start([0])
            await cluster.interrupts([0], driver.patience_cycles)
            await driver.start([1, 2])
            for _ in range(100):
                if frames_sent(cluster, 1) < 8:
                    await cluster.idle(500)
            await driver.wait()

        cluster.set_link(0, 0, up=False)
        with pytest.raises(DeviceFault, match="is the link down") as raised:
            cluster.run(fail_with_packets_under_way())
        assert_names_the_link(raised.value, program, {0: 1})

        cluster.set_link(0, 0, up=True)
        result = session.run(program)
    assert result.wrong == 0
    assert result.counters["nic.rx_out_of_sequence"] > 0  # stale packets reached the new QPs


def gather_into(*, hbm_gb_per_s, ranks, count, **network):
    """Gives the result, and each switch port's counters."""
    slow = {"memory": {"hbm": {"gb_per_s": hbm_gb_per_s}}, "network": network}
    gather = Collective(kind=Kind.GATHER, group=tuple(range(ranks)), count=count, root=0)
    program = compile_program(gather, override_system(SLICE, slow), algorithm="direct")
    with session_for(program) as session:
        result = session.run(program)
        return result, [session.cluster.link_counters(rank, 0) for rank in range(ranks)]


def test_a_seven_to_one_incast_into_slow_memory_loses_nothing():
    result, ports = gather_into(hbm_gb_per_s=60, ranks=8, count=50_000, switch_buffer_bytes=180_000)
    assert result.wrong == 0
    assert result.counters["nic.rx_overflows"] == result.retransmits == 0
    assert not any(port["overflows"] for port in ports)
    assert ports[0]["pauses_received"] > 0
    assert all(port["pauses_sent"] > 0 for port in ports[1:])
    assert result.counters["nic.tx_paused_cycles"] > 0


def test_a_long_wait_for_slow_memory_is_not_taken_for_a_loss():
    result, _ = gather_into(hbm_gb_per_s=3, ranks=3, count=15 * 1024)
    assert (result.wrong, result.counters["nic.timeouts"]) == (0, 0)
