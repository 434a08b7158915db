"""Decides which QP a unit looks at next."""

from amaranth import Module, Mux, Signal
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

_PACKETS_IN_A_ROW = 8


class Visit(data.Struct):
    """Exactly one is set."""

    packet: 1
    order: 1  # from the host
    patrol: 1  # nothing asked for it: it is how timers expire and failed QPs get flushed


class Rota(wiring.Component):
    """Packets go first, but cannot starve the host's orders, or the patrol round all QPs.

    `next_qp` is combinational. `begin` loads it into `qp`, and its reason into `visit`.
    """

    def __init__(self, qps: int) -> None:
        qp = range(qps)
        super().__init__(
            {
                "packet_waits": In(1),
                "packet_qp": In(qp),
                "order_waits": In(1),
                "order_qp": In(qp),
                "begin": In(1),
                "move_on": In(1),  # the patrol has nothing more to do at its QP
                "next_qp": Out(qp),
                "qp": Out(qp),
                "visit": Out(Visit),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        streak = Signal(range(_PACKETS_IN_A_ROW + 1))
        patrolled = Signal.like(self.qp)
        packet = Signal()
        m.d.comb += [
            packet.eq(self.packet_waits & (streak != _PACKETS_IN_A_ROW)),
            self.next_qp.eq(
                Mux(packet, self.packet_qp, Mux(self.order_waits, self.order_qp, patrolled))
            ),
        ]
        with m.If(self.begin):
            m.d.sync += [
                streak.eq(Mux(packet, streak + 1, 0)),
                self.qp.eq(self.next_qp),
                self.visit.packet.eq(packet),
                self.visit.order.eq(~packet & self.order_waits),
                self.visit.patrol.eq(~packet & ~self.order_waits),
            ]
        with m.If(self.move_on):
            m.d.sync += patrolled.eq(patrolled + 1)
        return m
