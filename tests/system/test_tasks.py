"""The native harness's grid: tasks take their time, load memory, and apply their functions."""

from dataclasses import replace

import numpy as np
import pytest

from hccl_compiler import HcclError, ProgramBuilder
from hccl_compiler.graph import Graph, compile_graph
from hccl_compiler.grid import PES, Kernel, gemm, vector_add
from hccl_compiler.system import SLICE
from hccl_compiler.system_file import override_system
from rtl.spec.work import Status
from sim import DeviceFault, RtlOptions, RtlSession, run_program
from sim.host import setup
from sim.host.driver import MemoryDamage
from sim.reference.scoreboard import seeded_inputs

PATIENCE = 4000
HBM_LATENCY = SLICE.cycles(SLICE.memory.hbm.latency_ns)


@pytest.fixture(scope="module")
def session():
    with RtlSession(SLICE, 2, options=RtlOptions(patience_cycles=PATIENCE)) as session:
        yield session


def pipeline(function=lambda rank, x: x + rank, time_us=1):
    """A task feeds an AllReduce in another stream, whose result a second task doubles."""
    graph = Graph(SLICE, 2)
    x = graph.input("x", 500, "int32")
    y, z = (graph.tensor(name, 500, "int32") for name in "yz")
    graph.compute("first", reads=x, writes=y, time_us=time_us, function=function)
    total = graph.all_reduce(y, stream="comm")
    graph.compute("second", reads=total, writes=z, time_us=0, function=lambda _, t: 2 * t)
    return compile_graph(graph)


def output(result, name):
    return result.outputs[[tensor.name for tensor in result.program.tensors].index(name)]


def durations(result):
    return (result.task_cycles[:, 3] - result.task_cycles[:, 2]).tolist()


def test_tasks_feed_a_collective_and_use_its_result(session):
    x = np.arange(500, dtype=np.int32)
    result = session.run(pipeline(), [[x, 10 * x]])
    assert result.wrong == 0
    assert all(np.array_equal(z, 2 * (11 * x + 1)) for z in output(result, "z"))
    assert result.task_cycles[:, :2].tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]
    assert durations(result) == [1900, 0] * 2


def test_the_grid_runs_one_task_at_a_time_in_the_order_of_arrival(session):
    builder = ProgramBuilder(SLICE, 2)
    for packet, (stream, cycles) in enumerate([(0, 900), (0, 7), (1, 500), (2, 0)]):
        builder.packet(1, packet, stream=stream, task=builder.task(f"t{packet}", cycles=cycles))
    result = session.run(builder.build())
    ranks, tasks, starts, ends = result.task_cycles.T.tolist()
    assert (ranks, tasks, durations(result)) == ([1] * 4, [0, 2, 3, 1], [900, 500, 0, 7])
    assert starts[1:] == ends[:-1]
    assert 0 < starts[0] < 400 and ends[-1] < result.cycles < ends[-1] + 50
    assert result.bottleneck == "grid"


def test_a_task_that_outlasts_patience_is_no_fault_for_the_rank_that_waits(session):
    program = pipeline(time_us=[0, 15])
    assert session.run(program).cycles > 6 * PATIENCE
    assert session.run(program, repeat=2).wrong == 0


def test_a_watchdog_that_would_be_too_short_for_the_tasks_is_turned_off():
    assert setup.watchdog_cycles(pipeline(time_us=2e6), PATIENCE) == 0


def kernel_alone(kernel, steps):
    graph = Graph(SLICE, 1)
    graph.compute("kernel", kernel=kernel, steps=steps)
    return run_program(compile_graph(graph))


def test_a_kernel_alone_runs_at_its_roofline():
    computing = kernel_alone(Kernel(name="k", compute_cycles=300, hbm_read=640), steps=10)
    assert durations(computing) == [pytest.approx(HBM_LATENCY + 10 * 300, abs=30)]

    moving = kernel_alone(vector_add(8192), steps=10)
    moved = PES * 10 * 3 * 8192 / (SLICE.memory.hbm.gb_per_s * 1e9) * SLICE.chip.clock_hz
    assert durations(moving) == [pytest.approx(moved + HBM_LATENCY, rel=0.01)]
    assert moving.utilisation["HBM"] == pytest.approx(moved / moving.cycles)


