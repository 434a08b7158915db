"""Streams, tasks and tensors, in programs that are written by hand or damaged after compiling."""

import random
from dataclasses import replace

import numpy as np
import pytest

from hccl_compiler import Collective, Graph, compile_graph
from hccl_compiler.builder import ProgramBuilder
from hccl_compiler.image import image
from hccl_compiler.system import SLICE
from hccl_compiler.system_file import override_system
from rtl.spec.wqe import DType, Flow, Opcode
from tests.verifier.programs import HOSTILE, edited, verdict, with_item, without


def two_streams(rank_1_waits=False):
    """Each of two streams sends and receives on a QP of its own, in a packet of its own."""
    builder = ProgramBuilder(SLICE, 2)
    data = builder.buffer("data", 64).address
    for stream in range(2):
        for rank, end in enumerate(builder.connect(0, 1)):
            builder.packet(rank, stream, stream=stream)
            wqes = builder.subgraph(rank, packet=stream)
            wqes.recv(end, data + 16 * stream, 16)
            wqes.send(end, data + 32, 16)
    if rank_1_waits:
        builder.packet(1, 0, after=[1])
    return builder


def layer():
    """A task between two collectives, each in its own stream, and a second reader of its output."""
    graph = Graph(SLICE, 2)
    total = graph.all_reduce(graph.input("x", 64), stream="in", name="sum")
    z = graph.tensor("z", 64)
    graph.compute("gemm", reads=total, writes=z, time_us=1, stream="compute")
    graph.all_gather(z, stream="out", name="gather")
    graph.all_reduce(z, stream="in", name="again")
    return compile_graph(graph)


MANY = 200
LAYER = layer()


def number_of(items, name):
    return [item.name for item in items].index(name)


def wqes_of(program, operation):
    packets, table = program.packets, program.subgraphs
    ours = packets["packet"][packets["operation"] == number_of(program.operations, operation)]
    return np.flatnonzero(np.repeat(np.isin(table["packet"], ours), table["count"]))


def test_streams_that_ranks_reach_in_opposite_orders_are_right_unless_both_wait():
    builder = two_streams(rank_1_waits=True)
    assert verdict(builder.build()) == "right"
    builder.packet(0, 1, stream=1, after=[0])
    complaint = verdict(replace(builder.build(), streams=("a", "b")))
    assert complaint.startswith("deadlock")
    for rank, waiting, awaited in ((0, "b", "a"), (1, "a", "b")):
        assert (
            f"rank {rank}, packet {1 - rank} in stream '{waiting}' waits for the semaphore of "
            f"stream '{awaited}' to reach 1"
        ) in complaint


def test_a_cycle_of_semaphores_names_its_tasks_and_operations():
    packets = LAYER.packets[LAYER.packets["rank"] == 0]
    task, last = packets["packet"][packets["task"] == 0][0], packets["packet"][-1]
    row = np.flatnonzero(LAYER.dependencies["packet"] == task)[0]
    complaint = verdict(edited(LAYER, "dependencies", row, after=last))
    assert complaint.startswith("deadlock")
    assert "(task 'gemm') in stream 'compute' waits for the semaphore of stream 'in'" in complaint
    assert "(operation 'again') in stream 'in' waits for the semaphore of stream 'c" in complaint


def test_sending_before_receiving_on_both_ranks_is_a_deadlock_only_within_one_stream():
    def exchange(stream):
        builder = ProgramBuilder(SLICE, 2)
        data = builder.buffer("data", 32).address
        for rank, end in enumerate(builder.connect(0, 1)):
            builder.subgraph(rank).send(end, data, 16)
            builder.subgraph(rank, packet=1).recv(end, data + 16, 16)
            builder.packet(rank, 1, stream=stream)
        return verdict(builder.build())

    assert exchange(1) == "right"
    assert exchange(0).startswith("deadlock")
    assert "rank 1, packet 1 is behind packet 0 in stream 0" in exchange(0)


def test_streams_may_not_share_a_qp_even_if_a_semaphore_orders_them():
    builder = two_streams()
    for rank in range(2):
        builder.packet(rank, 1, stream=1, after=[0])
    program = edited(builder.build(), "wqes", slice(None), qp=0)
    assert verdict(program).startswith("streams")
    assert "belongs to one stream" in verdict(program)


def test_streams_may_share_scratch_only_if_a_semaphore_orders_them():
    def verdict_of(builder):
        program = builder.build()
        return verdict(edited(program, "wqes", [4, 6], target=program.buffers[0].address))

    assert verdict_of(two_streams()).startswith("data race")
    assert verdict_of(two_streams(rank_1_waits=True)) == "right"


