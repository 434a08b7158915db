"""Flows against the whole program. slow_iterations.py has more."""

from dataclasses import replace

import pytest

from hccl_compiler.system import MTIA300, SLICE
from hccl_compiler.system_file import override_system
from sim.workloads import _iteration, _profile, load_workload, replay
from tests.workloads.graphs import collective, compute, graph, random_graph, send

MIB = 1 << 20


def _both(workload, system, **options):
    return [replay(workload, system, method=method, **options) for method in ("whole", "flows")]


def _is_in_doubt(found):
    return any("may be off" in each for each in found.warnings)


def _two_racks(**network):
    changes = {f"network.{name}": value for name, value in {"rack_size": 2, **network}.items()}
    return override_system(replace(MTIA300, chip=replace(MTIA300.chip, engines=2)), changes)


@pytest.mark.parametrize(
    ("seed", "is_in_doubt"), [(1, True), (8, False), (24, False), (1007, True)]
)
def test_flows_are_within_two_percent_or_say_so(seed, is_in_doubt):
    whole, flows = _both(random_graph(seed, 4, 2 * MIB, 20), SLICE, jitter=0.1, slow={1: 1.5})
    assert _is_in_doubt(flows) == is_in_doubt
    assert flows.total_us == pytest.approx(whole.total_us, rel=0.1 if is_in_doubt else 0.02)


def test_members_that_come_early_get_on_with_the_work():
    """Rank 3 has little to exchange, and the others begin without it."""
    node = collective(64, range(4), kind="all_to_all")
    splits = [[1 if 3 in (row, column) else MIB for column in range(4)] for row in range(4)]
    uneven = replace(node.step.collective, kind="all_to_all_v", count=0, splits=splits)
    node = replace(node, step=replace(node.step, collective=uneven), collectives=(uneven,))
    whole, flows = _both(graph(compute(300, [3]), node), SLICE)
    assert whole.ops[0].time_us < 0.7 * replay(graph(node), SLICE).total_us
    assert flows.total_us == pytest.approx(whole.total_us, rel=0.002)


@pytest.mark.parametrize(
    ("network", "gbit_per_s"),
    [
        ({}, 2 * 800),
        ({"spines": 2}, 2 * 400),
        ({"spines": 2, "failed_uplinks": [[0, 0, 0], [1, 1, 1]]}, 2 * 200),
    ],
)
def test_sends_of_different_ranks_share_the_uplinks_that_work(network, gbit_per_s):
    """Each sender has two planes, and each plane's uplinks serve both senders."""
    for found in _both(graph(send(32 * MIB, (0, 2), (1, 3))), _two_racks(**network)):
        wire_us = 32 * MIB * 8 / gbit_per_s / 1000
        assert wire_us < found.total_us < 1.04 * wire_us + 10


def test_a_failed_nic_slows_only_its_own_group():
    system = _two_racks(scale_up_nics=2, scale_out_nics=10, failed_nics=[[2, 0], [2, 2]])
    whole, flows = _both(graph(send(32 * MIB, (0, 1), (2, 3))), system)
    assert flows.spans["end_us"] == pytest.approx(whole.spans["end_us"], rel=0.02)
    assert flows.spans["end_us"][2] > 1.05 * flows.spans["end_us"][0]


def test_a_member_that_the_flows_hold_needlessly_is_a_doubt():
    """Rank 1 has given its share to the root long before rank 2 comes."""
    workload = graph(
        compute(500, [2]), collective(4096, range(3), kind="gather"), compute(500, [1])
    )
    whole, flows = _both(workload, SLICE)
    assert whole.total_us < 510 and _is_in_doubt(flows)


def test_a_short_cut_is_taken_unless_it_is_in_doubt(monkeypatch):
    monkeypatch.setattr(_iteration, "_SMALL_EFFORT_S", 0)
    in_turn = graph(collective(MIB), collective(MIB))
    at_once = graph(collective(MIB), collective(MIB, stream="other"))
    found = [replay(workload, SLICE) for workload in (in_turn, at_once)]
    assert [(each.method, each.warnings) for each in found] == [("flows", ()), ("whole", ())]


def test_a_step_is_compiled_once_for_all_groups_repeats_and_replays(monkeypatch):
    compiled, compile_case = [], _profile.Compiled
    monkeypatch.setattr(_profile, "Compiled", lambda case: compiled.append(0) or compile_case(case))
    _profile._kept.cache_clear()
    nodes = [collective(12_344, (0, 1), (2, 3), repeat=10**6) for _ in range(100)]
    once = replay(graph(collective(12_344)), SLICE, method="flows").total_us
    assert replay(graph(*nodes), SLICE).total_us == pytest.approx(1e8 * once)
    assert len(compiled) == 1


def test_the_small_mixture_of_experts_is_within_five_percent_of_the_rtl():
    model, rtl = (replay(load_workload("moe-small"), SLICE, engine=e) for e in ("model", "rtl"))
    assert rtl.wrong == 0 and model.total_us == pytest.approx(rtl.total_us, rel=0.05)


ODD_NODES = {
    "one member": collective(MIB, (1,)),
    "no bytes": collective(0),
    "a barrier": collective(0, kind="barrier", repeat=3),
    "a barrier of one": collective(0, (1,), kind="barrier"),
    "an empty send": send(0, (1, 0)),
    "a repeated send": send(4096, (1, 0), repeat=5),
    "sends both ways": send(4096, (0, 1), (1, 0)),
    "a ring": collective(4096, (2, 0, 1), kind="send_recv"),
    "a repeated scatter": collective(3 << 16, (2, 0, 1), kind="scatter", repeat=4),
}


@pytest.mark.parametrize("name", ODD_NODES)
def test_odd_rows_take_as_long_either_way(name):
    workload = graph(compute(0), ODD_NODES[name], compute(1, stream="next", after=(1,)))
    whole, flows = _both(workload, SLICE)
    assert flows.total_us == pytest.approx(whole.total_us, rel=0.02, abs=0.25)
    assert flows.ops[0].time_us == pytest.approx(whole.ops[0].time_us, rel=0.02, abs=0.25)
