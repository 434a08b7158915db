"""A member that is added to the spec alone stops elaboration, and is named."""

import gc
import importlib
import sys
import types
import warnings
from pathlib import Path

import pytest
from amaranth.hdl import Fragment, UnusedElaboratable

import rtl.spec.wqe

SOURCE = Path(rtl.spec.wqe.__file__).read_text()


@pytest.fixture
def elaborate_with(monkeypatch):
    """Elaborates the engine's units afresh, with lines put into the spec ahead of given ones.

    It gives the refusal as text: a traceback would keep the half-made design alive.
    """

    def rtl_modules():
        return [name for name in sys.modules if name.split(".")[0] == "rtl"]

    def elaborate(additions):
        source = SOURCE
        for anchor, line in additions.items():
            assert source.count(anchor) == 1
            source = source.replace(anchor, f"{line}\n    {anchor}")
        spec = sys.modules["rtl.spec.wqe"] = types.ModuleType("rtl.spec.wqe")
        exec(source, vars(spec))
        config = importlib.import_module("rtl.spec.config").FPGA
        try:
            Fragment.get(importlib.import_module("rtl.nmc.lane").Lane(), None)
            Fragment.get(importlib.import_module("rtl.engine.dispatcher").Dispatcher(config), None)
            Fragment.get(importlib.import_module("rtl.engine.reader").Reader(config.engine), None)
        except NotImplementedError as refusal:
            return str(refusal)
        return None

    for name in rtl_modules():
        monkeypatch.delitem(sys.modules, name)
    with warnings.catch_warnings(action="ignore", category=UnusedElaboratable):
        yield elaborate
        gc.collect()
    for name in rtl_modules():
        del sys.modules[name]


@pytest.mark.parametrize(
    ("member", "additions"),
    [
        ("Opcode.NEW", {"NOP = 8": "NEW = 9", "Opcode.NOP:": "Opcode.NEW: Trait.READS,"}),
        ("Opcode.NEW", {"NOP = 8": "NEW = 9", "Opcode.NOP:": "Opcode.NEW: Trait.NETWORK,"}),
        ("DType.NEW", {"UINT8 = 4": "NEW = 200", "DType.UINT8:": "DType.NEW: 1,"}),
        ("DType.NEW", {"UINT8 = 4": "NEW = 200"}),
        ("ReduceOp.NEW", {"COPY = 3": "NEW = 4"}),
        ("Compare.NEW", {"LT = 3": "NEW = 4"}),
    ],
)
def test_what_no_unit_handles_fails_at_elaboration(elaborate_with, member, additions):
    assert elaborate_with(additions).startswith(f"{member} is in rtl/spec, but")


def test_the_spec_as_it_stands_elaborates(elaborate_with):
    assert elaborate_with({}) is None
