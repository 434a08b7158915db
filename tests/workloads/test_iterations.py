"""Graphs whose times can be worked out by hand, on every system and by every method."""

from dataclasses import replace
from functools import cache, partial
from itertools import pairwise

import pytest

from hccl_compiler import Collective, HcclError
from hccl_compiler.system import SLICE
from sim import load_any_system, time_collective
from sim.workloads import Step, Workload, replay
from sim.workloads._workload import Receive
from tests.workloads.graphs import collective, compute, graph, send

H100 = load_any_system("h100")
MIB = 1 << 20
near = partial(pytest.approx, rel=0.01)


class Target:
    """A way to replay, with a size at which its links are the bottleneck."""

    def __init__(self, system, size, **options):
        self.system, self.size, self.options = system, size, options

    def __call__(self, *nodes, **options):
        found = replay(graph(*nodes), self.system, **self.options, **options)
        assert found.method == self.options.get("method", "flows")
        path = found.critical_path
        assert path[0].start_us == 0 and path[-1].end_us == found.total_us
        assert all(one.end_us == other.start_us for one, other in pairwise(path))
        return found

    @property
    def alone_us(self):
        """Of an AllReduce on two ranks, by the code that times single collectives."""
        return _alone_us(self.system, self.size)


@cache
def _alone_us(system, size):
    return time_collective(Collective.of_size("all_reduce", 2, size), system).time_us


TARGETS = {
    "whole": Target(SLICE, 16 * MIB, method="whole"),
    "flows": Target(SLICE, 16 * MIB, method="flows"),
    "h100": Target(H100, 4096 * MIB),
}


@pytest.fixture(params=TARGETS)
def run(request):
    return TARGETS[request.param]


@pytest.mark.parametrize("ratio", [0.5, 2])
def test_compute_beside_a_collective_takes_the_longer(run, ratio):
    task_us = ratio * run.alone_us
    found = run(compute(task_us), collective(run.size, stream="network"))
    assert found.total_us == near(max(task_us, run.alone_us))
    assert found.compute_us == near(task_us)
    assert found.exposed_us == near(max(run.alone_us - task_us, 0), abs=1)
    assert found.critical_path[-1].kind == ("compute" if ratio > 1 else "communication")


@pytest.mark.parametrize("placing", [{}, {"stream": "network", "after": (0,)}])
def test_compute_before_a_collective_takes_the_sum(run, placing):
    found = run(compute(100), collective(run.size, **placing))
    assert found.total_us == near(100 + run.alone_us)
    assert (found.exposed_us, found.ops[0].time_us) == near((run.alone_us, run.alone_us))
    assert (found.ops[0].start_us, found.ops[0].end_us) == near((100, found.total_us))
    assert [each.kind for each in found.critical_path] == ["compute", "communication"]


def test_a_slow_rank_delays_all(run):
    found = run(compute(100), collective(run.size), compute(10), slow={1: 3})
    assert found.total_us == near(300 + run.alone_us + 30)
    assert found.spans["end_us"][-2] == near(300 + run.alone_us + 10)  # rank 0
    assert found.waiting_us == near(200 / 2)
    assert found.compute_us == near((110 + 330) / 2)
    assert found.idle_us == pytest.approx(20 / 2, abs=1)
    assert found.ops[0].time_us == near(run.alone_us)
    assert found.critical_path[0].rank == 1


def test_two_collectives_on_the_same_links_share_them(run):
    found = run(collective(run.size, stream="a"), collective(run.size, stream="b"))
    assert [op.time_us for op in found.ops] == near([2 * run.alone_us] * 2, rel=0.03)


def test_collectives_of_different_ranks_share_nothing(run):
    found = run(collective(run.size, (0, 1)), collective(run.size, (2, 3)))
    assert found.total_us == near(run.alone_us)


def test_repeats_add_up(run):
    found = run(compute(7, repeat=4), collective(run.size, repeat=3))
    assert found.total_us == near(28 + 3 * run.alone_us)


def test_the_grid_runs_one_task_at_a_time(run):
    found = run(compute(30, stream="a"), compute(50, stream="b"))
    assert (found.total_us, found.compute_us) == near((80, 80))


def test_a_send_holds_up_only_what_waits_for_it(run):
    """Rank 1 computes while the data travels, though the send is the earlier row of its stream."""
    found = run(send(run.size, (0, 1)), compute(20, [1]), compute(50, [1], after=(0,)))
    _, arrival, free, dependent = found.spans
    assert free["end_us"] == near(20, abs=0.5)
    assert dependent["start_us"] == near(arrival["end_us"])
    assert found.total_us == near(found.ops[0].time_us + 50)


