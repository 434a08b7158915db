"""Walks a stream's packets, checks them, and carries out their entries."""

from amaranth import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.common.streams import fires
from rtl.control._walker_checks import check_walker, cover_walker
from rtl.control.run_reader import RunEntry
from rtl.engine.link import Subgraph
from rtl.spec.config import MAX_WINDOW, ChipConfig
from rtl.spec.control_registers import FaultReport, StreamReport, StreamState
from rtl.spec.packet import (
    COUNTED_PACKET_MAGIC,
    COUNTER_AT_ZERO,
    PACKET_ENTRY_BYTES,
    PACKET_MAGIC,
    STREAM_PACKET_MAGIC,
    STREAM_SHIFT,
    EntryKind,
)
from rtl.spec.task import GridTask
from rtl.spec.work import Status
from rtl.spec.wqe import LAUNCH_FLAG_BYTES, WQE_BYTES

_ENTRY_BITS = (PACKET_ENTRY_BYTES - 1).bit_length()
_FLAG_BITS = (LAUNCH_FLAG_BYTES - 1).bit_length()
_PLACE_BITS = 32 - _ENTRY_BITS
"""Enough to count the entries of the longest run, and so its packets."""
assert _PLACE_BITS <= STREAM_SHIFT


def _stream_count(config: ChipConfig, *, extended: bool) -> int:
    return config.streams if extended else 1


