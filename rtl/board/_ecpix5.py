"""LambdaConcept's ECPIX-5, with the 85F. The pins are those of amaranth-boards and litex-boards.

The two disagree on the reset button, so it is not used. The DRAM's reset and chip select are in
neither.
"""

from typing import Any

from litedram.modules import MT41K256M16, Timing
from litex.build.generic_platform import IOStandard, Misc, Pins, Subsignal

from rtl.board._description import Board

_CMOS, _SSTL, _SSTL_PAIR = map(IOStandard, ("LVCMOS33", "SSTL15_I", "SSTL15D_I"))
_FAST = Misc("SLEWRATE=FAST")


class _Dram(MT41K256M16):
    """A refresh takes 260 ns. LiteDRAM counts that in cycles of 800 MHz, which here is 1.4 us."""

    def get(self, name: str, key: str | None = None) -> Any:
        return Timing(0, 260) if name == "tRFC" else super().get(name, key)


def _pins(name: str, sites: str, *settings: IOStandard | Misc) -> Subsignal:
    return Subsignal(name, Pins(sites), *settings)


_DRAM = (
    _pins("clk_p", "H3", _SSTL_PAIR),
    _pins("cke", "P1", _SSTL),
    _pins("odt", "P3", _SSTL),
    _pins("ras_n", "T3", _SSTL),
    _pins("cas_n", "P2", _SSTL),
    _pins("we_n", "R3", _SSTL),
    _pins("ba", "U6 N3 N4", _SSTL),
    _pins("a", "T5 M3 L3 V6 K2 W6 K3 L1 H2 L2 N1 J1 M1 K1 H1", _SSTL),
    _pins("dm", "U4 U1", _SSTL),
    _pins("dq", "T4 W4 R4 W5 R6 P6 P5 P4 R1 W3 T2 V3 U3 W1 T1 W2", _SSTL, Misc("TERMINATION=75")),
    _pins("dqs_p", "V4 V1", _SSTL_PAIR, Misc("TERMINATION=OFF"), Misc("DIFFRESISTOR=100")),
)
_ETHERNET = (
    _pins("rst_n", "C13"),
    _pins("tx_ctl", "C9"),
    _pins("tx_data", "D8 C8 B8 A8"),
    _pins("rx_ctl", "A11"),
    # The PHY reads its mode from these as it leaves reset. All high, it offers every speed.
    _pins("rx_data", "B11 A10 B10 A9", Misc("PULLMODE=UP")),
)

BOARD = Board(
    name="ecpix5",
    device="LFE5UM5G-85F-8BG554I",
    oscillator_hz=100_000_000,
    dram=_Dram,
    rgmii_tx_delay_ns=2,
    rgmii_rx_delay_ns=0,
    pins=[
        ("oscillator", 0, Pins("K23"), _CMOS),
        ("serial", 0, _pins("rx", "R26", Misc("PULLMODE=UP")), _pins("tx", "R24"), _CMOS),
        ("ddram", 0, *_DRAM, _FAST),
        ("eth_clocks", 0, _pins("tx", "A12"), _pins("rx", "E11"), _CMOS),
        ("eth", 0, *_ETHERNET, _CMOS),
        # Red, green and blue of each of the four.
        ("leds", 0, Pins("T23 R21 T22  U21 W21 T24  K21 K24 M21  P21 R23 P22"), _CMOS),
    ],
    leds={"alive": 2, "dram_ready": 4, "dropped": 6, "link_up": 7, "traffic": 8, "ended": 10},
)
