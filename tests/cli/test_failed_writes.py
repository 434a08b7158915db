"""A failed write leaves the old file whole, names it, and loses nothing else."""

import errno
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from hccl_compiler import Collective, compile_program, load_system
from hccl_compiler._files import WriteError
from hccl_compiler.program_file import save_program
from rtl.spec.wqe import DType
from sim.inputs.tensors import save_rows
from sim.native.session import RtlOptions
from sim.reproduce import EXPERIMENTS
from sim.results.trace import write_trace
from sim.run import RecordingError, run_program
from sim.tools.files import replacing
from tests.full_disk import files_up_to


@pytest.fixture
def old(tmp_path, monkeypatch):
    """A file that the test must leave as it is, with no draft beside it."""
    monkeypatch.chdir(tmp_path)
    path = Path("old.png")
    path.write_text("precious")
    yield path
    assert path.read_text() == "precious"
    assert not list(Path().glob(".*"))


@pytest.fixture(scope="module")
def program():
    return compile_program(Collective.of_size("all_reduce", 2, 8192), load_system("slice"))


@pytest.mark.parametrize(
    ("failing", "saved", "size", "limit"),
    [
        ("--output", "--trace", "64K", 100_000),
        ("--trace", "--output", "64", 1000),
        ("--pcap", "--output", "8K", 17_000),
    ],
)
def test_a_run_keeps_its_figures_and_its_other_files(mtia, old, failing, saved, size, limit):
    line = f"run all_reduce --ranks 2 --size {size} --threads 1 --json"
    whole = json.loads(mtia(f"{line} {saved} whole").out)  # this also builds the simulator
    with files_up_to(limit):
        done = mtia(f"{line} {failing} {old} {saved} saved")
    assert done.status == 2
    assert f"cannot write {old}: File too large" in done.err
    assert json.loads(done.out)["cycles"] == whole["cycles"]
    assert Path("saved").read_bytes() == Path("whole").read_bytes()


@pytest.mark.parametrize(
    ("line", "figure"),
    [
        ("compile all_reduce --verify -o", "verified"),
        ("bench all_reduce --system h100 --plot", "Avg bus bandwidth"),
    ],
)
def test_other_commands_keep_their_figures(mtia, old, line, figure):
    assert mtia(f"{line} whole.png").status == 0
    with files_up_to(500):
        done = mtia(f"{line} {old}")
    assert done.status == 2 and figure in done.out
    assert f"cannot write {old}: File too large" in done.err


def test_a_failed_plot_does_not_stop_the_experiments(mtia, monkeypatch):
    def fails_to_plot(settings):
        yield from EXPERIMENTS["launch"](settings)
        raise WriteError("rack.png", "No space left on device")

    monkeypatch.setitem(EXPERIMENTS, "rack", fails_to_plot)
    done = mtia("reproduce rack launch --json")
    report = json.loads(done.out)
    assert (done.status, len(report["rows"]), report["warnings"]) == (2, 2, [])
    assert "cannot write rack.png" in done.err


def test_the_writers_of_the_api_keep_the_old_file(old, program):
    times = np.zeros(len(program.wqes), np.int64)
    for write in (
        lambda: save_program(program, old),
        lambda: save_rows(old, [np.zeros(100, np.float32)], DType.FP32),
        lambda: write_trace(old, program, times, times),
    ):
        with files_up_to(200), pytest.raises(WriteError, match=f"cannot write {old}") as raised:
            write()
        assert pickle.loads(pickle.dumps(raised.value)).errno == errno.EFBIG


def test_a_recording_that_fails_hands_back_the_result(old, program):
    cycles = run_program(program, options=RtlOptions(threads=1)).cycles
    with files_up_to(1000), pytest.raises(RecordingError, match=str(old)) as raised:
        run_program(program, options=RtlOptions(pcap=old, threads=1))
    assert (raised.value.result.wrong, raised.value.result.cycles) == (0, cycles)


def test_rows_are_saved_as_numpy_saves_them(tmp_path):
    rows = np.arange(6, dtype=np.float16).reshape(2, 3)
    np.save(tmp_path / "theirs.npy", rows)
    save_rows(tmp_path / "ours.npy", list(rows), DType.FP16)
    assert (tmp_path / "ours.npy").read_bytes() == (tmp_path / "theirs.npy").read_bytes()


@pytest.mark.parametrize("path", ["missing/x.png", "folder.png", "loop.png", "old.png/x.png"])
@pytest.mark.parametrize(
    "line",
    [
        "compile all_reduce --verify -o",
        "bench all_reduce --plot",
        *(f"run all_reduce --{name}" for name in ("output", "trace", "pcap", "waves")),
    ],
)
def test_a_path_is_checked_before_anything_is_compiled(mtia, old, monkeypatch, line, path):
    Path("folder.png").mkdir()
    Path("loop.png").symlink_to("loop.png")
    monkeypatch.setattr("sim.jobs.request.Request.build", lambda *_: pytest.fail("it compiled"))
    done = mtia(f"{line} {path}")
    assert (done.status, done.out) == (2, "")
    assert f"cannot write {path}: " in done.err


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_a_read_only_folder_is_named_first(mtia):
    Path("locked").mkdir(0o555)
    assert "cannot write locked/x.npy" in mtia("run all_reduce --output locked/x.npy").err
    assert "cannot write locked/rack.png" in mtia("reproduce rack --plots locked").err


def test_a_link_stays_a_link(tmp_path):
    (tmp_path / "link").symlink_to("file")
    with replacing(tmp_path / "link") as draft:
        draft.write_text("new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "file").read_text() == "new"


def test_an_error_about_another_file_keeps_its_name(old):
    with pytest.raises(FileNotFoundError, match="elsewhere"), replacing(old):
        Path("elsewhere").read_text()