def test_a_send_needs_nothing_of_a_busy_receiver(run):
    alone_us = run(send(run.size, (0, 1))).total_us
    found = run(compute(3 * alone_us, [1]), send(run.size, (0, 1)), compute(9, [1], after=(1,)))
    assert found.ops[0].end_us == near(alone_us)
    assert found.total_us == near(3 * alone_us + 9)


@pytest.mark.parametrize("onward", [(1, 0), (1, 2)])
def test_a_rank_sends_and_receives_at_once(run, onward):
    alone_us = run(send(run.size, (0, 1))).total_us
    both = run(send(run.size, (0, 1)), send(run.size, onward))
    assert both.total_us == near(alone_us, rel=0.03)


def test_a_gather_on_h100_leaves_most_of_each_senders_link_free():
    """Each of 7 senders uses a seventh of its link, so a send beside it gets the other six."""
    run = TARGETS["h100"]
    other = send(run.size // 8, (1, 2), stream="other")
    found = run(collective(run.size, range(8), kind="gather"), other)
    assert found.ops[1].time_us == near(run(other).total_us * 7 / 6)


def test_a_recorded_receive_holds_its_send_back(run):
    receive = Receive(name="recv", ranks=(1,), send=0)
    found = run(send(run.size, (0, 1)), compute(500, [1]), receive)
    assert found.ops[0].start_us == near(500)
    assert found.waiting_us == near(500 / 2)


def test_a_pipeline_has_its_bubble(run):
    """With 3 stages and 4 batches, the last stage ends after 3 + 4 - 1 turns."""
    nodes, sent = [], {}
    for batch in range(4):
        for stage in range(3):
            nodes.append(compute(10_000, [stage], after=sent.get((batch, stage), ())))
            if stage < 2:
                sent[batch, stage + 1] = (len(nodes),)
                nodes.append(send(64, (stage, stage + 1), stream="p", after=(len(nodes) - 1,)))
    found = run(*nodes)
    assert (found.total_us, found.idle_us) == near((60_000, 20_000))


def test_jitter_is_seeded_bounded_and_the_same_everywhere(run):
    nodes = compute(1000, range(8)), compute(1000, range(8))

    def times(target, seed):
        spans = target(*nodes, jitter=0.2, seed=seed).spans
        return (spans["end_us"] - spans["start_us"]).tolist()

    first = times(run, 1)
    assert 800 <= min(first) < 950 and 1050 < max(first) <= 1200
    assert first == near(times(TARGETS["h100"], 1), rel=1e-4)
    assert first != near(times(run, 2))


def test_the_scale_of_compute_leaves_the_host_alone(run):
    found = run(compute(100), compute(40, unit="host"), compute_scale=0.5)
    assert (found.total_us, found.compute_us) == near((90, 50))


@pytest.mark.parametrize("method", ["whole", "flows"])
def test_a_task_that_memory_limits_shares_it_with_a_send(method):
    """The memory is busy throughout, so the bytes of the two add up."""
    hbm = replace(SLICE.memory.hbm, gb_per_s=400)
    run = Target(replace(SLICE, memory=replace(SLICE.memory, hbm=hbm)), 0, method=method)
    task = compute(None, memory_bytes=400e6)
    assert run(task).total_us == near(1000)
    found = run(task, send(4 * MIB, (0, 1), stream="network"))
    assert found.total_us == near(1000 + 4 * MIB / 400e3, rel=0.001)


def test_a_result_that_rests_on_the_units_of_a_collective_says_so():
    run = TARGETS["h100"]
    task = compute(None, flops=990e6 * 1000)  # 1,000 us at the peak of bf16
    beside = run(task, collective(run.size, stream="network"))
    assert beside.compute_us == near(1000 * 132 / (132 - 24))
    assert "assumed" in beside.as_json()["notes"][0] and "collective_units" in beside.notes[0]
    before = run(task, collective(run.size))
    assert (before.compute_us, before.notes) == (near(1000), ())


@pytest.mark.parametrize(("kind", "warns"), [("gather", True), ("all_gather", False)])
def test_h100_warns_where_it_holds_a_member_that_could_go(kind, warns):
    nodes = compute(1000, [3]), collective(MIB, range(4), kind=kind), compute(1000, [1])
    assert any("too long" in each for each in replay(graph(*nodes), H100).warnings) == warns


def _on_streams(count):
    return graph(compute(1), *(collective(4096, stream=f"s{each}") for each in range(count)))


@pytest.mark.parametrize(("streams", "method"), [(5, "whole"), (9, "flows")])
def test_the_model_warns_of_more_streams_than_the_chip_has(streams, method):
    found = replay(_on_streams(streams), SLICE)
    assert found.method == method
    assert any(f"has {streams} streams of communication" in each for each in found.warnings)


def test_many_streams_share_evenly_up_to_their_limit():
    sends = [send(1 << 30, (0, 1), stream=str(each)) for each in range(257)]
    alone_us = replay(graph(sends[0]), H100).total_us
    assert replay(graph(*sends[:256]), H100).total_us == near(256 * alone_us, rel=0.02)
    with pytest.raises(HcclError, match="257 streams of communication, and the limit is 256"):
        replay(graph(*sends), H100)


def test_a_stream_of_compute_is_not_one_too_many():
    assert replay(_on_streams(4), SLICE).warnings == ()


@pytest.mark.parametrize("engine", ["rtl", "reference"])
def test_the_rtl_refuses_more_streams_than_the_chip_has(engine):
    with pytest.raises(HcclError, match=r"5 streams of communication.*chip.streams = 4"):
        replay(_on_streams(5), SLICE, engine=engine)


@pytest.mark.parametrize(
    ("node", "options", "message"),
    [
        (compute(1e8), {"engine": "rtl"}, "too long for the RTL"),
        (collective(1 << 30, repeat=10**6), {"engine": "reference"}, "GB of memory"),
        (collective(64, repeat=10**9), {"method": "whole"}, "too large to run as one program"),
        (compute(1), {"method": "hole"}, "whole"),
        (collective(64), {"engine": "recorded"}, "no recorded time"),
    ],
)
def test_what_cannot_run_is_refused_at_once(node, options, message):
    with pytest.raises(HcclError, match=message):
        replay(graph(node), SLICE, **options)


def test_a_bad_row_is_named():
    node = collective(4096, kind="all_to_all", name="mine")
    with pytest.raises(HcclError, match="mine on slice"):
        replay(graph(replace(node, step=replace(node.step, algorithm="tree"))), SLICE)


@pytest.mark.parametrize("system", [SLICE, H100])
def test_a_deadlock_names_who_waits(system):
    receives = (Receive(name=f"recv {n}", ranks=(1 - n,), send=n) for n in (0, 1))
    with pytest.raises(HcclError, match=r"deadlock(.|\n)*on rank 1, 'send'"):
        replay(graph(send(64, (0, 1)), send(64, (1, 0)), *receives), system)


def test_the_recorded_engine_takes_what_was_measured():
    found = replay(
        graph(
            compute(30, [0], unit="host"),
            compute(100, unit="recorded"),
            compute(60, unit="recorded", stream="other"),
            collective(64, recorded_us=25),
        ),
        H100,
        engine="recorded",
    )
    assert (found.total_us, found.waiting_us, found.compute_us) == (155, 30 / 2, (130 + 100) / 2)
    assert [each.kind for each in found.critical_path] == ["host", "compute", "communication"]


def test_recorded_kernels_overlap_on_a_chip_too():
    kernels = (compute(100, unit="recorded", stream=stream) for stream in "ab")
    found = replay(graph(*kernels, collective(4096, stream="a")), SLICE)
    assert found.method == "flows" and 100 < found.total_us < 110


def test_a_plain_list_adds_up_its_steps_timed_alone():
    step = Step(name="sum", collective=Collective.of_size("all_reduce", 2, 4096), repeat=3)
    found = replay(Workload(name="plain", steps=(step, step)), SLICE)
    assert found.method == "alone"
    assert found.total_us == pytest.approx(6 * _alone_us(SLICE, 4096))


def test_the_rtl_runs_the_graph_that_the_model_does():
    workload = graph(
        compute(2),
        collective(64 << 10, stream="a", after=(0,)),
        send(32 << 10, (0, 1), stream="b"),
        compute(None, memory_bytes=15e6),
        compute(1, after=(1, 2)),
    )
    rtl, reference, model = (
        replay(workload, SLICE, engine=engine, slow={1: 1.5})
        for engine in ("rtl", "reference", "model")
    )
    assert (rtl.wrong, reference.wrong, model.wrong) == (0, 0, None)
    assert rtl.method == "whole" and reference.total_us == model.total_us
    for column in ("ready_us", "start_us", "end_us"):
        assert model.spans[column] == pytest.approx(rtl.spans[column], rel=0.05, abs=0.1)
