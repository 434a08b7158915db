"""A message engine without its NMC: what runs subgraphs."""

from typing import Any

from amaranth import Cat, Module, Mux, ResetInserter, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.common._clock_gate import ClockGate
from rtl.common.buses import AxiRead, AxiWrite, RegisterBus
from rtl.common.register_file import RegisterFile
from rtl.common.streams import Arbiter, SkidBuffer, chain, fires
from rtl.engine.completion_queue import CompletionQueue
from rtl.engine.devices import Devices
from rtl.engine.dispatcher import Dispatcher, Issued
from rtl.engine.firmware import build_firmware
from rtl.engine.link import EngineLink, Subgraph
from rtl.engine.processor import CoreAddress, Processor
from rtl.engine.reader import Reader
from rtl.engine.setter import Setter
from rtl.engine.wqe_bank import WqeBank
from rtl.spec.config import CONTROL_WIDTH, MAX_WINDOW, ChipConfig
from rtl.spec.engine_registers import CoreCommand, EngineRegisters
from rtl.spec.firmware import Entry, Event, EventKind, Region, region_ram_bytes
from rtl.spec.packet import STREAM_SHIFT
from rtl.spec.work import (
    ExtendedReduction,
    ExtendedRoutedRequest,
    Outcome,
    Reduction,
    RoutedRequest,
    Status,
)


class Completed(data.Struct):
    """The WQE that issued with this `entry` completes."""

    valid: 1
    entry: Entry


SHARED_MEMBERS = {
    "registers": In(RegisterBus()),
    "link": In(EngineLink()),
    "requests": Out(stream.Signature(RoutedRequest)),
    "completions": In(stream.Signature(Outcome)),
    "read": Out(AxiRead(CONTROL_WIDTH)),
    "write": Out(AxiWrite(CONTROL_WIDTH)),
    "issued": Out(Issued),
    "completed": Out(Completed),
}
"""The ports that are also the whole engine's."""


def _shared_members(*, extended: bool) -> dict[str, wiring.Member]:
    wider = {
        "link": In(EngineLink(extended=True)),
        "requests": Out(stream.Signature(ExtendedRoutedRequest)),
    }
    return SHARED_MEMBERS | (wider if extended else {})


