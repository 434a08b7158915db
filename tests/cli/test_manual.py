"""The commands that the manual shows are ones that `mtia` takes."""

import re
import shutil
from pathlib import Path

import pytest
from typer.main import get_command

from sim.cli import app

ROOT = Path(__file__).parents[2]


def commands(page):
    found = re.findall(r"^ *(?:\.venv/bin/)?mtia ([a-z][^#\n]*)", page.read_text(), re.MULTILINE)
    return [line.strip() for line in found]


@pytest.mark.parametrize(
    "line",
    [x for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] for x in commands(page)],
)
def test_every_command_has_known_options(line):
    command, arguments = get_command(app), line.split()
    while hasattr(command, "commands"):
        command = command.commands[name := arguments.pop(0)]
    assert command.make_context(name, arguments).args == []


@pytest.mark.parametrize(
    ("page", "verbs", "made"),
    [
        ("baseline.md", ("run", "bench"), "h100.png"),
        ("integration.md", ("compile", "image"), "rank0/image.json"),
        ("workloads.md", ("replay docs",), "step.png"),
    ],
)
def test_the_quick_commands_run_as_shown(mtia, page, verbs, made):
    shutil.copytree(ROOT / "docs" / "examples", "docs/examples")
    for line in commands(ROOT / "docs" / page):
        if line.startswith(verbs):
            assert not mtia(line).status
    assert Path(made).stat().st_size
