"""How `run_program` takes and gives the data of graphs and of dynamic AllToAllvs."""

import json
from dataclasses import replace

import numpy as np
import pytest

from hccl_compiler import Collective, Graph, HcclError, bind, compile_graph, compile_program
from hccl_compiler.system import SLICE
from sim import SimulationError, run_program, write_trace
from sim.make._graphs import random_graph
from sim.reference._counts import predict_splits
from sim.reference.engine import run_reference
from sim.reference.scoreboard import count_wrong, seeded_inputs
from sim.run import require_room

SPLITS = np.array([[3, 0, 5000], [1, 2, 0], [0, 4097, 7]])


def dynamic(capacity=5000):
    collective = Collective(kind="all_to_all_v", group=(2, 0, 1), capacity=capacity, dtype="int32")
    return compile_program(collective, SLICE)


def routed(dtype="int32"):
    """The largest of a sum's elements decides how much goes to each rank."""
    graph = Graph(SLICE, 3)
    total = graph.all_reduce(graph.input("x", 4, dtype), name="total")
    counts = graph.tensor("counts", 3, "int32")

    def route(rank, total):
        return (np.arange(3) + rank + total.argmax()) % 5

    graph.compute("route", reads=total, writes=counts, time_us=1, function=route, stream="compute")
    graph.dynamic_all_to_all_v(graph.input("slots", 12, "bf16"), counts, name="out")
    graph.input("spare", 2, "int32", ranks=[1])
    return compile_graph(graph)


def test_with_splits_the_data_and_the_size_are_those_of_the_static_program():
    collective = Collective(kind="all_to_all_v", group=(2, 0, 1), splits=SPLITS, dtype="int32")
    static = compile_program(collective, SLICE)
    inputs = seeded_inputs(static, 1)
    expected = run_program(static, inputs, engine="reference")
    program = dynamic()
    found = run_program(program, inputs, engine="reference", splits=SPLITS, repeat=3, skew_us=1)
    assert (found.wrong, found.bytes) == (0, expected.bytes)
    assert [*map(list, found.outputs[0])] == [*map(list, expected.outputs[0])]
    assert found.tensor("received")[2].tolist() == SPLITS[:, 0].tolist()


def test_the_size_of_repeated_launches_is_the_mean_of_their_real_bytes():
    program = dynamic()
    sizes = [run_program(program, engine="reference", warmup=n).bytes for n in (1, 2, 3)]
    assert len(set(sizes)) == 3
    assert run_program(program, engine="reference", warmup=1, repeat=3).bytes == round(
        np.mean(sizes)
    )


def test_a_bound_program_is_given_its_own_counts():
    assert run_program(bind(dynamic(), SPLITS), engine="reference").wrong == 0


@pytest.mark.parametrize(
    ("engine", "error"), [("reference", SimulationError), ("model", HcclError)]
)
def test_splits_over_capacity_name_the_pair(engine, error):
    inputs = [[np.zeros(count, np.int32) for count in SPLITS.sum(axis=1)]]
    with pytest.raises(error, match=r"OVER_CAPACITY: .* 0 sends 5,000 elements to member 2, "):
        run_program(dynamic(4999), inputs, engine=engine, splits=SPLITS)


@pytest.mark.parametrize(("name", "element"), [("output", 5000), ("received", 2), ("input", 9)])
def test_numpy_alone_rejects_a_wrong_slot_count_or_input(name, element):
    program = dynamic()
    inputs = seeded_inputs(program, 1)
    inputs[1] = list(np.full((3, 3), 6, np.int32))
    outputs = [[array.copy() for array in arrays] for arrays in run_reference(program, inputs)]
    outputs[[tensor.name for tensor in program.tensors].index(name)][0][element] += 1
    assert count_wrong(program, inputs, outputs, against_reference=False) == 1


def test_tensors_go_in_and_come_out_by_name_and_rank():
    x = np.arange(12).reshape(3, 2, 2)
    for spare in ([[5, 6]], {1: [5, 6]}, [[], [5, 6], None]):
        result = run_program(routed(), {"x": x, "spare": spare}, engine="reference")
        assert [each.tolist() for each in result.tensor("spare")] == [[], [5, 6], []]
    assert result.wrong == 0
    assert result.tensor("total")[1].tolist() == [12, 15, 18, 21]
    assert result.splits[1].tolist() == [[3, 4, 0], [4, 0, 1], [0, 1, 2]]
    sent, out = result.tensor("slots"), result.tensor("out")[0]
    assert out.tolist() == [*sent[0][:3], 0, *sent[1][:4], 0, 0, 0, 0]
    with pytest.raises(HcclError, match="did you mean total"):
        result.tensor("totl")


