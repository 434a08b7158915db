"""The ports that each option of `mtia verilog` adds. slow_exports.py simulates the results."""

import re

import pytest
from amaranth import Module
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from hccl_compiler.errors import HcclError
from hccl_compiler.system import FPGA
from hccl_compiler.system_file import override_system
from rtl.board._mac_ports import WithMacPorts
from rtl.common.buses import Frames
from rtl.export.ports import standard_ports
from sim.fpga.bundle import _bench_files, _clocks, _exported
from sim.tools.sources import verilog_files

DROPS = {
    "s_axis_nic0_rx_tuser": "in 1",
    "nic0_mac_rx_bad": "out 1",
    "nic0_mac_rx_overflow": "out 1",
}
CLOCKS = {f"nic0_mac_{name}": "in 1" for name in ("tx_clk", "tx_rst", "rx_clk", "rx_rst")}
AXI = {f"s_axil_host_{channel}prot": "in 3" for channel in ("ar", "aw")} | {
    f"m_axi_memory_{channel}{name}": f"out {bits}"
    for channel in ("ar", "aw")
    for name, bits in {"lock": 1, "cache": 4, "prot": 3, "qos": 4, "region": 4}.items()
}


def design(system=FPGA, block=None, **options):
    return _exported(system, block, **options)


def ports(**options):
    return {
        port.name: f"{'in' if port.is_input else 'out'} {len(port.value)}"
        for port in standard_ports(design(**options))
        if port.value is not None
    }


@pytest.mark.parametrize(
    ("option", "added"), [("mac_error", DROPS), ("frame_fifos", DROPS | CLOCKS), ("full_axi", AXI)]
)
def test_an_option_adds_its_ports_and_changes_no_other(option, added):
    assert ports(**{option: True}) == ports() | added


class TwoNics(wiring.Component):
    nic: Out(
        wiring.Signature(
            {"tx": Out(Frames(8)), "rx": In(Frames(8, back_pressure=False)), "rx_pause": In(1)}
        )
    ).array(2)

    def elaborate(self, platform):
        return Module()


def test_each_of_several_nics_has_its_own_clocks_and_there_are_no_others():
    chip = WithMacPorts(TwoNics(), FPGA.chip.nic, round_trip_bytes=0)
    top = verilog_files(chip, "top", plain=True)["top.v"].partition("endmodule")[0]
    clocks = [f"nic{nic}_mac_{side}_clk" for nic in "01" for side in ("rx", "tx")]
    assert sorted(re.findall(r"input (\w+_clk);", top)) == clocks


def test_the_macs_clocks_are_constrained():
    constraints = _clocks(FPGA, design(frame_fifos=True))
    assert "-name nic0_mac_rx_clk -period 12.800 " in constraints  # 64 bits at 5 Gb/s
    assert constraints.count("set_max_delay 12.500 ") == 4


def test_options_that_cannot_apply_are_refused():
    with pytest.raises(HcclError, match="only the whole chip and the NIC"):
        design(block="nmc", mac_error=True)
    with pytest.raises(HcclError, match="only the whole chip has an example"):
        _bench_files(FPGA, "nic")
    far = override_system(FPGA, {"network.scale_up_latency_ns": 1e7})
    with pytest.raises(HcclError, match="up to 4,194,304 bytes"):
        design(far, frame_fifos=True)
