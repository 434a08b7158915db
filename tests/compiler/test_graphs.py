"""Graphs compute what NumPy does, wait for no more than they must, and refuse mistakes by name."""

import numpy as np
import pytest

from hccl_compiler import (
    Collective,
    Graph,
    HcclError,
    compile_graph,
    compile_program,
    load_program,
    override_system,
    save_program,
)
from hccl_compiler.grid import vector_add
from hccl_compiler.system import FPGA, MTIA300, SLICE
from sim import run_program
from sim.make._graphs import random_graph

TWO_RACKS = override_system(MTIA300, {"network.rack_size": 2})


def run(graph, **inputs):
    result = run_program(compile_graph(graph, verify=True), inputs, engine="reference")
    assert result.wrong == 0
    return result


def double(rank, values):
    return 2 * values


def test_each_output_feeds_the_next_across_streams():
    graph = Graph(SLICE, 3)
    x = graph.input("x", 6, "int32")
    doubled = graph.tensor("doubled", 2, "int32")
    shares = graph.reduce_scatter(x, stream="a")
    graph.compute("double", reads=shares, writes=doubled, time_us=1, function=double, stream="b")
    whole = graph.all_gather(doubled, stream="c")
    graph.send(whole, 2, 0, stream="a")
    got = graph.recv(6, "int32", 2, 0, stream="b")
    graph.collective("broadcast", got, name="end", stream="d")
    data = np.arange(18, dtype=np.int32).reshape(3, 6)
    result = run(graph, x=data)
    for rank in range(3):
        assert result.tensor("end")[rank].tolist() == (2 * data.sum(axis=0)).tolist()


def test_several_groups_share_a_node_and_its_output():
    graph = Graph(TWO_RACKS, 4)
    rows = graph.all_reduce(graph.input("x", 1, "int32"), group=[[0, 1], [2, 3]], name="rows")
    graph.all_gather(rows, group=[[2, 0], [1, 3]], name="columns")
    columns = run(graph, x=np.array([[1], [2], [10], [20]], np.int32)).tensor("columns")
    assert [columns[rank].tolist() for rank in range(4)] == [[30, 3], [3, 30]] * 2


def test_received_counts_send_the_slots_back():
    graph = Graph(TWO_RACKS, 3)
    x, counts = graph.input("x", 3 * 4, "int32"), graph.input("counts", 3, "int32")
    there, received = graph.dynamic_all_to_all_v(x, counts, counts_name="received")
    graph.dynamic_all_to_all_v(there, received, name="back", stream="other")
    data, splits = (
        np.arange(1, 37, dtype=np.int32).reshape(3, 12),
        [[0, 4, 1], [2, 2, 0], [3, 0, 4]],
    )
    result = run(graph, x=data, counts=np.array(splits, np.int32))
    for rank in range(3):
        is_sent = (np.arange(4) < np.array(splits[rank])[:, None]).ravel()
        assert result.tensor("back")[rank].tolist() == (data[rank] * is_sent).tolist()
        assert result.tensor("received")[rank].tolist() == [row[rank] for row in splits]


def test_seeded_counts_fit_even_if_a_collective_moves_them_first():
    graph = Graph(SLICE, 2)
    counts = graph.all_to_all(graph.input("counts", 2, "int32"))
    graph.dynamic_all_to_all_v(graph.input("x", 8), counts)
    run(graph)


def test_receives_take_sends_in_order():
    graph = Graph(SLICE, 2)
    first = graph.recv(1, "int32", 0, 1, stream="late")
    for name in "ab":
        graph.send(graph.input(name, 1, "int32", ranks=[0]), 0, 1)
    second = graph.recv(1, "int32", 0, 1)
    result = run(graph, a=[np.int32([7])], b=[np.int32([8])])
    assert [result.tensor(each.name)[1][0] for each in (first, second)] == [7, 8]


@pytest.mark.parametrize("stream", ["main", "other"])
def test_a_send_of_nothing_still_joins_its_ranks(stream):
    graph = Graph(SLICE, 2)
    graph.send(graph.input("token", 0), 1, 0)
    token = graph.recv(0, "fp32", 1, 0, stream=stream)
    graph.compute("next", reads=token, time_us=1)
    assert set(run(graph).program.subgraphs["rank"]) == {0, 1}


