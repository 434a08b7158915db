"""Stops the clock of units that are quiet.

Gates exist only in a design that is elaborated for a `GatingPlatform`, as the native simulator's
is. Anywhere else a `ClockGate` adds nothing, and the design has one clock.
"""

from collections.abc import Iterator
from typing import Any, Protocol, runtime_checkable

from amaranth import Cat, ClockDomain, ClockSignal, DomainRenamer, Module, ResetSignal, Signal
from amaranth.lib import stream

from rtl.common.buses import Frames


@runtime_checkable
class GatingPlatform(Protocol):
    open_gates: Signal
    """While it is high every clock runs, as under the test enable of a clock-gating cell."""


def has_clock_gates(platform: object) -> bool:
    return isinstance(platform, GatingPlatform)


class ClockGate:
    """One clock for a group of units, which stops while they are quiet.

    The units are quiet once `linger` cycles have passed in which `wake` was low, none of their
    streams made a transfer, and no `valid` of those streams changed. So `linger` must cover the
    longest that they work with none of these signs. Stopping then changes nothing but the
    simulator's speed, which tests/system/test_clock_gates.py checks.

    Add each unit to its module as `gate(unit)`, and then call `build`.
    """

    def __init__(self, platform: object, name: str, *, linger: int) -> None:
        self._platform = platform if isinstance(platform, GatingPlatform) else None
        self._name = name
        self._linger = linger
        self._handshakes: list[tuple[Any, Any]] = []
        self.domain = "sync" if self._platform is None else name
        """For registers of the module itself that belong with the units."""
        self.quiet = Signal(name=f"{name}_quiet")
        self.stopped = Signal(name=f"{name}_stopped")
        """`quiet`, unless the gate is being held open."""

    def __call__(self, unit: Any) -> Any:
        """`unit`, on this gate's clock."""
        self._handshakes += _handshakes(unit)
        return self.unwatched(unit)

    def unwatched(self, unit: Any) -> Any:
        """The same, for a unit whose streams need no watching, because `wake` covers its work."""
        return unit if self._platform is None else DomainRenamer(self._name)(unit)

    def build(self, m: Module, *, wake: Any = 0) -> None:
        if self._platform is None:
            return
        name = self._name
        gated, falling = ClockDomain(name), ClockDomain(f"{name}_falling", clk_edge="neg")
        m.domains += [gated, falling]

        valids = Cat(0, *(valid for valid, _ in self._handshakes))  # Verilog has no empty wires
        readies = Cat(0, *(ready for _, ready in self._handshakes))
        were_valid = Signal(len(valids), name=f"{name}_were_valid")
        # After a reset the units may have pipelines to fill, so the count starts full.
        cycles_left = Signal(range(self._linger + 2), init=self._linger, name=f"{name}_cycles_left")
        active = Signal(name=f"{name}_active")
        m.d.comb += [
            active.eq(wake | (valids != were_valid) | (valids & readies).any()),
            self.quiet.eq(~active & (cycles_left == 0)),
            self.stopped.eq(self.quiet & ~ResetSignal() & ~self._platform.open_gates),
        ]
        m.d[name] += were_valid.eq(valids)
        with m.If(active):
            m.d[name] += cycles_left.eq(self._linger)
        with m.Elif(cycles_left != 0):
            m.d[name] += cycles_left.eq(cycles_left - 1)

        # The enable changes only while the clock is low, so the gated clock has no glitch.
        enable = Signal(init=1, reset_less=True, name=f"{name}_enable")
        m.d[falling.name] += enable.eq(~self.stopped)
        m.d.comb += [
            falling.clk.eq(ClockSignal()),
            gated.clk.eq(ClockSignal() & enable),
            gated.rst.eq(ResetSignal()),
        ]


def _handshakes(ports: Any) -> Iterator[tuple[Any, Any]]:
    """The `valid` and `ready` of every stream in a component, an interface or a list of them."""
    if isinstance(ports, list):
        for element in ports:
            yield from _handshakes(element)
    elif isinstance(signature := getattr(ports, "signature", None), stream.Signature):
        yield ports.valid, ports.ready
    elif isinstance(signature, Frames):
        yield ports.tvalid, getattr(ports, "tready", 1)
    elif signature is not None:
        for name, member in signature.members.items():
            if member.is_signature:
                yield from _handshakes(getattr(ports, name))
