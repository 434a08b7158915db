"""The clock of the ACK and RNR timers, and the meaning of their codes."""

import math
from typing import Any

from amaranth import Module, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from rtl.nic.records import TIME_BITS

_TICK_NS = 1024  # a quarter of the ACK timeout's unit, so that a timeout is a shift
_ACK_TIMEOUT_UNIT_NS = 4096


def _rnr_wait_ns(code: int) -> int:
    """10 us, 20, 30, 40, 60, 80, 120 and so on; code 0 is the longest, as if it were 32."""
    step = code or 32
    return 10_000 if step == 1 else (30_000 if step % 2 else 20_000) << (step - 2) // 2


def load_rnr_wait(m: Module, ticks: Any, code: Any) -> None:
    """Loads the wait that an RNR NAK asks for, plus a tick, as the present one is partly over."""
    with m.Switch(code):
        for value in range(1 << len(code)):
            with m.Case(value):
                m.d.sync += ticks.eq(math.ceil(_rnr_wait_ns(value) / _TICK_NS) + 1)


def load_ack_timeout(m: Module, ticks: Any, code: Any) -> None:
    """Loads 4.096 us << `code`, plus a tick for the same reason."""
    m.d.sync += ticks.eq(_ACK_TIMEOUT_UNIT_NS // _TICK_NS << code | 1)


class Timebase(wiring.Component):
    """Counts ticks of at least 1.024 us. Time stands still during `hold`."""

    hold: In(1)
    now: Out(TIME_BITS)

    def __init__(self, clock_hz: int) -> None:
        self._cycles = -(-clock_hz * _TICK_NS // 10**9)
        super().__init__()

    def elaborate(self, platform: object) -> Module:
        m = Module()
        phase = Signal(range(self._cycles))
        with m.If(~self.hold):
            m.d.sync += phase.eq(phase + 1)
            with m.If(phase == self._cycles - 1):
                m.d.sync += [phase.eq(0), self.now.eq(self.now + 1)]
        return m
