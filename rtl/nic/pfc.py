"""Priority flow control (IEEE 802.1Qbb), for one priority."""

from typing import Any

from amaranth import Module, Mux, Signal, signed
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.common.streams import fires
from rtl.nic.records import counts
from rtl.spec.nic_registers import QUANTUM_FRACTION_BITS, NicRegisters, PfcControl


class PfcSettings(data.Struct):
    control: PfcControl
    xoff: NicRegisters.PFC_XOFF.width
    xon: NicRegisters.PFC_XON.width
    quantum: NicRegisters.PFC_QUANTUM.width
    pause_time: 16


class Pfc(wiring.Component):
    """Obeys the link's pauses, and pauses the link while the receive buffer is too full.

    `heard` carries the time of each PFC frame that arrives. `request` carries the time for one to
    send: a pause, which is renewed at half its length, or 0, which releases the link. Times are in
    quanta of 512 bit times. `paused` says that the link has paused us, and `pausing` the reverse.
    `congested` asks for a pause whatever the buffer holds.
    """

    settings: In(PfcSettings)
    buffered_bytes: In(NicRegisters.PFC_XOFF.width)
    congested: In(1)
    heard: In(stream.Signature(16, always_ready=True))
    request: Out(stream.Signature(16))
    paused: Out(1)
    pausing: Out(1)
    counts: Out(counts("tx_paused_cycles", "rx_pausing_cycles", "pauses_sent"))

    def elaborate(self, platform: object) -> Module:
        m = Module()
        settings = self.settings
        # A quantum is seldom a whole number of cycles, so the fraction carries over to the next.
        one_cycle = 1 << QUANTUM_FRACTION_BITS
        refill = Signal.like(settings.quantum)
        credit = Signal(signed(len(settings.quantum) + 1))
        quantum_ends = credit[-1]
        m.d.sync += [
            refill.eq(Mux(settings.quantum < one_cycle, 0, settings.quantum - one_cycle)),
            credit.eq(credit + Mux(quantum_ends, refill, -one_cycle)),
        ]

        # The first quantum is partly over, so a pause lasts until the one after its last.
        remaining = Signal(16)
        with m.If(self.heard.valid & settings.control.obey):
            m.d.sync += [remaining.eq(self.heard.p), self.paused.eq(self.heard.p != 0)]
        with m.Elif(self.paused & quantum_ends):
            m.d.sync += [remaining.eq(remaining - 1), self.paused.eq(remaining != 0)]

        above_xoff = Signal()
        below_xon = Signal()
        until_renewal = Signal(15)
        full = (self.buffered_bytes >= settings.xoff) | self.congested
        drained = (self.buffered_bytes <= settings.xon) & ~self.congested
        m.d.sync += [
            above_xoff.eq(settings.control.send & full),
            below_xon.eq(~settings.control.send | drained),
        ]
        with m.If(quantum_ends & until_renewal.any()):
            m.d.sync += until_renewal.eq(until_renewal - 1)
        with m.If(self.request.valid):
            m.d.sync += self.request.valid.eq(~self.request.ready)
        with m.Elif(self.pausing & below_xon & ~above_xoff):
            m.d.sync += [self.request.valid.eq(1), self.request.p.eq(0), self.pausing.eq(0)]
        with m.Elif(Mux(self.pausing, until_renewal == 0, above_xoff)):
            m.d.sync += [
                self.request.valid.eq(1),
                self.request.p.eq(settings.pause_time),
                self.pausing.eq(1),
                until_renewal.eq(settings.pause_time >> 1),
            ]

        m.d.comb += [
            self.counts.tx_paused_cycles.eq(self.paused),
            self.counts.rx_pausing_cycles.eq(self.pausing),
            self.counts.pauses_sent.eq(fires(self.request)),
        ]

        checks = Checks(m, platform)
        self._check_obeying(checks, quantum_ends)
        self._check_sending(checks, quantum_ends)
        return m

    def _check_obeying(self, checks: Checks, quantum_ends: Any) -> None:
        heard, obeys = self.heard, self.heard.valid & self.settings.control.obey
        asked, elapsed = Signal(16), Signal(17)
        with checks.m.If(obeys):
            checks.m.d.sync += [asked.eq(heard.p), elapsed.eq(0)]
        with checks.m.Elif(self.paused & quantum_ends):
            checks.m.d.sync += elapsed.eq(elapsed + 1)
        checks.guarantee(
            "a pause lasts for its whole time, and less than a quantum more",
            self.paused == ((asked != 0) & (elapsed <= asked)),
        )
        checks.cover("the link's pause runs out", elapsed > asked)
        checks.cover("the link renews its pause", obeys & self.paused & (heard.p != 0))
        checks.cover("the link ends its pause", obeys & self.paused & (heard.p == 0))
        checks.cover("a pause is ignored", heard.valid & ~obeys & (heard.p != 0))

    def _check_sending(self, checks: Checks, quantum_ends: Any) -> None:
        settings, request = self.settings, self.request
        checks.guarantee_stable("request", request)
        too_full = settings.control.send & ((self.buffered_bytes >= settings.xoff) | self.congested)
        checks.guarantee(
            "a buffer at XOFF has the link paused in two cycles, unless a PFC frame is waiting",
            self.pausing,
            when=checks.past(checks.past(too_full) & ~request.valid),
        )
        above_xon = settings.control.send & ((self.buffered_bytes > settings.xon) | self.congested)
        was_pausing = checks.past(self.pausing)
        checks.guarantee(
            "the link is released only at XON, and by a pause time of 0",
            ~checks.past(checks.past(above_xon)) & request.valid & (request.p == 0),
            when=was_pausing & ~self.pausing,
        )
        age = Signal(16)  # of the latest pause, in quanta
        checks.m.d.sync += age.eq(Mux(request.valid | ~self.pausing, 0, age + quantum_ends))
        checks.guarantee(
            "a pause is renewed when half of its time has passed",
            age <= request.p >> 1,
            when=self.pausing & ~request.valid,
        )
        asks = request.valid & ~checks.past(request.valid)
        checks.cover("the NIC pauses the link", asks & ~was_pausing)
        checks.cover("the NIC renews its pause", asks & was_pausing & self.pausing)
        checks.cover("the NIC ends its pause", asks & ~self.pausing)
        checks.cover("both ends pause each other", self.paused & self.pausing)
