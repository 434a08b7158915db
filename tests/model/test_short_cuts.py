"""Each short cut of a large run, against the model that follows every packet of every rank."""

from dataclasses import replace

import numpy as np
import pytest

from hccl_compiler import (
    Collective,
    Graph,
    HcclError,
    ProgramBuilder,
    compile_graph,
    compile_program,
    load_system,
)
from hccl_compiler.system import MTIA300, SLICE
from hccl_compiler.system_file import override_system
from rtl.spec.wqe import Opcode
from sim.host.diagnosis import DeviceFault
from sim.make._graphs import random_graph
from sim.model.engine import simulate
from sim.model.grid import vector_add
from tests.model.support import MIB, program_of

PAIRS = {"network.rack_size": 2, "network.spines": 5}


@pytest.mark.parametrize(
    ("kind", "network"),
    [
        ("all_reduce", {}),
        ("all_reduce", {"spines": 0}),
        ("all_to_all", {"spines": 3}),
        ("all_to_all", {"spines": 6, "failed_uplinks": [[0, 0, 1], [1, 0, 2], [2, 1, 0]]}),
        ("gather", {}),
    ],
)
def test_rounds_give_the_time_and_the_bytes_of_single_packets(kind, network):
    changes = {f"network.{name}": value for name, value in {"rack_size": 4, **network}.items()}
    program = program_of(kind, 12, 48 * MIB, MTIA300, changes)
    full, quick = simulate(program, train_packets=1), simulate(program, round_packets=16)
    assert quick.result.cycles == pytest.approx(full.result.cycles, rel=0.02)
    assert quick.events < full.events / 2
    assert np.array_equal(quick.received_bytes, full.received_bytes)
    assert quick.wire_bytes == pytest.approx(full.wire_bytes, rel=0.01)
    uplinks = [each.result.network.uplinks["bytes"] for each in (quick, full)]
    assert uplinks[0] == pytest.approx(uplinks[1], rel=0.01)


def test_only_a_large_run_sends_rounds():
    small, large = (simulate(program_of("all_reduce", 8, n * MIB, MTIA300)) for n in (16, 1024))
    assert (small.round_packets, small.train_packets) == (0, 1)
    assert large.round_packets == 128


def test_many_short_collectives_take_no_longer_a_short_cut_than_one(monkeypatch):
    monkeypatch.setattr("sim.model._pace._AFFORDABLE_TRAINS", 1)
    short, long = (Collective.of_size("all_reduce", 2, n * MIB) for n in (1, 8))
    for collective, packets in ((short, 0), (long, 8)):
        for times in (1, 12):
            run = simulate(compile_program([collective] * times, SLICE))
            assert (run.round_packets, run.train_packets) == (packets, 1)


def test_rounds_are_refused_where_they_would_be_wrong():
    hashed = program_of("all_to_all", 4, MIB, MTIA300, PAIRS | {"network.routing": "ecmp"})
    with pytest.raises(HcclError, match="cannot send rounds under ECMP"):
        simulate(hashed, round_packets=16)
    builder = ProgramBuilder(SLICE, 2)
    data, (near, far) = builder.buffer("data", 64), builder.connect(0, 1)
    builder.subgraph(0).send(near, data.address, 64)
    builder.subgraph(1).recv(far, data.address, 64)
    with pytest.raises(HcclError, match="has SENDs"):
        simulate(builder.build(), round_packets=16)


def test_trains_are_dropped_where_pauses_spread_between_switches(monkeypatch):
    monkeypatch.setattr("sim.model._pace.packets_in_train", lambda *_: 4)
    hashed = {"network.rack_size": 4, "network.routing": "ecmp", "network.spines": 3}
    program = program_of("all_to_all", 12, 24 * MIB, MTIA300, hashed)
    chosen, forced = simulate(program), simulate(program, train_packets=4)
    assert (chosen.train_packets, chosen.result.warnings) == (1, ())
    assert "Pauses spread between switches" in forced.result.warnings[0]


