"""The columns that make a table a graph, the builder behind them, and saving a workload."""

import numpy as np
import pytest

from hccl_compiler.errors import HcclError
from sim.baseline.system import H100
from sim.workloads import WorkloadBuilder, load_workload, replay, save_workload
from tests.readers.saved import saved_in_every_way

MESH = "tp=2,pp=2,dp=2"
TABLE = """\
name,collective,size,time_us,flops,memory_bytes,group,where,to,stream,after,skew
début,compute,,400,,,,pp=0,,,,
sum,all_reduce,16M,,,,tp,pp=0,,,,
output,send,8M,,,,,pp=0,pp=1,pipeline,sum,
second,compute,,,1.5e11,64M,,pp=1,,,output,
experts,all_to_all_v,4M,,,,tp,pp=1,,,,1
gradients,all_reduce,64M,,,,dp,,,data,début+second,
optimizer,compute,,120.5,,,,,,,gradients,
"""


def described(workload):
    return [repr(node) for node in workload.nodes]


def groups(node):
    return [each.group for each in node.collectives]


def test_every_column_reaches_its_node(load):
    workload = load(TABLE, mesh=MESH)
    first, total, output, second, experts, gradients, optimizer = workload.nodes
    assert (workload.ranks, workload.warnings) == (8, ())
    assert (first.ranks, first.time_us, first.stream) == ((0, 1, 4, 5), 400, "main")
    assert groups(total) == [(0, 1), (4, 5)]
    assert (groups(output), output.stream) == ([(0, 2), (1, 3), (4, 6), (5, 7)], "pipeline")
    assert output.collectives[0].splits == ((0, 2 << 20), (0, 0))
    assert (second.flops, second.memory_bytes, second.after) == (1.5e11, 64 << 20, (2,))
    assert groups(experts) == [(2, 3), (6, 7)]
    assert (groups(gradients), gradients.after) == ([(0, 4), (1, 5), (2, 6), (3, 7)], (0, 3))
    assert (optimizer.ranks, optimizer.time_us) == (tuple(range(8)), 120.5)


@saved_in_every_way
def test_a_graph_is_read_however_it_was_saved(load, save):
    assert described(load(save(TABLE), mesh=MESH)) == described(load(TABLE, mesh=MESH))


def test_python_builds_what_the_table_says(load):
    job = WorkloadBuilder(mesh={"tp": 2, "pp": 2, "dp": 2})
    first = job.compute("début", time_us=400, where={"pp": 0})
    total = job.collective("all_reduce", "16M", name="sum", group="tp", where="pp=0")
    job.send(8 << 20, name="output", where="pp=0", to={"pp": 1}, stream="pipeline", after=total)
    job.compute("second", flops=1.5e11, memory_bytes="64M", where="pp=1", after="output")
    job.collective("all_to_all_v", "4M", name="experts", group="tp", where="pp=1", skew=1)
    job.collective(
        "all_reduce", "64M", name="gradients", group="dp", stream="data", after=[first, "second"]
    )
    job.compute("optimizer", time_us=120.5, after="gradients")
    assert described(job.build()) == described(load(TABLE, mesh=MESH))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("tp,", [(0, 1), (2, 3), (4, 5), (6, 7)]),
        ("pp,", [(0, 2), (1, 3), (4, 6), (5, 7)]),
        ("TP+dp,", [(0, 1, 4, 5), (2, 3, 6, 7)]),
        ("tp,pp=1+dp=0", [(2, 3)]),
        ('dp,"pp = 0, tp = 1"', [(1, 5)]),
        (",dp=1", [(4, 5, 6, 7)]),
        ("0-3/4-7,", [(0, 1, 2, 3), (4, 5, 6, 7)]),
        ("tp,4-7", [(4, 5), (6, 7)]),
    ],
)
def test_group_and_where_pick_the_ranks(load, cells, expected):
    (node,) = load(f"collective,size,group,where\nall_reduce,1K,{cells}\n", mesh=MESH).nodes
    assert groups(node) == expected


@pytest.mark.parametrize("skew", [0, 0.5, 1, 2])
def test_skew_loads_the_receivers_by_zipfs_law(load, skew):
    (step,) = load(f"collective,size,skew\nall_to_all_v,4M,{skew}\n", ranks=8).steps
    splits, weights = np.array(step.collective.splits), np.arange(1.0, 9) ** -skew
    assert splits.sum(axis=1).tolist() == [1 << 20] * 8
    assert splits.sum(axis=0) == pytest.approx((8 << 20) * weights / weights.sum(), abs=1)


