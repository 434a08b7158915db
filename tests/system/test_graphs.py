"""Streams, dynamic AllToAllv and whole graphs on the RTL."""

import numpy as np
import pytest

from hccl_compiler import Collective, HcclError, ProgramBuilder, compile_program
from hccl_compiler.graph import Graph, compile_graph
from hccl_compiler.system import SLICE
from hccl_compiler.system_file import override_system
from rtl.spec.work import Status
from sim import DeviceFault, Impairments, RtlOptions, RtlSession, run_program
from sim.make._graphs import random_graph

# A small switch buffer shortens the ACK timeout, and so the runs that lose packets.
NEAR = override_system(SLICE, {"network.switch_buffer_bytes": 200_000})


@pytest.fixture(scope="module")
def session():
    with RtlSession(SLICE, 2, options=RtlOptions(patience_cycles=8000)) as session:
        yield session


def spans(result, rank):
    """By stream, the cycles in which its first WQE issued and its last completed."""
    program, (issued, completed) = result.program, result.timeline
    stream_of = {packet: s for r, packet, s, *_ in program.packets.tolist() if r == rank}
    rows = {}
    for each in program.subgraphs[program.subgraphs["rank"] == rank]:
        first = int(each["first"])
        rows.setdefault(stream_of[each["packet"]], []).extend(range(first, first + each["count"]))
    return {stream: (issued[own].min(), completed[own].max()) for stream, own in rows.items()}


def test_streams_run_side_by_side_unless_a_semaphore_joins_them(session):
    graph = Graph(SLICE, 2)
    first = graph.all_reduce(graph.input("x", 300), stream="a")
    graph.all_gather(graph.input("y", 300), stream="b")
    graph.all_to_all(first, stream="c")
    result = session.run(compile_graph(graph), trace=True)
    assert (result.wrong, result.task_cycles) == (0, None)
    assert (result.timeline[0] > 0).all() and (result.timeline[0] <= result.timeline[1]).all()
    for rank in range(2):
        a, b, c = (spans(result, rank)[stream] for stream in range(3))
        assert b[0] < a[1] and a[0] < b[1]
        assert a[1] < c[0]


def test_a_cluster_needs_only_the_streams_that_a_program_uses(session):
    graph = Graph(override_system(SLICE, {"chip.streams": 5}), 2)
    for stream in "abcd":
        graph.barrier(stream=stream)
    assert session.run(compile_graph(graph)).wrong == 0
    graph.barrier(stream="e")
    with pytest.raises(HcclError, match="not this cluster"):
        session.run(compile_graph(graph))


def test_ranks_may_reach_two_streams_in_opposite_orders(session):
    graph = Graph(SLICE, 2)
    for stream, late_rank in (("a", 0), ("b", 1)):
        graph.compute(f"late {stream}", time_us=4, ranks=[late_rank], stream=stream)
        graph.all_reduce(graph.input(stream, 20_000), stream=stream)
    result = session.run(compile_graph(graph), repeat=2, trace=True)
    assert result.wrong == 0
    zero, one = spans(result, 0), spans(result, 1)
    assert zero[1][0] + 5000 < zero[0][0] and one[0][0] + 5000 < one[1][0]


def test_a_stuck_run_says_which_semaphore_each_stream_waits_for(session):
    builder = ProgramBuilder(SLICE, 2)
    flag = builder.buffer("flag", 4, initial=b"").address
    builder.packet(1, 0, stream=1, task=builder.task("short", cycles=100))
    builder.packet(1, 1, stream=1)
    builder.subgraph(1, packet=1).wait(flag, 1)
    builder.packet(1, 2, stream=2, after=[1])
    with pytest.raises(DeviceFault, match="stopped making progress") as caught:
        session.run(builder.build())
    running, waiting, held = str(caught.value).splitlines()[1:]
    assert "rank 1, stream 1, semaphore 1: packet 1 is running" in running
    assert "stream 2" in waiting and "the semaphore of stream 1, now 1, to reach 2" in waiting
    assert "stream 1, packet 1" in held and f"the word at {flag:#x}" in held
    assert session.run(dynamic(SLICE, 2, 100)).wrong == 0


def dynamic(system, ranks, capacity):
    collective = Collective(
        kind="all_to_all_v", group=range(ranks), capacity=capacity, dtype="int32"
    )
    return compile_program(collective, system)


def inputs_for(splits, capacity):
    ranks = len(splits)
    data = np.arange(1, 1 + ranks * ranks * capacity, dtype=np.int32).reshape(ranks, -1)
    return [list(data), list(np.array(splits, np.int32))]


@pytest.mark.parametrize("count", [3001, -1])
@pytest.mark.parametrize("receiver", [0, 1])
def test_a_count_over_capacity_is_a_named_fault_and_stays_in_bounds(session, receiver, count):
    program, capacity = dynamic(SLICE, 2, 3000), 3000
    splits = np.zeros((2, 2), int)
    splits[1, receiver] = count
    inputs, output = inputs_for(splits, capacity), program.tensors[2].address
    for rank in range(2):
        session.cluster.store(rank, output, bytes(8 * capacity))
    with pytest.raises(DeviceFault, match="OVER_CAPACITY") as caught:
        session.run(program, inputs)
    assert caught.value.faults[1].status is Status.OVER_CAPACITY
    session.driver.check_memory(inputs)
    for rank in range(2):
        slots = session.cluster.load(rank, output, 8 * capacity).reshape(2, -1)
        assert not slots[0].any() and (rank == receiver or not slots[1].any())
    assert session.run(program, repeat=2).wrong == 0


def test_one_program_serves_any_splits_across_racks_and_sends_only_real_bytes():
    racks = {"scale_up_nics": 0, "scale_out_nics": 1, "rack_size": 2, "link_gbit_per_s": 400}
    system, capacity = override_system(SLICE, {"network": racks}), 5000
    program = dynamic(system, 4, capacity)
    ragged = np.random.default_rng(1).integers(-capacity, 2 * capacity, (4, 4)).clip(0, capacity)
    with RtlSession(system, 4) as session:
        for splits in (np.full((4, 4), capacity), ragged, np.zeros((4, 4), int)):
            inputs = inputs_for(splits, capacity)
            result = session.run(program, inputs)
            assert result.wrong == 0
            sent = np.reshape(inputs[0], (4, 4, capacity))
            sent = np.where(np.arange(capacity) < splits[..., None], sent, 0)
            assert np.array_equal(result.outputs[2], sent.swapaxes(0, 1).reshape(4, -1))
            assert np.array_equal(result.outputs[3], splits.T)
            wire = result.network.nic_links["bytes"][0].sum()
            real = 4 * (splits.sum() - splits.trace())
            assert real <= wire < 1.1 * real + 10_000
        assert session.run(program, repeat=3, skew_us=2).wrong == 0


@pytest.mark.parametrize("seed", range(4))
def test_random_graphs_are_right_with_skew_and_loss(seed):
    program = compile_graph(random_graph(NEAR, seed))
    options = RtlOptions(impairments=Impairments(loss=0.005))
    assert run_program(program, seed=seed, repeat=2, skew_us=3, options=options).wrong == 0
