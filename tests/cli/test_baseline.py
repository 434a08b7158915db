import json
from pathlib import Path

import pytest

from hccl_compiler.collective import Kind


def test_the_baseline_has_the_json_keys_of_a_chip(mtia):
    ours = json.loads(mtia("run all_reduce --engine reference --size 1K --json").out)
    theirs = json.loads(mtia("run all_reduce --system h100 --ranks 16 --size 1G --json").out)
    assert theirs.keys() == ours.keys()
    assert (theirs["engine"], theirs["system"], theirs["wrong"]) == ("model", "h100", None)
    assert theirs["busbw"] == pytest.approx(2**30 / theirs["time_us"] / 1e3 * 2 * 15 / 16)


@pytest.mark.parametrize("kind", Kind)
@pytest.mark.parametrize("ranks", [1, 11])
def test_the_baseline_times_every_collective(mtia, kind, ranks):
    assert json.loads(mtia(f"run {kind} --system H100 --ranks {ranks} --json").out)["time_us"] > 0


def test_rack_size_sets_the_gpus_in_a_node(mtia):
    line = "run all_to_all --system h100 --engine model --ranks 8 --size 1G --json --rack-size"
    assert json.loads(mtia(f"{line} 1").out)["busbw"] < 50
    assert json.loads(mtia(f"{line} 8").out)["busbw"] > 300


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run all_reduce --engine rtl", "model engine only"),
        ("run all_reduce --engine reference", "model engine only"),
        ("run all_reduce --algorithm ring", "its own algorithm"),
        ("run all_reduce --memory sram", "--memory"),
        ("run all_reduce --output out.npy", "--output"),
        ("run all_reduce --rack-size 0", "--rack-size"),
        ("compile all_reduce -o a.hccl", "no programs"),
        ("bench all_reduce --plot plot.bmp", ".png"),
        ("bench all_reduce --plot nowhere/plot.png", "cannot write"),
    ],
)
def test_what_the_baseline_cannot_do_is_refused(mtia, line, cause):
    done = mtia(f"{line} --system h100")
    assert (done.status, done.out) == (2, "")
    assert cause in done.err


@pytest.mark.parametrize(("system", "ceiling"), [("h100", "450.0"), ("mtia300", "980.4")])
def test_bench_plots_bandwidth_under_the_ceiling(mtia, system, ceiling):
    done = mtia(f"bench all_gather --system {system} --engine model -b 1K -e 1M -f 32 --plot b.svg")
    assert done.status == 0
    assert len([line for line in done.out.splitlines() if not line.startswith("#")]) == 3
    assert f"ceiling of the links, {ceiling} GB/s" in Path("b.svg").read_text()
