"""Turns the port back on itself, so that a NIC can be tested with no cable."""

from amaranth import Module, Mux, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.common.buses import Frames
from rtl.nic._conditions import within_frame


class Loopback(wiring.Component):
    """Joins `sent` to `tx` and `rx` to `received`, or else `sent` to `received`, in no cycles.

    While it is looped, `tx` is idle and `rx` is ignored. It follows `wanted` only when neither
    direction is within a frame, so no frame is cut and no beat on offer is withdrawn.
    """

    def __init__(self, width: int) -> None:
        super().__init__(
            {
                "wanted": In(1),
                "sent": In(Frames(width)),
                "received": Out(Frames(width, back_pressure=False)),
                "tx": Out(Frames(width)),
                "rx": In(Frames(width, back_pressure=False)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        sent, rx = self.sent, self.rx
        looped, sending, receiving = Signal(), Signal(), Signal()
        with m.If(sent.tvalid & sent.tready):
            m.d.sync += sending.eq(~sent.tlast)
        with m.If(rx.tvalid):
            m.d.sync += receiving.eq(~rx.tlast)
        with m.If(~(sending | sent.tvalid | Mux(rx.tvalid, ~rx.tlast, receiving))):
            m.d.sync += looped.eq(self.wanted)

        wiring.connect(m, wiring.flipped(sent), wiring.flipped(self.tx))
        wiring.connect(m, wiring.flipped(rx), wiring.flipped(self.received))
        with m.If(looped):
            m.d.comb += [self.tx.tvalid.eq(0), sent.tready.eq(1)]
            for name in rx.signature.members:
                m.d.comb += getattr(self.received, name).eq(getattr(sent, name))
        self._check(Checks(m, platform), looped)
        return m

    def _check(self, checks: Checks, looped: Signal) -> None:
        received, sent, rx = self.received, self.sent, self.rx
        switches = looped != checks.past(looped)
        checks.guarantee(
            "no frame is received half from the link and half from the loop",
            ~within_frame(checks, received.tvalid, received.tlast),
            when=switches,
        )
        checks.cover("a frame is looped back", looped & sent.tvalid)
        checks.cover("a frame from the link is ignored", looped & rx.tvalid)
        checks.cover("the loop waits for a frame to end", (looped != self.wanted) & sent.tvalid)
