"""Priority flow control (IEEE 802.1Qbb), for one priority."""

from amaranth import Module, Mux, Signal, signed
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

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
            self.counts.pauses_sent.eq(self.request.valid & self.request.ready),
        ]
        return m