@pytest.fixture(scope="module")
def on_ten_racks():
    return program_of("all_reduce", 20, 16 * MIB, MTIA300, PAIRS, algorithm="hierarchical")


def test_racks_that_behave_alike_are_simulated_once(on_ten_racks):
    exchange = program_of("all_to_all", 20, 16 * MIB, MTIA300, PAIRS, algorithm="direct")
    for program, kept in ((on_ten_racks, 10), (exchange, 2)):
        folded, whole = (
            simulate(program, round_packets=8, fold_racks=folds, trace=True, delays=[[9] * 20] * 2)
            for folds in (True, False)
        )
        assert (folded.simulated_ranks, whole.simulated_ranks) == (kept, 20)
        assert folded.interrupts == pytest.approx(whole.interrupts, rel=0.02)
        assert folded.packet_cycles == pytest.approx(whole.packet_cycles, rel=0.02, abs=2000)
        assert np.array_equal(folded.received_bytes, whole.received_bytes)
        uplinks = [each.result.network.uplinks["bytes"] for each in (folded, whole)]
        assert uplinks[0] == pytest.approx(uplinks[1])
        ends = [each.result.timeline[1] for each in (folded, whole)]
        assert np.abs(ends[0] - ends[1]).mean() < 0.01 * whole.result.cycles


def test_a_slow_rank_or_a_failure_has_every_rank_simulated(on_ten_racks):
    late = simulate(on_ten_racks, round_packets=8, delays=[[0] * 19 + [500_000]])
    assert late.simulated_ranks == 20
    assert late.interrupts.min() > 500_000
    for failure in ({"network.failed_uplinks": [[9, 0, 0]]}, {"network.failed_nics": [[19, 0]]}):
        program = program_of("all_to_all", 20, MIB, MTIA300, PAIRS | failure, algorithm="direct")
        assert simulate(program, round_packets=8).simulated_ranks == 20


@pytest.mark.parametrize("field", ["length", "wqe_sync", "qp", "operand"])
def test_one_wqe_that_differs_has_every_rank_simulated(on_ten_racks, field):
    wqes = on_ten_racks.wqes.copy()
    raises_flag = (wqes["opcode"] == Opcode.WRITE) & (wqes["mode"] & 1 != 0) & (wqes["length"] > 0)
    last = np.flatnonzero(raises_flag)[-1]
    was = int(wqes[field][last])
    wqes[field][last] = {"length": 0, "wqe_sync": was + 1, "qp": was ^ 1, "operand": was + 8}[field]
    changed = replace(on_ten_racks, wqes=wqes)
    if field in ("qp", "operand"):  # its flag goes astray
        with pytest.raises(DeviceFault):
            simulate(changed, round_packets=8)
    else:
        assert simulate(changed, round_packets=8).simulated_ranks == 20


@pytest.mark.parametrize("times_us", [{"a": 1}, {"a": 1, "b": 1, "c": 30}])
def test_rounds_hold_in_a_graph_whose_streams_have_tasks(times_us):
    graph = Graph(MTIA300, ranks=4)
    for stream, time_us in times_us.items():
        graph.compute(f"before {stream}", time_us=time_us, stream=stream)
        graph.all_reduce(graph.input(stream, 4 * MIB, "fp32"), stream=stream)
        graph.compute(f"after {stream}", time_us=5, stream=stream)
    program = compile_graph(graph)
    full, quick = simulate(program, train_packets=1), simulate(program, round_packets=16)
    assert quick.result.cycles == pytest.approx(full.result.cycles, rel=0.02)


def test_rounds_keep_the_order_of_tasks_that_come_a_few_cycles_apart():
    program = compile_graph(random_graph(SLICE, 3))
    timed = [replace(x, kernel=None, cycles=3000) if x.kernel else x for x in program.tasks]
    program = replace(program, tasks=tuple(timed))
    full, quick = (
        simulate(program, delays=np.zeros((3, program.ranks)), round_packets=packets).result
        for packets in (0, 8)
    )
    assert np.array_equal(quick.task_cycles[:, :2], full.task_cycles[:, :2])
    assert quick.cycles == pytest.approx(full.cycles, rel=0.02)


