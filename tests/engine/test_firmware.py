"""Building firmware, and the C header that it is built with."""

import pytest

from rtl.engine.firmware import FirmwareError, build_firmware
from rtl.spec.config import FPGA, ChipConfig, EngineConfig
from rtl.spec.wqe import WQE_DTYPE
from sim.host.engine import load_firmware


def build(declarations, body=""):
    includes = '#include <stddef.h>\n#include "hardware.h"\n'
    return build_firmware(FPGA, f"{includes}{declarations}\nvoid run(void) {{ {body} for (;;); }}")


def test_c_lays_out_a_wqe_as_numpy_does():
    checks = [f"sizeof(struct wqe) == {WQE_DTYPE.itemsize}", "OPCODE_NOP == 8"]
    for name, (kind, offset) in WQE_DTYPE.fields.items():
        checks.append(f"offsetof(struct wqe, {name}) == {offset}")
        checks.append(f"WQE_{name.upper()}_SHIFT == {8 * offset}")
        checks.append(f"WQE_{name.upper()}_WIDTH == {8 * kind.itemsize}")
    assert build("\n".join(f'_Static_assert({check}, "");' for check in checks)).code


def test_constants_go_to_the_data_ram():
    firmware = build('const char text[] = "constant";', "command(0, 0, text[read_register(0)]);")
    assert firmware.data == b"constant\0"


def test_a_variable_that_a_restart_would_not_reload_is_refused():
    with pytest.raises(FirmwareError, match="set them in run"):
        build("volatile int runs = 1;", "runs++;")


def test_the_standard_firmware_fits_the_smallest_ram():
    for slots in (1, 8):
        config = ChipConfig(engine=EngineConfig(context_ram_bytes=1 << 15, subgraph_slots=slots))
        assert 0 < len(build_firmware(config).code) <= 1 << 13


def test_the_driver_refuses_firmware_that_does_not_fit():
    with pytest.raises(ValueError, match="do not fit in 8192"):
        load_firmware(FPGA, bytes(8196))