@pytest.mark.parametrize("what", ["slots", "credits"])
def test_the_largest_packets_of_all_streams_must_fit_an_engine_together(what):
    system = override_system(SLICE, {"chip.engine.subgraph_slots": 8, "chip.engines": 2})
    window = 1 if what == "slots" else system.chip.engine_credits // 4
    fitting = 4 if what == "slots" else 2

    def verdict_of(*extra_engines):
        builder = ProgramBuilder(system, 1)
        for packet in range(4):
            builder.packet(0, packet, stream=packet % 2)
            for engine in (0,) * fitting + extra_engines * (packet == 1):
                builder.subgraph(0, packet=packet, engine=engine, window=window).nop()
        return verdict(builder.build())

    assert verdict_of(1) == "right"
    assert verdict_of(0).startswith("streams: engine 0 of rank 0")
    assert f"{what}, but" in verdict_of(0)
    assert "for packet 1 in stream 1" in verdict_of(0)


def test_a_launch_ends_only_with_its_last_stream_and_a_task_only_with_its_packet():
    builder = ProgramBuilder(SLICE, 1)
    source, out = builder.buffer("source", 16), builder.buffer("out", 16)
    task = builder.task("make", writes=(builder.tensor(source, "fp32"),))
    builder.tensor(out, "fp32")
    builder.packet(0, 0, stream=3, task=task)
    builder.packet(0, 1, stream=3)
    builder.subgraph(0, packet=1).copy(out.address, source.address, 16)
    program = builder.build()
    assert verdict(program) == "right"
    assert verdict(edited(program, "subgraphs", 0, packet=0)).startswith("data race")


def test_every_dependency_of_a_layer_is_missed():
    assert verdict(LAYER, no_rnr=True, same_bits=True) == "right"
    for row in range(len(LAYER.dependencies)):
        complaint = verdict(replace(LAYER, dependencies=np.delete(LAYER.dependencies, row)))
        assert complaint.startswith("data race")
        assert "by task 'gemm' in stream 'compute'" in complaint


def test_reading_a_tensor_before_it_has_its_value_is_caught_though_it_is_no_race():
    builder = ProgramBuilder(SLICE, 1)
    tensor = builder.tensor(builder.buffer("z", 16), "fp32")
    builder.packet(0, 0, task=builder.task("use", reads=(tensor,)))
    assert "tensor 'z' at rank 0, which nothing has given a value" in verdict(builder.build())
    builder.packet(0, 1, task=builder.task("make", writes=(tensor,)))
    assert "comes before the write by task 'make'" in verdict(builder.build())
    assert verdict(edited(builder.build(), "packets", [0, 1], task=[1, 0])) == "right"


@pytest.mark.parametrize(
    ("table", "name", "fields", "complaint"),
    [
        ("tasks", "gemm", {"writes": ()}, "nothing has given a value"),
        ("tensors", "z", {"is_input": True}, "from the host, and another from task 'gemm'"),
        ("tensors", "gather", {"is_input": True}, "and another from operation 'gather'"),
        ("tasks", "gemm", {"reads": (number_of(LAYER.tensors, "z"),)}, "which it writes"),
        ("tensors", "z", {"dtype": DType.INT32}, "different types"),
        ("tensors", "z", {"lengths": (64, 63)}, "no tensor holds the input"),
        ("tensors", "z", {"address": LAYER.tensors[0].address}, "overlaps tensor"),
        ("tensors", "z", {"counts": 0}, "must be a tensor of int32"),
        ("tasks", "gemm", {"reads": (99,)}, "not among"),
    ],
)
def test_tensors_that_disagree_with_their_users_are_refused(table, name, fields, complaint):
    number = number_of(getattr(LAYER, table), name)
    assert complaint in verdict(with_item(LAYER, table, number, **fields))


def test_an_operation_may_take_only_its_own_input_and_change_only_its_own_output():
    address = {tensor.name: tensor.address for tensor in LAYER.tensors}
    ours = wqes_of(LAYER, "again")
    reader = ours[LAYER.wqes["source"][ours] == address["z"]][0]
    stale = edited(LAYER, "wqes", reader, source=address["sum"])
    assert "takes tensor 'sum' at rank 0, which is not an input of operation 'a" in verdict(stale)
    writer = ours[LAYER.wqes["target"][ours] == address["again"]][0]
    stray = edited(LAYER, "wqes", writer, target=address["sum"])
    assert "gets its value from operation 'sum' alone" in verdict(stray)


