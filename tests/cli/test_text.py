"""Names stay text on the terminal."""

import io
import itertools
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from hccl_compiler import Collective, compile_program, load_system
from hccl_compiler._tabulate import render_table
from hccl_compiler.program_file import save_program
from sim.cli import progress

NAME = "[red]a:smile:\x1b[2J\rb[/x]"
SHOWN = r"[red]a:smile:\x1b[2J\rb[/x]"


def test_a_table_neither_interprets_nor_wraps_a_cell(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    long = "word " * 100 + "end"
    lines = render_table([NAME, "n"], [[long, 100], [NAME, 2]], right=[1]).split("\n")
    assert lines == [f"{SHOWN:503}    n", f"{long}  100", f"{SHOWN:503}    2"]


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_a_name_as_it_is(monkeypatch, terminal):
    stream, clock = io.StringIO(), itertools.count(step=100)
    stream.isatty = lambda: terminal
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(clock))
    with progress.progress_through(NAME) as show:
        show(1, 3)
        show(2, 3)
    assert f"2 of 3 {SHOWN}" in stream.getvalue()
    assert ("\x1b" in stream.getvalue()) == terminal


@pytest.mark.parametrize("line", ["run --program a.hccl --engine reference", "show a.hccl"])
def test_the_name_of_a_system_is_spelled_out(mtia, line):
    system = replace(load_system("slice"), name=NAME)
    save_program(compile_program(Collective.of_size("all_reduce", 2, 64), system), Path("a.hccl"))
    assert SHOWN in mtia(line).out


def test_an_error_spells_out_the_name_of_a_file(mtia):
    assert r"cannot read a\x1bc.hccl" in mtia("show a\x1bc.hccl").err
