import gzip
import json
import random
import tarfile
from dataclasses import replace

import numpy as np
import pytest

from hccl_compiler.collective import Collective, Kind
from hccl_compiler.errors import HcclError
from sim.baseline.system import H100
from sim.workloads import load_workload, replay
from sim.workloads._workload import Communication, Send
from tests.workloads.kineto import Gpu, record
from tests.workloads.traces import SAMPLES, needs_samples

DLRM = SAMPLES / "kineto" / "dlrm_kineto.tar.gz"


def as_recorded(workload, **options):
    return replay(workload, H100, engine="recorded", **options)


def with_collectives_taking(workload, time_us):
    nodes = [
        replace(node, recorded_us=time_us) if isinstance(node, Communication) else node
        for node in workload.nodes
    ]
    return replace(workload, nodes=tuple(nodes))


def warned(workload, *words):
    return any(all(word in warning for word in words) for warning in workload.warnings)


def data_parallel(gpu, time_us=300, compute_us=1000):
    """Each bucket's AllReduce runs beside the next layer, and the optimizer waits for all."""
    buckets = []
    for _ in range(4):
        gpu.kernel(compute_us)
        buckets.append(gpu.collective(time_us, "allreduce", 4096))
    for bucket in buckets:
        gpu.wait(bucket)
    gpu.kernel(compute_us / 2)
    gpu.synchronize()
    gpu.now += 700
    gpu.kernel(compute_us / 10)


def sharded(gpu, time_us=300, compute_us=1000):
    """Each layer waits for its own AllGather, while that of the next layer runs."""
    gathered = gpu.collective(time_us, "_allgather_base", 64, 128)
    for _ in range(4):
        ahead = gpu.collective(time_us, "_allgather_base", 64, 128)
        gpu.wait(gathered)
        gpu.kernel(compute_us)
        gathered = ahead


def tensor_parallel(gpu, time_us=300, compute_us=1000):
    for _ in range(4):
        gpu.kernel(compute_us)
        gpu.wait(gpu.collective(time_us, "allreduce", 4096))


@pytest.mark.parametrize("sync_events", [False, True])
@pytest.mark.parametrize("program", [data_parallel, sharded, tensor_parallel])
def test_a_trace_predicts_the_same_job_at_other_speeds(tmp_path, program, sync_events):
    record(tmp_path, program, sync_events=sync_events)
    workload = load_workload(tmp_path)
    assert warned(workload, "which stream waits") != sync_events
    for time_us, scale in [(300, 1), (20, 1), (5000, 1), (300, 0.25), (2000, 3)]:
        program(truth := Gpu(), time_us, 1000 * scale)
        done = as_recorded(with_collectives_taking(workload, time_us), compute_scale=scale)
        assert done.total_us == pytest.approx(truth.end_us, rel=0.02)


def test_each_collective_has_the_facts_of_its_kernel(tmp_path):
    splits = np.array([[1, 2, 3, 4], [0, 5, 6, 1], [7, 8, 0, 2], [1, 1, 1, 9]])

    def program(gpu):
        sent, got = splits[gpu.rank].tolist(), splits[:, gpu.rank].tolist()
        gpu.collective(9, "all_to_allv", 8 * sum(sent), 8 * sum(got), splits=(str(sent), str(got)))
        gpu.collective(9, "_reduce_scatter_base", 40, 10)
        gpu.collective(9, "all_gather", 10 + gpu.rank, 4 * (10 + gpu.rank))
        gpu.collective(9, "broadcast", 7, peer=2)
        gpu.collective(9, "allreduce", 5, group=range(gpu.rank % 2, 4, 2), stream=30 + gpu.rank)
        gpu.runtime("cudaDeviceSynchronize")

    def wanted(kind, group=range(4), **fields):
        return Collective(kind=kind, group=group, dtype="bf16", **fields)

    record(tmp_path, program, 4, sync_events=True)
    workload = load_workload(tmp_path)
    assert [step.collective for step in workload.steps] == [
        wanted(Kind.ALL_TO_ALL_V, splits=8 * splits),
        wanted(Kind.REDUCE_SCATTER, count=10),
        wanted(Kind.ALL_TO_ALL_V, splits=[[share] * 4 for share in (10, 11, 12, 13)]),
        wanted(Kind.BROADCAST, count=7, root=2),
        wanted(Kind.ALL_REDUCE, (0, 2), count=5),
        wanted(Kind.ALL_REDUCE, (1, 3), count=5),
    ]
    assert workload.warnings == ()


def test_lists_that_the_profiler_cut_short_are_filled_in(tmp_path):
    def program(gpu):
        facts = gpu.facts("all_to_allv", 640, splits=[f"[{'10, ' * 30}...]"] * 2)
        facts["Process Group Ranks"] = f"[{', '.join(map(str, range(29)))}, ..., 63]"
        gpu.kernel(9, "ncclDevKernel_SendRecv", **facts)

    record(tmp_path, program, 64, [3])
    workload = load_workload(tmp_path)
    assert np.array_equal(workload.steps[0].collective.splits, np.full((64, 64), 10))
    assert warned(workload, "cuts long lists", "100.0% of the bytes")


