"""Streams the headers and descriptors of a run from memory."""

from collections.abc import Callable
from typing import Any

from amaranth import Module, Mux, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._bus_checks import check_axi_read
from rtl.common._checks import Checks
from rtl.common.buses import AxiRead, AxiResponse
from rtl.common.streams import Fifo, fires
from rtl.spec.config import CONTROL_WIDTH
from rtl.spec.packet import PACKET_ENTRY_BYTES, PacketHeader, SubgraphDescriptor

_BURST_BEATS = 32  # a burst stays within an aligned block of this size, and so within its page
_BEATS_PER_ENTRY = PACKET_ENTRY_BYTES // CONTROL_WIDTH
_BEAT_BITS = (CONTROL_WIDTH - 1).bit_length()
_HAS_ROOM = "a stream's reader has room for every beat"


class _Contents(data.Union):
    header: PacketHeader
    descriptor: SubgraphDescriptor


class RunEntry(data.Struct):
    contents: _Contents
    failed: 1  # memory answered with an error


class _Beat(data.Struct):
    data: 8 * CONTROL_WIDTH
    failed: 1


class RunReader(wiring.Component):
    """On `start`, reads `length` bytes from `address`, both whole entries.

    It reads ahead, only as far as it has room. While `cancel` is high it asks for no more and
    discards what comes. `idle` says that nothing is left, in flight or buffered.
    """

    start: In(1)
    address: In(64)
    length: In(32)
    cancel: In(1)
    idle: Out(1)
    memory: Out(AxiRead(CONTROL_WIDTH))
    entries: Out(stream.Signature(RunEntry))

    _buffer_beats = 512

    @classmethod
    def _most_bursts(cls) -> int:
        """How many it can have in flight. The first and the last may be short."""
        return cls._buffer_beats // _BURST_BEATS + 2

    def elaborate(self, platform: object) -> Module:
        m = Module()
        r = self.memory.r
        m.submodules.beats = beats = Fifo(_Beat, depth=self._buffer_beats)
        m.d.comb += [
            beats.i.valid.eq(r.valid),
            beats.i.p.data.eq(r.p.data),
            beats.i.p.failed.eq(r.p.resp != AxiResponse.OKAY),
            r.ready.eq(beats.i.ready),
            beats.o.ready.eq(~self.entries.valid),
        ]
        reserved = self._request(m, freed=fires(beats.o))

        entry = self.entries.payload
        beat = Signal(range(_BEATS_PER_ENTRY))  # wraps back to zero
        with m.If(fires(self.entries)):
            m.d.sync += self.entries.valid.eq(0)
        with m.If(fires(beats.o)):
            m.d.sync += [
                entry.contents.as_value().word_select(beat, 8 * CONTROL_WIDTH).eq(beats.o.p.data),
                entry.failed.eq(beats.o.p.failed | entry.failed & beat.any()),
                beat.eq(beat + 1),
                self.entries.valid.eq(beat == _BEATS_PER_ENTRY - 1),
            ]
        with m.If(self.cancel):
            m.d.sync += [self.entries.valid.eq(0), beat.eq(0)]
        self._check(Checks(m, platform), beats, reserved)
        return m

    def _request(self, m: Module, freed: Value) -> Signal:
        """Gives how many beats of the buffer are spoken for."""
        ar = self.memory.ar
        position = Signal(64 - _BEAT_BITS, reset_less=True)  # these count beats
        remaining = Signal(32 - _BEAT_BITS)
        reserved = Signal(range(self._buffer_beats + 1))
        burst = Signal(range(_BURST_BEATS + 1))
        to_boundary = Signal.like(burst)
        m.d.comb += [
            to_boundary.eq(_BURST_BEATS - position[: (_BURST_BEATS - 1).bit_length()]),
            ar.p.addr.eq(position << _BEAT_BITS),
            ar.p.len.eq(burst - 1),
            self.idle.eq(~remaining.any() & ~reserved.any() & ~ar.valid),
        ]
        # `ar.ready` comes late in the cycle, so it only chooses between the two sums.
        kept = Signal.like(reserved)
        with_burst = Signal.like(reserved)
        m.d.comb += [kept.eq(reserved - freed), with_burst.eq(reserved + burst - freed)]
        m.d.sync += reserved.eq(Mux(fires(ar), with_burst, kept))

        with m.If(self.start):
            m.d.sync += position.eq(self.address >> _BEAT_BITS)
            m.d.sync += remaining.eq(self.length >> _BEAT_BITS)
        with m.Elif(ar.valid):
            with m.If(ar.ready):
                m.d.sync += [ar.valid.eq(0), position.eq(position + burst)]
                m.d.sync += remaining.eq(remaining - burst)
        with m.Elif(self.cancel):
            m.d.sync += remaining.eq(0)
        with m.Elif(remaining.any() & (reserved <= self._buffer_beats - _BURST_BEATS)):
            m.d.sync += ar.valid.eq(1)
            m.d.sync += burst.eq(Mux(remaining < to_boundary, remaining, to_boundary))
        return reserved

    def _check(self, checks: Checks, beats: Fifo, reserved: Signal) -> None:
        ar, r = self.memory.ar, self.memory.r
        check_axi_read(checks, "a stream's reads", self.memory)
        checks.expect("a stream's reader is started only when idle", self.idle, when=self.start)

        asked = Mux(fires(ar), ar.p.len + 1, 0)
        owed = checks.count("owed", len(reserved), up=asked, down=fires(r))
        checks.guarantee(_HAS_ROOM, r.ready, when=r.valid)
        checks.guarantee(
            "a stream's reader reserves just the beats that it holds or is owed",
            reserved == owed + beats.level,
        )
        _check_bursts_in_flight(checks, checks.guarantee, self.memory, self._most_bursts())
        checks.guarantee(
            "a stream's reader holds an entry until it is taken or cancelled",
            checks.stable(self.entries) | checks.past(self.cancel),
        )

        checks.cover(
            "a stream has read as far ahead as it may",
            beats.level > self._buffer_beats - _BURST_BEATS,
        )
        checks.cover("a stream's burst is cut short", fires(ar) & (ar.p.len != _BURST_BEATS - 1))
        checks.cover("a stream stops with a read on offer", self.cancel & ar.valid & ~ar.ready)
        checks.cover("a stream discards what it has asked for", self.cancel & fires(r))


def _check_bursts_in_flight(
    checks: Checks, rule: Callable[..., None], port: Any, most: int
) -> None:
    """`rule` is the `guarantee` of the reader, or the `expect` of the unit that it reads from."""
    ar, r = port.ar, port.r
    bursts = checks.count("bursts", most.bit_length() + 1, up=fires(ar), down=fires(r) & r.p.last)
    rule(
        "a stream's reader has no more bursts in flight than it declares",
        bursts + fires(ar) <= most,
    )


class _SideReader(RunReader):
    """For streams but the first. Memory answers in order, so reading far ahead delays the rest."""

    _buffer_beats = 128
