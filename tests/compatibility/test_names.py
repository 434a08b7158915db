"""A Python program written against the release still finds its names, and can call them."""

import importlib
import inspect
import subprocess
import sys
from types import SimpleNamespace

import pytest

from sim._moved import MOVED
from tests.compatibility.names import breakage, read_listing
from tests.compatibility.release import FOLDER

MODULES = read_listing(FOLDER / "names.txt")
ROOT = FOLDER.parents[2]


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_released_name_takes_its_released_arguments():
    faults = []
    for path, names in MODULES.items():
        module = importlib.import_module(path)
        for name, signature in names.items():
            if why := breakage(module, name, signature):
                faults.append(f"{path}.{name} {why}")
    assert sum(map(len, MODULES.values())) == 1373
    assert faults == []


def test_a_star_import_gives_the_names_that_it_gave():
    """A module's `__all__` may not leave out a name that the module was released with."""
    left_out = []
    for path, names in MODULES.items():
        offered = getattr(importlib.import_module(path), "__all__", names)
        left_out += [f"{path}.{name}" for name in names if "." not in name and name not in offered]
    assert left_out == ["sim.testbench.cluster.T"]  # a type variable, of no use to a program


@pytest.mark.parametrize(
    ("today", "complaint"),
    [
        (lambda a, b=1, new=2, *, c=3, newer=4: None, None),
        (lambda *arguments, **keywords: None, None),
        (lambda a, b=1: None, "unexpected keyword argument 'c'"),
        (lambda a, b, *, c=3: None, "missing a required argument: 'b'"),
        (lambda a, renamed=1, *, c=3: None, "now takes `renamed` where it took `b`"),
        (lambda a, *, b=1, c=3: None, "too many positional arguments"),
        (lambda a, new=2, b=1, *, c=3: None, "now takes `new` where it took `b`"),
        (7, "can no longer be called"),
    ],
)
def test_the_check_tells_a_break_from_an_addition(today, complaint):
    released = inspect.signature(lambda a, b=1, *, c=3: None)
    why = breakage(SimpleNamespace(f=today), "f", released)
    assert why is None if complaint is None else complaint in why


@pytest.mark.parametrize(("old", "new"), MOVED.items())
def test_the_old_and_the_new_path_give_one_module(old, new):
    assert importlib.import_module(old) is importlib.import_module(new)
    assert importlib.import_module(old).__name__ == new


def test_modules_that_came_with_an_import_are_still_attributes():
    """At the release, `import sim.run` imported all of these, so programs could use them."""
    paths = "session.RtlOptions", "result.Result", "sizes.size_of", "scoreboard.count_wrong"
    paths += "trace.write_trace", "host.addresses.mac_address", "native.cluster.Waves"
    paths += "errors.SimulationError", "fabric.Impairments", "reference.engine.run_reference"
    uses = ", ".join(f"sim.{path}.__name__" for path in paths)
    printed = python("-c", f"import sim.run; print({uses})")
    assert printed.split() == [path.rpartition(".")[2] for path in paths]


def test_a_moved_module_runs_under_its_old_path():
    assert "--ranks" in python("-m", "sim.testbench.make_sim", "--help")


@pytest.mark.parametrize(
    "path",
    [
        *("sim.baseline.calibrate", "sim.chip_benchmarks", "sim.fpga.route", "sim.fpga.synth"),
        *("sim.model.accuracy", "sim.model.benchmark", "sim.model.calibrate"),
    ],
)
def test_the_long_scripts_would_run_under_their_old_paths(path, monkeypatch):
    """These take minutes, so this only asks for their code in the way that `python -m` does."""
    monkeypatch.delitem(sys.modules, path, raising=False)
    spec = importlib.util.find_spec(path)
    code = spec.loader.get_code(path)
    assert code.co_filename == spec.origin
    assert "__main__" in code.co_consts
