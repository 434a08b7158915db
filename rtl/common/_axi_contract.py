"""The rules of a memory port, as checks.

The units at both ends of a port state the same rules: each guarantees its own and expects the
other's. So a proof of one assumes just what the proof of the other shows.

A check remembers the lengths of `bursts` bursts, and so the unit guarantees that no more are ever
needed. If only its neighbours keep the number down, it passes `expects_limit`.
"""

from collections.abc import Callable
from typing import Any

from amaranth import Module, Mux, Signal, Value

from rtl.common._checks import Checks
from rtl.common.buses import AXI_PAGE_BYTES
from rtl.common.streams import fires

_State = Callable[..., None]
"""`Checks.guarantee` or `Checks.expect`."""

_UNANSWERED_BITS = 16


class Ledger:
    """A queue of up to `depth` values, for checks. A value may leave in the cycle that it comes."""

    def __init__(self, m: Module, value: Any, *, depth: int, push: Any, pop: Any) -> None:
        bits = len(Value.cast(value))
        values = Signal(bits * depth, name="ledger")  # the oldest is lowest, and the rest is zero
        self.level = Signal(range(depth + 1), name="ledger_level")
        self.oldest = Signal(bits, name="ledger_oldest")
        self.overflows = push & ~pop & (self.level == depth)
        filled = Signal(bits * (depth + 1), name="ledger_filled")
        m.d.comb += [
            filled.eq(values | Mux(push, value, 0) << self.level * bits),
            self.oldest.eq(filled[:bits]),
        ]
        m.d.sync += [
            values.eq(Mux(pop, filled[bits:], filled[:-bits])),
            self.level.eq(self.level + push - pop),
        ]


def reads_into_buffer(checks: Checks, name: str, port: Any, *, beats: int) -> Signal:
    """For a master that ignores `last`, and has room for `beats`. Gives the beats still to come."""
    ar, r = port.ar, port.r
    asked = Mux(fires(ar), ar.p.len + 1, 0)
    owed = checks.count(f"{name}_owed", beats.bit_length(), up=asked, down=fires(r))
    _addresses(checks, checks.guarantee, f"{name}.ar", ar, r)
    checks.guarantee(f"{name}.ar asks for no more than the buffer holds", owed + asked <= beats)
    checks.expect(f"{name}.r has no more beats than were asked for", owed.any(), when=r.valid)
    return owed


def reads_as_master(
    checks: Checks, name: str, port: Any, *, bursts: int, expects_limit: bool = False
) -> None:
    """For a master with at most `bursts` in flight."""
    _addresses(checks, checks.guarantee, f"{name}.ar", port.ar, port.r)
    _read_data(checks, checks.expect, name, port, bursts, expects_limit)


def reads_as_slave(
    checks: Checks, name: str, port: Any, *, bursts: int, expects_limit: bool = False
) -> None:
    """For a slave with at most `bursts` in flight."""
    _addresses(checks, checks.expect, f"{name}.ar", port.ar, port.r)
    _read_data(checks, checks.guarantee, name, port, bursts, expects_limit)


def writes_as_master(
    checks: Checks, name: str, port: Any, *, bursts: int, expects_limit: bool = False
) -> Signal:
    """For a master whose addresses and data are at most `bursts` apart, whichever leads.

    Gives the number of whole bursts that have had no response.
    """
    return _writes(checks, checks.guarantee, checks.expect, name, port, bursts, expects_limit)


def writes_as_slave(checks: Checks, name: str, port: Any, *, bursts: int) -> Signal:
    """The same, for a slave."""
    return _writes(checks, checks.expect, checks.guarantee, name, port, bursts, False)


def _holds_offers(checks: Checks, state: _State, name: str, channel: Any) -> None:
    state(f"{name} holds its offer until it is taken", checks.stable(channel))


def _addresses(checks: Checks, master: _State, name: str, channel: Any, beats: Any) -> None:
    width = len(beats.p.data) // 8
    start = channel.p.addr[: (AXI_PAGE_BYTES - 1).bit_length()]
    aligned = start[: (width - 1).bit_length()] == 0
    in_page = start + (channel.p.len + 1) * width <= AXI_PAGE_BYTES
    _holds_offers(checks, master, name, channel)
    master(f"{name} has aligned bursts that stay in a page", aligned & in_page, when=channel.valid)


def _place_in_burst(checks: Checks, name: str, beats: Any, bits: int) -> Signal:
    place = Signal(bits, name=f"{name}_place")
    with checks.m.If(fires(beats)):
        checks.m.d.sync += place.eq(Mux(beats.p.last, 0, place + 1))
    return place


def _read_data(
    checks: Checks, slave: _State, name: str, port: Any, bursts: int, expects_limit: bool
) -> None:
    ar, r = port.ar, port.r
    asked = Ledger(checks.m, ar.p.len, depth=bursts, push=fires(ar), pop=fires(r) & r.p.last)
    place = _place_in_burst(checks, name, r, len(ar.p.len))
    answers = asked.level.any() & (r.p.last == (place == asked.oldest))
    _holds_offers(checks, slave, f"{name}.r", r)
    slave(f"{name}.r answers each burst with as many beats as it asked for", answers, when=r.valid)
    limit = checks.expect if expects_limit else checks.guarantee
    limit(f"{name}.ar has at most {bursts} bursts in flight", ~asked.overflows)


def _writes(
    checks: Checks,
    master: _State,
    slave: _State,
    name: str,
    port: Any,
    bursts: int,
    expects_limit: bool,
) -> Signal:
    m, aw, w, b = checks.m, port.aw, port.w, port.b
    asks, ends, paired = fires(aw), fires(w) & w.p.last, Signal(name=f"{name}_paired")
    place = _place_in_burst(checks, name, w, len(aw.p.len))
    announced = Ledger(m, aw.p.len, depth=bursts, push=asks, pop=paired)
    sent = Ledger(m, place, depth=bursts, push=ends, pop=paired)
    is_announced = announced.level.any() | asks
    m.d.comb += paired.eq(is_announced & (sent.level.any() | ends))
    overruns = Mux(is_announced & (sent.level == 0), place >= announced.oldest, place.all())
    agree = (~paired | (announced.oldest == sent.oldest)) & ~(fires(w) & ~w.p.last & overruns)
    unanswered = checks.count(f"{name}_unanswered", _UNANSWERED_BITS, up=paired, down=fires(b))

    _addresses(checks, master, f"{name}.aw", aw, w)
    _holds_offers(checks, master, f"{name}.w", w)
    master(f"{name}.w gives each burst as many beats as its address announces", agree)
    _holds_offers(checks, slave, f"{name}.b", b)
    slave(f"{name}.b answers only bursts that are whole", unanswered.any(), when=b.valid)
    limit = checks.expect if expects_limit else checks.guarantee
    in_step = ~announced.overflows & ~sent.overflows
    limit(f"{name}.aw is at most {bursts} bursts from its data", in_step)
    return unanswered
