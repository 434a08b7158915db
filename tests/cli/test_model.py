import json
from pathlib import Path

import pytest

from sim.reproduce import EXPERIMENTS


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


def test_reproduce_gives_json_and_plots(mtia):
    rows = json.loads(mtia("reproduce rack --plots here --json").out)["rows"]
    assert len(rows) == 4 and all(940 < row["ours"] < 980.4 for row in rows)
    assert Path("here/rack.png").read_bytes().startswith(b"\x89PNG")


def test_help_names_every_experiment(mtia):
    text = mtia("reproduce --help").out
    assert all(name in text for name in EXPERIMENTS)
