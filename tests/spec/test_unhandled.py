"""A member that is added to the spec alone stops elaboration, and is named."""

import importlib
import sys
import types
from pathlib import Path

import pytest
from amaranth.hdl import Fragment

import rtl.spec.wqe

SOURCE = Path(rtl.spec.wqe.__file__).read_text()
pytestmark = pytest.mark.filterwarnings("ignore::amaranth.hdl.UnusedElaboratable")


@pytest.fixture
def elaborate_with(monkeypatch):
    """Elaborates the engine's units afresh, with lines put into the spec ahead of given ones."""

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
        for unit in (
            importlib.import_module("rtl.nmc.lane").Lane(),
            importlib.import_module("rtl.engine.dispatcher").Dispatcher(config),
            importlib.import_module("rtl.engine.reader").Reader(config.engine),
        ):
            Fragment.get(unit, None)

    for name in rtl_modules():
        monkeypatch.delitem(sys.modules, name)
    yield elaborate
    for name in rtl_modules():
        del sys.modules[name]


@pytest.mark.parametrize(
    ("member", "additions"),
    [
        ("Opcode.NEW", {"NOP = 8": "NEW = 9", "Opcode.NOP:": "Opcode.NEW: Trait.READS,"}),
        ("Opcode.NEW", {"NOP = 8": "NEW = 9", "Opcode.NOP:": "Opcode.NEW: Trait.NETWORK,"}),
        ("DType.NEW", {"UINT8 = 4": "NEW = 5", "DType.UINT8:": "DType.NEW: 1,"}),
        ("DType.NEW", {"UINT8 = 4": "NEW = 5"}),
        ("ReduceOp.NEW", {"COPY = 3": "NEW = 4"}),
        ("Compare.NEW", {"LT = 3": "NEW = 4"}),
    ],
)
def test_what_no_unit_handles_fails_at_elaboration(elaborate_with, member, additions):
    with pytest.raises(NotImplementedError, match=member):
        elaborate_with(additions)


def test_the_spec_as_it_stands_elaborates(elaborate_with):
    elaborate_with({})
