"""Programs use the links and engines well, and stay within the system's limits."""

import tracemalloc

import numpy as np
import pytest

from hccl_compiler import HcclError, Kind, compile_program, explain_choice, traffic
from hccl_compiler.system import FPGA, MTIA300, SLICE
from hccl_compiler.verifier import verify
from rtl.spec.wqe import Opcode
from sim.model.engine import run_model
from tests.compiler.support import assert_right, collective, racks_of

MIB = 1 << 20


def busiest_link_bytes(program):
    wqes = program.wqes
    rank = np.repeat(program.subgraphs["rank"], program.subgraphs["count"]).astype(int)
    sent = wqes["length"] * (wqes["opcode"] == Opcode.WRITE)
    return np.bincount(rank * 16 + wqes["nic"], sent).max()


@pytest.mark.parametrize("ranks", [64, 40])
@pytest.mark.parametrize(
    ("kind", "crossings"), [(Kind.ALL_REDUCE, 2), (Kind.ALL_GATHER, 1), (Kind.REDUCE_SCATTER, 1)]
)
def test_hierarchical_sends_the_least_across_racks(kind, crossings, ranks):
    size, racks = 20 * MIB, -(-ranks // 16)
    count = size // 4 // (1 if kind == Kind.ALL_REDUCE else ranks)
    program = compile_program(collective(kind, ranks, count), MTIA300, algorithm="hierarchical")
    least = crossings * (racks - 1) * size
    assert least <= traffic(program).cross_rack <= 1.01 * least


def test_hierarchical_all_to_all_v_crosses_once_with_fewer_peers():
    request = collective(Kind.ALL_TO_ALL_V, 64, 10_000)
    rack = np.arange(64) // 16
    least = 4 * np.array(request.splits)[rack != rack[:, None]].sum()
    programs = [compile_program(request, MTIA300, algorithm=x) for x in ("hierarchical", "direct")]
    assert least <= traffic(programs[0]).cross_rack <= 1.01 * least
    ends = [program.connections[program.connections["rank"] == 0] for program in programs]
    relayed, direct = (len(np.unique(each["peer"])) for each in ends)
    assert relayed == 15 + 3 < direct


@pytest.mark.parametrize(("up", "out"), [(8, 2), (12, 0), (5, 4)])
@pytest.mark.parametrize("kind", [Kind.ALL_REDUCE, Kind.ALL_GATHER, Kind.ALL_TO_ALL])
def test_a_rack_loads_every_usable_nic(kind, up, out):
    system = racks_of(16, scale_up_nics=up, scale_out_nics=out)
    count = 64 * MIB // (1 if kind == Kind.ALL_REDUCE else 16)
    program = compile_program(collective(kind, 16, count), system)
    by_nic = traffic(program).by_nic
    assert len(by_nic) == up + out
    assert max(by_nic) < 1.02 * min(by_nic)
    assert set(program.connections["nic"]) == set(range(up + out))


def test_both_tiers_share_an_all_gather_over_racks():
    size = 2048 * MIB
    program = compile_program(collective(Kind.ALL_GATHER, 64, size // 4 // 64), MTIA300)
    assert program.operations[0].algorithm == "hierarchical"
    assert busiest_link_bytes(program) < 1.02 * size * 63 / 64 / 10


def test_uneven_racks_share_an_all_reduce():
    size = 1_574_000_000
    program = compile_program(collective(Kind.ALL_REDUCE, 40, size // 4), MTIA300)
    assert busiest_link_bytes(program) < 1.1 * 2 * size * 39 / 40 / 10


@pytest.mark.parametrize(
    ("kind", "ranks", "count", "system", "expected"),
    [
        (Kind.ALL_REDUCE, 16, 1024, MTIA300, "one_shot"),
        (Kind.ALL_REDUCE, 16, 32 * MIB, MTIA300, "direct"),
        (Kind.ALL_REDUCE, 48, 32 * MIB, MTIA300, "hierarchical"),
        (Kind.BROADCAST, 8, 32 * MIB, SLICE, "ring"),
    ],
)
def test_auto_picks_what_it_explains(kind, ranks, count, system, expected):
    request = collective(kind, ranks, count)
    assert compile_program(request, system).operations[0].algorithm == expected
    first, _, row, *_ = explain_choice(request, system).splitlines()
    assert first.startswith(f"auto picks {expected} ")
    assert row.split()[0] == expected


@pytest.mark.parametrize("kind", list(Kind))
def test_auto_fits_forty_ranks_into_sixteen_qps(kind):
    program = compile_program(collective(kind, 40, 3, root=7), FPGA)
    assert program.connections["qp"].max() < 16
    assert_right(program)


def test_the_explanation_says_why_an_algorithm_is_left_out():
    text = explain_choice(collective(Kind.ALL_GATHER, 40, 100), FPGA)
    assert "left out: it needs 39 QPs on one NIC, and a NIC of fpga has 16" in text


def test_a_stream_shares_its_qps():
    stream = [collective(Kind.ALL_TO_ALL, 17, 10)] * 5
    program = compile_program(stream, FPGA, algorithm="direct")
    assert len(program.connections) == 17 * 16
    assert_right(program)


def test_a_stream_that_runs_out_of_qps_is_refused():
    stream = [collective(Kind.SEND_RECV, (0, peer), 1) for peer in range(1, 18)]
    with pytest.raises(HcclError, match="rank 0 needs at least 17 QPs on NIC 0"):
        compile_program(stream, FPGA)


def test_4096_ranks_stay_within_the_limits():
    program = compile_program(collective(Kind.ALL_REDUCE, 4096, 1024), MTIA300)
    assert program.connections["qp"].max() < MTIA300.chip.nic.qps
    assert len(program.wqes) < 1_000_000
    verify(program, no_rnr=True, same_bits=True)


@pytest.mark.parametrize(
    ("request_", "system", "options", "message"),
    [
        (collective(Kind.ALL_REDUCE, 4, 2**40), SLICE, {}, "input does not fit.*HBM"),
        (collective(Kind.ALL_REDUCE, 4, 2**25), SLICE, {"memory": "sram"}, "output does not fit"),
        (collective(Kind.ALL_REDUCE, 4, 2**27 - 2**20), FPGA, {}, "bytes of scratch space"),
        (collective(Kind.ALL_REDUCE, 4, 2**30), SLICE, {"chunk_bytes": 4}, "WQEs, and the limit"),
        (collective(Kind.ALL_REDUCE, 1, 2**30), SLICE, {"chunk_bytes": 4}, "WQEs, and the limit"),
        (collective(Kind.ALL_REDUCE, 18, 100), FPGA, {"algorithm": "direct"}, "needs 17 QPs"),
        (collective(Kind.ALL_REDUCE, 4096, 2**28), MTIA300, {"algorithm": "ring"}, "WQEs"),
        (collective(Kind.BARRIER, 4), racks_of(2, scale_out_nics=0), {}, "ranks 0 and 2 are in"),
    ],
)
def test_what_does_not_fit_is_refused_before_large_allocations(request_, system, options, message):
    tracemalloc.start()
    try:
        with pytest.raises(HcclError, match=message):
            compile_program(request_, system, **options)
        assert tracemalloc.get_traced_memory()[1] < 50 * MIB
    finally:
        tracemalloc.stop()


def test_a_heavy_sender_borrows_its_racks_scale_out_nics():
    splits = np.full((32, 32), 1000)
    splits[5] = 4 * MIB
    request = collective(Kind.ALL_TO_ALL_V, 32, splits=splits)
    program = compile_program(request, MTIA300, algorithm="spread", chunk_bytes=MIB)
    rack = np.arange(32) // 16
    least = 4 * splits[rack != rack[:, None]].sum()
    assert least <= traffic(program).cross_rack < 1.01 * least
    direct = compile_program(request, MTIA300, algorithm="direct")
    assert run_model(program).cycles < 0.6 * run_model(direct).cycles


@pytest.mark.parametrize(
    ("kind", "ranks", "size", "system", "least_gb_per_s"),
    [
        (Kind.ALL_REDUCE, 16, 128 * MIB, MTIA300, 940),
        (Kind.ALL_GATHER, 16, 128 * MIB, MTIA300, 940),
        (Kind.REDUCE_SCATTER, 16, 128 * MIB, MTIA300, 940),
        (Kind.ALL_TO_ALL, 16, 128 * MIB, MTIA300, 940),
        (Kind.ALL_GATHER, 4, 256 * MIB, racks_of(16, scale_up_nics=12, scale_out_nics=0), 1130),
        (Kind.ALL_REDUCE, 32, 256 * MIB, MTIA300, 900),
        (Kind.GATHER, 8, 8 * MIB, SLICE, 90),
        (Kind.ALL_REDUCE, 4, MIB, SLICE, 82),  # any gap between the two phases costs more
    ],
)
def test_schedules_keep_the_links_full_on_the_model(kind, ranks, size, system, least_gb_per_s):
    count = size // 4 // (1 if kind == Kind.ALL_REDUCE else ranks)
    program = compile_program(collective(kind, ranks, count), system)
    assert run_model(program).busbw >= least_gb_per_s
