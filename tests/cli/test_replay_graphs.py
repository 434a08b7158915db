"""`mtia replay` of a graph: its options, its reports and its files."""

import json
from itertools import pairwise
from pathlib import Path

import pytest
from defusedxml import ElementTree

from sim.workloads._bars import Bar
from sim.workloads._timeline import _blocks

TABLE = """\
name,collective,size,time_us,stream,after
forward,compute,,1000,,
gradients,all_reduce,64M,,data,forward
backward,compute,,100,,
update,compute,,50,,gradients
"""
RING = """
def my_ring(plan):
    for hop in range(1, plan.ranks):
        plan.copy((plan.owner + hop - 1) % plan.ranks, (plan.owner + hop) % plan.ranks)

def broken(plan):
    return 1 / 0
"""


@pytest.fixture
def replay(mtia):
    Path("w.csv").write_text(TABLE)
    return lambda options="": mtia(f"replay w.csv --system h100 {options}")


@pytest.fixture
def report(replay):
    return lambda options="": json.loads(replay(f"{options} --json").out)


def words(path):
    return [each.text for each in ElementTree.parse(path).findall(".//{*}text")]


def test_the_json_has_the_figures_that_hand_arithmetic_gives(report):
    found = report("--slow 2:1.5")
    (op,) = found["ops"]
    assert (op["start_us"], op["end_us"]) == (1500, pytest.approx(1500 + op["time_us"]))
    assert found["total_us"] == pytest.approx(1500 + op["time_us"] + 75)
    assert found["compute_us"] == pytest.approx(1150 * (3 + 1.5) / 4)
    assert found["exposed_us"] == pytest.approx(found["total_us"] - found["compute_us"])
    assert found["waiting_us"] == pytest.approx(500 * 3 / 4)
    assert found["idle_us"] == pytest.approx(25 * 3 / 4)  # while rank 2 ends its update
    path = [(part["name"], part["rank"]) for part in found["critical_path"]]
    assert path == [("forward", 2), ("gradients", 2), ("update", 2)]
    assert found["warnings"] == []


def test_the_text_shows_the_same_figures_side_by_side(replay, report):
    options = "--ranks 8 --system h100 --rack-size 8 --rack-size 2"
    found, lines = report(options), replay(options).out.splitlines()
    (other,) = found["compared"]
    for title, key in {"total": "total_us", "compute": "compute_us", "exp": "exposed_us"}.items():
        cells = next(line for line in lines if line.startswith(title)).split()
        expected = [f"{found[key]:,.1f}", f"{other[key]:,.1f}", f"{other[key] / found[key]:.2f}"]
        assert cells[-5::2] == expected
    assert other["ratio"] > 1 and "The critical path on h100, in order:" in lines


def test_a_long_report_folds_like_operations_into_one_row(mtia):
    rows = "".join(f"sum {layer},all_reduce,1M,main\n" for layer in range(50))
    Path("w.csv").write_text(f"name,collective,size,stream\n{rows}")
    folded = [x.split() for x in mtia("replay w.csv --system h100").out.splitlines() if "sum" in x]
    assert [cells[:3] for cells in folded] == [
        ["sum", "*", "all_reduce"],
        ["sum", "*", "communication"],
    ]
    assert all("50" in cells for cells in folded)


@pytest.mark.parametrize(
    ("options", "compute_us"),
    [
        ("--compute-scale 0.5", 575),
        ("--slow 0-1:2", 1150 * 1.5),
        ("--slow 0:2,1:3", 1150 * 1.75),
        ("--slow 0:2e0,1,2:3", 1150 * 2.25),
        ("--slow 0:2 --slow 3:3 --compute-scale 2", 2300 * 1.75),
    ],
)
def test_options_change_the_compute(report, options, compute_us):
    assert report(options)["compute_us"] == pytest.approx(compute_us)


def test_jitter_follows_the_seed(report):
    totals = report("--jitter 0.1 --seeds 3")["total_us_by_seed"]
    assert len(set(totals)) == 3
    assert report("--jitter 0.1 --seed 3")["total_us"] == totals[2]
    assert totals == pytest.approx([report()["total_us"]] * 3, abs=105)


def test_a_users_algorithm_replaces_auto_where_it_can(mtia):
    Path("mine.py").write_text(RING)
    Path("w.csv").write_text("collective,size,stream\nall_gather,64K,a\n")
    done = mtia("replay w.csv --algorithm mine.py:my_ring --json")
    assert [op["algorithm"] for op in json.loads(done.out)["ops"]] == ["my_ring"]
    done = mtia("replay w.csv --algorithm mine.py:broken")
    assert done.status == 2 and "mine.py, line 7: broken raised ZeroDivisionError" in done.err


