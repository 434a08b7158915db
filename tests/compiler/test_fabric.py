"""The compiler's side of the fabric: failures, spares, more QPs, and the cost of thin uplinks."""

import numpy as np
import pytest

from hccl_compiler import (
    Collective,
    HcclError,
    Kind,
    ProgramBuilder,
    compile_program,
    load_program,
    load_system,
    override_system,
    save_program,
)
from hccl_compiler._topology import NO_SPINE, SwitchKind, Topology
from hccl_compiler.passes.chunking import pose
from hccl_compiler.passes.tuning import best_of, tune_all
from hccl_compiler.show import traffic
from hccl_compiler.system import MTIA300
from hccl_compiler.verifier import verify
from sim import run_program
from tests.compiler.support import collective, racks_of


def all_reduce(system, ranks, size=32 << 20, **options):
    return compile_program(Collective.of_size("all_reduce", ranks, size), system, **options)


def sent_by_nic(program, rank):
    owner = np.repeat(program.subgraphs["rank"], program.subgraphs["count"])
    writes = program.wqes[(owner == rank) & (program.wqes["rkey"] != 0)]
    return np.bincount(writes["nic"], writes["length"], 12)


def expected_us(system, kind, ranks, size):
    problem = pose(Collective.of_size(kind, ranks, size), system)
    return best_of(tune_all(problem, None, 1 << 36)).estimate.time / 1000


def test_the_published_fabric_has_a_leaf_for_each_rack_and_plane():
    topology = Topology(MTIA300, 40)
    kinds = np.bincount(topology.switches["kind"])
    assert kinds.tolist() == [3 * 8, 3 * 2, 2 * 40]
    links = topology.uplinks
    leaves, spines = topology.switches[links["lower"]], topology.switches[links["upper"]]
    assert len(links) == 240 and (leaves["kind"] == SwitchKind.LEAF).all()
    assert (leaves["place"] == links["rack"]).all() and (spines["place"] == links["spine"]).all()
    assert (leaves["nic"] == 8 + links["plane"]).all() and (spines["nic"] == leaves["nic"]).all()


def test_ecmp_avoids_an_uplink_that_has_failed_at_either_end():
    failed = [[0, 0, 0], [1, 0, 2], *([2, 0, spine] for spine in range(4))]
    topology = Topology(racks_of(2, spines=4, failed_uplinks=failed), 6)
    qp, same = np.arange(200), np.zeros(200, int)
    assert set(topology.ecmp_spine(same, same + 2, same + 8, qp)) == {1, 3}
    assert set(topology.ecmp_spine(same, same + 2, same + 9, qp)) == {0, 1, 2, 3}
    assert set(topology.ecmp_spine(same, same + 4, same + 8, qp)) == {NO_SPINE}


def test_only_the_rack_of_a_failed_nic_moves_to_the_spare():
    whole = all_reduce(racks_of(4), 8)
    program = all_reduce(racks_of(4, failed_nics=[[1, 3]]), 8)
    for rank in (0, 1):
        before, after = sent_by_nic(whole, rank), sent_by_nic(program, rank)
        assert before[3] == after[10] > 0 == after[3]
    assert (sent_by_nic(program, 5) == sent_by_nic(whole, 5)).all()
    assert traffic(program).scale_up == traffic(whole).scale_up


@pytest.mark.parametrize("ranks", [2, 16])
def test_without_a_spare_the_other_nics_share_the_load(ranks):
    system = racks_of(16, scale_up_nics=12, scale_out_nics=0, failed_nics=[[1, 3]])
    sent = sent_by_nic(all_reduce(system, ranks, 128 << 20), 1)
    assert sent[3] == 0 and sent.max() < 1.04 * sent.sum() / 11


def test_failures_on_many_planes_do_not_cost_every_rank_all_of_them():
    failed = [[rank, rank] for rank in range(6)]
    system = racks_of(16, scale_up_nics=12, scale_out_nics=0, failed_nics=failed)
    program = all_reduce(system, 16, 128 << 20)
    for rank in range(16):
        sent = sent_by_nic(program, rank)
        assert sent.max() < sent.sum() / 8


@pytest.mark.parametrize("kind", Kind)
def test_every_collective_is_right_around_failures(kind):
    dead_plane = [[2, 1, spine] for spine in range(2)]
    failed = [[0, 0], [1, 1], [1, 2], [2, 10], [4, 9]]
    system = racks_of(3, spines=2, failed_nics=failed, failed_uplinks=dead_plane)
    program = compile_program(collective(kind, 7, 40_000), system, verify=True)
    assert not {tuple(end) for end in program.connections[["rank", "nic"]].tolist()} & {
        tuple(each) for each in failed
    }
    assert run_program(program, engine="reference").wrong == 0


def test_a_dynamic_exchange_is_right_around_failures():
    system = racks_of(2, failed_nics=[[0, 0], [0, 1], [0, 2], [3, 8]])
    exchange = Collective(kind="all_to_all_v", group=tuple(range(4)), capacity=50_000)
    assert (
        run_program(compile_program(exchange, system, verify=True), engine="reference").wrong == 0
    )


