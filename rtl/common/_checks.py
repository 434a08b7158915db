"""Assertions and cover points, which a unit states beside its logic.

They exist only in a design that is elaborated for a `CheckingPlatform`: the Verilog export, which
keeps them out of synthesis, and the prover. Anywhere else `Checks` adds nothing.
"""

import sys
import traceback
from dataclasses import dataclass
from enum import Enum
from typing import Any, Protocol, runtime_checkable

from amaranth import DomainRenamer, Module, Signal, Value
from amaranth.lib import memory

from rtl.common.replicate import mark_used

SUBMODULE = "checks"
"""The name of the submodule that has a unit's checks, and all the logic that only they need."""


class Kind(Enum):
    GUARANTEE = "guarantee"
    EXPECTATION = "expectation"
    COVER = "cover"


@dataclass(frozen=True)
class Check:
    kind: Kind
    text: str
    condition: Value
    """One bit, which is sampled at each rising edge out of reset."""
    owner: Module
    """The unit that states it."""
    source: tuple[str, int]


@runtime_checkable
class CheckingPlatform(Protocol):
    def add_check(self, m: Module, check: Check) -> None: ...


class Checks:
    """The checks of the unit that `owner` is the module of. Make one, outside any `If`.

    A simulation stops if a guarantee or an expectation fails. A proof of a unit assumes that unit's
    own expectations, and proves all else, the expectations of its parts included. So a unit cannot
    be proved on an assumption that its neighbour is not held to.

    Logic that only checks need goes in `self.m`, and must drive nothing outside it. A check takes
    no notice of an `If` around it, so its condition must say when it applies.

    A unit with several clocks makes one for each `domain`. That domain's clock and reset then serve
    its checks, and stand for `sync` in `self.m`.
    """

    def __init__(self, owner: Module, platform: object, *, domain: str = "sync") -> None:
        self._owner = owner
        self._platform = platform if isinstance(platform, CheckingPlatform) else None
        self.m = Module()
        mark_used(self.m)
        if self._platform is None:
            return
        if domain == "sync":
            owner.submodules[SUBMODULE] = self.m
        else:
            owner.submodules[f"{domain}__{SUBMODULE}"] = DomainRenamer(domain)(self.m)

    def guarantee(self, text: str, condition: Any, *, when: Any = 1) -> None:
        """What the unit itself keeps true."""
        self._add(Kind.GUARANTEE, text, _implies(when, condition))

    def expect(self, text: str, condition: Any, *, when: Any = 1) -> None:
        """What the unit needs of those that drive its inputs."""
        self._add(Kind.EXPECTATION, text, _implies(when, condition))

    def cover(self, text: str, condition: Any) -> None:
        """A case in the unit's contract that the tests must reach."""
        self._add(Kind.COVER, text, Value.cast(condition).bool())

    def guarantee_stable(self, name: str, channel: Any) -> None:
        self._add(Kind.GUARANTEE, _holds_its_offer(name), self.stable(channel))

    def expect_stable(self, name: str, channel: Any) -> None:
        self._add(Kind.EXPECTATION, _holds_its_offer(name), self.stable(channel))

    def stable(self, channel: Any) -> Value:
        """True unless a stream withdraws or changes an offer that was not taken."""
        payload = Value.cast(channel.payload)
        stalls = channel.valid & ~channel.ready
        offer = Signal(len(payload), reset_less=True, name="offer")
        self.m.d.sync += offer.eq(payload)
        return _implies(self.past(stalls), channel.valid & (payload == offer))

    def past(self, value: Any) -> Signal:
        """`value` a cycle ago, or zero just after a reset."""
        held = Signal(len(Value.cast(value)), name="past")
        self.m.d.sync += held.eq(value)
        return held

    def count(self, name: str, bits: int, *, up: Any = 0, down: Any = 0) -> Signal:
        """A total that starts at zero and wraps, as of the start of this cycle."""
        total = Signal(bits, name=name)
        self.m.d.sync += total.eq(total + up - down)
        return total

    def ram(self, shape: Any, depth: int) -> memory.Memory:
        """No reset clears it."""
        words = memory.Memory(shape=shape, depth=depth, init=[])
        mark_used(words)
        self.m.submodules += words
        return words

    def _add(self, kind: Kind, text: str, condition: Value) -> None:
        if self._platform is not None:
            self._platform.add_check(self.m, Check(kind, text, condition, self._owner, _caller()))


def _caller() -> tuple[str, int]:
    """The line of the unit that asks for a check, which may be through the rules of a bus."""
    return next(
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_stack(sys._getframe(1))
        if frame.f_globals["__name__"] not in (__name__, "rtl.common._bus_checks")
    )


def _implies(cause: Any, effect: Any) -> Value:
    return ~Value.cast(cause).bool() | Value.cast(effect).bool()


def _holds_its_offer(name: str) -> str:
    return f"{name} holds its offer until it is taken"
