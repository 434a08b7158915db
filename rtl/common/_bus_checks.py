"""The rules of the chip's buses, as the checks of a unit that has such a port.

Both ends of a bus state the same rules. Each guarantees those of the signals that it drives, and
expects the rest, so what one unit's proof assumes is just what its neighbour's proves.

The AXI rules are those of Arm IHI 0022, chapter A3, for the subset that `buses.py` describes.
"""

from collections.abc import Callable
from typing import Any

from amaranth import Cat, Mux, Signal, Value
from amaranth.lib import stream

from rtl.common._checks import Checks
from rtl.common.buses import AXI_MAX_BEATS, AXI_PAGE_BYTES
from rtl.common.streams import fires

TRACKED_BURSTS = 64
"""A power of two. A burst's `last` is checked while no more than this many are unfinished."""
COUNT_BITS = 20
"""Enough for all the beats that a port can be owed. A proof may lower either of these."""


class _Side:
    """States the rules of one end of a bus: as guarantees if it is ours, or as expectations."""

    def __init__(self, checks: Checks, name: str, *, ours: bool) -> None:
        self._name = name
        self._rule: Callable[..., None] = checks.guarantee if ours else checks.expect
        self._stable = checks.guarantee_stable if ours else checks.expect_stable

    def rule(self, text: str, condition: Any, *, when: Any = 1) -> None:
        self._rule(f"{self._name}: {text}", condition, when=when)

    def stable(self, name: str, channel: Any) -> None:
        self._stable(f"{self._name}: {name}", channel)


def _sides(checks: Checks, name: str, master: bool) -> tuple[_Side, _Side]:
    return _Side(checks, name, ours=master), _Side(checks, name, ours=not master)