def test_recorded_times_are_not_shown_as_a_systems(mtia):
    Path("w.csv").write_text("collective,size,recorded_us\nall_reduce,1M,12.5\n")
    shown = mtia("replay w.csv --engine recorded").out
    assert "12.5  100.0%" in shown and "mtia300" not in shown


def test_the_method_can_be_chosen_for_a_graph_only(mtia):
    Path("w.csv").write_text("collective,size,stream\nall_gather,64K,a\n")
    assert "mtia300 (model, as one program)" in mtia("replay w.csv --method whole").out
    assert "mtia300 (model, as flows)" in mtia("replay w.csv --method flows").out
    assert "is a plain list" in mtia("replay dlrm --method flows").err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--slow 3", "--slow takes RANK:FACTOR"),
        ("--slow 4:2", "ranks 0 to 3"),
        ("--slow 1:0", "must be above 0"),
        ("--slow 1:2 --slow 1:3", "two factors"),
        ("--jitter 5", "a share from 0 to 1"),
        ("--jitter nan", "a share from 0 to 1"),
        ("--compute-scale -1", "must be from 0"),
        ("--algorithm ring", "simulates no chip"),
        ("--method whole", "simulates no chip"),
        ("--method hole", "did you mean whole"),
        ("--engine recorded", "has no recorded time"),
        ("--algorithm none.py:ring", "cannot read none.py"),
        ("--trace w.csv", "would overwrite"),
        ("--save w.csv", "would overwrite"),
        ("--trace nowhere/t.json", "cannot write nowhere/t.json"),
        ("w.csv", "only traces can be replayed together"),
    ],
)
def test_a_bad_option_is_refused(replay, options, cause):
    done = replay(options)
    assert (done.status, done.out, Path("w.csv").read_text()) == (2, "", TABLE)
    assert cause in done.err


def test_too_many_replays_of_a_large_graph_are_refused_before_the_first(mtia):
    Path("w.csv").write_text("collective,time_us\n" + "compute,1\n" * 10)
    done = mtia("replay w.csv --system h100 --ranks 4096 --seeds 1000")
    assert (done.status, done.out) == (2, "") and "use fewer seeds" in done.err


def test_seeds_that_change_nothing_get_a_note(report):
    assert "the seeds changed no total" in report("--seeds 2")["notes"][0]
    assert report("--seeds 2 --jitter 0.1")["notes"] == []


def test_the_plot_shows_the_slow_rank_and_one_that_waits(replay):
    assert not replay("--slow 2:1.5 --plot p.svg").status
    assert {
        "w on 4 ranks, rank 2 slowed 1.5 times",
        "critical path",
        "rank 2: main",
        "rank 0: data",
        "gradients",
        "waiting for other ranks",
    } <= set(words("p.svg"))


def test_bars_too_thin_to_draw_are_gathered_and_none_is_lost():
    thin = [Bar("compute", at, at, at + 1) for at in range(100)]
    wide, lone = Bar("compute", 100, 100, 900), Bar("communication", 101, 950, 951)
    blocks = list(_blocks([*thin, wide, lone], 1000))
    assert [bar for block in blocks for bar in block] == [*thin, wide, lone]
    assert len(blocks) == 8 + 2 and blocks[-2:] == [[wide], [lone]]


def test_the_trace_has_a_track_for_each_stream_of_each_rank(report):
    found = report("--slow 2:1.5 --trace t.json")
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    processes = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    threads = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    tracks = {}
    for event in (each for each in events if each["ph"] == "X"):
        slices = tracks.setdefault((processes[event["pid"]], threads[event["tid"]]), [])
        slices.append((event["name"], event["ts"], event["dur"]))
    assert len(tracks) == 4 * 2 + 1
    assert tracks["rank 0", "data"] == [
        ("waiting for gradients", 1000, 500),
        ("gradients", 1500, round(found["ops"][0]["time_us"], 3)),
    ]
    for slices in tracks.values():
        assert all(a[1] + a[2] <= b[1] + 1e-6 for a, b in pairwise(slices))


def test_a_plain_list_has_a_trace_too(mtia):
    Path("w.csv").write_text("name,collective,size\na,all_reduce,1M\nb,all_gather,1M\n")
    total = json.loads(mtia("replay w.csv --system h100 --trace t.json --json").out)["total_us"]
    slices = [e for e in json.loads(Path("t.json").read_text())["traceEvents"] if e["ph"] == "X"]
    assert max(e["ts"] + e["dur"] for e in slices) == pytest.approx(total, abs=0.01)


def test_an_example_is_saved_as_a_table_to_edit(mtia):
    shown = json.loads(mtia("replay llm-small --system h100 --save mine.csv --json").out)
    again = json.loads(mtia("replay mine.csv --system h100 --json").out)
    assert again["total_us"] == shown["total_us"]