def test_a_pipeline_has_its_bubble(load):
    stages, batches, rows = 4, 6, ["name,collective,time_us,size,where,to,stream,after"]
    for batch in range(batches):
        for stage in range(stages):
            after = f"send {batch} {stage - 1}" if stage else ""
            rows.append(f"work {batch} {stage},compute,10000,,pp={stage},,,{after}")
            if stage < stages - 1:
                place = f"pp={stage},pp={stage + 1}"
                rows.append(f"send {batch} {stage},send,,1K,{place},out,work {batch} {stage}")
    done = replay(load("\n".join(rows), mesh="pp=4"), H100)
    sends = (stages - 1) * done.ops[0].time_us
    assert done.total_us == pytest.approx((batches + stages - 1) * 10_000 + sends)
    assert done.compute_us == pytest.approx(batches * 10_000)


def test_after_waits_for_every_earlier_row_of_the_name(load):
    text = "name,collective,time_us,stream,after\na,compute,1,x,\na,compute,1,y,\nb,compute,1,,a\n"
    assert load(text).nodes[2].after == (0, 1)


def test_a_name_that_pandas_made_a_float_is_found(load):
    assert load("name,collective,after\n1,barrier,\n2,barrier,1.0\n").nodes[1].after == (0,)


def test_too_large_a_graph_is_refused_before_it_is_built(load, monkeypatch):
    monkeypatch.setattr(WorkloadBuilder, "collective", None)
    with pytest.raises(HcclError, match=r"line 4098: .*limit of 16,777,216"):
        load("collective,group\n" + "barrier,tp\n" * 5000, mesh="tp=2,dp=2048")


def test_a_row_of_a_graph_that_names_no_ranks_runs_on_all(load):
    found = load("collective,size,time_us,where\nall_reduce,1M,,\ncompute,,5,7")
    assert (groups(found.nodes[0]), found.warnings) == ([tuple(range(8))], ())