def check_axi_read(checks: Checks, name: str, port: Any, *, master: bool = True) -> None:
    """For an `AxiRead`. `master` says whether the unit is the one that asks."""
    asker, answerer = _sides(checks, name, master)
    ar, r = port.ar, port.r
    _check_addresses(asker, "AR", ar, len(r.p.data) // 8)
    answerer.stable("R", r)

    asked = Mux(fires(ar), ar.p.len + 1, 0)
    owed = checks.count("beats_owed", COUNT_BITS, up=asked, down=fires(r))
    answerer.rule("R gives only beats that were asked for", owed != 0, when=r.valid)

    unfinished = checks.count("reads", COUNT_BITS, up=fires(ar), down=fires(r) & r.p.last)
    length = _oldest(checks, ar.p.len, adds=fires(ar), removes=fires(r) & r.p.last)
    answerer.rule(
        "RLAST marks the last beat of each burst",
        (unfinished != 0) & (r.p.last == (_beats_before(checks, r) == length)),
        when=r.valid & (unfinished <= TRACKED_BURSTS),
    )


def check_axi_write(checks: Checks, name: str, port: Any, *, master: bool = True) -> None:
    """For an `AxiWrite`. `master` says whether the unit is the one that writes."""
    writer, answerer = _sides(checks, name, master)
    aw, w, b = port.aw, port.w, port.b
    _check_addresses(writer, "AW", aw, len(w.p.strb))
    writer.stable("W", w)
    answerer.stable("B", b)

    asks, ends = fires(aw), fires(w) & w.p.last
    addressed = checks.count("addressed", COUNT_BITS, up=asks, down=fires(b))
    filled = checks.count("filled", COUNT_BITS, up=ends, down=fires(b))
    answerer.rule(
        "B answers only a burst whose address and data have been taken",
        (addressed != 0) & (filled != 0),
        when=b.valid,
    )

    # Either channel may lead, and its lengths then wait for the other to catch up.
    lead = checks.count("addresses_ahead", COUNT_BITS, up=asks, down=ends).as_signed()
    beats = _beats_before(checks, w)
    length = _oldest(
        checks,
        Mux(asks & (lead >= 0), aw.p.len, beats),
        adds=Mux(lead == 0, asks ^ ends, Mux(lead > 0, asks, ends)),
        removes=(lead > 0) & ends | (lead < 0) & asks,
    )
    fits_address = (beats <= aw.p.len) & (~w.valid | (w.p.last == (beats == aw.p.len)))
    writer.rule(
        "WLAST marks the last beat that AW announces",
        Mux(
            lead > 0,
            ~w.valid | (w.p.last == (beats == length)),
            ~aw.valid | Mux(lead < 0, aw.p.len == length, fits_address),
        ),
        when=abs(lead) <= TRACKED_BURSTS,
    )


def check_axi_lite(checks: Checks, name: str, port: Any, *, master: bool = True) -> None:
    """For an `AxiLite`. `master` says whether the unit is the one that starts accesses."""
    asker, answerer = _sides(checks, name, master)
    for response, requests in (("b", ("aw", "w")), ("r", ("ar",))):
        answers = getattr(port, response)
        answerer.stable(response.upper(), answers)
        for request in requests:
            channel = getattr(port, request)
            asker.stable(request.upper(), channel)
            owed = checks.count(
                f"{request}_unanswered", COUNT_BITS, up=fires(channel), down=fires(answers)
            )
            text = f"{response.upper()} answers only what {request.upper()} has given"
            answerer.rule(text, owed != 0, when=answers.valid)


def check_frames(checks: Checks, name: str, port: Any, *, master: bool = True) -> None:
    """For `Frames`. `master` says whether the unit is the one that sends."""
    sender, keep = _Side(checks, name, ours=master), port.tkeep
    sender.rule("only a frame's last beat is partial", keep.all(), when=port.tvalid & ~port.tlast)
    sender.rule(
        "a beat has bytes, and they are the low ones",
        keep[0] & ~(keep[1:] & ~keep[:-1]).any(),
        when=port.tvalid,
    )
    if hasattr(port, "tready"):
        beat = Cat(port.tdata, keep, port.tlast)
        beats = stream.Signature(len(beat)).create(path=("frames",))
        checks.m.d.comb += [
            beats.valid.eq(port.tvalid),
            beats.ready.eq(port.tready),
            beats.payload.eq(beat),
        ]
        sender.stable("the sender", beats)


def check_register_bus(checks: Checks, name: str, bus: Any, *, master: bool = True) -> None:
    """For a `RegisterBus`. `master` says whether the unit is the one that makes requests."""
    asker, answerer = _sides(checks, name, master)
    owed = checks.count("response_owed", 1, up=bus.request_valid, down=bus.response_valid)
    asker.rule(
        "a request waits for the response to the one before",
        ~owed | bus.response_valid,
        when=bus.request_valid,
    )
    answerer.rule("each response answers a request", owed, when=bus.response_valid)


def _check_addresses(side: _Side, name: str, channel: Any, width: int) -> None:
    offset = channel.p.addr[: (AXI_PAGE_BYTES - 1).bit_length()]
    lane_bits = (width - 1).bit_length()
    side.stable(name, channel)
    side.rule(f"{name} is aligned to a beat", offset[:lane_bits] == 0, when=channel.valid)
    side.rule(
        f"{name} stays within a page",
        offset[lane_bits:] + channel.p.len < AXI_PAGE_BYTES // width,
        when=channel.valid,
    )


def _beats_before(checks: Checks, channel: Any) -> Signal:
    """The beats of the present burst that have been taken. At its last, that equals `len`."""
    beats = Signal(range(AXI_MAX_BEATS), name="beats_before")
    with checks.m.If(fires(channel)):
        checks.m.d.sync += beats.eq(Mux(channel.p.last, 0, beats + 1))
    return beats


def _oldest(checks: Checks, length: Value, *, adds: Value, removes: Value) -> Value:
    """The head of a queue of lengths. It is right while that holds at most `TRACKED_BURSTS`."""
    ring = checks.ram(range(AXI_MAX_BEATS), TRACKED_BURSTS)
    tail, head = ring.write_port(), ring.read_port(domain="comb")
    checks.m.d.comb += [
        tail.en.eq(adds),
        tail.addr.eq(checks.count("tail", len(tail.addr), up=adds)),
        tail.data.eq(length),
        head.addr.eq(checks.count("head", len(head.addr), up=removes)),
    ]
    return head.data
