"""The built wheel works by itself, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PACKAGES = ("rtl", "hccl_compiler", "sim")
ENTRY = "sim/torch_backend/entry/"
PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, as setuptools would pack whatever an earlier build left in build/."""
    folder = tmp_path_factory.mktemp("source")
    for name in PACKAGES:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__py*", ".*"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source):
    run(*PIP, "wheel", "--no-deps", "--no-index", "--no-build-isolation", ".", cwd=source)
    [path] = source.glob("*.whl")
    return path


def needed_distributions(*extras):
    """Those that pyproject.toml requires with these extras, and all that they require."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional = [line for extra in extras for line in project["optional-dependencies"][extra]]
    lines = project["dependencies"] + optional
    wanted = [Requirement(line) for line in lines]
    for parent in wanted:
        for child in map(Requirement, distribution(parent.name).requires or ()):
            cases = [{"extra": extra} for extra in ("", *parent.extras)]
            if child not in wanted and (not child.marker or any(map(child.marker.evaluate, cases))):
                wanted.append(child)
    return [distribution(requirement.name) for requirement in wanted]


def new_environment(wheel, folder, *extras):
    """Declared dependencies are linked in, which needs no network. Nothing else is there."""
    home = folder / "environment"
    venv.create(home, symlinks=True)
    install = ("install", "--no-deps", "--no-index", "--no-compile", wheel)
    run(*PIP, "--python", home / "bin" / "python", *install, cwd=folder)
    [site] = home.glob("lib/python*/site-packages")
    for needed in needed_distributions(*extras):
        for name in {file.parts[0] for file in needed.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(needed.locate_file(name))
    return home


def test_the_wheel_holds_every_file_of_the_packages(source, wheel):
    paths = [path for name in PACKAGES for path in (source / name).rglob("*") if path.is_file()]
    files = {path.relative_to(source).as_posix().removeprefix(ENTRY) for path in paths}
    assert {"rtl/engine/firmware/main.c", "sim/native/src/cluster.cpp"} < files
    assert "open_mtia_torch/__init__.py" in files
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == files


def test_all_reduce_runs_on_the_rtl_from_a_new_environment(wheel, tmp_path):
    home = new_environment(wheel, tmp_path)
    found = run(home / "bin" / "python", "-c", "import rtl; print(rtl.__file__)", cwd=tmp_path)
    assert found.startswith(str(home))
    printed = run(home / "bin" / "mtia", "run", "all_reduce", cwd=tmp_path)
    assert "rtl engine" in printed
    assert "right: agrees with NumPy, and bit for bit" in printed


def test_pytorch_finds_the_backend_beside_a_users_own_sim_and_rtl(wheel, tmp_path):
    home, project = new_environment(wheel, tmp_path, "torch"), tmp_path / "project"
    (project / "rtl").mkdir(parents=True)
    for name in ("sim.py", "rtl/__init__.py", "rtl/spec.py"):
        (project / name).write_text("OWNER = 'user'")
    shutil.copy(Path(__file__).with_name("users_job.py"), project)
    assert json.loads(run(home / "bin" / "python", "users_job.py", cwd=project)) == {
        "loaded by torch": ["open_mtia_torch"],
        "other jobs": ["gloo", "gloo"],
        "sum": [3, 3],
        "owners": ["user"] * 3,
    }
