"""--repeat and --skew, and the -n and -w of `mtia bench`."""

import json
from collections import Counter
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest

from hccl_compiler import ProgramBuilder, load_system, save_program

SMALL = "run all_reduce --ranks 3 --size 1K"


def report(done):
    assert done.status == 0, done.err
    return json.loads(done.out)


@pytest.mark.parametrize("engine", ["rtl", "model"])
def test_the_time_is_the_mean_of_the_launches_and_includes_the_skew(mtia, engine):
    once = report(mtia(f"{SMALL} --engine {engine} --json"))
    assert once["launch_times_us"] == [once["time_us"]]
    found = report(mtia(f"{SMALL} --engine {engine} --repeat 4 --skew 2.5 --json"))
    assert (found["repeat"], found["warmup"], found["skew_us"]) == (4, 0, 2.5)
    assert len(set(found["launch_times_us"])) == 4
    assert found["time_us"] == pytest.approx(fmean(found["launch_times_us"]))
    assert once["time_us"] + 0.5 < found["time_us"] < once["time_us"] + 2.6


def test_the_summary_says_how_it_was_launched(mtia):
    out = mtia(f"{SMALL} --engine model --repeat 3 --skew 2").out
    assert "3, with ranks up to 2 us late" in out and "on average, from" in out


@pytest.mark.parametrize("engine", ["rtl", "reference"])
def test_given_inputs_serve_every_launch_and_seeded_ones_change(mtia, engine):
    rows = np.arange(30, dtype=np.int32).reshape(3, 10)
    np.save("in.npy", rows)
    line = f"run all_reduce --input in.npy --in-place --output out.npy --engine {engine}"
    assert mtia(f"{line} --repeat 3 --skew 1").status == 0
    assert (np.load("out.npy") == rows.sum(axis=0)).all()
    for repeat in (1, 2):
        assert not mtia(f"{SMALL} --engine {engine} --repeat {repeat} --output {repeat}.npy").status
    assert (np.load("1.npy") != np.load("2.npy")).all()


@pytest.mark.parametrize("engine", ["rtl", "model"])
def test_a_trace_shows_the_last_launch_with_its_operands_and_signals(mtia, engine):
    line = f"{SMALL} --algorithm one_shot --engine {engine} --repeat 4 --trace t.json --json"
    found = report(mtia(line))
    events = [e for e in json.loads(Path("t.json").read_text())["traceEvents"] if "ts" in e]
    assert all(0 <= event["ts"] < 1.2 * found["time_us"] for event in events)
    shown = Counter(item for event in events for item in event.get("args", {}).items())
    assert shown["operands", 3] >= 3 and shown["signals", True] >= 6


def test_the_warm_up_of_bench_is_run_and_not_timed(mtia):
    line = "bench all_reduce -b 1K -g 3 --placement out --engine model --skew 2 --json"
    [whole] = report(mtia(f"{line} -n 5"))["runs"]
    for options in ("-n 3 -w 2", "--iters=3 --warmup_iters 2"):
        [timed] = report(mtia(f"{line} {options}"))["runs"]
        assert timed["launch_times_us"] == whole["launch_times_us"][2:]


@pytest.mark.parametrize("engine", ["rtl", "reference", "model"])
@pytest.mark.parametrize("options", ["--size 0", "--ranks 1 --size 1K --triggered"])
def test_a_collective_that_sends_nothing_can_be_repeated(mtia, engine, options):
    found = report(mtia(f"run all_reduce {options} --engine {engine} --repeat 3 --skew 1 --json"))
    assert found["repeat"] == 3 and not found["wrong"]


def test_bench_repeats_sizes_that_round_down_to_nothing(mtia):
    line = "bench all_gather -b 8 -e 512 -f 64 -g 8 -n 3 -w 1 --placement out --engine reference"
    assert [run["bytes"] for run in report(mtia(f"{line} --json"))["runs"]] == [0, 512]


def test_the_baseline_repeats_and_refuses_a_skew(mtia):
    found = report(mtia("run all_reduce --system h100 --repeat 3 --json"))
    assert found["launch_times_us"] == 3 * [found["time_us"]]
    for command in ("run", "bench"):
        done = mtia(f"{command} all_reduce --system h100 --skew 1")
        assert (done.status, done.out) == (2, "") and "takes no skew" in done.err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{SMALL} --repeat 0", "from 1 to 100,000, not 0"),
        (f"{SMALL} --repeat 100001", "from 1 to 100,000"),
        (f"{SMALL} --skew -1", "from 0 to 1,000,000 us"),
        (f"{SMALL} --skew nan", "from 0 to 1,000,000 us"),
        ("run barrier --ranks 200 --engine model --repeat 100000", "limit on their product"),
        ("bench all_reduce -w -1", "warm-up launches must be a whole number from 0"),
        ("run --program once.hccl --repeat 2", "compile it again"),
    ],
)
def test_what_cannot_be_run_is_refused(mtia, line, message):
    save_program(ProgramBuilder(load_system("slice"), 2).build(), "once.hccl")
    done = mtia(line)
    assert (done.status, done.out) == (2, "") and message in done.err
