"""The tutorial's commands and examples run in order, and print what the page shows."""

import io
import re
import runpy
import shlex
import sys
from contextlib import chdir, redirect_stdout
from unittest import mock
from xml.etree import ElementTree

import pytest

from hccl_compiler import VerificationError, load_program
from sim import Impairments, RtlOptions, run_program
from sim.cli import main
from tests.manual.pages import ROOT, code_blocks

BLOCKS = code_blocks("docs/tutorial.md")


def run_command(line):
    """In this process, which saves importing everything again."""
    program, *arguments = shlex.split(line)
    if program == "python":
        with mock.patch.object(sys, "argv", arguments):
            runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")
        return
    assert program == "mtia"
    with mock.patch.object(sys, "argv", [program, *arguments]), pytest.raises(SystemExit) as ended:
        main()
    assert not ended.value.code


def printed_by(language, code):
    with redirect_stdout(io.StringIO()) as printed:
        if language == "python":
            exec(code, {})
        else:
            for line in code.splitlines():
                run_command(line)
    return printed.getvalue()


def without_wall_time(text):
    return re.sub(r"^(wall time).*", r"\1", text, flags=re.MULTILINE)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tutorial")


@pytest.fixture(scope="module")
def printed(folder):
    """What each block printed, by its place on the page. Text blocks are output, not code."""
    with chdir(folder):
        return {at: printed_by(*block) for at, block in enumerate(BLOCKS) if block[0] != "text"}


@pytest.mark.parametrize("at", [at for at, block in enumerate(BLOCKS) if block[0] != "text"])
def test_a_step_prints_what_follows_it_on_the_page(printed, at):
    shown = "".join(text for language, text in BLOCKS[at + 1 : at + 2] if language == "text")
    assert without_wall_time(printed[at]) == without_wall_time(shown)


def test_the_picture_is_of_todays_run(printed, folder):
    """Its labels name every WQE, and its title has the run's cycles."""

    def words(path):
        return [text.text for text in ElementTree.parse(path).iterfind(".//{*}text")]

    drawn = words(folder / "ring.svg")
    assert any("cycles" in text for text in drawn)
    assert words(ROOT / "docs" / "ring-timeline.svg") == drawn


def test_a_ring_that_leaves_out_a_step_is_refused(tmp_path):
    too_short = BLOCKS[0][1].replace("range(1, plan.ranks)", "range(2, plan.ranks)")
    with chdir(tmp_path), pytest.raises(VerificationError, match="output"):
        exec(too_short, {})


def test_loss_costs_time_but_not_the_sums(printed, folder):
    program = load_program(folder / "ring.hccl")
    lossy = run_program(program, options=RtlOptions(impairments=Impairments(loss=0.05)))
    assert lossy.wrong == 0
    assert lossy.retransmits > 0
