"""Conditions that the assertions and cover points of several units share."""

from collections.abc import Iterator
from typing import Any

from amaranth import Signal, Value

from rtl.common._checks import Checks
from rtl.nic.headers import _REQUEST_KINDS, PSN_BITS

LAST_PSN = (1 << PSN_BITS) - 1


def stalls(channel: Any) -> Value:
    """High while a stream's offer is not taken."""
    return channel.valid & ~channel.ready


def within_frame(checks: Checks, moves: Any, last: Any) -> Signal:
    """High from the cycle after a frame's first beat moves to the cycle in which its last does."""
    within = Signal(name="within_frame")
    with checks.m.If(moves):
        checks.m.d.sync += within.eq(~last)
    return within


def each_opcode(kind: Any) -> Iterator[tuple[str, Value]]:
    """The name of each request opcode, and whether `kind` is that one."""
    for meaning in _REQUEST_KINDS:
        yield _opcode_name(meaning), kind == meaning


def _opcode_name(kind: Any) -> str:
    verb = "WRITE" if kind.write else "SEND"
    position = (("Middle", "Last"), ("First", "Only"))[kind.first][kind.last]
    return f"{verb} {position}" + (" with immediate" if kind.immediate else "")