def skewed_exchange_on_thin_uplinks():
    weights = np.outer(*np.random.default_rng(1).lognormal(sigma=0.7, size=(2, 72)))
    splits = (weights * 32 * MIB / weights.sum(axis=1).mean()).astype(int).tolist()
    exchange = Collective(kind="all_to_all_v", group=tuple(range(72)), splits=splits)
    system = override_system(MTIA300, {"network.spines": 4})
    return compile_program(exchange, system, algorithm="direct")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: program_of("all_gather", 128, 72 * MIB, MTIA300), "Waits keep the links"),
        (skewed_exchange_on_thin_uplinks, "Oversubscribed uplinks"),
    ],
    ids=["idle links", "uneven pauses"],
)
def test_a_short_cut_that_is_in_doubt_is_dropped_or_else_warned_of(monkeypatch, make, cause):
    program = make()
    chosen = simulate(program)
    assert (chosen.round_packets, chosen.train_packets, chosen.result.warnings) == (0, 1, ())

    monkeypatch.setattr("sim.model._pace._MOST_REPEATED", 1)
    too_large = simulate(program)
    assert too_large.result.cycles != pytest.approx(chosen.result.cycles, rel=0.02)
    (warning,) = too_large.result.warnings
    assert warning.startswith(cause)


def test_a_late_rank_that_nobody_waits_for_hides_no_doubt():
    delays = np.zeros((1, 72))
    delays[0, 1] = 2_000_000  # rounds would be 6% off
    assert simulate(skewed_exchange_on_thin_uplinks(), delays=delays).round_packets == 0


def test_links_that_wait_for_a_late_rank_raise_no_doubt():
    delays = np.zeros((2, 64))
    delays[0, 1] = delays[1, 2] = 200_000
    run = simulate(program_of("all_reduce", 64, 128 * MIB, MTIA300), delays=delays)
    assert (run.round_packets, run.result.warnings) == (25, ())


@pytest.mark.parametrize(("kind", "spines"), [("all_to_all", 3), ("gather", 40)])
def test_pauses_raise_no_doubt_if_traffic_is_even_or_the_uplinks_suffice(kind, spines):
    network = {"network.rack_size": 4, "network.spines": spines}
    program = program_of(kind, 12, 48 * MIB, MTIA300, network, algorithm="direct")
    result = simulate(program, round_packets=16).result
    assert result.network.nic_links["paused_cycles"].max() > result.cycles / 4
    assert result.warnings == ()


def test_links_that_idle_through_long_compute_raise_no_doubt():
    graph = Graph(MTIA300, ranks=4)
    graph.compute("forward", time_us=10_000)
    graph.all_reduce(graph.input("gradients", 4 * MIB, "fp32"))
    assert simulate(compile_graph(graph), round_packets=16).result.warnings == ()


def test_links_that_wait_for_a_full_memory_raise_no_doubt():
    program = program_of("all_to_all", 4, 16 * MIB, MTIA300)
    result = simulate(program, kernel=vector_add(), train_packets=4).result
    assert result.utilisation["scale-up links"] < 0.9
    assert result.warnings == ()


def test_a_program_that_sends_nothing_raises_no_doubt():
    builder = ProgramBuilder(SLICE, 1)
    builder.subgraph(0).nop()
    assert simulate(builder.build(), train_packets=4).result.warnings == ()


def test_rounds_are_dropped_where_memory_falls_behind(monkeypatch):
    monkeypatch.setattr("sim.model._pace._AFFORDABLE_TRAINS", 1)
    program = program_of("reduce", 4, 128 * MIB, MTIA300, {"memory.hbm.gb_per_s": 4100})
    chosen, forced = simulate(program), simulate(program, round_packets=8)
    assert (chosen.round_packets, chosen.result.warnings) == (0, ())
    assert "Memory falls behind" in forced.result.warnings[0]
    with pytest.raises(HcclError, match="HBM is too slow"):
        simulate(program_of("reduce", 2, MIB, load_system("fpga")), round_packets=8)
