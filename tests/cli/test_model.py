import json
import re
from pathlib import Path

import pytest

from hccl_compiler import Kind
from hccl_compiler.system import MTIA300
from sim.baseline.system import H100
from sim.reproduce import EXPERIMENTS, Settings, as_text
from sim.workloads import load_workload, replay


def test_the_model_times_a_run_and_traces_it(mtia):
    done = mtia("run all_reduce --engine model --size 8M --json --trace t.json")
    report = json.loads(done.out)
    assert (report["engine"], report["wrong"], report["retransmits"]) == ("model", None, None)
    assert 90 < report["busbw"] < 98.04
    assert "REDUCE" in Path("t.json").read_text()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run all_reduce --engine model --input in.npy", "--input needs the rtl or reference"),
        ("run all_reduce --engine model --output out.npy", "moves no data"),
        ("run all_reduce --engine model --loss 0.1", "--loss needs the rtl"),
        ("reproduce overlay", "did you mean overlap?"),
        ("reproduce --engine reference", "choose from model, rtl"),
    ],
)
def test_bad_input_is_named_and_leaves_no_file(mtia, line, cause):
    done = mtia(line)
    assert done.status == 2 and cause in done.err
    assert not list(Path().iterdir())


def test_reproduce_shows_published_and_ours(mtia):
    done = mtia("reproduce reduction latency launch")
    first = next(line for line in done.out.splitlines() if line.startswith("reduction"))
    assert "2,800 GB/s" in first and first.split()[-2:] == ["model", "[1]"]
    assert "[1] The assumed SRAM bandwidth" in done.out
    assert "Plots are in" not in done.out


def test_reproduce_runs_an_experiment_once(mtia):
    assert len(json.loads(mtia("reproduce launch launch --json").out)["rows"]) == 1


def test_reproduce_needs_a_folder_for_plots(mtia):
    Path("taken.png").touch()
    done = mtia("reproduce launch --plots taken.png")
    assert done.status == 2 and "--plots takes a folder" in done.err


def test_the_overlap_is_reported_both_ways_and_for_both_systems(monkeypatch):
    monkeypatch.setattr("sim.reproduce._experiments._BESIDE_GEMMS", {Kind.ALL_GATHER: "64MB"})
    ours = {row.result: row.ours for row in EXPERIMENTS["overlap"](Settings())}
    assert ours["slowdown of GEMM beside all_gather, mtia300"] < 0.5
    assert ours["slowdown of GEMM beside all_gather, h100"] == pytest.approx(100 * 24 / 108)
    assert ours["slowdown of vector add beside all_gather, mtia300"] > 10
    assert ours["slowdown of all_gather beside vector add, mtia300"] > 50


def test_the_iteration_gives_both_times_and_the_spread_of_their_ratio(monkeypatch, tmp_path):
    table = tmp_path / "short.csv"
    table.write_text("collective,size,ranks\nall_to_all_v,8M,4\n")
    monkeypatch.setattr(
        "sim.reproduce._experiments.load_workload", lambda _, seed: load_workload(table, seed=seed)
    )
    ours, theirs, ratio = EXPERIMENTS["iteration"](Settings(seeds=2))
    published = [row.published for row in (ours, theirs, ratio)]
    assert published == ["58.3 ms", "225.7 ms", "3.9 times"]
    least, greatest = map(float, re.findall(r"\d+\.\d+", ratio.result))
    assert least < ratio.ours < greatest and least < theirs.ours / ours.ours < greatest
    assert ours.warnings == () and "no log of all_to_all_v" in theirs.warnings[0]
    assert ratio.warnings == theirs.warnings and "warning: The h100" in as_text([ratio])
    assert "one seed" in list(EXPERIMENTS["iteration"](Settings(seeds=1)))[-1].result


def test_jitter_adds_the_same_waiting_to_both_systems(monkeypatch, tmp_path):
    table = tmp_path / "short.csv"
    table.write_text("collective,size,time_us\ncompute,,100\nall_reduce,1M,\n")
    workload = load_workload(table)
    monkeypatch.setattr("sim.reproduce._jitter.load_workload", lambda _: workload)
    rows = list(EXPERIMENTS["jitter"](Settings(seeds=1, plots=tmp_path)))
    ours, theirs = (replay(workload, on, method="flows").ops[0].time_us for on in (MTIA300, H100))
    waiting = replay(workload, H100, jitter=0.5).waiting_us
    assert rows[0].ours == pytest.approx(theirs / ours, rel=0.005)  # not all ranks end at once
    assert rows[-1].ours == pytest.approx((theirs + waiting) / (ours + waiting), rel=0.05)
    assert [row.ours for row in rows] == sorted((row.ours for row in rows), reverse=True)
    assert {row.published for row in rows} == {"3.9 times"}
    assert (tmp_path / "jitter.png").stat().st_size


def test_reproduce_gives_json_and_plots(mtia):
    rows = json.loads(mtia("reproduce rack --plots here --json").out)["rows"]
    assert len(rows) == 4 and all(940 < row["ours"] < 980.4 and row["note"] for row in rows)
    assert Path("here/rack.png").read_bytes().startswith(b"\x89PNG")


def test_help_names_every_experiment(mtia):
    text = mtia("reproduce --help").out
    assert all(name in text for name in EXPERIMENTS)