def test_a_table_with_no_new_column_is_still_a_plain_list(load):
    assert load("collective,size,group,stream\nall_reduce,1M,0-3,\n").nodes == ()
    measured = load("collective,size,time_us\nall_reduce,1M,12.5\n")
    assert measured.nodes == () and "'time_us' is only for compute" in measured.warnings[0]


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (
            "name,collective,time_us,where,after\na,compute,1,pp=0,\nb,compute,1,pp=1,a",
            "'b' does not wait for 'a', as they share no rank",
        ),
        ("collective,group,stream\nbarrier,tp,Comm\nbarrier,dp,comm", "'Comm' and 'comm'"),
        ("collective,group,where\nbarrier,dp,dp=1", "where leaves one rank in each group"),
        ("collective,time_us\ncompute,5", "No row names an axis"),
    ],
)
def test_what_may_not_be_meant_gets_a_warning(load, text, warning):
    (found,) = load(text, mesh=MESH).warnings
    assert warning in found


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("collective,time_us\ncompute,", "line 2: compute needs time_us"),
        ("collective,time_us,flops\ncompute,5,1e9", "line 2: .*not both"),
        ("collective,time_us\ncompute,-5", "line 2: time_us must be a number from 0"),
        ("collective,time_us\ncompute,1e13", "line 2: time_us must be a number from 0"),
        ("collective,time_ms\ncompute,5", "line 1: unknown column 'time_ms' .did you mean time_us"),
        ("collective,time_us,steam\ncompute,5,a", "line 1: .*did you mean stream"),
        ("collective,time_us,size\ncompute,5,1M", "line 2: size has no meaning with compute"),
        ("collective,size,skew\nall_reduce,1M,1", "line 2: skew has no meaning"),
        ("collective,size,skew\nall_to_all_v,1M,-1", "line 2: skew must be a number from 0"),
        ("name,collective,after\nlayer,barrier,\nb,barrier,laier", "line 3: .*did you mean layer"),
        ("name,collective,after\na,barrier,b\nb,barrier,", "line 2: .*'b', which is on line 3"),
        ("name,collective,after\na,barrier,a", "line 2: .*only for earlier ones"),
        ("name,collective,after\na,barrier,\nb,barrier,\nc,barrier,a;b", "line 4: .*names by \\+"),
        ("name,collective,after\na,barrier,\nb,barrier,a+", "line 3: .*lacks a name beside a"),
        ("name,collective,after\nq+k,barrier,\nb,barrier,q+k+v", "line 3: 'q\\+k' has a \\+"),
        ("collective,size,to,algorithm\nsend,1K,pp=1,tree", "line 2: algorithm has no meaning"),
        ("collective,group\nbarrier,ep", "line 2: unknown axis 'ep'"),
        ("collective,group\nbarrier,pp=1", "line 2: .*goes under where"),
        ("collective,where\nbarrier,pp=2", "line 2: pp goes from 0 to 1"),
        ("collective,where\nbarrier,pp", "line 2: 'pp' is not a coordinate"),
        ("collective,size,where\nsend,1K,pp=0", "line 2: a send needs a receiver"),
        ("collective,size,where,to\nsend,1K,pp=0,pp=0", "line 2: rank 0 would send to itself"),
        ("collective,size,where,to\nsend,1K,0-1,2", "line 2: to must list a receiver for each"),
        ("collective,size,to\nall_reduce,1K,pp=1", "line 2: to has no meaning"),
        ("name,collective,where\nx,recv,pp=1", "line 2: a recv needs one send"),
        ("collective,where\nbarrier,8-9", "line 2: there is no rank 9"),
    ],
)
def test_a_bad_graph_is_refused_by_its_line(load, text, cause):
    with pytest.raises(HcclError, match=f"w.csv, {cause}"):
        load(text, mesh=MESH)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "there is no mesh"),
        ({"mesh": "tp"}, "is not a mesh"),
        ({"mesh": "tp=0"}, "positive whole size"),
        ({"mesh": "tp=2,tp=2"}, "two axes named tp"),
        ({"mesh": "tp=4096,dp=2"}, "limit of 4,096 ranks"),
        ({"mesh": "tp=4", "ranks": 8}, "has 4 ranks, not 8"),
        ({"mesh": "tp=4", "step": 1}, "--step picks a step of a trace"),
    ],
)
def test_a_bad_mesh_is_refused(load, options, cause):
    with pytest.raises(HcclError, match=cause):
        load("collective,group\nbarrier,tp", **options)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda job: job.build(), "empty"),
        (lambda job: job.compute(time_us=float("nan")), "time_us must be a number"),
        (lambda job: job.compute(time_us=1, repeat=0), "repeat must be a whole number"),
        (lambda job: job.compute(time_us=1, stream=1), "a stream must be some text"),
        (lambda job: job.compute(time_us=1, where=4), "there is no rank 4"),
        (lambda job: job.collective("all_reduce"), "needs one of size, count and splits"),
        (lambda job: job.collective("all_reduce", 8, group=[[0, 1], [1, 2]]), "in two of"),
        (lambda job: job.send("1K", where=[0, 1], to=[1, 2]), "both send and receive"),
        (
            lambda job: job.compute(time_us=1, after=WorkloadBuilder(ranks=4).compute(time_us=1)),
            "nodes of this workload",
        ),
    ],
)
def test_a_bad_call_is_refused(call, cause):
    with pytest.raises(HcclError, match=cause):
        call(WorkloadBuilder(ranks=4))


@pytest.mark.parametrize("name", ["dlrm", "dlrm-small", "llm-small", "moe-small"])
def test_a_saved_workload_takes_the_same_time(tmp_path, name):
    workload = load_workload(name)
    save_workload(workload, tmp_path / "saved.csv")
    again = load_workload(tmp_path / "saved.csv")
    assert (again.ranks, again.warnings) == (workload.ranks, ())
    assert replay(again, H100).spans.tolist() == replay(workload, H100).spans.tolist()


def test_saved_names_stay_text_and_keep_their_dependencies(tmp_path):
    job = WorkloadBuilder(ranks=2)
    names = ["=1+1", "twice", "twice", 'a,"b" # c', "NaN"]
    nodes = [job.compute(name, time_us=1, stream=f"s{at}") for at, name in enumerate(names)]
    job.compute("last", time_us=1, after=[nodes[0], nodes[1], nodes[3], nodes[4]])
    save_workload(job.build(), tmp_path / "saved.csv")
    assert not any(line.startswith("=") for line in (tmp_path / "saved.csv").open())
    assert load_workload(tmp_path / "saved.csv").nodes[-1].after == (0, 1, 3, 4)
