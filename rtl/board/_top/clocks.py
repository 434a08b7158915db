"""The clocks and resets of an ECP5 that drives DDR3."""

# Migen makes a module's `comb`, `sync` and `specials` on first use, which no checker can follow.
# pyright: reportOperatorIssue=false

from typing import Any

from litex.gen import LiteXModule
from litex.soc.cores.clock import ECP5PLL
from migen import ClockDomain, If, Instance, Signal
from migen.genlib.resetsync import AsyncResetSynchronizer

_START_UP_HZ = 25e6
_SETTLING_BITS = 16  # the oscillator gets 2^16 cycles to settle before the PLL starts


class Clocks(LiteXModule):
    """`sys` is the chip's clock, `sys2x` the DRAM's, and `init` starts the DRAM's PHY.

    `sys` is divided from `sys2x`, and `start_up` stops and resets both to bring them into step.
    """

    def __init__(self, oscillator: Signal, oscillator_hz: int, sys_hz: int, start_up: Any) -> None:
        self.cd_oscillator = ClockDomain("oscillator", reset_less=True)
        self.cd_unstopped = ClockDomain("unstopped", reset_less=True)
        self.cd_sys2x = ClockDomain("sys2x", reset_less=True)
        self.cd_sys = ClockDomain("sys")
        self.cd_init = ClockDomain("init")

        age = Signal(_SETTLING_BITS + 1)
        settled = age[-1]
        self.comb += self.cd_oscillator.clk.eq(oscillator)
        self.sync.oscillator += If(~settled, age.eq(age + 1))

        self.pll = pll = ECP5PLL()
        self.comb += pll.reset.eq(~settled)
        pll.register_clkin(oscillator, oscillator_hz)
        pll.create_clkout(self.cd_unstopped, 2 * sys_hz, margin=1e-9, with_reset=False)
        pll.create_clkout(self.cd_init, _START_UP_HZ)

        fast, slow = self.cd_sys2x.clk, self.cd_sys.clk
        self.specials += [
            Instance(
                "ECLKSYNCB", i_ECLKI=self.cd_unstopped.clk, i_STOP=start_up.stop, o_ECLKO=fast
            ),
            Instance(
                "CLKDIVF", p_DIV="2.0", i_CLKI=fast, i_RST=start_up.reset, i_ALIGNWD=0, o_CDIVX=slow
            ),
            AsyncResetSynchronizer(self.cd_sys, ~pll.locked | start_up.reset),
        ]
