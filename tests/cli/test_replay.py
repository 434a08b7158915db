import json
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


def test_each_step_takes_what_run_gives_it(mtia):
    Path("w.csv").write_text("name,collective,size,repeat\na,all_reduce,1M,3\nb,all_gather,64K\n")
    report = json.loads(mtia("replay w.csv --ranks 8 --json").out)
    alone = [
        json.loads(mtia(f"run {what} --ranks 8 --system mtia300 --engine model --json").out)
        for what in ("all_reduce --size 1M", "all_gather --size 64K")
    ]
    assert [(op["name"], op["collective"], op["bytes"], op["time_us"]) for op in report["ops"]] == [
        ("a", "all_reduce", 1 << 20, 3 * alone[0]["time_us"]),
        ("b", "all_gather", 1 << 16, alone[1]["time_us"]),
    ]
    assert report["total_us"] == pytest.approx(sum(op["time_us"] for op in report["ops"]))


def test_the_rtl_checks_what_it_replays_beside_the_baseline(mtia):
    Path("w.txt").write_text("collective size\nall_to_all_v 2K\nbarrier\n")
    report = json.loads(mtia("replay w.txt --system slice --system h100 --engine rtl --json").out)
    (other,) = report["compared"]
    assert (report["engine"], report["wrong"], other["engine"]) == ("rtl", 0, "model")
    assert other["ratio"] == other["total_us"] / report["total_us"]


def test_the_example_is_compared_and_plotted(mtia):
    Path("w.csv").write_text((EXAMPLES / "training-step.csv").read_text())
    done = mtia("replay w.csv --ranks 16 --system h100 --system h100 --rack-size 8 --rack-size 16")
    slow, fast, ratio = next(x for x in done.out.splitlines() if x.startswith("total")).split()[1:]
    assert "h100 in racks of 8 (us)  h100 (us)" in done.out
    assert float(ratio) < 1
    assert float(ratio) == pytest.approx(
        float(fast.replace(",", "")) / float(slow.replace(",", "")), abs=0.01
    )
    assert not mtia("replay w.csv --ranks 16 --system h100 --plot times.svg").status
    assert "activations B all_reduce" in Path("times.svg").read_text()


def test_the_iteration_shows_its_spread_beside_the_published_total(mtia):
    rows = {
        x.split()[0]: x.split()[-1]
        for x in mtia("replay dlrm --system h100 --seeds 3").out.splitlines()
        if x
    }
    assert rows["least"] < rows["mean"] < rows["greatest"]
    assert rows["published"] == "225,700.0"
    assert "published" not in mtia("replay dlrm --system h100 --rack-size 4").out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("nothing", "built-in workloads are: dlrm"),
        ("dlrm --ranks 2", "no 2 ranks"),
        ("dlrm --engine reference", "keeps no time"),
        ("dlrm --engine rtl --system h100", "model engine only"),
        ("dlrm --rack-size 4 --rack-size 8", "once for each"),
        ("huge.csv", "weights on mtia300"),
    ],
)
def test_a_bad_replay_is_refused(mtia, arguments, cause):
    Path("huge.csv").write_text("name,collective,size\nweights,all_reduce,1T\n")
    done = mtia(f"replay {arguments}")
    assert (done.status, done.out) == (2, "")
    assert cause in done.err
