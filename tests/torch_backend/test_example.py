"""The recommendation model of the manual, under torchrun."""

import contextlib
import io
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.torch_backend.jobs import PATIENCE, run_job

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "train_recommender.py"
STEPS = 4


def losses(text):
    return [float(loss) for loss in re.findall(r"loss (\S+)", text)]


def train(rank):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(EXAMPLE))["train"](STEPS)
    return printed.getvalue()


def test_losses_on_the_rtl_match_gloo(tmp_path):
    expected = losses(run_job(tmp_path, train, 4, backend="gloo")[0])
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    run = subprocess.run(
        [*torchrun, "--local-addr=127.0.0.1", "--nproc-per-node=4", EXAMPLE, f"--steps={STEPS}"],
        cwd=tmp_path,
        env=os.environ | {"MTIA_ENGINE": "", "MTIA_SYSTEM": ""},
        capture_output=True,
        text=True,
        timeout=PATIENCE.total_seconds(),
    )
    assert run.returncode == 0, run.stderr
    assert len(expected) == STEPS
    assert losses(run.stdout) == pytest.approx(expected, abs=1e-5)
    assert "4 x slice, rtl engine" in run.stderr
    assert re.search(rf"^all_to_all_v +{3 * STEPS} ", run.stderr, re.MULTILINE)
    assert re.search(r"simulated communication: [1-9][0-9.]+ us", run.stderr)
