"""Moves packets from one byte lane to another.

A packet is a run of bytes on consecutive beats. It starts at any lane of its first beat, and
lane 0 is the lowest byte.
"""

from typing import Any

from amaranth import C, Cat, Module, Shape, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.common.streams import fires

_BITS_A_STAGE = 2  # a choice of four fills one LUT6


def lane_bits(width: int) -> int:
    """The bits that name a byte lane of a beat of `width` bytes."""
    if not 8 <= width <= 128 or width & (width - 1):
        raise ValueError(f"width must be a power of two from 8 to 128, not {width}")
    return width.bit_length() - 1


class BeatCounter(wiring.Component):
    """Turns each packet's description into one token for each of its beats.

    `extent` is the place of the packet's last byte: its first lane, plus its length, less one.
    Latency 1, one token a cycle with no gap between packets.
    """

    def __init__(self, width: int, *, extent_bits: int, user: Any) -> None:
        self._lane_bits = lane_bits(width)
        packet = data.StructLayout({"extent": extent_bits, "user": user})
        token = data.StructLayout({"last": 1, "last_lane": self._lane_bits, "user": user})
        super().__init__({"i": In(stream.Signature(packet)), "o": Out(stream.Signature(token))})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        token = Signal.like(self.o.p, reset_less=True)
        further_beats = self.i.p.extent[self._lane_bits :]
        remaining = Signal(max(len(further_beats), 1), reset_less=True)
        m.d.comb += [self.o.p.eq(token), self.i.ready.eq(~self.o.valid | self.o.ready & token.last)]

        with m.If(self.i.ready):
            m.d.sync += self.o.valid.eq(self.i.valid)
        with m.If(fires(self.i)):
            m.d.sync += [
                remaining.eq(further_beats),
                token.last.eq(further_beats == 0),
                token.last_lane.eq(self.i.p.extent[: self._lane_bits]),
                token.user.eq(self.i.p.user),
            ]
        with m.Elif(fires(self.o)):
            m.d.sync += [remaining.eq(remaining - 1), token.last.eq(remaining == 1)]
        return m


class Aligner(wiring.Component):
    """Takes packets that start at `from_lane`, and gives them starting at `to_lane`.

    Those two must hold for all of a packet's beats. `last_lane` is the lane of the packet's last
    byte, and counts only with `last`. An output beat has the `user` of the latest input beat that
    it needed. Bytes outside the packet are undefined.

    The latency is 3 to 5 cycles. A packet takes one cycle for each input beat, and at most one
    more. `i.ready` is combinational from `o.ready`.
    """

    def __init__(self, width: int, *, user: Any = 1) -> None:
        self._width = width
        self._lane_bits = lane = lane_bits(width)
        self._user = Shape.cast(user)
        beat = {"data": 8 * width, "last": 1, "last_lane": lane, "user": user}
        unaligned = data.StructLayout(beat | {"from_lane": lane, "to_lane": lane})
        super().__init__(
            {
                "i": In(stream.Signature(unaligned)),
                "o": Out(stream.Signature(data.StructLayout(beat))),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        valid, rotated, plan = self._rotate(m)
        previous = Signal.like(rotated, reset_less=True)
        merged = Signal.like(rotated, reset_less=True)
        last = Signal(reset_less=True)
        last_lane = Signal(self._lane_bits, reset_less=True)
        user = Signal(self._user, reset_less=True)
        first = Signal(init=1)
        flushing = Signal()
        free = Signal()
        repeat = Signal()
        m.d.comb += [
            free.eq(self.o.ready | ~self.o.valid),
            repeat.eq(plan.last & plan.spills & ~flushing),
            self.i.ready.eq(~valid | free & ~repeat),
            self.o.p.data.eq(merged),
            self.o.p.last.eq(last),
            self.o.p.last_lane.eq(last_lane),
            self.o.p.user.eq(user),
        ]

        with m.If(free):
            m.d.sync += self.o.valid.eq(valid & ~(first & plan.moves_down))
        with m.If(free & valid):
            # Bytes that the rotation carried round the top belong to the next beat. If the last
            # input beat has any, it is merged a second time, with itself.
            own = (C(-1, len(rotated)) << (plan.distance << 3))[: len(rotated)]
            m.d.sync += [
                merged.eq(previous ^ (previous ^ rotated) & own),
                previous.eq(rotated),
                last.eq(plan.last & ~repeat),
                last_lane.eq(plan.last_lane),
                user.eq(plan.user),
                first.eq(plan.last & ~repeat),
                flushing.eq(repeat),
            ]
        self._check(Checks(m, platform))
        return m

    def _rotate(self, m: Module) -> tuple[Value, Signal, Any]:
        """Rotates each beat upward in stages. Returns the last stage's registers."""
        lane = self._lane_bits
        layout = data.StructLayout(
            {
                "distance": lane,
                "moves_down": 1,  # so the first input beat fills no output beat
                "last_lane": lane,
                "spills": 1,  # the last byte is carried round the top
                "last": 1,
                "user": self._user,
            }
        )
        beat = self.i.p
        valid = self.i.valid
        word = beat.data
        plan = Signal(layout)
        m.d.comb += [
            plan.distance.eq(beat.to_lane - beat.from_lane),  # modulo the width
            plan.moves_down.eq(beat.to_lane < beat.from_lane),
            plan.last_lane.eq(beat.last_lane),
            plan.last.eq(beat.last),
            plan.user.eq(beat.user),
        ]
        for stage, low in enumerate(range(0, lane, _BITS_A_STAGE)):
            next_valid = Signal(name=f"valid{stage}")
            next_word = Signal(8 * self._width, reset_less=True, name=f"word{stage}")
            next_plan = Signal(layout, reset_less=True, name=f"plan{stage}")
            digit = plan.distance[low : min(low + _BITS_A_STAGE, lane)]
            with m.If(self.i.ready):
                m.d.sync += next_valid.eq(valid)
            with m.If(self.i.ready & valid):
                m.d.sync += next_plan.eq(plan)
                if stage == 1:  # the first that has the distance in a register
                    end = plan.last_lane + plan.distance
                    m.d.sync += [next_plan.last_lane.eq(end[:lane]), next_plan.spills.eq(end[lane])]
                with m.Switch(digit):
                    for value in range(1 << len(digit)):
                        with m.Case(value):
                            m.d.sync += next_word.eq(word.rotate_left(8 * value << low))
            valid, word, plan = next_valid, next_word, next_plan
        return valid, word, plan

    def _check(self, checks: Checks) -> None:
        beat = self.i.p
        route = Cat(beat.from_lane, beat.to_lane)
        in_packet = Signal()
        packet_route = Signal(len(route))
        with checks.m.If(fires(self.i)):
            checks.m.d.sync += [in_packet.eq(~beat.last), packet_route.eq(route)]
        checks.expect(
            "all beats of a packet name the same lanes",
            route == packet_route,
            when=self.i.valid & in_packet,
        )
        checks.expect(
            "a packet has at least one byte",
            beat.last_lane >= beat.from_lane,
            when=self.i.valid & beat.last & ~in_packet,
        )
        checks.guarantee_stable("an aligner", self.o)
