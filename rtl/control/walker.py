"""Walks a run's packets, checks them, and hands out their subgraphs."""

from amaranth import Cat, Module, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.control.run_reader import RunEntry
from rtl.engine.link import Subgraph
from rtl.spec.config import MAX_WINDOW, ChipConfig
from rtl.spec.control_registers import FaultReport
from rtl.spec.packet import COUNTED_PACKET_MAGIC, PACKET_ENTRY_BYTES, PACKET_MAGIC
from rtl.spec.work import Status
from rtl.spec.wqe import LAUNCH_FLAG_BYTES, WQE_BYTES


class Walker(wiring.Component):
    """On `start`, walks `length` bytes of `entries`, and ends with a pulse of `done` or `fault`.

    `offered` has a bit for each engine, which stays high until that engine has `taken` the
    `subgraph`. `stop` ends the walk, but withdraws no offer. `packet` counts packets.

    An `extended` walker lets the first header name a launch counter, and pulses `counted` as it
    takes that header. No packet ends while the counter is `pending`.
    """

    def __init__(self, config: ChipConfig, *, extended: bool = False) -> None:
        self._config = config
        self._extended = extended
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
                "pending": In(1),
                "packet": Out(32),
                "done": Out(1),
                "fault": Out(FaultReport),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        entries, entry = self.entries, self.entries.payload
        header = entry.contents.header
        entry_bits = (PACKET_ENTRY_BYTES - 1).bit_length()
        entries_left = Signal(32 - entry_bits)
        subgraphs = Signal(32, reset_less=True)
        number = Signal(32, reset_less=True)
        bad = Signal()
        names_counter = Signal()
        status = Signal(Status)
        engines_busy = self._track_engines(m)
        m.d.sync += self.offered.eq(self.offered & ~self.taken)
        with m.If(entries.ready):
            m.d.sync += entries_left.eq(entries_left - 1)

        def check_entry(then: str) -> None:
            m.next = "idle"
            with m.If(entry.failed):
                m.d.comb += status.eq(Status.MEMORY_ERROR)
            with m.Elif(bad):
                m.d.comb += status.eq(Status.BAD_PACKET)
            with m.Else():
                m.d.comb += entries.ready.eq(1)
                m.next = then

        with m.FSM() as fsm:
            with m.State("idle"), m.If(self.start):
                m.d.sync += [entries_left.eq(self.length >> entry_bits), self.packet.eq(0)]
                m.next = "packet"
            with m.State("packet"):
                too_long = header.subgraphs >= entries_left
                counted = self._names_counter(m)
                m.d.sync += bad.eq((header.magic != PACKET_MAGIC) & ~counted | too_long)
                m.d.sync += names_counter.eq(counted)
                with m.If(self.stop | (entries_left == 0)):
                    m.d.comb += self.done.eq(~self.stop)
                    m.next = "idle"
                with m.Elif(entries.valid):
                    m.next = "header"
            with m.State("header"):
                m.d.sync += [subgraphs.eq(header.subgraphs), number.eq(0)]
                check_entry(then="subgraph")
                m.d.comb += self.counted.eq(names_counter & entries.ready)
            with m.State("subgraph"):
                m.d.sync += bad.eq(self._is_bad_descriptor())
                with m.If(self.stop):
                    m.next = "idle"
                with m.Elif(number == subgraphs):
                    m.next = "barrier"
                with m.Elif(entries.valid & ~self.offered.any()):
                    m.next = "descriptor"
            with m.State("descriptor"):
                check_entry(then="subgraph")
                with m.If(entries.ready):
                    self._offer(m, number)
                    m.d.sync += number.eq(number + 1)
            with m.State("barrier"):
                with m.If(self.stop):
                    m.next = "idle"
                with m.Elif(~engines_busy & ~self.offered.any() & ~self.pending):
                    m.d.sync += self.packet.eq(self.packet + 1)
                    m.next = "packet"
        m.d.comb += [
            self.fault.status.eq(status),
            self.fault.has_subgraph.eq(fsm.ongoing("descriptor")),
            self.fault.subgraph.eq(number),
        ]
        return m

    def _names_counter(self, m: Module) -> Value:
        header = self.entries.p.contents.header
        aligned = ~header.spare[: (LAUNCH_FLAG_BYTES - 1).bit_length()].any()
        counted = Signal()
        if self._extended:
            m.d.comb += counted.eq(
                (header.magic == COUNTED_PACKET_MAGIC) & (self.packet == 0) & aligned
            )
        return counted

    def _is_bad_descriptor(self) -> Signal:
        descriptor = self.entries.p.contents.descriptor
        return (
            descriptor.address[: (WQE_BYTES - 1).bit_length()].any()
            | (descriptor.window == 0)
            | (descriptor.window > min(MAX_WINDOW, self._config.engine_credits))
            | (descriptor.engine >= self._config.engines)
        )

    def _offer(self, m: Module, number: Signal) -> None:
        descriptor = self.entries.p.contents.descriptor
        m.d.sync += [
            self.offered.eq(Cat(descriptor.engine == n for n in range(self._config.engines))),
            self.subgraph.address.eq(descriptor.address),
            self.subgraph.count.eq(descriptor.count),
            self.subgraph.window.eq(descriptor.window),  # checked to fit
            self.subgraph.number.eq(number),
            self.subgraph.packet.eq(self.packet),
        ]

    def _track_engines(self, m: Module) -> Signal:
        """Gives whether any engine holds a subgraph: high from the cycle after it is taken."""
        most = self._config.engine.subgraph_slots + 2  # with one queued and one just finished
        counts = [Signal(range(most + 1), name=f"held{n}") for n in range(self._config.engines)]
        for count, taken, finished in zip(counts, self.taken, self.finished, strict=True):
            m.d.sync += count.eq(count + taken - finished)
            with m.If(self.forget):
                m.d.sync += count.eq(0)
        busy = Signal()
        m.d.sync += busy.eq(Cat(*counts, self.taken).any())
        return busy
