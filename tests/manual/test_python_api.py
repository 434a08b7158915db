"""docs/python-api.md names the supported API as `__all__` does, and its examples run."""

import importlib
import re
import subprocess
import sys

import pytest

from tests.compatibility.names import PACKAGES
from tests.manual.pages import ROOT, code_blocks, prose

PAGE = "docs/python-api.md"
_ROWS = re.findall(r"^\| `(.*?)` \|.*\| (.*) \|$", prose(PAGE).split("## The supported")[1], re.M)
SUPPORTED = {module: re.findall(r"`(\w+)`", names) for module, names in _ROWS}


@pytest.mark.parametrize("path", SUPPORTED)
def test_a_module_offers_what_the_page_lists(path):
    module = importlib.import_module(path)
    assert sorted(module.__all__) == sorted(SUPPORTED[path])
    assert [name for name in module.__all__ if not hasattr(module, name)] == []


def test_the_page_lists_every_package_that_offers_names():
    files = [file for package in PACKAGES for file in (ROOT / package).rglob("__init__.py")]
    folders = [file.parent for file in files if "\n__all__ = " in file.read_text()]
    offering = {".".join(folder.relative_to(ROOT).parts) for folder in folders}
    offering = {name for name in offering if "._" not in name}
    assert {"sim", "hccl_compiler"} <= offering <= set(SUPPORTED)


def test_importing_the_packages_loads_no_large_library():
    """`mtia --help` and `import torch` would wait for it."""
    code = "import sys, sim, hccl_compiler; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert "sim" in loaded
    assert {"amaranth", "cocotb", "numba", "numpy", "pydantic"} & set(loaded) == set()


def test_an_unknown_name_is_an_attribute_error():
    assert not hasattr(importlib.import_module("sim"), "run_programme")


@pytest.mark.parametrize("index", range(len(code_blocks(PAGE))))
def test_the_examples_run(index):
    """They assert their own results."""
    names = {}
    exec(code_blocks(PAGE)[index][1], names)
    assert names["result"].time_us > 0 if "result" in names else names["program"].operations