def test_only_a_kernel_that_memory_limits_and_a_collective_slow_each_other():
    system = override_system(SLICE, {"memory.hbm.gb_per_s": 1500})

    def cycles(kernel=None, steps=1, count=0):
        graph = Graph(system, 2)
        if kernel:
            graph.compute("kernel", kernel=kernel, steps=steps, stream="compute")
        if count:
            graph.all_reduce(graph.input("x", count), algorithm="direct")
        result = run_program(compile_graph(graph), trace=True)
        assert result.wrong == 0
        return kernel and durations(result)[0], count and result.timeline[1].max()

    _, alone = cycles(count=1 << 16)
    for kernel, steps, slowed in [(gemm(depth=8), 16, False), (vector_add(4096), 12, True)]:
        task, collective = cycles(kernel, steps, 1 << 16)
        assert (task > 1.01 * cycles(kernel, steps)[0]) == slowed
        assert (collective > 1.3 * alone) == slowed


def test_threads_and_clock_gates_change_nothing():
    graph = Graph(SLICE, 3)
    x = graph.input("x", 9000)
    y = graph.tensor("y", 9000)
    graph.compute("copy", reads=x, writes=y, time_us=[0, 0.7, 1.3], function=lambda _, x: x)
    graph.compute("load", kernel=vector_add(4096), steps=9)
    graph.all_reduce(y, stream="a")
    graph.all_gather(x, stream="b")
    program = compile_graph(graph)

    def seen(**options):
        result = run_program(
            program, repeat=2, skew_us=1, trace=True, options=RtlOptions(**options)
        )
        assert result.wrong == 0
        times = [each.tolist() for each in (result.task_cycles, *result.timeline)]
        return result.launch_cycles, result.counters, times

    assert seen(threads=1) == seen(threads=3) == seen(open_gates=True)


@pytest.mark.parametrize("repeat", [1, 3])
def test_a_function_that_raises_is_named_and_leaves_the_chips_usable(session, repeat):
    def function(rank, x):
        return x + 1 // (1 - rank)

    with pytest.raises(HcclError, match="task 'first' on rank 1 raised ZeroDivisionError"):
        session.run(pipeline(function), repeat=repeat)
    assert session.run(pipeline()).wrong == 0


def test_a_missing_function_is_refused_before_the_launch(session):
    with pytest.raises(HcclError, match="task 'first' needs the function"):
        session.run(replace(pipeline(), functions={}))
    assert not session.driver._chips.running


@pytest.mark.parametrize("work", [{"cycles": -1}, {"kernel": vector_add(), "steps": 2**64}])
def test_a_task_of_an_impossible_length_is_refused(session, work):
    program = pipeline()
    with pytest.raises(HcclError, match="task 'first' must have from"):
        session.run(replace(program, tasks=(replace(program.tasks[0], **work), program.tasks[1])))


def test_a_run_that_was_interrupted_in_a_function_can_be_followed_by_another(session):
    def function(rank, x):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        session.run(pipeline(function))
    assert session.run(pipeline()).wrong == 0


def test_a_fault_cancels_the_tasks_that_are_outstanding(session):
    builder, applied = ProgramBuilder(SLICE, 2), []
    for rank in range(2):
        for stream, work in enumerate(
            [{"kernel": vector_add(), "steps": 10**6}, {"cycles": 2**40}]
        ):
            task = builder.task(f"t{rank}{stream}", lambda rank: applied.append(rank), **work)
            builder.packet(rank, stream, stream=stream, task=task)
    builder.packet(1, 2, stream=3)
    builder.subgraph(1, packet=2).set(1 << 50, 1)
    began = session.cluster.cycle
    with pytest.raises(DeviceFault) as caught:
        session.run(builder.build())
    fault = caught.value.faults[1]
    assert (fault.status, fault.stream) == (Status.MEMORY_ERROR, 3)
    assert session.cluster.cycle - began < 10_000
    assert (session.run(pipeline()).wrong, applied) == (0, [])


def test_a_task_that_overwrites_an_input_is_caught(session):
    program = pipeline()
    inputs = seeded_inputs(program, 1)
    program = replace(program, tasks=(program.tasks[0], replace(program.tasks[1], writes=(0,))))
    with pytest.raises(MemoryDamage, match="changed the input of tensor 'x'"):
        session.run(program, inputs)