def test_a_packet_waits_only_for_what_its_stream_has_not():
    graph = Graph(SLICE, 2)
    early = graph.compute("early", time_us=1, stream="a")
    late = graph.compute("late", time_us=1, ranks=[1], stream="a")
    first = graph.compute("first", time_us=1, stream="b", after=[early, late])
    graph.compute("second", time_us=1, stream="b", after=[early, first])
    assert compile_graph(graph).dependencies.tolist() == [(0, 2, 0), (1, 2, 1)]


def test_ranks_share_a_task_where_they_take_as_long():
    graph = Graph(SLICE, 3)
    graph.compute("uneven", time_us=[1, 2, 1])
    program = compile_graph(graph)
    assert [program.tasks[task].cycles for task in program.packets["task"]] == [1900, 3800, 1900]
    assert len(program.tasks) == 2


def test_streams_that_communicate_divide_the_credits():
    graph = Graph(override_system(FPGA, {"chip.streams": 3}), 2)
    x = graph.input("x", 1000)
    graph.all_reduce(x, stream="a")
    graph.all_reduce(x, stream="b")
    graph.compute("idle", time_us=1, stream="c")
    program = compile_graph(graph, verify=True)
    assert set(program.subgraphs["window"]) == {FPGA.chip.engine_credits // 2}
    assert len(program.connections) == 2 * 2


def crossed(receive_stream):
    graph = Graph(SLICE, 2)
    x = graph.input("x", 8)
    graph.send(x, 0, 1)
    graph.send(x, 1, 0)
    graph.recv(8, "fp32", 0, 1, stream=receive_stream)
    graph.recv(8, "fp32", 1, 0, stream=receive_stream)
    return graph


def test_a_deadlock_is_named_and_the_advice_mends_it():
    with pytest.raises(HcclError, match="deadlock") as refusal:
        compile_graph(crossed("main"))
    assert "on rank 1, 'recv#2' in stream 'main' waits for 'send#1'" in str(refusal.value)
    assert "on rank 0, 'recv#3' in stream 'main' waits for 'send#0'" in str(refusal.value)
    run(crossed("receives"))


def test_a_cycle_may_pass_through_a_collective_but_a_task_joins_no_ranks():
    def graph_with(middle):
        graph = Graph(SLICE, 2)
        graph.send(graph.input("x", 8), 0, 1)
        middle(graph)
        graph.recv(8, "fp32", 0, 1)
        return graph

    with pytest.raises(HcclError, match=r"(?s)deadlock.*waits for 'barrier#1'"):
        compile_graph(graph_with(Graph.barrier))
    run(graph_with(lambda graph: graph.compute("task", time_us=1)))


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_are_proved_and_right_launch_after_launch(seed):
    program = compile_graph(random_graph(TWO_RACKS if seed > 5 else SLICE, seed), verify=True)
    assert run_program(program, engine="reference", repeat=3, skew_us=1, seed=seed).wrong == 0


def test_a_file_holds_a_graph_but_for_its_functions(tmp_path):
    graph = Graph(SLICE, 2)
    x, y = graph.input("x", 8, "int32"), graph.tensor("y", 8, "int32")
    graph.compute("task", reads=x, writes=y, kernel=vector_add(), steps=3, function=double)
    graph.dynamic_all_to_all_v(y, graph.input("counts", 2, "int32"), stream="other")
    program, path = compile_graph(graph), tmp_path / "graph.hccl"
    save_program(program, path)
    loaded = load_program(path, functions={"double": double})
    for name, value in vars(program).items():
        same = getattr(loaded, name) == value
        assert same.all() if isinstance(value, np.ndarray) else same, name
    with pytest.raises(HcclError, match="needs the function 'double'"):
        run_program(load_program(path), engine="reference")

    assert load_program(path, system=override_system(SLICE, {"chip.streams": 2})).ranks == 2
    with pytest.raises(HcclError, match=r"chip\.streams is 4"):
        load_program(path, system=override_system(SLICE, {"chip.streams": 1}))


def slots(graph, x):
    return graph.dynamic_all_to_all_v(x, graph.input("counts", 2, "int32"), name="slots")[0]


def twice(graph):
    y = graph.tensor("y", 1)
    for name in "ab":
        graph.compute(name, writes=y, time_us=1)


MISTAKES = {
    "already has a tensor called 'x'": lambda g, x: g.input("x", 1),
    "unknown type 'bf61'": lambda g, x: g.input("y", 1, "bf61"),
    "count of 'y' must be a whole number": lambda g, x: g.input("y", 1.5),
    "for each of 2 ranks, not 3": lambda g, x: g.input("y", [1, 2, 3]),
    "no rank 2": lambda g, x: g.input("y", 1, ranks=[2]),
    "ranks must be a list": lambda g, x: g.all_reduce(x, group=[]),
    "rank 1 is named 2 times": lambda g, x: g.all_reduce(x, group=[[0, 1], [1]]),
    "memory must be hbm or sram": lambda g, x: g.input("y", 1, memory="dram"),
    "not a tensor of this graph": lambda g, x: g.all_reduce(Graph(SLICE, 2).input("x", 8)),
    "which nothing has written yet": lambda g, x: g.all_reduce(g.tensor("y", 1)),
    "which 'a' writes already": lambda g, x: twice(g),
    "which the host writes already": lambda g, x: g.compute("t", writes=x, time_us=1),
    "either time_us or a kernel": lambda g, x: g.compute("t"),
    "must take from 0 to": lambda g, x: g.compute("t", time_us=float("nan")),
    "cannot make 0 steps": lambda g, x: g.compute("t", kernel=vector_add(), steps=0),
    "would take more than": lambda g, x: g.compute("t", kernel=vector_add(1 << 50)),
    "needs a System, as load_system gives": lambda g, x: Graph("slice", 2),
    "cannot be divided evenly": lambda g, x: g.all_to_all(g.input("y", 3)),
    "has 2 elements on rank 1": lambda g, x: g.all_reduce(g.input("y", [1, 2])),
    "rank 1 needs 'y'": lambda g, x: g.all_reduce(g.input("y", 1, ranks=[0]), group=[0, 1]),
    "cannot reduce fp8_e4m3": lambda g, x: g.all_reduce(g.input("y", 1, "fp8_e4m3")),
    "counts must be int32": lambda g, x: g.dynamic_all_to_all_v(x, g.input("n", 2)),
    "only partly filled": lambda g, x: g.all_reduce(slots(g, x)),
    "cannot send to itself": lambda g, x: g.send(x, 1, 1),
    "only after a node": lambda g, x: g.barrier(after=x),
    "no rank in common": lambda g, x: g.barrier(group=[0], after=g.barrier(group=[1])),
    "stream 'e' is one too many": lambda g, x: [g.barrier(stream=name) for name in "abcde"],
    "no node to compile": lambda g, x: None,
    "nothing writes the tensor 'y'": lambda g, x: (g.tensor("y", 1), g.barrier()),
    "'send#0' has no partner": lambda g, x: g.send(x, 0, 1),
    "sends 8 x fp32, but 'recv#1' expects 8 x int32": lambda g, x: (
        g.send(x, 0, 1),
        g.recv(8, "int32", 0, 1),
    ),
    "at 'y': one_shot cannot": lambda g, x: g.all_gather(x, name="y", algorithm="one_shot"),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_is_named(cause):
    graph = Graph(SLICE, 2)
    with pytest.raises(HcclError, match=cause):
        MISTAKES[cause](graph, graph.input("x", 8))
        compile_graph(graph)


def test_a_refused_node_leaves_the_graph_as_it_was():
    graph = Graph(SLICE, 2)
    x = graph.input("x", 8)
    with pytest.raises(HcclError):
        graph.all_reduce(x, name="sum", stream="typo", after=x)
    graph.all_reduce(x, name="sum")
    assert compile_graph(graph).streams == ("main",)


@pytest.mark.parametrize(
    "options", [{"algorithm": "ring"}, {"chunk_bytes": 64}, {"triggered": True}], ids=str
)
def test_a_dynamic_collective_refuses_options_that_it_would_ignore(options):
    with pytest.raises(HcclError, match="a dynamic all_to_all_v"):
        compile_program(Collective(kind="all_to_all_v", group=(0, 1), capacity=8), SLICE, **options)
