"""Streams, tasks and sized WQEs, in cases whose times can be worked out by hand."""

from dataclasses import replace

import numpy as np
import pytest

from hccl_compiler import Collective, Graph, ProgramBuilder, compile_graph, compile_program
from hccl_compiler.errors import HcclError
from hccl_compiler.system import FPGA, SLICE
from hccl_compiler.system_file import override_system
from sim.host.diagnosis import DeviceFault
from sim.model import grid
from sim.model.engine import run_model, simulate
from tests.model.support import LINK_BYTES_A_CYCLE, MIB


def all_reduce_and_task(*, stream=None, **work):
    graph = Graph(SLICE, 2)
    if stream:
        graph.compute("task", stream=stream, **work)
    graph.all_reduce(graph.input("x", MIB // 2, "fp32"), stream="comm")
    return simulate(compile_graph(graph))


def tasks(*packets, system=SLICE):
    """Each packet is a stream, the packets that it follows, and the fields of its task."""
    builder = ProgramBuilder(system, 1)
    for packet, (stream, after, work) in enumerate(packets):
        builder.packet(0, packet, stream=stream, after=after, task=builder.task("task", **work))
    return builder.build()


def test_a_task_beside_a_collective_takes_the_longer_and_before_it_the_sum():
    alone = all_reduce_and_task().result.time_us
    for stream, time_us, wanted in (
        ("compute", alone / 2, alone),
        ("compute", 2 * alone, 2 * alone),
        ("comm", alone, 2 * alone),
    ):
        found = all_reduce_and_task(stream=stream, time_us=time_us).result
        assert found.time_us == pytest.approx(wanted, rel=0.01)
        assert found.utilisation["grid"] == pytest.approx(time_us / wanted, rel=0.01)


def test_a_slow_rank_delays_the_others_packets():
    found = all_reduce_and_task(stream="comm", time_us=[1, 100]).packet_cycles
    _, (_, _, started, ended) = found[found[:, 0] == 0]
    assert started < SLICE.cycles(2000) and ended > SLICE.cycles(100_000)


def test_two_streams_share_a_link():
    graph = Graph(SLICE, 2)
    for name in "ab":
        graph.all_reduce(graph.input(name, MIB // 2, "fp32"), stream=name)
    found = simulate(compile_graph(graph))
    assert found.result.cycles == pytest.approx(4 * MIB / LINK_BYTES_A_CYCLE, rel=0.1)
    assert found.packet_cycles[:, 2].max() < 1000


def test_the_grid_runs_tasks_one_at_a_time_as_they_arrive():
    program = tasks((1, [], {"cycles": 900}), (1, [], {"cycles": 5}), (2, [], {"cycles": 70}))
    _, order, started, ended = run_model(program).task_cycles.T
    assert order.tolist() == [0, 2, 1] and (ended - started).tolist() == [900, 70, 5]
    assert (started[1:] == ended[:-1]).all()


def test_a_packet_waits_for_its_dependencies_in_every_launch():
    builder = ProgramBuilder(SLICE, 1)
    builder.packet(0, 0, stream=1, task=builder.task("task", cycles=5000))
    builder.packet(0, 1, stream=0, after=[0])
    builder.subgraph(0, packet=1).signal(builder.launch_counter())
    once, thrice = (simulate(builder.build(), delays=d) for d in ([[0]], [[0], [0], [777]]))
    (*_, ended), (*_, started, _) = thrice.packet_cycles
    assert 5000 < ended < started < ended + 20
    assert np.abs(thrice.packet_cycles - once.packet_cycles).max() <= 1
    assert np.abs(thrice.result.task_cycles - once.result.task_cycles).max() <= 1


def test_streams_that_want_more_than_an_engine_has_take_turns():
    builder = ProgramBuilder(override_system(SLICE, {"chip.engine.subgraph_slots": 4}), 1)
    for stream in range(3):
        builder.packet(0, stream, stream=stream)
        for _ in range(5):
            builder.subgraph(0, packet=stream).nop()
    assert run_model(builder.build(), trace=True).timeline[1].all()


@pytest.mark.parametrize(
    ("kernel", "step"),
    [(grid.gemm(), 4096), (grid.vector_add(), 72 * 3 * 65536 / (6100 * 0.91 / 1.9))],
)
def test_a_kernels_task_runs_at_its_roofline(kernel, step):
    work = {"kernel": kernel, "steps": 40}
    *_, started, ended = run_model(tasks((0, [], work), (0, [], work))).task_cycles.T
    assert (ended - started).tolist() == pytest.approx([40 * step] * 2, rel=0.02)


def test_only_a_kernel_slows_a_collective():
    def ends(**work):
        return all_reduce_and_task(stream="compute", **work).packet_cycles[:, 3].min()

    assert ends(kernel=grid.vector_add(), steps=60) > 1.3 * ends(time_us=200)


def test_a_wait_sees_what_a_task_writes():
    builder = ProgramBuilder(SLICE, 1)
    flag = builder.buffer("flag", 4, initial=b"")
    task = builder.task("task", cycles=5000, writes=(builder.tensor(flag, "int32"),))
    builder.packet(0, 0, task=task)
    builder.subgraph(0).wait(flag.address, 1)
    assert run_model(builder.build()).cycles > 5000


def test_a_cycle_of_dependencies_names_each_semaphore():
    with pytest.raises(DeviceFault) as error:
        run_model(tasks((1, [], {}), (1, [2], {}), (2, [1], {})))
    assert "waits for the semaphore of stream 2, now 0, to reach 1" in str(error.value)
    assert "waits for the semaphore of stream 1, now 1, to reach 2" in str(error.value)


def dynamic(changes=None):
    collective = Collective(kind="all_to_all_v", group=range(2), dtype="uint8", capacity=4 * MIB)
    return compile_program(collective, override_system(SLICE, changes or {}))


@pytest.mark.parametrize("count", [0, 5000, 4 * MIB])
def test_only_the_real_bytes_are_sent(count):
    sent = simulate(dynamic(), splits=[[0, count], [0, 0]]).sent_bytes.sum(axis=1)
    assert sent.tolist() == pytest.approx([count, 0], abs=256)


def test_the_dispatcher_reads_one_count_at_a_time():
    program = dynamic({"memory.sram.latency_ns": 1000})
    issued, _ = run_model(program, trace=True, splits=[[0, 0], [0, 0]]).timeline
    is_own = np.repeat(program.subgraphs["rank"], program.subgraphs["count"]) == 0
    gaps = np.diff(np.sort(issued[is_own & (program.wqes["spare2"] != 0)]))
    assert len(gaps) and gaps.min() > SLICE.cycles(1000)


def with_field(program, table, field, value):
    rows = getattr(program, table).copy()
    rows[field][-1] = value
    return replace(program, **{table: rows})


TWO_STREAMS = tasks((0, [], {}), (1, [0], {}))


@pytest.mark.parametrize(
    ("program", "options", "cause"),
    [
        (dynamic(), {}, "needs splits"),
        (dynamic(), {"splits": [[0, 5 * MIB], [0, 0]]}, "has room for"),
        (TWO_STREAMS, {"splits": [[0]]}, "takes no splits"),
        (TWO_STREAMS, {"kernel": grid.gemm()}, "own tasks"),
        (replace(TWO_STREAMS, system=FPGA), {}, "chip.streams = 1"),
        (with_field(TWO_STREAMS, "packets", "task", 2), {}, "task 2, which the program lacks"),
        (with_field(TWO_STREAMS, "packets", "packet", 0), {}, "in order"),
        (with_field(TWO_STREAMS, "dependencies", "after", 7), {}, "packet 7, which rank 0 lacks"),
        (tasks((0, [], {"cycles": -1})), {}, "zero or more cycles"),
        (tasks((0, [], {"cycles": 1 << 60})), {}, "the most that the model can count"),
        (tasks((0, [], {"kernel": grid.gemm(), "steps": 0})), {}, "at least one step"),
        (tasks((0, [], {"kernel": grid.gemm(), "steps": 1 << 40})), {}, "too large"),
    ],
)
def test_what_cannot_be_timed_is_refused(program, options, cause):
    with pytest.raises(HcclError, match=cause):
        simulate(program, **options)
