"""What real profilers and converters write, beside the tidy case."""

import json
import shutil
from dataclasses import replace

import pytest

from hccl_compiler.errors import HcclError
from sim.baseline.system import H100
from sim.workloads import load_workload, replay
from tests.workloads import test_chakra as chakra
from tests.workloads.kineto import COMPUTE, NCCL, Gpu, record
from tests.workloads.test_kineto import (
    as_recorded,
    tensor_parallel,
    warned,
    with_collectives_taking,
)
from tests.workloads.traces import call, trace


def collectives(path):
    return [step.collective for step in load_workload(path).steps]


def edit(folder, change):
    for path in folder.glob("*.json"):
        change(document := json.loads(path.read_text()))
        path.write_text(json.dumps(document))


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (b'"stream": 7', b'"memory bandwidth (GB/s)": inf, "stream": 7'),
        (b'"stream": 7', b'"warps per SM": -nan, "occupancy": N/A, "stream": 7'),
        (b'"gemm"', b'"C:\\users\\x.py \\"a\\" \\\\"'),
        (b'"gemm"', b'"layer "a", "b" in \\"'),
        (b'"traceEvents"', b'"traceName": "C:\\users\\x.json", "traceEvents"'),
        (b'"gemm"', b'"ge\x81\xff\x00mm"'),
        (b"}}]}", b"}},\n]}"),
        (b"}}, {", b"}},\n, {"),
        (b"}}, {", b"}}\n {"),
    ],
)
def test_the_profilers_own_slips_in_json_change_nothing(tmp_path, right, wrong):
    raw = record(tmp_path, tensor_parallel, ranks=[0]).text().encode()
    wanted = as_recorded(load_workload(tmp_path)).total_us
    assert right in raw
    (path := tmp_path / "slip.json").write_bytes(raw.replace(right, wrong))
    assert as_recorded(load_workload(path)).total_us == wanted


def test_an_unfinished_execution_trace_says_how_to_finish_it(tmp_path):
    (tmp_path / "t.json").write_bytes(trace(0, 2, [call("allreduce", 4)])[:-2])
    with pytest.raises(HcclError, match=r"cut short.*unregister_callback"):
        load_workload(tmp_path)


