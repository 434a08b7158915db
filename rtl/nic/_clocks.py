"""Which of the NIC's units share a clock gate, and when each group is quiet."""

from typing import Any

from amaranth import Cat, Module, Signal

from rtl.common._clock_gate import ClockGate, has_clock_gates
from rtl.common.streams import fires
from rtl.spec.work import Status

# For each gate, its units and how many cycles they may work with no handshake on their ports.
_GROUPS = {
    # A visit of the sender takes 9 cycles.
    "sender": (10, "doorbell sending sender outgoing"),
    # Building a frame's headers takes 7.
    "builder": (8, "outgoing_head loaded replying naking builder"),
    # The serializer's pipeline is up to 10 deep.
    "transmit": (32, "reader payload payload_head serializer egress"),
    # The parser may drop 32 packets of one beat, at 2 cycles each. A burst may gather 32 beats.
    "receive": (128, "ingress receive_buffer parser writer"),
    # An effect takes 4 cycles.
    "finisher": (6, "effects effects_head finisher completions"),
}
_SCAN_UNITS = "completer responder pool requests extracts responses responses_head"
# The first two keep time, the third has gates of its own, and the fourth follows a register.
_UNGATED = "pfc timebase control loopback"

_SCAN_LINGER = 24
"""Enough for a register write to become a QP command, and for the scans to fall into step."""
_COMPLETER_SCAN_CYCLES, _RESPONDER_SCAN_CYCLES = 8, 4
"""How long a scan takes over a QP that needs nothing."""


class NicClocks:
    """Add each unit with `add`, and call `build` when all are joined."""

    def __init__(self, m: Module, platform: object) -> None:
        self._m = m
        self._platform = platform
        self._gates = {
            name: ClockGate(platform, name, linger=linger) for name, (linger, _) in _GROUPS.items()
        }
        self._scan = ClockGate(platform, "scan", linger=2)

    def add(self, name: str, unit: Any) -> None:
        if name in _UNGATED.split():
            clocked = unit
        elif name in _SCAN_UNITS.split() or name.endswith("_table"):
            clocked = self._scan.unwatched(unit)
        else:
            [group] = [group for group, (_, units) in _GROUPS.items() if name in units.split()]
            clocked = self._gates[group](unit)
        self._m.submodules[name] = clocked

    def build(self, units: Any, run: Signal) -> None:
        """Also drives `run` of the completer and the responder, which lets them start a visit."""
        m, completer, responder = self._m, units.completer, units.responder
        if not has_clock_gates(self._platform):
            m.d.comb += [completer.run.eq(run), responder.run.eq(run)]
            return
        for gate in self._gates.values():
            gate.build(m, wake=~run)  # the ready queues clear their RAMs after reset too

        resting = self._find_rest(units, run)
        self._skip_scans(completer, _COMPLETER_SCAN_CYCLES, run, resting)
        self._skip_scans(responder, _RESPONDER_SCAN_CYCLES, run, resting)
        self._scan.build(m, wake=~(resting & completer.idle & responder.idle))

    def _find_rest(self, units: Any, run: Signal) -> Signal:
        """High while no scan could find anything to do, and no other unit needs the tables."""
        m = self._m
        outstanding = Signal(range(2 * units.records.entries))
        m.d.sync += outstanding.eq(
            outstanding + fires(units.doorbell.i) - fires(units.completions.o)
        )
        # Only these two can leave work for the scan on a QP with no request. Both are rare, so the
        # scan simply never rests again.
        progress, failure = units.completer.new_progress, units.finisher.new_failure
        troubled = Signal()
        with m.If(
            progress.valid & progress.p.row.backing_off
            | failure.valid & (failure.p.row.cause != Status.SUCCESS)
        ):
            m.d.sync += troubled.eq(1)

        rest = ClockGate(self._platform, "rest", linger=_SCAN_LINGER)
        busy = Cat(
            ~run,
            outstanding.any(),
            troubled,
            units.completer.response.valid,  # repeated ACKs can outlast the last request
            units.control.bus.request_valid,
            units.control.requester_command.valid,
            units.control.responder_command.valid,
            *(~gate.quiet for gate in self._gates.values()),
        )
        rest.build(m, wake=busy.any())
        resting = Signal()
        m.d.sync += resting.eq(rest.stopped)
        return resting

    def _skip_scans(self, unit: Any, visit_cycles: int, run: Signal, resting: Signal) -> None:
        """Holds `unit` between visits while it rests, and counts the visits that it would make.

        It therefore wakes in the same cycle of a visit, and at the same QP, as if it had run on.
        Nothing can reach it before a skipped visit ends that the visit would have seen.
        """
        m = self._m
        cycle = Signal(range(visit_cycles))  # wraps, as both lengths are powers of two
        skipping = Signal()
        m.d.comb += [
            skipping.eq(resting & unit.idle | cycle.any()),
            unit.run.eq(run & ~skipping),
        ]
        with m.If(skipping):
            m.d.sync += cycle.eq(cycle + 1)
            with m.If(cycle == 0):
                m.d.sync += unit.skipped_scans.eq(unit.skipped_scans + 1)
