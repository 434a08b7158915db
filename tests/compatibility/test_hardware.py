"""A Verilog wrapper and a C driver written against the release still fit the hardware."""

import pytest

from hccl_compiler import load_system
from sim.fpga.bundle import bundle
from tests.compatibility import hardware
from tests.compatibility.release import recorded

PORTS = {top: hardware.read_port_listing(lines) for top, lines in recorded("ports").items()}


@pytest.fixture(scope="module")
def export():
    return bundle(load_system("fpga"))


@pytest.mark.parametrize("top", PORTS)
def test_every_top_has_exactly_its_released_ports(top):
    """A new input would float in a user's wrapper, and a new output trips its lint."""
    assert hardware.ports_of_design(*top.split()) == PORTS[top]


def test_the_generated_verilog_has_those_ports(export):
    assert hardware.ports_of_verilog(export["mtia.v"], "mtia") == PORTS["fpga merged"]


def test_registers_fields_and_codes_keep_their_values(export):
    today, released = hardware.header_constants(export["mtia_registers.h"]), recorded("registers")
    assert released["CONTROL_REGISTERS_STATE"] == 0x20
    assert {name: today.get(name) for name in released} == released
