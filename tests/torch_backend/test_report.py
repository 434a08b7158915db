"""The report says when its figures are doubtful, shows names as text, and loses nothing."""

import contextlib
import io
import json
import os
import resource
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from hccl_compiler import Collective, compile_program, load_system
from sim import run_program
from sim.torch_backend._report import format_report, make_report
from tests.torch_backend.jobs import run_job


def reduce_without_rank_0(rank):
    group = dist.new_group([1, 2])
    for _ in range(2 if rank else 0):
        dist.all_reduce(torch.ones(1 << 16), group=group)
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        dist.destroy_process_group()
    return printed.getvalue()


def test_the_models_warnings_reach_rank_0_once_each(tmp_path):
    system, path = tmp_path / "small-buffers.toml", tmp_path / "report.json"
    system.write_text("network.switch_buffer_bytes = 8192")
    collective = Collective(kind="all_reduce", group=(1, 2), count=1 << 16, in_place=True)
    program = compile_program(collective, load_system(system), ranks=3)
    warnings = list(run_program(program, engine="model").warnings)
    assert warnings

    settings = {"MTIA_ENGINE": "model", "MTIA_SYSTEM": str(system), "MTIA_REPORT": str(path)}
    printed, *_ = run_job(tmp_path, reduce_without_rank_0, 3, **settings)
    assert json.loads(path.read_text())["warnings"] == warnings
    assert printed.splitlines()[-len(warnings) :] == [f"warning: {each}" for each in warnings]


def test_a_rank_that_gave_no_figures_is_a_warning():
    share = {"rows": [], "compiled": 0, "warnings": []}
    assert make_report([share, share], load_system("slice"), "rtl")["warnings"] == []
    [warning] = make_report([share, None], load_system("slice"), "rtl")["warnings"]
    assert "first rank is 1" in warning


def test_a_systems_name_stays_text():
    name = "[bold]a\x1b[2J\rb"
    share = {"rows": [], "compiled": 0, "warnings": [f"{name} is odd."]}
    report = make_report([share], replace(load_system("slice"), name=name), "model")
    assert report["system"] == name
    assert format_report(report).count(r"[bold]a\x1b[2J\rb") == 2


def end_with_a_full_disk(rank):
    dist.all_reduce(torch.ones(4))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class Terminal(io.StringIO):
        def flush(self):  # the store is a file too, so the disk fills only once it is done with
            resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))

    with contextlib.redirect_stderr(Terminal()) as printed, pytest.raises(OSError) as raised:
        dist.destroy_process_group()
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return printed.getvalue(), str(raised.value), Path(os.environ["MTIA_REPORT"]).read_text()


def test_a_failed_write_keeps_the_old_file_and_the_figures(tmp_path):
    path = tmp_path / "report.json"
    path.write_text("an earlier report")
    [(printed, error, left)] = run_job(tmp_path, end_with_a_full_disk, 1, MTIA_REPORT=str(path))
    assert "all_reduce" in printed
    assert f"cannot write {path}" in error
    assert left == "an earlier report"


def test_the_report_may_not_take_the_place_of_the_system_file(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text('base = "slice"')
    [error] = run_job(tmp_path, int, 1, MTIA_SYSTEM=str(path), MTIA_REPORT=str(path))
    assert "would overwrite" in str(error)
    assert path.read_text() == 'base = "slice"'
