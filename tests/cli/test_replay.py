import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from defusedxml import ElementTree
from matplotlib.figure import Figure

from sim.workloads import _replay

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
        ("dlrm --rack-size 9223372036854775808", "--rack-size must be positive and at most"),
        ("dlrm --system h100 --rack-size 9223372036854775808", "--rack-size must be"),
        ("w.svg --plot w.svg", "would overwrite"),
        ("dlrm --plot nowhere/x.png", "cannot write nowhere/x.png"),
        ("huge.csv", "weights on mtia300"),
    ],
)
def test_a_bad_replay_is_refused(mtia, arguments, cause):
    Path("huge.csv").write_text("name,collective,size\nweights,all_reduce,1T\n")
    done = mtia(f"replay {arguments}")
    assert (done.status, done.out) == (2, "")
    assert cause in done.err


def test_an_extrapolated_baseline_is_warned_of_once(mtia):
    Path("w.csv").write_text("collective,size\nall_reduce,4\nall_reduce,4\n")
    line = "replay w.csv --system mtia300 --system h100 --seeds 2"
    (warning,) = json.loads(mtia(f"{line} --json").out)["warnings"]
    assert "extrapolat" in warning
    assert mtia(line).out.count(f"warning: {warning}") == 1


def test_an_ordinary_replay_has_no_warning_until_its_reader_guesses(mtia):
    Path("w.csv").write_text("collective,splits\nall_to_all_v,s.csv\n")
    Path("s.csv").write_text("0,4096\n8192,0\n")
    assert json.loads(mtia("replay w.csv --json").out)["warnings"] == []
    Path("s.csv").write_text("0,4096\n8192,0\n8192,4096\n")
    (warning,) = json.loads(mtia("replay w.csv --json").out)["warnings"]
    assert "s.csv, the last row is the sum" in warning


def test_names_stay_text_on_the_terminal_and_in_a_plot(mtia):
    Path("s.toml").write_text('name = "_$a$\\r"')
    Path("w.csv").write_text("name,collective,size\n[bold]$x^$<\x1b[2J数,all_reduce,4K\n", "utf-8")
    done = mtia("replay w.csv --system s.toml --plot p.svg")
    name = r"[bold]$x^$<\x1b[2J数"
    assert name in done.out and not {"\x1b", "\r"} & set(done.out)
    texts = [each.text for each in ElementTree.parse("p.svg").findall(".//{*}text")]
    assert f"{name} all_reduce" in texts
    assert any(text.startswith(r"_$a$\r: ") for text in texts)


def test_a_plot_that_cannot_be_saved_costs_neither_the_figures_nor_the_old_file(mtia, monkeypatch):
    def fill_the_disk(_, draft, **options):
        draft.write_text("a fragment")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Figure, "savefig", fill_the_disk)
    Path("w.csv").write_text("collective,size\nall_reduce,1M\n")
    Path("p.png").write_text("old")
    done = mtia("replay w.csv --system h100 --plot p.png --json")
    assert (done.status, Path("p.png").read_text()) == (2, "old")
    assert json.loads(done.out)["total_us"] > 0
    assert "cannot write p.png: No space left" in done.err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_replay_prints_the_finished_steps_and_no_total(mtia, monkeypatch, number):
    def time_or_stop(collective, *arguments, time=_replay.time_collective, **options):
        if collective.kind == "barrier":
            os.kill(os.getpid(), number)
        return time(collective, *arguments, **options)

    monkeypatch.setattr(_replay, "time_collective", time_or_stop)
    Path("w.csv").write_text("name,collective,size\na,all_reduce,1M\nb,barrier\n")
    done = mtia("replay w.csv --system h100 --system h100 --json")
    report = json.loads(done.out)
    assert (done.status, report["total_us"]) == (128 + number, None)
    assert [op["name"] for op in report["ops"]] == ["a"]
    assert "interrupted" in report["warnings"][0]
    assert "total - - -" in " ".join(mtia("replay w.csv --system h100 --system h100").out.split())


def test_finished_steps_are_printed_even_if_native_code_holds_up_the_signal(tmp_path):
    script = """
import ctypes, os, signal, threading
from sim.cli import main
from sim.workloads import _replay

def time_or_stick(collective, *arguments, time=_replay.time_collective, **options):
    if collective.kind == "barrier":  # the second lock of a mutex never returns to Python
        libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
        libc.pthread_mutex_lock(mutex)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM)).start()
        libc.pthread_mutex_lock(mutex)
    return time(collective, *arguments, **options)

_replay.time_collective = time_or_stick
main()
"""
    (tmp_path / "w.csv").write_text("name,collective,size\na,all_reduce,1M\nb,barrier\n")
    arguments = ["replay", tmp_path / "w.csv", "--system=h100", "--json"]
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments],
        capture_output=True,
        cwd=EXAMPLES.parents[1],
        timeout=600,
    )
    assert done.returncode == 128 + signal.SIGTERM
    assert [op["name"] for op in json.loads(done.stdout)["ops"]] == ["a"]