@pytest.mark.parametrize(
    ("failures", "message"),
    [
        (
            {"failed_uplinks": [[0, 0, 0], [1, 0, 1], [1, 1, 0], [1, 1, 1]]},
            "cut in two: .* no spine joins rack 0 to rack 1",
        ),
        ({"failed_nics": [[1, 8], [1, 9]]}, "rank 1 has lost NIC 8, 9"),
    ],
)
def test_a_cluster_that_is_cut_is_refused_by_name(failures, message):
    system = racks_of(2, spines=2, **failures)
    with pytest.raises(HcclError, match=message):
        all_reduce(system, 4)
    verify(all_reduce(system, 2))  # one rack is still whole


def test_a_program_by_hand_cannot_use_a_failed_nic():
    builder = ProgramBuilder(racks_of(2, failed_nics=[[1, 3]]), 4)
    builder.connect(0, 1, nic=10)
    with pytest.raises(HcclError, match="cut rank 0 from rank 1 on NIC 3"):
        builder.connect(0, 1, nic=3)
    with pytest.raises(HcclError, match="scale-up NIC 10 cannot join"):
        builder.connect(0, 2, nic=10)


def test_a_transfer_is_spread_over_more_qps():
    network = {"scale_up_nics": 0, "scale_out_nics": 1, "rack_size": 1, "spines": 4}
    system = override_system(load_system("slice"), {"network": network})
    spread = override_system(system, {"network.qps_per_connection": 4})
    program = all_reduce(spread, 2, 1 << 20, verify=True)
    assert len(program.connections) == 4 * len(all_reduce(system, 2, 1 << 20).connections)
    assert len(all_reduce(spread, 2, 64).connections) == 2


def test_the_costs_know_thin_uplinks():
    ideal, published, thin = (
        expected_us(racks_of(16, spines=spines), "all_to_all", 64, 64 << 20)
        for spines in (0, 40, 16)
    )
    assert published == ideal and 1.8 < thin / ideal < 2.2


def test_a_plane_with_few_uplinks_gets_less_of_the_traffic():
    system = racks_of(4, spines=8, failed_uplinks=[[0, 0, spine] for spine in range(6)])
    program = compile_program(Collective.of_size("all_to_all", 8, 64 << 20), system)
    far = sent_by_nic(program, 5)[8:10]
    assert far[1] / far[0] == pytest.approx(4, rel=0.05)


def test_the_costs_count_only_the_spines_that_two_racks_share():
    failed = [[spine // 3, 0, spine] for spine in range(6)]  # of the five left, two are shared
    system = racks_of(4, spines=8, failed_uplinks=failed)
    program = compile_program(Collective.of_size("all_to_all", 8, 64 << 20), system)
    far = sent_by_nic(program, 5)[8:10]
    assert far[1] / far[0] == pytest.approx(4, rel=0.05)


def test_inherited_uplinks_that_are_too_few_give_a_warning():
    [warning] = Topology(racks_of(32), 64).warnings
    assert "16,000 Gb/s and its downlinks 25,600" in warning
    for system, ranks in ((racks_of(32, spines=40), 64), (racks_of(32), 32), (MTIA300, 64)):
        assert not Topology(system, ranks).warnings


def test_a_failure_outside_the_job_gives_a_warning():
    system = racks_of(2, failed_nics=[[4, 0]], failed_uplinks=[[2, 0, 0]])
    assert len(Topology(system, 4).warnings) == 2 and not Topology(system, 5).warnings


def test_a_stored_program_keeps_its_network(tmp_path):
    system = racks_of(2, spines=0, failed_nics=[[1, 0]])
    save_program(all_reduce(system, 4, 1024), path := tmp_path / "ideal.hccl")
    assert load_program(path).system == system
    with pytest.raises(HcclError, match=r"network\.spines is 0, but in mtia300 it is 40"):
        load_program(path, system=racks_of(2, failed_nics=[[1, 0]]))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("failed_nics = [1, 2]", r"a list of \[rank, nic\], such as \[\[0, 0\]\], not \[1, 2\]"),
        ("failed_nics = [[1, 12]]", "names nic 12, but they count from 0 to 11"),
        ("failed_uplinks = [[0, 2, 0]]", "names plane 2, but they count from 0 to 1"),
        ("failed_uplinks = [[0, 0, 40]]", "names spine 40, but they count from 0 to 39"),
        ("failed_uplinks = [[0, 0]]", r"but it has \[0, 0\]"),
        ('routing = "ecpm"', r"did you mean ecmp\?"),
        ("spines = -1", "from 0 to 512"),
        ("has_own_uplinks = true", "unknown key"),
    ],
)
def test_a_bad_fabric_is_refused_with_its_line(line, message, tmp_path):
    (path := tmp_path / "fabric.toml").write_text(f'base = "mtia300"\n[network]\n{line}\n')
    with pytest.raises(HcclError, match=f"line 3: .*{message}"):
        load_system(path)