def test_the_messages_of_a_batch_run_side_by_side(tmp_path):
    def ring(gpu):
        after, before = (gpu.rank + 1) % 4, (gpu.rank - 1) % 4
        gpu.kernel(500)
        messages = [("send", 100, after), ("recv", 100, before)]
        gpu.wait(gpu.batch(200, *messages, ("send", 30, before), ("recv", 30, after)))
        gpu.kernel(500)

    gpu = record(tmp_path, ring, 4)
    workload = load_workload(tmp_path)
    sends = [node.step.collective for node in workload.nodes if isinstance(node, Send)]
    assert {(*each.group, each.splits[0][1]) for each in sends} == {
        (rank, (rank + way) % 4, count) for rank in range(4) for way, count in ((1, 100), (-1, 30))
    }
    assert as_recorded(workload).total_us == pytest.approx(gpu.end_us, rel=0.01)
    slower = as_recorded(workload, slow={1: 3})
    assert slower.total_us == pytest.approx(gpu.end_us + 2000, rel=0.01)


def test_untraced_ranks_do_as_the_traced_one_on_every_group_of_its_axis(tmp_path):
    def program(gpu):
        gpu.kernel(1000)
        gpu.wait(gpu.collective(50, "allreduce", 8, group=[4, 5]))
        gpu.wait(gpu.collective(50, "allreduce", 8, group=[1, 3, 5, 7]))

    record(tmp_path, program, 8, [5])
    workload = load_workload(tmp_path)
    found = [node.collectives for node in workload.nodes if isinstance(node, Communication)]
    assert [sorted(each.group for each in node) for node in found] == [
        [(0, 1), (2, 3), (4, 5), (6, 7)],
        [(0, 2, 4, 6), (1, 3, 5, 7)],
    ]
    done = as_recorded(workload)
    assert (done.compute_us, done.waiting_us) == (1000, 0)
    assert warned(workload, "No record from 7 of the ranks")


def test_a_clock_that_is_wrong_is_not_taken_for_a_late_rank(tmp_path):
    record(tmp_path, tensor_parallel, ranks=[0])
    gpu = record(tmp_path, tensor_parallel, ranks=[1], clock_us=-80_000)
    workload = load_workload(tmp_path)
    assert as_recorded(workload).total_us == pytest.approx(gpu.end_us, rel=0.01)
    assert warned(workload, "clocks differ by up to 80,000 us")


def two_steps(gpu, first=3):
    for number in (first, first + 1):
        start = gpu.now
        gpu.kernel(1000 * number)
        gpu.wait(gpu.collective(50, "allreduce", number))
        gpu.synchronize()
        gpu.step(number, start)


def test_a_step_is_chosen_among_all_the_files_of_a_run(tmp_path):
    record(tmp_path / "first", two_steps)
    assert [s.collective.count for s in load_workload(tmp_path).steps] == [3, 4]
    record(tmp_path / "later", lambda gpu: two_steps(gpu, 8))
    for step in (3, 4, 9):
        workload = load_workload(tmp_path, step=step)
        assert [each.collective.count for each in workload.steps] == [step]
        assert as_recorded(workload).compute_us == 1000 * step
    with pytest.raises(HcclError, match="no step 5; its steps are 3, 4, 8, 9"):
        load_workload(tmp_path, step=5)
    with pytest.raises(HcclError, match="such as --step 8"):
        load_workload(tmp_path)


def test_what_has_no_size_or_no_kernel_is_warned_of(tmp_path):
    def program(gpu):
        gpu.kernel(9, "ncclKernel_AllReduce_RING_LL_Sum_float")
        gpu.collective(9, "allreduce", 300)
        gpu.event("cpu_op", "record_param_comms", gpu.now, 5, **gpu.facts("allreduce", 100))

    record(tmp_path, program)
    workload = load_workload(tmp_path)
    assert len(workload.steps) == 2
    assert warned(workload, "For 1 call", "no size", "record_shapes=True")
    assert warned(workload, "leave out 1 x allreduce (25.0% of the bytes)", "no kernel")


def test_a_host_that_is_never_seen_to_wait_is_warned_of(tmp_path):
    def program(gpu):
        tensor_parallel(gpu)
        gpu.now = gpu.end_us
        gpu.step(1, 0)

    record(tmp_path, program)
    assert warned(load_workload(tmp_path), "never shows the host waiting")


def test_a_timeline_beside_the_traces_is_not_taken_for_a_rank(tmp_path):
    record(tmp_path, tensor_parallel)
    (tmp_path / "step.json").write_text('{"traceEvents": []}')
    workload = load_workload(tmp_path)
    assert workload.ranks == 2
    assert warned(workload, "left out", "step.json")


def test_what_our_backend_could_not_record_or_reduce_is_warned_of(tmp_path):
    def program(gpu):
        for number, op in ((1, "SUM"), (3, "PRODUCT")):
            facts = f"id={number} collective=all_reduce group=0 ranks=0,1 async=0 op={op}"
            name = f"mtia:call {facts} dtype=float32 count=8 in=8 out=8"
            gpu.event("user_annotation", name, 10 * number, 1)

    record(tmp_path, program)
    workload = load_workload(tmp_path)
    assert warned(workload, "50.0% of the bytes", "no PRODUCT")
    assert warned(workload, "profiler did not see")


