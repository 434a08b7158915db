"""Decides which QP the responder or the completer visits next."""

from amaranth import Module, Mux, Signal
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.nic._released import alias

_PACKETS_IN_A_ROW = 8
"""After this many packets a command or the scan gets one visit, so a flood cannot starve them."""


class Visit(data.Struct):
    """Why a QP is being visited. Exactly one field is set."""

    packet: 1
    command: 1  # from the host
    scan: 1  # nothing asked for it: this is how timers expire and failed QPs get flushed

    order = alias("command")
    patrol = alias("scan")


class RoundRobin(wiring.Component):
    """Serves a waiting packet, or else a host command, or else scans the QPs in round-robin order.

    `next_qp` is combinational. `begin` loads it into `qp`, and the reason for it into `visit`.
    """

    def __init__(self, qps: int) -> None:
        qp = range(qps)
        super().__init__(
            {
                "packet_waits": In(1),
                "packet_qp": In(qp),
                "command_waits": In(1),
                "command_qp": In(qp),
                "begin": In(1),
                "move_on": In(1),  # the scan has nothing more to do at its QP
                "skipped_scans": In(qp),  # QPs that the scan passed while its clock was stopped
                "next_qp": Out(qp),
                "qp": Out(qp),
                "visit": Out(Visit),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        streak = Signal(range(_PACKETS_IN_A_ROW + 1))
        scan_qp = Signal.like(self.qp)  # wraps, as the number of QPs is a power of two
        packet = Signal()
        scanned = (scan_qp + self.skipped_scans)[: len(scan_qp)]
        m.d.comb += [
            packet.eq(self.packet_waits & (streak != _PACKETS_IN_A_ROW)),
            self.next_qp.eq(
                Mux(packet, self.packet_qp, Mux(self.command_waits, self.command_qp, scanned))
            ),
        ]
        with m.If(self.begin):
            m.d.sync += [
                streak.eq(Mux(packet, streak + 1, 0)),
                self.qp.eq(self.next_qp),
                self.visit.packet.eq(packet),
                self.visit.command.eq(~packet & self.command_waits),
                self.visit.scan.eq(~packet & ~self.command_waits),
            ]
        with m.If(self.move_on):
            m.d.sync += scan_qp.eq(scan_qp + 1)
        self._check(Checks(m, platform))
        return m

    def _check(self, checks: Checks) -> None:
        began = checks.past(self.begin)
        in_a_row = Signal(range(_PACKETS_IN_A_ROW + 2))
        with checks.m.If(began):
            checks.m.d.sync += in_a_row.eq(Mux(self.visit.packet, in_a_row + 1, 0))
        checks.guarantee("packets starve no command and no scan", in_a_row <= _PACKETS_IN_A_ROW)
        checks.expect("only a visit of the scan moves it on", self.visit.scan, when=self.move_on)
        passed_over = began & checks.past(self.packet_waits)
        checks.cover("a flood of packets gives way to the scan", passed_over & self.visit.scan)
        checks.cover("a flood of packets gives way to a command", passed_over & self.visit.command)

    order_waits = alias("command_waits")
    order_qp = alias("command_qp")