@pytest.mark.parametrize("operation", ["sum", "gather", "again"])
def test_each_operation_is_judged_on_whatever_its_input_holds(operation):
    ours = wqes_of(LAYER, operation)
    for index in ours[LAYER.wqes["length"][ours] > 4]:
        assert verdict(edited(LAYER, "wqes", index, length=4)).startswith("wrong result")


def test_a_barrier_in_a_stream_is_judged_by_its_own_packets():
    graph = Graph(SLICE, 2)
    graph.barrier(name="first")
    graph.barrier(name="second")
    program = compile_graph(graph)
    assert verdict(program) == "right"
    ours = wqes_of(program, "second")
    idle = without(
        program, ours[np.isin(program.wqes["opcode"][ours], [Opcode.WAIT, Opcode.WRITE])]
    )
    assert "can leave the barrier" in verdict(idle)


def test_a_message_that_a_recv_takes_is_the_senders_input():
    builder = ProgramBuilder(SLICE, 2)
    buffers = [builder.buffer(name, 16) for name in "xyz"]
    for buffer in buffers:
        builder.tensor(buffer, "fp32", is_input=buffer.name == "x")
    ends = builder.connect(0, 1)
    for number in range(2):
        source, target = buffers[number].address, buffers[number + 1].address
        builder.operation(Collective(kind="send_recv", group=(0, 1), count=4), source, target)
        for rank, end in enumerate(ends):
            builder.packet(rank, number, operation=number)
            wqes = builder.subgraph(rank, packet=number)
            wqes.send(end, source, 16)
            wqes.recv(end, target, 16, flow=Flow.FENCE)
    assert verdict(builder.build()) == "right"
    assert verdict(edited(builder.build(), "wqes", 2, length=8)).startswith("wrong result")


def test_the_code_of_streams_takes_the_room_that_its_image_does():
    program = replace(LAYER, streams=())
    program = edited(program, "packets", slice(None), stream=program.packets["stream"] + 1)
    size = max(len(image(program, rank).data) for rank in range(2))
    last = SLICE.memory.hbm.end - size
    assert verdict(replace(program, code_address=last)) == "right"
    assert "its code does not lie" in verdict(replace(program, code_address=last + 64))


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda p: edited(p, "packets", 1, stream=4), "chip has 4 streams"),
        (lambda p: edited(p, "packets", 1, stream=3), "names 3 streams"),
        (lambda p: edited(p, "packets", 1, task=1), "has 1 tasks"),
        (lambda p: edited(p, "packets", 1, operation=-2), "has 3 operations"),
        (lambda p: edited(p, "packets", 1, packet=0), "listed once"),
        (lambda p: replace(p, packets=p.packets[1:]), "packet is not listed"),
        (lambda p: edited(p, "dependencies", 0, after=99), "follows is not listed"),
        (lambda p: edited(p, "packets", 1, stream=0), "different streams"),
        (lambda p: replace(p, dependencies=p.dependencies[::-1]), "sorted"),
        (lambda p: replace(p, packets=[]), "wrong layout"),
    ],
)
def test_inconsistent_tables_are_refused(damage, complaint):
    assert complaint in verdict(damage(LAYER))


def test_garbage_in_any_new_field_raises_nothing_but_the_verifiers_error():
    graph = Graph(SLICE, 2)
    counts = graph.input("counts", 2, "int32")
    slots, _ = graph.dynamic_all_to_all_v(graph.input("x", 8), counts, stream="a")
    graph.compute("use", reads=slots, writes=graph.tensor("y", 4), time_us=1, stream="b")
    program, rng = compile_graph(graph), random.Random(1)
    junk = [None, "text", 1.5, (), (0,), (0, 0), (1, None), np.zeros(2), {}]

    def damaged():
        table = rng.choice(["packets", "dependencies", "tensors", "tasks", "operations", "wqes"])
        rows, value = getattr(program, table), rng.choice(HOSTILE)
        row = rng.randrange(len(rows))
        if isinstance(rows, np.ndarray):
            name = rng.choice(rows.dtype.names)
            value = np.uint64(value % 2**64).astype(rows.dtype[name])
            return edited(program, table, row, **{name: value})
        value = rng.choice([value, (value, value), rng.choice(junk)])
        if rng.random() < 0.1:
            return replace(program, **{rng.choice(["tensors", "tasks", "streams"]): value})
        if table != "operations":
            return with_item(program, table, row, **{rng.choice(list(vars(rows[row]))): value})
        name = rng.choice(["name", "counts", "received", "capacity", "splits"])
        if name in ("capacity", "splits"):
            name, value = "collective", replace(rows[row].collective, **{name: value})
        return with_item(program, table, row, **{name: value})

    verdicts = [verdict(damaged()) for _ in range(MANY)]
    assert verdicts.count("right") < MANY / 2
