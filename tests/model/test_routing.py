"""What the two routings do to plain flows, against probability and hand arithmetic."""

from dataclasses import replace

import numpy as np
import pytest

from hccl_compiler import HcclError, override_system
from sim.make._traffic import Flow, flows_program, small_fabric
from sim.model.engine import run_model
from tests.model.support import MIB, program_of

SIZE = 1 << 14


def flows_on_each_uplink(**network):
    """Of 64 flows from one rack to the other, over 16 spines."""
    system = small_fabric(rack_size=8, spines=16, **network)
    flows = [Flow(rank, 8 + peer, SIZE) for rank in range(8) for peer in range(8)]
    loads = run_model(flows_program(system, 16, flows)).network.uplinks["bytes"][0, 0, 0]
    return loads * 64 / loads.sum()


def test_ecmp_loads_uplinks_as_balls_fall_into_bins():
    counts = np.array([flows_on_each_uplink(routing="ecmp", hash_seed=seed) for seed in range(40)])
    assert counts == pytest.approx(counts.round(), abs=0.01)
    assert counts.var() == pytest.approx(64 / 16 * (1 - 1 / 16), rel=0.15)
    thrown = np.random.default_rng(1).multinomial(64, [1 / 16] * 16, 10_000)
    assert counts.max(axis=1).mean() == pytest.approx(thrown.max(axis=1).mean(), rel=0.07)


def test_spraying_loads_every_uplink_that_works_alike():
    counts = flows_on_each_uplink(routing="spray", failed_uplinks=[[0, 0, 3], [1, 0, 5]])
    assert counts == pytest.approx([0 if spine in (3, 5) else 64 / 14 for spine in range(16)])


def test_more_qps_help_under_ecmp():
    def mean_cycles(qps):
        network = {"rack_size": 4, "spines": 8, "routing": "ecmp", "qps_per_connection": qps}
        systems = (small_fabric(hash_seed=seed, **network) for seed in range(6))
        programs = (program_of("all_to_all", 8, 2 * MIB, each) for each in systems)
        return np.mean([run_model(program).cycles for program in programs])

    assert mean_cycles(8) < 0.95 * mean_cycles(1)


@pytest.mark.parametrize(("routing", "least", "most"), [("spray", 1, 1.03), ("ecmp", 1.3, 4)])
def test_an_incast_delays_a_bystander_only_under_ecmp(routing, least, most):
    network = {"uplink_gbit_per_s": 3200, "switch_buffer_bytes": 300_000, "routing": routing}
    system = small_fabric(rack_size=4, spines=1, **network)
    incast, bystander = [Flow(rank, 4, 4 * MIB) for rank in range(3)], Flow(3, 5, 4 * MIB)
    alone, beside = (
        run_model(flows_program(system, 8, [*others, bystander]), trace=True).timeline[1][-1]
        for others in ([], incast)
    )
    assert least <= beside / alone <= most


def test_a_program_that_needs_a_failed_uplink_is_refused():
    program = flows_program(small_fabric(rack_size=1, spines=1), 2, [Flow(0, 1, SIZE)])
    broken = override_system(program.system, {"network.failed_uplinks": [[1, 0, 0]]})
    with pytest.raises(HcclError, match="does not join rank 0 to rank 1, with the failures"):
        run_model(replace(program, system=broken))