@pytest.mark.parametrize(
    ("make", "inputs", "splits", "message"),
    [
        (routed, {"slot": []}, None, "no input tensor 'slot' .did you mean slots"),
        (routed, {"total": []}, None, "no input tensor 'total'"),
        (routed, {"x": 3}, None, "an array for each of its 3 ranks"),
        (routed, {"x": {0: [1] * 4}}, None, "needs an array for rank 1"),
        (routed, {"spare": [[1, 2]] * 3}, None, "is not on rank 0"),
        (routed, {"x": [[2**31] * 4] * 3}, None, "needs 4 elements of int32"),
        (routed, {"slots": np.zeros((3, 12), np.uint16)}, None, "needs 12 elements of bfloat16"),
        (routed, None, SPLITS, "a graph takes its counts from"),
        (dynamic, {"input": []}, SPLITS, "with splits, the inputs are a list"),
        (dynamic, [[np.zeros(15000, np.int32)] * 3], SPLITS, "needs 5003 elements"),
        (dynamic, None, [1, 2, 3], "must be a matrix"),
        (dynamic, None, -SPLITS, "whole number"),
        (dynamic, None, SPLITS + 2**32, "at most 4,294,967,295"),
    ],
)
def test_bad_data_is_refused(make, inputs, splits, message):
    with pytest.raises(HcclError, match=message):
        run_program(make(), inputs, engine="reference", splits=splits)


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_are_right_and_numpy_foresees_their_counts(seed):
    program = compile_graph(random_graph(SLICE, seed))
    inputs = seeded_inputs(program, seed)
    result = run_program(program, inputs, engine="reference", seed=seed, repeat=2, skew_us=1)
    assert result.wrong == 0
    splits, is_exact = predict_splits(program, inputs)
    assert not is_exact or all(np.array_equal(splits[i], result.splits[i]) for i in result.splits)


def test_the_model_times_the_counts_that_the_tasks_would_give():
    program = routed()
    modelled, run = (run_program(program, engine=name, repeat=4) for name in ("model", "reference"))
    assert np.array_equal(modelled.splits[1], run.splits[1])
    assert any("differ from launch to launch" in warning for warning in modelled.warnings)
    fixed = run_program(program, {"x": np.ones((3, 4), int)}, engine="model", repeat=4)
    assert not any("counts" in warning for warning in fixed.warnings)
    assert "sum of floats" in run_program(routed("fp32"), engine="model").warnings[0]
    with pytest.raises(HcclError, match="needs the function 'route'"):
        run_program(replace(program, functions={}), engine="model")


def test_a_graphs_report_lists_its_tasks_and_gives_no_bandwidth(tmp_path):
    result = run_program(routed(), engine="model", trace=True)
    assert (result.algbw, result.busbw) == (None, None)
    assert "task           route, on 3 ranks: 1.00 us" in result.summary()
    details = {"task_cycles": result.task_cycles, "splits": result.splits}
    write_trace(tmp_path / "t.json", result.program, *result.timeline, **details)
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    tasks = [event for event in events if event.get("cat") == "task"]
    [listed] = result.as_json()["tasks"]
    assert [(task["pid"], task["name"]) for task in tasks] == [(n, "route") for n in (1, 2, 3)]
    assert min(task["ts"] for task in tasks) == pytest.approx(listed["start_us"], abs=0.001)
    assert {event.get("args", {}).get("operation") for event in events} == {None, "total", "out"}


def test_tensors_count_towards_the_memory_that_a_run_needs(monkeypatch):
    graph = Graph(SLICE, 2)
    graph.compute("fill", writes=graph.tensor("big", 1 << 30, "uint8"), time_us=1)
    monkeypatch.setattr("os.sysconf", lambda name: 1 << 16)  # 4 GiB
    require_room(compile_graph(graph), "reference")
    with pytest.raises(HcclError, match="GB of memory"):
        require_room(compile_graph(graph), "reference", launches=2)


def test_the_model_evaluates_only_what_the_counts_need_and_only_if_it_fits(monkeypatch):
    def program(reads_big):
        graph = Graph(SLICE, 2)
        big, counts = graph.input("big", 1 << 30, "uint8"), graph.tensor("counts", 2, "int32")
        route = {"time_us": 1, "function": lambda rank, *_: [rank, 1]}
        graph.compute("route", reads=[big] * reads_big, writes=counts, **route)
        graph.dynamic_all_to_all_v(big, counts)
        return compile_graph(graph)

    monkeypatch.setattr("os.sysconf", lambda name: 1 << 15)  # 1 GiB
    assert run_program(program(False), engine="model").splits[0].tolist() == [[0, 1], [1, 1]]
    with pytest.raises(HcclError, match="working out the counts needs about 2 GB"):
        run_program(program(True), engine="model")
