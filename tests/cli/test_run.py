import json
import signal
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

KEYS = """collective algorithm engine system ranks bytes cycles time_us algbw busbw wrong
retransmits wall_s"""


def test_reduces_a_users_tensors_on_the_rtl(mtia):
    grads = np.random.default_rng(1).integers(-1000, 1000, (3, 1001)).astype(np.float32)
    np.save("grads.npy", grads)
    done = mtia("run AllReduce --input grads.npy --output sum.npy --json --trace t.json")
    assert done.status == 0
    assert np.array_equal(np.load("sum.npy"), np.tile(grads.sum(axis=0), (3, 1)))
    report = json.loads(done.out)
    assert set(KEYS.split()) <= set(report)
    assert (report["engine"], report["ranks"], report["bytes"], report["wrong"]) == (
        "rtl",
        3,
        4004,
        0,
    )
    assert report["time_us"] == pytest.approx(report["cycles"] / 1900)
    assert report["busbw"] == pytest.approx(4004 / report["time_us"] / 1e3 * 4 / 3)
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    assert {event["name"] for event in events} >= {"NIC 00 send", "NMC 00", "engine 00"}
    assert sum(e["ph"] == "b" for e in events) == report["counters"]["engine.wqes"]


@pytest.mark.parametrize(
    "stored",
    [
        lambda x: x.view(np.uint16),
        lambda x: x,
        lambda x: x.view(np.uint16).astype(">u2"),
        lambda x: np.asfortranarray(x.view(np.uint16)),
    ],
)
def test_bf16_is_read_however_numpy_stored_it(mtia, stored):
    values = np.array([[1, 2, 3], [4, -5, 0.5]], ml_dtypes.bfloat16)
    np.save("in.npy", stored(values))
    assert not mtia(
        "run all_reduce --input in.npy --dtype bf16 --output out --engine reference"
    ).status
    assert np.load("out").view(ml_dtypes.bfloat16).tolist() == [[5, -3, 3.5]] * 2


def test_short_and_absent_rows_are_padded_with_zeros(mtia):
    np.save("in.npy", np.array([[1, 2, 3], [4, 0, 0]], np.int32))
    Path("splits.txt").write_text("1 2\n0 1\n")
    common = "--input in.npy --output out.npy --engine reference"
    assert not mtia(f"run all_to_all_v --splits splits.txt {common}").status
    assert np.load("out.npy").tolist() == [[1, 0, 0], [2, 3, 4]]
    assert not mtia(f"run reduce --root 1 --op max {common}").status
    assert np.load("out.npy").tolist() == [[0, 0, 0], [4, 2, 3]]


def test_an_empty_tensor_is_reduced(mtia):
    np.save("in.npy", np.zeros((2, 0), np.float16))
    assert not mtia("run all_reduce --input in.npy --output out.npy").status
    assert np.load("out.npy").shape == (2, 0)


def test_what_an_engine_cannot_know_is_null(mtia):
    report = json.loads(mtia("run all_gather --size 32M --ranks 40 --engine reference --json").out)
    assert report["bytes"] == 33_553_920  # as nccl-tests rounds it
    assert report["cycles"] is report["busbw"] is report["retransmits"] is None