@pytest.mark.parametrize(
    "ranks",
    [
        f"[{', '.join(map(str, range(1, 59, 2)))}, ..., 79]",  # of a trace taken on demand
        {str(rank): rank // 2 for rank in range(1, 80, 2)},
    ],
)
def test_the_list_of_groups_is_read_in_each_form(tmp_path, ranks):
    def program(gpu):
        facts = gpu.facts("allreduce", 8, group=range(1, 80, 2))
        facts |= {"Process Group Name": "5", "Process Group Ranks": "[]"}
        gpu.kernel(9, "ncclDevKernel_Generic", **facts)

    groups = [{"pg_name": "5", "pg_size": 40, "ranks": ranks}]
    groups += [{"pg_name": "6", "pg_size": 3, "ranks": "[]"}]
    record(tmp_path, program, 80, [3])
    edit(tmp_path, lambda document: document["distributedInfo"].update(pg_config=groups))
    workload = load_workload(tmp_path)
    assert workload.steps[0].collective.group == tuple(range(1, 80, 2))
    assert not warned(workload, "process group")


def test_each_type_has_its_width_or_a_warning(tmp_path):
    widths = {"UInt16": 2, "long unsigned int": 8, "ComplexHalf": 4, "Float8_e5m2": 1, "Bool": 1}

    def program(gpu):
        for dtype in (*widths, "Posit"):
            gpu.kernel(9, "ncclKernel", **gpu.facts("broadcast", 1, peer=0) | {"dtype": dtype})

    record(tmp_path, program)
    workload = load_workload(tmp_path)
    assert [step.collective.count for step in workload.steps] == [*widths.values(), 1]
    assert len(workload.warnings) == 1 and warned(workload, "1 call", "posit is unknown")


def test_an_execution_trace_completes_splits_that_kineto_cut_short(tmp_path):
    splits = [1] * 30 + [5, 9]

    def program(gpu):
        gpu.collective(9, "all_to_allv", sum(splits), splits=[f"[{'1, ' * 29}..., 9]"] * 2)

    record(tmp_path, program, 32, [0])
    records = [call("all_to_allv", sum(splits), splits=(splits, splits))]
    (tmp_path / "et.json").write_bytes(trace(0, 32, records))
    workload = load_workload(tmp_path)
    assert list(workload.steps[0].collective.splits[0]) == splits
    assert not warned(workload, "cuts long lists")


def test_an_uneven_exchange_of_lists_whose_record_has_no_splits_is_read(tmp_path):
    splits = [[10, 70], [20, 30]]

    def program(gpu, shapes):
        start, sent = gpu.now, splits[gpu.rank]
        gpu.now += 1
        gpu.collective(9, "all_to_all", sum(sent))
        lists = [[[row[gpu.rank]] for row in splits], [[count] for count in sent]]
        args = {"Input Dims": lists, "Input type": ["TensorList"] * 2} if shapes else {}
        gpu.event("cpu_op", "c10d::alltoall_", start, gpu.now - start, **args)

    record(tmp_path, lambda gpu: program(gpu, shapes=True))
    assert collectives(tmp_path)[0].splits == ((10, 70), (20, 30))
    record(tmp_path, lambda gpu: program(gpu, shapes=False))
    assert list(map(sum, collectives(tmp_path)[0].splits)) == [80, 50]
    assert warned(load_workload(tmp_path), "100.0% of the bytes", "estimated")


def test_only_the_device_that_communicates_is_replayed(tmp_path):
    def add_a_device(document):
        other = {"ph": "X", "cat": "kernel", "name": "gemm", "pid": 1, "tid": COMPUTE}
        document["traceEvents"].append(other | {"ts": 1e6, "dur": 3 * 5200})

    record(tmp_path, tensor_parallel, ranks=[0])
    wanted = as_recorded(load_workload(tmp_path)).total_us
    edit(tmp_path, add_a_device)
    workload = load_workload(tmp_path)
    assert as_recorded(workload).total_us == wanted
    assert warned(workload, "drives 2 devices", "device 100", "75% of the kernels' time")


def test_a_launch_from_another_thread_belongs_to_the_call_around_it(tmp_path):
    def renumber(document):
        for event in document["traceEvents"]:
            event["tid"] = -5 if event["cat"] == "cuda_runtime" else event["tid"]
            event["args"].pop("Collective name" * (event["cat"] == "kernel"), None)

    record(tmp_path, tensor_parallel)
    edit(tmp_path, renumber)
    assert [each.count for each in collectives(tmp_path)] == [4096] * 4
    assert not load_workload(tmp_path).skipped


def test_a_batch_takes_all_its_kernels_and_none_of_gloo_s_calls(tmp_path):
    def program(gpu):
        gpu.event("cpu_op", "c10d::barrier", 0, 5)
        gpu.event("user_annotation", "gloo:barrier", 2, 5, thread=2)
        gpu.now = 10
        gpu.batch(100, ("send", 4, 1 - gpu.rank), ("recv", 4, 1 - gpu.rank))
        gpu.kernel(100, "ncclDevKernel_SendRecv(ncclDevComm*)", NCCL)
        for event in gpu.events:  # RCCL has one name for all
            event["name"] = event["name"].replace("SendRecv", "Generic")

    record(tmp_path, program)
    workload = load_workload(tmp_path)
    assert [(op.is_send, op.time_us) for op in as_recorded(workload).ops] == [(True, 203)] * 2
    assert [each.name for each in workload.skipped] == ["c10d::barrier"]


def test_a_kernel_of_a_cuda_graph_is_on_the_group_of_its_stream(tmp_path):
    def program(gpu):
        gpu.collective(9, "allreduce", 8, group=[0, 1])
        gpu.kernel(9, "ncclDevKernel_AllReduce_Sum_bf16_RING_LL", NCCL)
        gpu.events[-2]["name"] = "cudaGraphLaunch"

    groups = [{"pg_name": "[0, 1]", "ranks": [0, 1]}]
    record(tmp_path, program, 4, [0])
    edit(tmp_path, lambda document: document["distributedInfo"].update(pg_config=groups))
    assert [each.group for each in collectives(tmp_path)] == [(0, 1)] * 2
    assert warned(load_workload(tmp_path), "no size", "CUDA graphs")


def test_a_kernel_that_nothing_explains_is_warned_of(tmp_path):
    def program(gpu):
        gpu.collective(9, "allreduce", 8)
        gpu.kernel(9, "rccl_main_kernel", stream=21)

    record(tmp_path, program)
    assert warned(load_workload(tmp_path), "1 x rccl_main_kernel", "says which collective")


def test_a_wait_is_for_the_call_of_its_own_group(tmp_path):
    def program(gpu, time_us=10):
        first = gpu.collective(time_us, "allreduce", 8, group=[0, 1])
        gpu.collective(10, "allreduce", 8, group=[0, 2], stream=21)
        start, facts = gpu.now, gpu.facts("wait", 0, group=[0, 1]) | {"Seq": 1}
        gpu.wait(first)
        gpu.event("cpu_op", "record_param_comms", start, 1, **facts)
        gpu.kernel(1000)

    record(tmp_path, program, 4, [0])
    workload = load_workload(tmp_path)
    slow = with_collectives_taking(workload, 5000).nodes
    nodes = [a if a.stream == "stream 20" else b for a, b in zip(slow, workload.nodes, strict=True)]
    program(truth := Gpu(0, 4), 5000)
    done = as_recorded(replace(workload, nodes=tuple(nodes)))
    assert done.total_us == pytest.approx(truth.end_us, rel=0.02)


def test_records_of_a_device_with_no_kernels_are_warned_of(tmp_path):
    def program(gpu):
        gpu.event("cpu_op", "record_param_comms", 0, 5, **gpu.facts("allreduce", 100))

    record(tmp_path, program)
    assert warned(load_workload(tmp_path), "no GPU's kernels")


def test_an_exchange_that_a_rank_can_end_alone_says_nothing_of_the_clocks(tmp_path):
    def program(gpu):
        gpu.kernel(1 + 5000 * gpu.rank)
        splits = [str([4 * (gpu.rank == other) for other in range(2)])] * 2
        gpu.collective(9, "all_to_allv", 4, splits=splits)

    record(tmp_path, program)
    assert not warned(load_workload(tmp_path), "clocks")


def test_a_monitored_barrier_takes_the_time_of_its_operator(tmp_path):
    record(tmp_path, lambda gpu: gpu.event("cpu_op", "c10d::monitored_barrier_", 0, 70))
    done = as_recorded(load_workload(tmp_path))
    assert (done.ops[0].time_us, round(done.total_us)) == (70, 70)


def test_traces_of_jobs_of_two_sizes_are_refused(tmp_path):
    record(tmp_path, tensor_parallel, 2, [0])
    record(tmp_path, tensor_parallel, 4, [1])
    with pytest.raises(HcclError, match="jobs of 2, 4 ranks"):
        load_workload(tmp_path)


def test_copies_in_a_hidden_folder_do_not_count(tmp_path):
    record(run := tmp_path / ".run", tensor_parallel)
    record(run / ".ipynb_checkpoints", tensor_parallel)
    archive = shutil.make_archive(tmp_path / "packed", "tar", run)
    assert len(collectives(run)) == len(collectives(archive)) == 4


def test_chakra_s_all_to_all_may_differ_in_size_from_rank_to_rank(tmp_path):
    def nodes(rank):
        return [chakra.node(1, chakra.COLLECTIVE, comm_type=6, comm_size=(300, 100)[rank])]

    workload = load_workload(chakra.write(tmp_path, 2, nodes))
    assert list(map(sum, workload.steps[0].collective.splits)) == [300, 100]
    assert warned(workload, "100.0% of the bytes", "estimated")


def test_a_message_from_chakra_s_converter_has_its_peer_among_its_inputs(tmp_path):
    def message(kind, name, peer):
        values = [[[1, 2, 0, 8, 1, "cuda:0"]], [1, True], ["0", "default_pg"], peer, name, [], []]
        return chakra.node(1, kind, comm_size=8) + chakra.field(8, chakra.field(1, str(values)))

    nodes = [[message(chakra.SEND, "send", 2)], [], [message(chakra.RECEIVE, "recv", 0)]]
    assert [each.group for each in collectives(chakra.write(tmp_path, 3, nodes.__getitem__))] == [
        (0, 2)
    ]


def test_chakra_s_groups_may_be_of_one_rank_or_in_the_file_of_the_prefix(tmp_path):
    def nodes(rank):
        return [chakra.node(1, chakra.COLLECTIVE, comm_type=0, comm_size=8, pg_name=f"g{rank}")]

    prefix = chakra.write(tmp_path, 2, nodes)
    assert [each.group for each in collectives(prefix)] == [(0,), (1,)]
    assert len(replay(load_workload(prefix), H100).ops) == 2
    (tmp_path / "job.json").write_text(json.dumps({"g0": [0, 2], "g1": [1, 3]}))
    assert [each.group for each in collectives(prefix)] == [(0, 2), (1, 3)]
