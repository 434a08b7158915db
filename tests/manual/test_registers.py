"""docs/registers.md is what rtl/spec declares today, for every block."""

import importlib
import pkgutil

import rtl.spec
from rtl.spec.registers import RegisterMap
from sim.make.registers import BLOCKS, PAGE, page


def test_the_page_is_current():
    assert PAGE.read_text() == page(), "run `make registers`"


def test_it_has_every_block():
    for module in pkgutil.iter_modules(rtl.spec.__path__, "rtl.spec."):
        importlib.import_module(module.name)
    declared = {each for each in RegisterMap.__subclasses__() if each.__module__.startswith("rtl.")}
    assert declared == {block.registers for block in BLOCKS}


def test_it_gives_registers_fields_and_codes():
    lines = page().splitlines()
    assert (
        "| 0x04c | `PFC_PAUSE_TIME` | rw | 16 | 65535 | The quanta that each pause asks for |"
        in lines
    )
    assert "| | `retries` | 8 to 10 | Retries after timeouts and sequence NAKs |" in lines
    assert "| 0 | `IDLE` | After a reset or an abort |" in lines
