"""The RTL behind leaves and spines: both routings, failures, and what a run reports."""

from dataclasses import replace

import numpy as np
import pytest

from hccl_compiler import Collective, compile_program
from hccl_compiler._topology import Topology
from hccl_compiler.system import MTIA300, SLICE
from sim import RtlOptions, RtlSession, run_program
from sim.fabric import Impairments
from sim.host.diagnosis import DeviceFault
from sim.make._traffic import Flow, flows_program, small_fabric, with_network
from sim.results._network_use import DOWN, UP

ROUTINGS = ("spray", "ecmp")
PACKET_BYTES, OVERHEAD_BYTES, RETH_BYTES = 4096, 82, 16
FRAME_BYTES = PACKET_BYTES + OVERHEAD_BYTES


def run(kind, system, ranks, size, **options):
    program = compile_program(Collective.of_size(kind, ranks, size, dtype="bf16"), system)
    return run_program(program, options=RtlOptions(threads=1, **options))


def run_flows(system, ranks, flows):
    program = flows_program(system, ranks, flows)
    return run_program(program, trace=True, options=RtlOptions(threads=1))


def wire_bytes(size):
    return size + -(-size // PACKET_BYTES) * OVERHEAD_BYTES + RETH_BYTES


def assert_right_and_lossless(result):
    assert (result.wrong, result.retransmits) == (0, 0)
    assert result.counters["nic.rx_out_of_sequence"] == 0


def test_a_rack_moves_a_failed_nics_plane_onto_a_spare():
    result = run("all_reduce", with_network(MTIA300, failed_nics=[[1, 3]]), 2, 4 << 20)
    assert_right_and_lossless(result)
    sent = result.network.nic_links["bytes"][UP]
    assert not sent[:, [3, 11]].any()
    assert sent[:, 10] == pytest.approx(sent[:, 2], rel=0.05) and sent[:, 10].all()


def test_without_a_spare_the_other_nics_share_a_failed_ones_load():
    system = with_network(MTIA300, scale_up_nics=12, scale_out_nics=0, failed_nics=[[1, 3]])
    result = run("all_gather", system, 3, 3 << 20)
    assert_right_and_lossless(result)
    sent = result.network.nic_links["bytes"][UP, 1]
    assert sent[3] == 0 and sent.max() < 1.1 * sent.sum() / 11


def test_a_failed_nic_is_dead_to_a_program_that_still_uses_it():
    system = with_network(SLICE, switch_buffer_bytes=200_000)  # for the shortest time-out
    program = compile_program(Collective.of_size("barrier", 2, 0), system)
    with pytest.raises(DeviceFault, match="is the link down"):
        run_program(replace(program, system=with_network(system, failed_nics=[[1, 0]])))


@pytest.mark.parametrize("routing", ROUTINGS)
def test_two_racks_of_full_chips_are_right_around_failed_uplinks(routing):
    failed = [[0, 0, 0], [1, 0, 1], [1, 1, 2]]
    system = with_network(MTIA300, rack_size=2, spines=3, routing=routing, failed_uplinks=failed)
    result = run("all_reduce", system, 4, 500_000)
    assert_right_and_lossless(result)
    carried = result.network.uplinks["bytes"].sum(axis=(0, 1))  # by plane and spine
    assert not carried[0, :2].any() and carried[1, 2] == 0
    assert carried[0, 2] and carried[1].any()


@pytest.mark.parametrize("routing", ROUTINGS)
def test_a_congested_fabric_pauses_its_senders_and_loses_nothing(routing):
    system = small_fabric(rack_size=3, spines=2, routing=routing, switch_buffer_bytes=240_000)
    result = run("all_to_all", system, 6, 600_000)
    assert_right_and_lossless(result)
    assert result.counters["nic.tx_paused_cycles"] > 0
    assert result.bottleneck == "uplinks"


def test_a_leaf_does_not_wait_for_a_frame_that_was_lost():
    system = small_fabric(rack_size=1, spines=3, switch_buffer_bytes=200_000)
    impairments = Impairments(loss=0.02, duplication=0.05, corruption=0.01)
    result = run("all_reduce", system, 2, 600_000, impairments=impairments)
    assert result.wrong == 0 and result.retransmits > 0


def test_the_switches_know_the_addresses_that_a_system_sets():
    addresses = [{"rank": 1, "mac": "02:aa:bb:cc:dd:ee", "ipv4": "192.0.2.7"}]
    system = small_fabric(rack_size=1, spines=2, addresses=addresses)
    assert_right_and_lossless(run("all_reduce", system, 2, 1000))


def bystanders_cycles(routing, *, beside_incast):
    """Rank 5 writes to rank 1, on uplinks that have room for all that its rack can send."""
    system = small_fabric(
        rack_size=3, spines=1, uplink_gbit_per_s=2400, routing=routing, switch_buffer_bytes=300_000
    )
    incast = [Flow(rank, 0, 1 << 19) for rank in (2, 3, 4)] * beside_incast
    result = run_flows(system, 6, [*incast, Flow(5, 1, 1 << 19)])
    assert result.retransmits == 0
    _, completed = result.timeline
    return completed[-1], result.network.uplinks["paused_cycles"]


def test_under_ecmp_an_incast_pauses_the_spine_and_delays_a_bystander():
    alone, _ = bystanders_cycles("ecmp", beside_incast=False)
    beside, paused = bystanders_cycles("ecmp", beside_incast=True)
    assert beside > 1.5 * alone
    assert paused[DOWN, 0].all() and paused[UP, 1].all()


def test_under_spraying_an_incast_waits_at_its_senders_and_delays_no_bystander():
    alone, _ = bystanders_cycles("spray", beside_incast=False)
    beside, paused = bystanders_cycles("spray", beside_incast=True)
    assert beside == pytest.approx(alone, rel=0.01)
    assert not paused.any()


MANY_FLOWS = [Flow(rank, rank + 4, 1000) for rank in range(4) for _ in range(120)]


def test_ecmp_loads_the_uplinks_as_random_hashing_would():
    system = small_fabric(rack_size=4, spines=16, routing="ecmp")
    result = run_flows(system, 8, MANY_FLOWS)
    flows = result.network.uplinks["bytes"][UP, 0, 0] / wire_bytes(1000)

    ends = result.program.connections[result.program.connections["rank"] < 4]
    spines = Topology(system, 8).ecmp_spine(
        *(ends[name] for name in ("rank", "peer", "nic", "peer_qp"))
    )
    assert flows.tolist() == np.bincount(spines, minlength=16).tolist()
    # With 15 degrees of freedom, 98% of chi-squares lie in this range. Even loads would give 0.
    assert 5.23 < ((flows - 30) ** 2 / 30).sum() < 30.58


@pytest.mark.parametrize("dead", [[], [3, 5]], ids=["whole", "damaged"])
def test_the_hash_is_as_uneven_as_chance_and_no_more(dead):
    """Over many seeds, the loads must have the variance of a binomial distribution."""
    failed, usable = [[0, 0, spine] for spine in dead], np.delete(np.arange(16), dead)
    flows = np.arange(1000)
    rank, peer, qp = flows % 4, 4 + flows // 4 % 4, flows // 16
    loads = []
    for seed in range(200):
        system = small_fabric(rack_size=4, spines=16, hash_seed=seed, failed_uplinks=failed)
        spines = Topology(system, 8).ecmp_spine(rank, peer, 0 * flows, qp)
        loads.append(np.bincount(spines, minlength=16)[usable])
    chance = 1 / len(usable)
    assert np.sum(loads) == 200 * 1000
    assert np.var(loads) == pytest.approx(1000 * chance * (1 - chance), rel=0.08)


def test_spraying_loads_the_uplinks_that_work_evenly():
    system = small_fabric(rack_size=4, spines=16, failed_uplinks=[[0, 0, 3], [1, 0, 5]])
    loads = run_flows(system, 8, MANY_FLOWS).network.uplinks["bytes"][UP, 0, 0]
    assert not loads[[3, 5]].any()
    assert np.ptp(np.delete(loads, [3, 5])) <= wire_bytes(1000)


def test_under_ecmp_more_qps_use_more_uplinks():
    one, eight = (
        run("all_gather", small_fabric(rack_size=1, spines=8, **network), 2, 2 << 20)
        for network in ({"routing": "ecmp", "qps_per_connection": qps} for qps in (1, 8))
    )
    assert_right_and_lossless(eight)
    assert one.busbw < 400 / 8 < eight.busbw  # which is all that one uplink could carry


def test_a_thin_uplink_sets_the_time_and_is_named():
    size = 1 << 19
    system = small_fabric(rack_size=1, spines=1, uplink_gbit_per_s=100)
    result = run_flows(system, 2, [Flow(0, 1, size)])
    on_the_wire_us = wire_bytes(size) * 8 / 100e3
    assert 2 * 1.4 < result.time_us - on_the_wire_us < 2 * 1.4 + 1.2  # there, and the ACK back

    tier = result.network.tiers["uplinks"]
    names = [link.name for link in tier.busiest_links[:2]]
    assert names == ["rack 0 to spine 0 of plane 0", "spine 0 to rack 1 of plane 0"]
    assert tier.busiest_links[0].bytes == wire_bytes(size)
    assert tier.peak_utilisation == pytest.approx(on_the_wire_us / result.time_us)
    # The credits cover 1,400 ns at 100 GB/s, and 8 frames more. Two frames are on the uplinks.
    assert tier.peak_queue_bytes == (1400 * 100 // FRAME_BYTES + 8 - 2) * FRAME_BYTES


def test_each_run_of_a_session_reports_only_its_own_traffic():
    system = small_fabric(rack_size=1, spines=2)
    with RtlSession(system, 2) as session:
        for size in (100_000, 3000):
            use = session.run(flows_program(system, 2, [Flow(0, 1, size)])).network
            assert use.nic_links["bytes"][UP, 0, 0] == wire_bytes(size)
            assert use.nic_links["bytes"][DOWN, 1, 0] == wire_bytes(size)
            assert use.uplinks["bytes"][DOWN, 1].sum() == wire_bytes(size)
