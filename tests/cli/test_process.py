"""How the command meets its surroundings: pipes that close, streams that fail, and signals."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MTIA = "from sim.cli import main; main()"
RUN = "run all_reduce --size 1K --engine reference --output sum.npy"
LONG_ENOUGH_S = 300


def start(folder, code, line="", **streams):
    return subprocess.Popen(
        [sys.executable, "-c", code, *line.split()],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        text=True,
        **{"stderr": subprocess.PIPE} | streams,
    )


@pytest.mark.parametrize("line", ["--help", RUN])
def test_a_closed_pipe_is_no_error(tmp_path, line):
    reader, writer = os.pipe()
    os.close(reader)
    process = start(tmp_path, MTIA, line, stdout=writer)
    os.close(writer)
    assert process.communicate(timeout=LONG_ENOUGH_S)[1] == ""
    assert process.returncode == 0
    assert (tmp_path / "sum.npy").exists() == (line == RUN)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="no /dev/full")
def test_figures_go_to_standard_error_if_standard_output_is_full(tmp_path):
    with Path("/dev/full").open("w") as full:
        process = start(tmp_path, MTIA, RUN, stdout=full)
    errors = process.communicate(timeout=LONG_ENOUGH_S)[1]
    assert process.returncode == 2 and (tmp_path / "sum.npy").exists()
    assert "right: agrees with NumPy" in errors
    assert errors.endswith("cannot write standard output: No space left on device\n")


STUBBORN = """
import ctypes, hashlib, signal, typer
from sim.cli import main
from hccl_compiler._files import replacing

def native_loop():
    print("ready", flush=True)
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)

def wait():
    print("ready", flush=True)
    while True:
        pass

def callback_from_c():
    ctypes.CFUNCTYPE(None)(wait)()
    wait()

def error_of_its_own():
    try:
        wait()
    except BaseException:
        raise ImportError("as NumPy raises when its import is interrupted")

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
app = typer.Typer()

@app.command()
def work(how: str):
    with replacing("out") as draft:
        draft.write_text("half")
        globals()[how]()

main(app)
"""


@pytest.mark.parametrize(
    ("how", "number"),
    [
        ("native_loop", signal.SIGINT),
        ("callback_from_c", signal.SIGTERM),
        ("error_of_its_own", signal.SIGHUP),
    ],
)
def test_a_signal_stops_code_that_does_not_listen(tmp_path, how, number):
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN and number == signal.SIGHUP:
        number = signal.SIGINT
    process = start(tmp_path, STUBBORN, how, stdout=subprocess.PIPE)
    try:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(number)
        errors = process.communicate(timeout=LONG_ENOUGH_S)[1]
    finally:
        process.kill()
    assert (process.returncode, errors, list(tmp_path.iterdir())) == (128 + number, "", [])