def test_compile_show_and_run_a_program(mtia):
    line = "compile reduce_scatter --ranks 3 --size 12K --algorithm ring --verify -o"
    assert not mtia(f"{line} a.hccl").status
    assert not mtia(f"{line} b.hccl").status
    assert Path("a.hccl").read_bytes() == Path("b.hccl").read_bytes()
    shown = mtia("show a.hccl --rank 2").out
    assert "REDUCE" in shown
    assert "scale-up" in shown
    report = json.loads(mtia("run --program a.hccl --json").out)
    assert (report["algorithm"], report["ranks"], report["wrong"]) == ("ring", 3, 0)
    assert "auto picks" in mtia("compile all_reduce --explain").out

    Path("cut.hccl").write_bytes(Path("a.hccl").read_bytes()[:-9])
    for line in ("run --program cut.hccl", "show cut.hccl", "run --program a.hccl --size 1M"):
        assert mtia(line).status == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "name one thing to run"),
        ("all_redcue", "did you mean all_reduce"),
        ("all_reduce --dtype fp64", "unknown type 'fp64'"),
        ("all_reduce --op prod", "unknown reduction"),
        ("all_reduce --algorithm rnig", "did you mean ring"),
        ("all_reduce --engine gpu", "unknown engine"),
        ("all_reduce --system nothing", "nothing"),
        ("all_reduce --size 4X", "not a size"),
        ("all_reduce --size 1T", "does not fit"),
        ("all_reduce --size 1G --memory sram", "SRAM"),
        ("all_reduce --size 32G --ranks 64", "this machine has"),
        ("all_reduce --size 99999999999T", "--size is at most"),
        ("all_reduce --chunk 99999999999T", "--chunk is at most"),
        ("all_reduce --input crowd.npy", "1 to 4096 ranks"),
        ("all_reduce --input /dev/null", "not a regular file"),
        ("all_reduce --ranks 0", "1 to 4096 ranks"),
        ("all_reduce --root 1", "--root has no meaning"),
        ("broadcast --root 4", "root"),
        ("all_reduce --loss 1.5", "probability"),
        ("all_reduce --loss 0.1 --engine reference", "needs the rtl engine"),
        ("all_reduce --pcap missing/x.pcap", "cannot write"),
        ("all_reduce --input good.npy --trace ./good.npy", "would overwrite"),
        ("all_reduce --pcap sum.npy", "would overwrite"),
        ("all_reduce --waves-rank 1", "without --waves"),
        ("all_reduce --system slow.toml", "too slow"),
        ("all_reduce --system tiny.toml", "switch_buffer_bytes"),
        ("all_reduce --input missing.npy", "cannot read"),
        ("all_reduce --input text.npy", "not a .npy file"),
        ("all_reduce --input cut.npy", "cut short"),
        ("all_reduce --input header.npy", "damaged"),
        ("all_reduce --input objects.npy", "not an array of numbers"),
        ("all_reduce --input flat.npy", "(ranks, count)"),
        ("all_reduce --input doubles.npy", "float64"),
        ("all_reduce --input words.npy", "--dtype bf16"),
        ("all_reduce --input good.npy --dtype fp16", "holds float32"),
        ("all_reduce --input good.npy --ranks 3", "disagree"),
        ("all_reduce --input good.npy --size 1K", "--size has no meaning"),
        ("all_to_all --input good.npy", "rows of 5 elements among 2 ranks"),
    ],
)
def test_bad_input_is_named_and_nothing_is_lost(mtia, arguments, cause):
    np.save("good.npy", np.ones((2, 5), np.float32))
    np.save("crowd.npy", np.ones((10**12, 0), np.float32))
    np.save("flat.npy", np.ones(5, np.float32))
    np.save("doubles.npy", np.ones((2, 5)))
    np.save("words.npy", np.ones((2, 5), np.uint16))
    np.save("objects.npy", np.array([[{}]]))
    good = Path("good.npy").read_bytes()
    Path("cut.npy").write_bytes(good[:-1])
    Path("header.npy").write_bytes(good.replace(b"(2, 5)", b"((2,5 "))
    Path("text.npy").write_text("1 2 3")
    Path("slow.toml").write_text("memory.hbm.gb_per_s = 0.001\nnetwork.switch_buffer_bytes = 1e11")
    Path("tiny.toml").write_text("network.switch_buffer_bytes = 1000")
    Path("sum.npy").write_text("precious")
    files = set(Path().iterdir())

    done = mtia(f"run {arguments} --output sum.npy")
    assert (done.status, done.out) == (2, "")
    assert cause in done.err
    assert Path("sum.npy").read_text() == "precious"
    assert set(Path().iterdir()) == files


def test_a_replaced_file_keeps_its_permissions(mtia):
    Path("sum.npy").touch(0o600)
    assert not mtia("run all_reduce --size 1K --engine reference --output sum.npy").status
    assert (np.load("sum.npy").shape, Path("sum.npy").stat().st_mode & 0o777) == ((4, 256), 0o600)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_a_run_and_leaves_no_file(mtia, monkeypatch, number):
    monkeypatch.setattr(
        "sim.native.session.RtlSession._memory_bytes", lambda _: signal.raise_signal(number)
    )
    done = mtia("run all_reduce --size 1K --pcap run.pcap --output sum.npy")
    assert (done.status, list(Path().iterdir())) == (128 + number, [])


def test_a_wrong_result_exits_1_and_saves_nothing(mtia, monkeypatch):
    monkeypatch.setattr("sim.run.count_wrong", lambda *_, **__: 3)
    done = mtia("run all_reduce --size 1K --engine reference --output sum.npy")
    assert (done.status, list(Path().iterdir())) == (1, [])
    assert "WRONG in 3 elements" in done.out


def test_help_imports_nothing_slow():
    code = "import sys, sim.cli; print(sorted({'numpy', 'amaranth', 'numba'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.parametrize("where", ["--engine reference", "--system h100"])
def test_a_guess_about_the_splits_is_a_warning(mtia, where):
    Path("splits.txt").write_text("0 10 20\n1 30 40\n")  # is the first column an index?
    line = f"run all_to_all_v --splits splits.txt {where}"
    warning = json.loads(mtia(f"{line} --json").out)["warnings"][0]
    assert "splits.txt" in warning and warning in mtia(line).out