def test_a_trace_reads_alike_however_it_was_saved(tmp_path):
    text = record(tmp_path / "run", data_parallel, ranks=[0]).text()
    wanted = as_recorded(load_workload(tmp_path / "run")).total_us
    unmeasured = {"ph": "X", "cat": "kernel", "name": "gemm", "ts": 0, "dur": 0}
    for name, raw in {
        "packed.json.gz": gzip.compress(text.encode()),
        "no-suffix": text.encode(),
        "powershell.json": text.encode("utf-16"),
        "no-value.json": text.replace('Description": ""', 'Description": ').encode(),
        "unmeasured.json": text.replace("[{", f"[{json.dumps(unmeasured)}, {{").encode(),
        "line-break.json": text.replace("gemm", "ge\nmm").encode(),
    }.items():
        (tmp_path / name).write_bytes(raw)
        assert as_recorded(load_workload(tmp_path / name)).total_us == wanted, name


def test_no_wrong_value_in_a_trace_gives_a_traceback(tmp_path):
    def program(gpu):
        two_steps(gpu)
        gpu.wait(gpu.batch(9, ("send", 4, 1 - gpu.rank), ("recv", 4, 1 - gpu.rank)))
        gpu.collective(9, "all_to_allv", 4, splits=("[2, 2]", "[2, 2]"))

    text, rng, refused = record(tmp_path, program, sync_events=True).text(), random.Random(1), 0
    for _ in range(300):
        document = json.loads(text)
        event = rng.choice(document["traceEvents"])
        holder = rng.choice([document, document["distributedInfo"], event, *[event["args"]] * 5])
        wrong = rng.choice([None, -1, 0, 3, 1.5, 1e999, 10**30, "x", [], [[]], {}])
        holder[rng.choice(list(holder) or ["x"])] = wrong
        (tmp_path / "host_98.pt.trace.json").write_text(json.dumps(document))
        try:
            as_recorded(load_workload(tmp_path))
        except HcclError:
            refused += 1
    assert refused > 30


@needs_samples
def test_the_dlrm_sample_replays_as_it_was_recorded():
    with tarfile.open(DLRM) as archive:
        files = [archive.extractfile(each) for each in archive if each.isreg()]
        ranks = [json.load(file)["traceEvents"] for file in files]
    steps = [e for events in ranks for e in events if e.get("name") == "ProfilerStep#10"]
    begin_us = min(step["ts"] for step in steps)
    step_us = max(step["ts"] + step["dur"] for step in steps) - begin_us
    kernels = [
        sorted((e["ts"], e["dur"]) for e in events if e.get("name", "").startswith("ncclKernel"))
        for events in ranks
    ]
    starts, times = np.array(kernels).T
    last_us = np.take_along_axis(times, starts.argmax(axis=1)[:, None], axis=1).sum()

    workload = load_workload(DLRM, step=10)
    done = as_recorded(workload)
    assert done.total_us == pytest.approx(step_us, rel=0.005)
    assert [op.start_us for op in done.ops] == pytest.approx(starts.max(axis=1) - begin_us, abs=30)
    moving_us = sum(op.time_us for op in done.ops)
    assert done.waiting_us / (done.waiting_us + moving_us) == pytest.approx(
        1 - last_us / times.sum(axis=0).mean(), abs=0.005
    )
    # The starts come from the graph: when collectives are slow, they follow each other.
    slow = as_recorded(with_collectives_taking(workload, 10_000))
    assert 80_000 < slow.total_us < 80_000 + step_us
    # And the early ranks' hosts mostly waited, so a common start saves most of the delay.
    nodes = [replace(n, time_us=0) if n.name == "late start" else n for n in workload.nodes]
    together = as_recorded(replace(workload, nodes=tuple(nodes)))
    late_us = max(step["ts"] for step in steps) - begin_us
    assert step_us - late_us <= together.total_us < step_us - 0.75 * late_us


@needs_samples
def test_an_execution_trace_gives_the_dlrm_sample_its_splits():
    execution = SAMPLES / "pytorch-et" / "dlrm_pytorch_et.tar.gz"
    joined = load_workload([DLRM, execution])
    assert [step.collective for step in joined.steps] == [
        step.collective for step in load_workload(execution).steps
    ]
    assert not warned(joined, "splits")
    assert as_recorded(joined).compute_us > 0


@needs_samples
def test_the_sampled_traces_of_128_ranks_keep_their_ten_kernels():
    paths = [SAMPLES / "kineto" / f"sampled_rank-{rank}.json.gz" for rank in (0, 1)]
    for path in paths:
        workload = load_workload(path)
        streams = {node.stream for node in workload.nodes if isinstance(node, Communication)}
        assert (workload.ranks, len(workload.steps), len(streams)) == (128, 10, 2)
    # The sampling kept only five collectives on both ranks.
    both = load_workload(paths)
    assert len(replay(both, H100).ops) == 15
    assert warned(both, "For 5 calls", "no record of it")