class Sequencer(wiring.Component):
    """Has at most `config.nmc.queue_depth` reductions outstanding. The `nmc_` inputs are counted.

    Firmware turns events into commands, and the units turn commands into events:

        link --> offer --+                                     +--> requests, reductions
                         v                                     |
        completion queue --> core --> commands --> dispatcher -+--> reader, setter
                ^                                                        |
                +------ completions, reduced ----------------------------+
    """

    def __init__(self, config: ChipConfig, *, extended: bool = False) -> None:
        self._config = config
        self._extended = extended
        firmware = build_firmware(config)
        self._processor = Processor(
            ram_bytes=region_ram_bytes(config.engine), code=firmware.code, constants=firmware.data
        )
        self._devices = Devices(config.engine)
        self._dispatcher = Dispatcher(config, extended=extended)
        self._reader = Reader(config.engine)
        self._queue = CompletionQueue(
            credits=config.engine_credits, slots=config.engine.subgraph_slots
        )
        self._bank = WqeBank(config.engine)
        self._file = RegisterFile(EngineRegisters)
        self._aborting = Signal()
        super().__init__(
            {
                **_shared_members(extended=extended),
                "reductions": Out(stream.Signature(ExtendedReduction if extended else Reduction)),
                "reduced": In(stream.Signature(Outcome)),
                "nmc_busy": In(1),
                "nmc_starved": In(1),
                "nmc_blocked": In(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        dispatcher, devices, reader = self._dispatcher, self._devices, self._reader
        setter, bank = Setter(), self._bank
        # The reader has a clock of its own, as it polls while all the rest has nothing to do.
        gate = ClockGate(platform, "sequencer", linger=8)  # the core takes 4 cycles to park
        reader_gate = ClockGate(platform, "reader", linger=12)  # and a poll 10 to start again
        # An abort holds these in reset, which discards events and commands.
        m.submodules.completion_queue = gate(ResetInserter(self._aborting)(self._queue))
        m.submodules.devices = gate(ResetInserter(self._aborting)(devices))
        m.submodules.processor = gate(self._processor)
        m.submodules.dispatcher = gate(dispatcher)
        m.submodules.reader = reader_gate(reader)
        m.submodules.setter = gate(setter)
        m.submodules.bank = gate(bank)
        m.submodules.register_file = gate(self._file)

        wiring.connect(m, wiring.flipped(self.registers), self._file.bus)
        wiring.connect(m, self._processor.devices, devices.bus)
        wiring.connect(m, devices.headers, bank.headers)
        wiring.connect(m, dispatcher.bank, bank.beats)
        wiring.connect(m, dispatcher.finished, self._queue.release)
        wiring.connect(m, reader.fill, bank.fill)
        wiring.connect(m, reader.counts, dispatcher.counts)
        wiring.connect(m, reader.memory, wiring.flipped(self.read))
        wiring.connect(m, setter.memory, wiring.flipped(self.write))
        chain(m, self._queue.o, devices.events)
        chain(m, devices.commands, dispatcher.commands)
        chain(m, dispatcher.requests, self.requests)
        chain(m, dispatcher.reductions, self.reductions)
        chain(m, dispatcher.reads, reader.i)
        chain(m, dispatcher.sets, setter.i)
        m.d.comb += [dispatcher.abort.eq(self._aborting), reader.cancel.eq(self._aborting)]
        if self._extended:
            m.d.sync += dispatcher.launch.eq(self.link.launch)
            m.d.comb += self.link.finished_stream.eq(dispatcher.finished_stream)

        sources = [
            self._admit(m),
            self._as_events(m, gate, "from_nics", self.completions),
            self._as_events(m, gate, "from_nmc", self.reduced),
            reader.events,
            setter.events,
            dispatcher.nops,
        ]
        events = Arbiter(Event, inputs=len(sources))
        m.submodules.events = gate(events)
        for source, sink in zip(sources, events.i, strict=True):
            chain(m, source, sink)
        chain(m, events.o, self._queue.i)
        with m.If(self._aborting):
            m.d.comb += self._queue.i.valid.eq(0)  # an abort has taken back the event's place

        self._report(m, events.o)
        self._serve_host(m)
        self._count(m)
        working = ~self._processor.pause | ~dispatcher.idle
        gate.build(m, wake=working | self.registers.request_valid | self._aborting)
        reader_gate.build(m, wake=self._aborting)
        self._check(Checks(m, platform))
        return m

    def _admit(self, m: Module) -> Any:
        """Offers each subgraph to the firmware once it has room. Gives the offers' events."""
        subgraphs, reserve = self.link.subgraphs, self._queue.reserve
        offer = Signal(Subgraph, reset_less=True)
        held = Signal()
        events = stream.Signature(Event).create(path=("offers",))
        m.d.comb += [
            subgraphs.ready.eq(~held),
            reserve.payload.eq(offer.window),
            events.p.kind.eq(EventKind.OFFERED),
            self._devices.offer.eq(offer),
            self._dispatcher.offer.eq(offer),
            self._file[EngineRegisters.PACKET].eq(offer.packet),
            self._file[EngineRegisters.QUEUED].number.eq(offer.number),
            self._file[EngineRegisters.QUEUED].valid.eq(held),
        ]
        with m.If(fires(subgraphs)):
            m.d.sync += [offer.eq(subgraphs.payload), held.eq(1), reserve.valid.eq(1)]
        with m.If(fires(events)):
            m.d.sync += events.valid.eq(0)
        with m.If(fires(reserve)):
            m.d.sync += [reserve.valid.eq(0), events.valid.eq(1)]
        with m.If(self._dispatcher.accepted):
            m.d.sync += held.eq(0)
        with m.If(self._aborting):
            m.d.sync += [held.eq(0), reserve.valid.eq(0)]
        if self._extended and self._config.streams > 1:
            self._remember_packets(m)
        return events

    def _remember_packets(self, m: Module) -> None:
        """For the host: an engine holds one packet of each stream at a time."""
        subgraphs, packets = self.link.subgraphs, self._file[EngineRegisters.STREAM_PACKETS]
        packet = subgraphs.p.packet
        for number in range(self._config.streams):
            with m.If(fires(subgraphs) & (packet[STREAM_SHIFT:] == number)):
                m.d.sync += packets[number].eq(packet[:STREAM_SHIFT])

    def _as_events(self, m: Module, gate: ClockGate, name: str, outcomes: Any) -> Any:
        buffer = SkidBuffer(Event)
        m.submodules[name] = gate(buffer)
        m.d.comb += [
            buffer.i.valid.eq(outcomes.valid),
            buffer.i.p.entry.eq(outcomes.p.tag.entry),
            buffer.i.p.kind.eq(EventKind.COMPLETED),
            buffer.i.p.status.eq(outcomes.p.status),
            outcomes.ready.eq(buffer.i.ready),
        ]
        return buffer.o

    def _report(self, m: Module, events: Any) -> None:
        """Drives the link to the control block, and the trace ports."""
        link, dispatcher, processor = self.link, self._dispatcher, self._processor
        offered = Signal()
        most = self._config.engine_credits + self._config.engine.subgraph_slots
        events_due = Signal(range(most + 1))
        m.d.sync += [
            offered.eq(fires(self._queue.reserve)),
            events_due.eq(events_due + (dispatcher.started + offered - fires(events))),
            self._aborting.eq(link.abort),
            # It takes a cycle for `_aborting` to stop new work, and one more to count the last.
            link.drained.eq(
                self._aborting
                & dispatcher.idle
                & ~(events_due.any() | dispatcher.started | offered | fires(self._queue.reserve))
            ),
            link.progress.eq(self.issued.valid | self.completed.valid),
            self.completed.valid.eq(fires(events) & (events.p.kind == EventKind.COMPLETED)),
            self.completed.entry.eq(events.p.entry),
        ]
        m.d.comb += [link.finished.eq(dispatcher.finished.valid), self.issued.eq(dispatcher.issued)]

        with m.If(self._aborting):
            m.d.sync += link.fault.eq(0)
        with m.Elif(link.fault.status == Status.SUCCESS):
            with m.If(dispatcher.fault.status != Status.SUCCESS):
                m.d.sync += link.fault.eq(dispatcher.fault)
            with m.Elif(processor.fault != Status.SUCCESS):
                m.d.sync += [
                    link.fault.status.eq(processor.fault),
                    link.fault.has_pc.eq(1),
                    link.fault.wqe_or_pc.eq(processor.pc),
                ]

    def _serve_host(self, m: Module) -> None:
        file, processor, access = self._file, self._processor, self._processor.host
        halted = Signal()
        command, write = file[EngineRegisters.CORE], file[EngineRegisters.RAM_WRITE]
        commanded = file.written(EngineRegisters.CORE)
        with m.If(commanded | self._aborting):
            m.d.sync += halted.eq(commanded & (command == CoreCommand.HALT))

        file.refuse_writes(EngineRegisters.CORE, file.word > max(CoreCommand))
        file.refuse_writes(EngineRegisters.RAM_READ, processor.lacks(file.word))
        file.refuse_writes(EngineRegisters.RAM_WRITE, processor.lacks(write.address))

        writes = file.written(EngineRegisters.RAM_WRITE)
        with m.If(writes | file.written(EngineRegisters.RAM_READ)):
            m.d.sync += [access.valid.eq(1), access.p.write.eq(writes)]
        with m.Elif(access.ready):
            m.d.sync += access.valid.eq(0)
        m.d.comb += [
            processor.restart.eq(self._aborting | commanded & (command == CoreCommand.RESTART)),
            self._devices.restart.eq(processor.restart),
            processor.pause.eq(halted | self._devices.asleep),
            access.p.address.eq(Mux(access.p.write, write.address, file[EngineRegisters.RAM_READ])),
            access.p.word.eq(write.word),
            file.busy.eq(access.valid),
            file[EngineRegisters.RAM_DATA].eq(processor.host_data),
            file[EngineRegisters.PC].eq(processor.pc),
            file[EngineRegisters.LIVE_SLOTS].eq(self._dispatcher.live),
        ]

    def _count(self, m: Module) -> None:
        active = Signal()
        m.d.sync += active.eq(self._dispatcher.live.any())
        for counter, happens, amount in (
            (EngineRegisters.WQES, self.issued.valid, 1),
            (EngineRegisters.REDUCED_BYTES, *self._reduced_bytes(m)),
            (EngineRegisters.POLLS, self._reader.polled, 1),
            (EngineRegisters.ACTIVE_CYCLES, active, 1),
            (EngineRegisters.CORE_BUSY_CYCLES, active & ~self._processor.pause, 1),
            (
                EngineRegisters.DOORBELL_STALLED_CYCLES,
                self.requests.valid & ~self.requests.ready,
                1,
            ),
            (EngineRegisters.NMC_BUSY_CYCLES, self.nmc_busy, 1),
            (EngineRegisters.NMC_STARVED_CYCLES, self.nmc_starved, 1),
            (EngineRegisters.NMC_BLOCKED_CYCLES, self.nmc_blocked, 1),
        ):
            with m.If(happens):
                m.d.sync += self._file[counter].eq(self._file[counter] + amount)

    def _reduced_bytes(self, m: Module) -> tuple[Any, Any]:
        """When to count, and how much: a REDUCE's length, once for each operand but the first.

        It multiplies by shifting, which ends before the dispatcher can have another WQE.
        """
        reduction = self.reductions.payload
        if not self._extended:
            return fires(self.reductions), reduction.length
        times = Signal(range(self._config.nmc.operands))
        length = Signal(len(reduction.length) + len(times), reset_less=True)
        with m.If(fires(self.reductions)):
            m.d.sync += times.eq(Mux(reduction.count.any(), reduction.count - 1, 1))
            m.d.sync += length.eq(reduction.length)
        with m.Elif(times.any()):
            m.d.sync += [times.eq(times >> 1), length.eq(length << 1)]
        return times[0], length

    def _check(self, checks: Checks) -> None:
        bus = self._devices.bus
        checks.expect(
            "firmware loads no header while a fetch overwrites it",
            data.View(CoreAddress, bus.address).region != Region.HEADERS,
            when=checks.past(self._bank._header_collides()) & bus.valid & ~bus.error,
        )
        self._check_link(checks)
        self._check_work(checks)
        self._cover(checks)

    def _check_link(self, checks: Checks) -> None:
        link, queue = self.link, self._queue
        subgraph, queued = link.subgraphs.payload, self._file[EngineRegisters.QUEUED].valid
        aborted = checks.past(self._aborting)
        faulted = link.fault.status != Status.SUCCESS
        checks.expect(
            "a subgraph's window is one that the engine can grant",
            subgraph.window.any()
            & (subgraph.window <= min(MAX_WINDOW, self._config.engine_credits)),
            when=link.subgraphs.valid,
        )
        checks.expect(
            "an abort lasts until the engine has drained",
            link.drained,
            when=aborted & ~self._aborting,
        )
        checks.expect(
            "firmware accepts only a subgraph that it has been offered",
            queued & ~queue.reserve.valid,
            when=self._dispatcher.accepted,
        )
        checks.guarantee(
            "the first fault stands until an abort",
            link.fault.as_value() == checks.past(link.fault.as_value()),
            when=checks.past(faulted) & ~aborted,
        )
        checks.guarantee(
            "every credit and slot is free once the engine is idle or has drained",
            (queue._free_credits == self._config.engine_credits)
            & (queue._free_slots == self._config.engine.subgraph_slots),
            when=link.drained | ~(self._dispatcher.live.any() | queued | link.finished),
        )

    def _check_work(self, checks: Checks) -> None:
        """Counts the work that is outstanding at each port."""
        credits, read, write = self._config.engine_credits, self.read, self.write
        bits = (2 * credits).bit_length()
        wqes = checks.count("wqes", bits, up=self.issued.valid, down=self.completed.valid)
        requests, reductions, reads, writes = (
            checks.count(name, bits, up=fires(starts), down=ends)
            for name, starts, ends in (
                ("requests_out", self.requests, fires(self.completions)),
                ("reductions_out", self.reductions, fires(self.reduced)),
                ("reads_out", read.ar, fires(read.r) & read.r.p.last),
                ("writes_out", write.aw, fires(write.b)),
            )
        )
        offers = (self.requests, self.reductions, read.ar, write.aw, write.w)
        checks.expect(
            "a NIC completes only what was requested", requests.any(), when=self.completions.valid
        )
        checks.expect(
            "the NMC completes only what it was given", reductions.any(), when=self.reduced.valid
        )
        checks.expect(
            "firmware has no more WQEs in flight than its subgraphs have credits",
            wqes + self._queue._free_credits <= credits,
            when=~self._aborting,
        )
        checks.guarantee("only a WQE that issued completes", wqes.any(), when=self.completed.valid)
        checks.guarantee(
            "an engine that has drained has nothing outstanding, and offers nothing",
            ~Cat(requests, reductions, reads, writes, *(offer.valid for offer in offers)).any()
            & (wqes == self.completed.valid),
            when=self.link.drained,
        )
        checks.cover("the widest window is full", wqes == min(credits, MAX_WINDOW))
        checks.cover("the NMC's queue is full", reductions == self._config.nmc.queue_depth)
        for name, count in (("a NIC", requests), ("the NMC", reductions), ("a SET", writes)):
            checks.cover(f"an abort waits for {name}", self._aborting & count.any())

    def _cover(self, checks: Checks) -> None:
        status, file = self.link.fault.status, self._file
        faults = [Status.BAD_WQE, Status.MEMORY_ERROR, Status.RETRY_EXCEEDED]
        faults += [Status.ILLEGAL_INSTRUCTION, Status.BAD_CORE_ACCESS]
        for fault in faults + [Status.OVER_CAPACITY] * self._extended:
            checks.cover(f"the engine reports {fault.name}", status == fault)
        for command in CoreCommand:
            given = file.written(EngineRegisters.CORE) & (file[EngineRegisters.CORE] == command)
            checks.cover(f"the host gives the core a {command.name}", given)
        checks.cover("every slot is live", self._dispatcher.live.all())
        checks.cover(
            "an abort finds a subgraph waiting for room", self._aborting & self._queue.reserve.valid
        )
