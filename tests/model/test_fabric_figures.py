"""The model's figures in docs/fabric.md, against what the links' rates allow."""

import pytest

from hccl_compiler import Collective, compile_program
from hccl_compiler.system import MTIA300
from sim import run_program
from sim.make._traffic import with_network


def run(kind, ranks, size, **network):
    collective = Collective.of_size(kind, ranks, size, dtype="bf16")
    return run_program(
        compile_program(collective, with_network(MTIA300, **network)), engine="model"
    )


def test_an_all_to_all_is_slowed_only_by_fewer_uplinks_than_its_nics_can_fill():
    failed = [[0, plane, spine] for plane in range(2) for spine in range(8)]
    ideal, published, damaged, thin = (
        run("all_to_all", 64, 64 << 20, **network).time_us
        for network in ({"spines": 0}, {}, {"failed_uplinks": failed}, {"spines": 16})
    )
    assert ideal == pytest.approx((48 << 20) / (2 * 98.04e3), rel=0.04)
    assert published == pytest.approx(ideal, rel=0.03)
    assert damaged == pytest.approx(published, rel=0.05)
    assert 1.8 < thin / ideal < 2.2


def test_a_spare_keeps_a_racks_bandwidth():
    assert run("all_reduce", 16, 128 << 20, failed_nics=[[5, 3]]).busbw > 900