class Walker(wiring.Component):
    """On `start`, walks `length` bytes of `entries`, and ends with a pulse of `done` or `fault`.

    `offered` has a bit for each engine, which stays high until that engine has `taken` the
    `subgraph`. `stop` ends the walk, but withdraws no offer. `packet` counts packets, and is the
    stream's semaphore. `report` stands still from `stop` until `clear`.

    An `extended` walker is one of the chip's streams, and takes packets with all kinds of entry.
    That of stream 0 lets the first header name a launch counter, and pulses `counted` as it takes
    that header. No packet ends while the counter is `pending`. It pulses a bit of `starts` as it
    takes a START, and refuses one for a stream that has `started`.

    With a `grid`, it offers each `task`, and is `computing` from then until `task_ended`.
    """

    def __init__(
        self, config: ChipConfig, *, extended: bool = False, number: int = 0, grid: bool = False
    ) -> None:
        self._config = config
        self._extended = extended
        self._number = number
        self._grid = grid
        self._streams = streams = _stream_count(config, extended=extended)
        self._starts_others = number == 0 and streams > 1
        super().__init__(
            {
                "start": In(1),
                "length": In(32),
                "stop": In(1),
                "entries": In(stream.Signature(RunEntry)),
                "subgraph": Out(Subgraph),
                "offered": Out(config.engines),
                "taken": In(config.engines),
                "finished": In(config.engines),
                "forget": In(1),  # the engines have dropped their subgraphs
                "counted": Out(1),
                "counter_address": Out(64),
                "pending": In(1),
                "packet": Out(32),
                "done": Out(1),
                "fault": Out(FaultReport),
                "clear": In(1),
                "report": Out(StreamReport),
                "walking": Out(1),
                "semaphores": In(_PLACE_BITS).array(streams),
                "started": In(streams),
                "starts": Out(streams),
                "task": Out(stream.Signature(GridTask)),
                "computing": Out(1),
                "task_ended": In(1),
            }
        )
        self._has_kinds = Signal(name="has_kinds")  # the packet's entries do
        self._has_task = Signal(name="has_task")  # the packet has had one
        self._awaited = Signal(range(max(streams, 2)), name="awaited")

    def elaborate(self, platform: object) -> Module:
        m = Module()
        entries, entry = self.entries, self.entries.payload
        header = entry.contents.header
        entries_left = Signal(_PLACE_BITS)
        left_in_packet = Signal(_PLACE_BITS, reset_less=True)
        packet = Signal(_PLACE_BITS)
        number = Signal(_PLACE_BITS, reset_less=True)
        kind = Signal(range(len(EntryKind)))
        bad = Signal()
        names_counter = Signal()
        reached = Signal()
        status = Signal(Status)
        engines_busy = self._track_engines(m)
        m.d.sync += [self.offered.eq(self.offered & ~self.taken), reached.eq(0)]
        with m.If(entries.ready):
            m.d.sync += entries_left.eq(entries_left - 1)
        with m.If(fires(self.task)):
            m.d.sync += self.task.valid.eq(0)
        with m.If(self.task_ended):
            m.d.sync += self.computing.eq(0)

        def check_entry(then: str, *, refuse_tasks: bool = False) -> None:
            m.next = "idle"
            with m.If(entry.failed):
                m.d.comb += status.eq(Status.MEMORY_ERROR)
            with m.Elif(bad):
                m.d.comb += status.eq(Status.BAD_PACKET)
            if refuse_tasks:
                with m.Elif(kind == EntryKind.TASK):
                    m.d.comb += status.eq(Status.NO_GRID)
            with m.Else():
                m.d.comb += entries.ready.eq(1)
                m.next = then

        with m.FSM() as fsm:
            with m.State("idle"), m.If(self.start):
                m.d.sync += [entries_left.eq(self.length >> _ENTRY_BITS), packet.eq(0)]
                m.next = "packet"
            with m.State("packet"):
                too_long = header.subgraphs >= entries_left
                m.d.sync += bad.eq(self._check_magic(m, names_counter) | too_long)
                m.d.sync += [kind.eq(EntryKind.SUBGRAPH), self._has_task.eq(0)]
                with m.If(self.stop | (entries_left == 0)):
                    m.d.comb += self.done.eq(~self.stop)
                    m.next = "idle"
                with m.Elif(entries.valid):
                    m.next = "header"
            with m.State("header"):
                m.d.sync += [left_in_packet.eq(header.subgraphs), number.eq(0)]  # checked to fit
                check_entry(then="entry")
                m.d.comb += self.counted.eq(names_counter & entries.ready)
            with m.State("entry"):
                self._decode(m, kind, bad)
                with m.If(self.stop):
                    m.next = "idle"
                with m.Elif(left_in_packet == 0):
                    m.next = "barrier"
                with m.Elif(entries.valid & ~self.offered.any()):
                    m.next = "descriptor"
            with m.State("descriptor"):
                check_entry(then="entry", refuse_tasks=self._extended and not self._grid)
                with m.If(entries.ready):
                    m.d.sync += left_in_packet.eq(left_in_packet - 1)
                    self._carry_out(m, kind, number)
                    with m.If(kind == EntryKind.AWAIT):
                        m.next = "await"
            with m.State("await"):
                semaphore = Cat(self.semaphores).word_select(self._awaited, _PLACE_BITS)
                m.d.sync += reached.eq(semaphore >= self.subgraph.count)
                with m.If(self.stop):
                    m.next = "idle"
                with m.Elif(reached):
                    m.next = "entry"
            with m.State("barrier"):
                with m.If(self.stop):
                    m.next = "idle"
                with m.Elif(~engines_busy & ~self.offered.any() & ~self.pending & ~self.computing):
                    m.d.sync += packet.eq(packet + 1)
                    m.next = "packet"

        with m.If(self.clear):
            m.d.sync += packet.eq(0)
        is_unread = self._has_kinds & entry.failed  # so its kind is not known
        m.d.comb += [
            self.packet.eq(packet),
            self.counter_address.eq(header.spare >> _FLAG_BITS << _FLAG_BITS),
            self.walking.eq(~fsm.ongoing("idle")),
            self.fault.status.eq(status),
            self.fault.has_subgraph.eq(
                fsm.ongoing("descriptor") & (kind == EntryKind.SUBGRAPH) & ~is_unread
            ),
            self.fault.subgraph.eq(number),
        ]
        self._report(m, awaiting=fsm.ongoing("await"), at_barrier=fsm.ongoing("barrier"))
        checks = Checks(m, platform)
        check_walker(checks, self, entries_left)
        cover_walker(checks, self, fsm)
        return m

    def _check_magic(self, m: Module, names_counter: Signal) -> Value:
        """Notes what the header's magic number and `spare` say. Gives whether they are bad."""
        header = self.entries.p.contents.header
        plain = header.magic == PACKET_MAGIC
        if not self._extended:
            return ~plain
        has_kinds = header.magic == STREAM_PACKET_MAGIC
        counted = (header.magic == COUNTED_PACKET_MAGIC) | has_kinds & header.spare.any()
        m.d.sync += [self._has_kinds.eq(has_kinds), names_counter.eq(counted)]
        aligned = ~header.spare[:_FLAG_BITS].any() | has_kinds & (header.spare == COUNTER_AT_ZERO)
        may_count = (self.packet == 0) & aligned if self._number == 0 else Const(0)
        return Mux(counted, ~may_count, ~plain & ~has_kinds)

    def _decode(self, m: Module, kind: Signal, bad: Signal) -> None:
        entry = self.entries.p.contents.descriptor
        no_such_stream = entry.engine >= self._streams
        m.d.sync += kind.eq(EntryKind.SUBGRAPH)
        m.d.sync += bad.eq(
            entry.address[: (WQE_BYTES - 1).bit_length()].any()
            | (entry.window == 0)
            | (entry.window > min(MAX_WINDOW, self._config.engine_credits))
            | (entry.engine >= self._config.engines)
        )
        if not self._extended:
            return
        faults = {
            EntryKind.AWAIT: no_such_stream | entry.address.any(),
            EntryKind.TASK: self._has_task | entry.engine.any(),
        }
        if self._starts_others:
            misaligned = (entry.address | entry.count)[:_ENTRY_BITS].any()
            started = self.started.bit_select(entry.engine[: len(self._awaited)], 1)
            faults[EntryKind.START] = no_such_stream | started | misaligned
        with m.If(self._has_kinds & (entry.spare != EntryKind.SUBGRAPH)):
            m.d.sync += [kind.eq(EntryKind.START), bad.eq(1)]  # unless it is one of these
            for known, fault in faults.items():
                with m.If(entry.spare == known):
                    m.d.sync += [kind.eq(known), bad.eq(fault | entry.window.any())]

    def _carry_out(self, m: Module, kind: Signal, number: Signal) -> None:
        entry, subgraph = self.entries.p.contents.descriptor, self.subgraph
        # Nothing is on offer, so an AWAIT can keep its count in the subgraph's.
        m.d.sync += [
            subgraph.address.eq(entry.address),
            subgraph.count.eq(entry.count),
            subgraph.window.eq(entry.window),  # checked to fit
            subgraph.number.eq(number | self._number << STREAM_SHIFT),
            subgraph.packet.eq(self.packet | self._number << STREAM_SHIFT),
            self._awaited.eq(entry.engine),  # checked to fit
        ]
        with m.If(kind == EntryKind.SUBGRAPH):
            engines = range(self._config.engines)
            m.d.sync += self.offered.eq(Cat(entry.engine == n for n in engines))
            m.d.sync += number.eq(number + 1)
        if self._starts_others:
            with m.If(kind == EntryKind.START):
                stream = entry.engine[: len(self._awaited)]
                m.d.comb += self.starts.eq(Cat(stream == n for n in range(self._streams)))
        if self._grid:
            with m.If(kind == EntryKind.TASK):
                m.d.sync += [self.task.valid.eq(1), self.computing.eq(1), self._has_task.eq(1)]
                m.d.sync += [
                    self.task.p.number.eq(entry.count),
                    self.task.p.stream.eq(self._number),
                    self.task.p.argument.eq(entry.address),
                ]

    def _report(self, m: Module, *, awaiting: Value, at_barrier: Value) -> None:
        report, state = self.report, Signal(range(len(StreamState)))
        shows_wait = state == StreamState.AWAITING
        m.d.comb += [
            report.state.eq(state),
            report.awaited.eq(Mux(shows_wait, self._awaited, 0)),
            report.count.eq(Mux(shows_wait, self.subgraph.count, 0)),
            report.semaphore.eq(self.packet),
        ]

        with m.If(self.start):
            m.d.sync += state.eq(StreamState.RUNNING)
        with m.Elif(self.clear):
            m.d.sync += state.eq(StreamState.NOT_STARTED)
        with m.Elif(self.walking & ~self.stop):
            m.d.sync += state.eq(StreamState.RUNNING)
            with m.If(self.done):
                m.d.sync += state.eq(StreamState.ENDED)
            with m.If(awaiting):
                m.d.sync += state.eq(StreamState.AWAITING)
            with m.If(at_barrier & self.computing):
                m.d.sync += state.eq(StreamState.COMPUTING)

    def _track_engines(self, m: Module) -> Signal:
        """Gives whether any engine holds a subgraph: high from the cycle after it is taken."""
        engines = self._config.engines
        most = self._config.engine.subgraph_slots + 2  # with one queued and one just finished
        held = Signal(range(engines * (most + 1) + 1))  # and with those that `ended` counts
        ended = Signal(range(engines + 1))
        taken = self.taken.any()
        m.d.sync += [ended.eq(_ones(self.finished)), held.eq(held + taken - ended)]
        with m.If(self.forget):
            m.d.sync += [ended.eq(0), held.eq(0)]
        busy = Signal()
        m.d.sync += busy.eq((held != ended) | taken)
        return busy


def _ones(bits: Value) -> Value:
    half = len(bits) // 2
    return _ones(bits[:half]) + _ones(bits[half:]) if half else bits
