"""Carries out the firmware's commands. Above all, it issues the WQEs that the firmware posts."""

from typing import Any

from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.lib import data, memory, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.common._handled import require_handled
from rtl.common.streams import fires
from rtl.engine._dispatcher_checks import check_dispatcher, cover_dispatcher
from rtl.engine._sizer import Sizer
from rtl.engine._wqe_loader import WqeLoader
from rtl.engine.checker import Checker, Route, _has_mode
from rtl.engine.link import Launch, Subgraph
from rtl.engine.reader import Read, _Count
from rtl.engine.setter import Set
from rtl.engine.wqe_bank import ReadPort, bank_address
from rtl.spec.config import CONTROL_WIDTH, MAX_WINDOW, ChipConfig
from rtl.spec.control_registers import FaultReport
from rtl.spec.firmware import Entry, Event, EventKind, Failure, SlotCommands
from rtl.spec.layout import size_in_bytes
from rtl.spec.packet import STREAM_SHIFT
from rtl.spec.work import (
    ExtendedReduction,
    ExtendedRoutedRequest,
    Reduction,
    RoutedRequest,
    Status,
    Verb,
)
from rtl.spec.wqe import (
    FLAG_BYTES,
    NETWORK_OPCODES,
    SIZING_FIELDS,
    Compare,
    Mode,
    Opcode,
    ReduceOp,
)

_SLOT = data.Layout.cast(Entry)["slot"].shape
_VERBS = {
    Opcode[name]: verb for name, verb in Verb.__members__.items() if name in Opcode.__members__
}
"""A network opcode becomes the NIC's verb of the same name."""
_UNITS = {
    "requests": "the work request",
    "reductions": "the reduction",
    "sets": "the SET",
    "reads": "the next read",
    "nops": "the NOP",
}
"""The ports by which work leaves, and what each carries."""


class Command(data.Struct):
    """A store to one of the `SlotCommands`."""

    offset: range(max(register.addresses.stop for register in SlotCommands.registers()))
    slot: _SLOT
    word: 32


class Issued(data.Struct):
    """A WQE issues. No other in flight on this engine has its `entry`."""

    valid: 1
    entry: Entry
    packet: 32
    subgraph: 32
    index: 32


class Dispatcher(wiring.Component):
    """Takes 13 cycles over a WQE, and one over most other commands.

    Every WQE and every fetch pulses `started`, and leads to exactly one event. After a fault, and
    during an abort, commands are discarded, so nothing issues after a bad WQE. A WQE waits while
    `launch` is pending, and the commands behind it wait too. So they do while the count of a sized
    WQE is read. An abort waits for that count, and then discards the WQE.
    """

    def __init__(self, config: ChipConfig, *, extended: bool = False) -> None:
        self._config = config
        self._extended = extended
        self._command = Signal(Command, reset_less=True)
        self._argument = Signal(64, reset_less=True)
        self._loader = WqeLoader(config.engine)
        self._wqe = self._loader.wqe
        self._entry = Signal(Entry)
        self._route = Signal(Route)
        self._fetching = Signal()
        self._counting = Signal()
        super().__init__(
            {
                "commands": In(stream.Signature(Command)),
                "bank": Out(ReadPort(bank_address(config.engine), 8 * CONTROL_WIDTH)),
                "requests": Out(
                    stream.Signature(ExtendedRoutedRequest if extended else RoutedRequest)
                ),
                "reductions": Out(stream.Signature(ExtendedReduction if extended else Reduction)),
                "sets": Out(stream.Signature(Set)),
                "reads": Out(stream.Signature(Read)),
                "counts": In(stream.Signature(_Count, always_ready=True)),
                "nops": Out(stream.Signature(Event)),
                "offer": In(Subgraph),
                "launch": In(Launch),
                "accepted": Out(1),
                "finished": Out(stream.Signature(range(MAX_WINDOW + 1), always_ready=True)),
                "finished_stream": Out(32 - STREAM_SHIFT),
                "live": Out(config.engine.subgraph_slots),
                "started": Out(1),
                "issued": Out(Issued),
                "fault": Out(FaultReport),
                "abort": In(1),
                "idle": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        config, command, wqe = self._config, self._command, self._wqe
        m.submodules.checker = checker = Checker(
            nics=config.nics,
            qps=config.nic.qps,
            operands=config.nmc.operands,
            extended=self._extended,
        )
        m.d.comb += [
            checker.wqe.eq(wqe),
            checker.index.eq(command.word),
            checker.counted.eq(self.launch.valid),
            self._entry.index.eq(command.word),  # the low bits
            self._entry.slot.eq(command.slot),
        ]
        m.d.sync += [self.started.eq(0), self.accepted.eq(0), self.finished.valid.eq(0)]
        issuing = Signal()
        number = self._remember_by_slot(m, "numbers", self.offer.number)
        packet = self.offer.packet  # without streams, an engine holds one packet at a time
        if self._extended:
            packet = self._remember_by_slot(m, "packets", self.offer.packet)
            self._remember_streams(m)
        destination = self._remember_destinations(m, issuing, checker.route.nic)
        self._connect_loader(m)
        sizer = self._add_sizer(m, checker.route) if self._extended else None
        taken = self._present(m)

        was_issuing = Signal()
        m.d.sync += was_issuing.eq(issuing)
        m.d.comb += [
            self.issued.valid.eq(was_issuing),
            self.issued.entry.eq(self._entry),
            self.issued.packet.eq(packet),
            self.issued.subgraph.eq(number),
            self.issued.index.eq(command.word),
        ]

        def refuse(status: Any) -> None:
            self._report(m, status, number, checker.route.nic, wqe)
            m.next = "idle"

        def issue(route: Any) -> None:
            m.d.comb += issuing.eq(1)
            m.d.sync += [self._route.eq(route), self.started.eq(1)]
            m.next = "present"

        with m.FSM() as fsm:
            with m.State("idle"):
                m.d.comb += [self.idle.eq(1), self.commands.ready.eq(1)]
                with m.If(self.commands.valid & ~self.abort & (self.fault.status == 0)):
                    self._begin(m)
            with m.State("await launch"):
                with m.If(self.abort):
                    m.next = "idle"
                with m.Elif(~self.launch.pending):
                    m.next = "read"
            with m.State("read"):
                m.d.comb += self._loader.enable.eq(1)
                with m.If(self._loader.last):
                    m.next = "arrive"
            with m.State("arrive"):
                m.next = "check"
            with m.State("check"):
                m.d.comb += checker.enable.eq(1)
                m.next = "issue"
            with m.State("issue"):
                with m.If(checker.bad):
                    refuse(Status.BAD_WQE)
                if self._extended:
                    with m.Elif(_has_mode(wqe, Mode.SIZED)):
                        m.d.sync += self._counting.eq(1)
                        m.next = "size"
                with m.Else():
                    issue(checker.route)
            if sizer:
                with m.State("size"):
                    with m.If(self.reads.ready):
                        m.d.sync += self._counting.eq(0)
                    with m.If(sizer.done & self.abort):
                        m.next = "idle"
                    with m.Elif(sizer.done & (sizer.status != Status.SUCCESS)):
                        refuse(sizer.status)
                    with m.Elif(sizer.done):
                        acts = sizer.empty == checker.route.set
                        issue(Mux(acts, checker.route, Route.const({"nop": 1})))
            with m.State("present"), m.If(taken):
                m.d.sync += [self._route.eq(0), self._fetching.eq(0)]
                m.next = "idle"
            with m.State("look up"):
                m.next = "fail"
            with m.State("fail"):
                failure = data.View(Failure, self._argument[: 8 * size_in_bytes(Failure)])
                has_qp = destination.on_nic & failure.posted.any()
                self._report(m, failure.status, number, has_qp, destination)
                m.next = "idle"

        with m.If(self.abort):
            m.d.sync += [self.fault.status.eq(Status.SUCCESS), self.live.eq(0)]

        checks = Checks(m, platform)
        units = {name: getattr(self, port) for port, name in _UNITS.items()}
        check_dispatcher(checks, self, fsm, units)
        cover_dispatcher(checks, self, fsm, units)
        return m

    def _begin(self, m: Module) -> None:
        command = self.commands.payload
        m.d.sync += self._command.eq(command)
        with m.Switch(command.offset):
            for index, offset in enumerate(SlotCommands.ARGUMENT.addresses):
                with m.Case(offset):
                    m.d.sync += self._argument.word_select(index, 32).eq(command.word)
            with m.Case(SlotCommands.ACCEPT.offset):
                m.d.sync += [self.accepted.eq(1), self.live.bit_select(command.slot, 1).eq(1)]
            with m.Case(SlotCommands.FINISH.offset):
                m.d.sync += [self.finished.valid.eq(1), self.live.bit_select(command.slot, 1).eq(0)]
            with m.Case(SlotCommands.FETCH.offset):
                m.d.sync += [self._fetching.eq(1), self.started.eq(1)]
                m.next = "present"
            with m.Case(SlotCommands.POST.offset):
                m.next = "read"
                with m.If(self.launch.pending):
                    m.next = "await launch"
            with m.Case(SlotCommands.FAIL.offset):
                m.next = "look up"

    def _report(self, m: Module, status: Any, number: Any, has_qp: Any, destination: Any) -> None:
        m.d.sync += [
            self.fault.status.eq(status),
            self.fault.has_subgraph.eq(1),
            self.fault.subgraph.eq(number),
            self.fault.has_wqe.eq(1),
            self.fault.wqe_or_pc.eq(self._command.word),
            self.fault.has_qp.eq(has_qp),
            self.fault.nic.eq(destination.nic),
            self.fault.qp.eq(destination.qp),
        ]

    def _look_up_table(self, m: Module, name: str, shape: Any, key: Any, depth: int) -> Any:
        """A RAM that is read and written at `key`, of which it takes the low bits."""
        # Yosys 0.69 would put a deeper single-port RAM in UltraScale+ LUTs, and then fail.
        attrs = {"ram_style": "block"} if depth > 256 else {}
        m.submodules[name] = ram = memory.Memory(shape=shape, depth=depth, init=[], attrs=attrs)
        read, write = ram.read_port(), ram.write_port()
        m.d.comb += [read.addr.eq(key), read.en.eq(~self.idle), write.addr.eq(key)]
        return read.data, write

    def _remember_by_slot(self, m: Module, name: str, offered: Value) -> Any:
        """Gives what `offered` was for the subgraph in the command's slot."""
        slots = max(self._config.engine.subgraph_slots, 2)
        found, write = self._look_up_table(m, name, len(offered), self._command.slot, slots)
        m.d.comb += [write.en.eq(self.accepted), write.data.eq(offered)]
        return found

    def _remember_streams(self, m: Module) -> None:
        """Works a cycle ahead of the other tables, as a FINISH takes only one."""
        slots = max(self._config.engine.subgraph_slots, 2)
        ram = memory.Memory(shape=len(self.finished_stream), depth=slots, init=[])
        m.submodules.streams = ram
        read, write = ram.read_port(), ram.write_port()
        command = self.commands.payload
        m.d.comb += [
            write.en.eq(fires(self.commands) & (command.offset == SlotCommands.ACCEPT.offset)),
            write.addr.eq(command.slot),  # the low bits
            write.data.eq(self.offer.number[STREAM_SHIFT:]),
            read.en.eq(fires(self.commands)),
            read.addr.eq(command.slot),
            self.finished_stream.eq(read.data),
        ]

    def _remember_destinations(self, m: Module, issuing: Signal, on_nic: Any) -> Any:
        """Gives where the command's WQE went. The ring may have lost the WQE when it fails."""
        config = self._config
        layout = data.StructLayout(
            {"on_nic": 1, "nic": range(max(config.nics, 2)), "qp": range(config.nic.qps)}
        )
        key = Cat(self._entry.index, self._entry.slot)
        depth = config.engine.subgraph_slots * MAX_WINDOW
        destination, write = self._look_up_table(m, "destinations", layout, key, depth)
        m.d.comb += [
            write.en.eq(issuing),
            write.data.on_nic.eq(on_nic),
            write.data.nic.eq(self._wqe.nic),  # both have been checked to fit
            write.data.qp.eq(self._wqe.qp),
        ]
        return destination

    def _connect_loader(self, m: Module) -> None:
        m.submodules.loader = loader = self._loader
        wiring.connect(m, loader.bank, wiring.flipped(self.bank))
        m.d.comb += [
            loader.slot.eq(self._command.slot),
            loader.index.eq(self._command.word),
            loader.even_launch.eq(self.launch.valid & ~self.launch.number[0]),
        ]

    def _add_sizer(self, m: Module, route: Any) -> Sizer:
        m.submodules.sizer = sizer = Sizer()
        wiring.connect(m, wiring.flipped(self.counts), sizer.counts)
        m.d.comb += [
            sizer.wqe.eq(self._wqe),
            self._loader.part.eq(sizer.part),
            self._loader.narrow.eq(sizer.done & ~route.set),  # a SET's target is a flag
        ]
        return sizer

    def _present(self, m: Module) -> Any:
        """Shows the WQE to each unit in that unit's form. Gives whether one takes it."""
        wqe, entry, route = self._wqe, self._entry, self._route
        request, reduction = self.requests.p.request, self.reductions.payload
        read = self.reads.payload
        require_handled("the engine's dispatcher", NETWORK_OPCODES, _VERBS)
        signals = Signal()
        value = Signal.like(wqe.value)
        m.d.comb += value.eq(Mux(signals, self.launch.number, wqe.value))
        if self._extended:
            m.d.comb += signals.eq(_has_mode(wqe, Mode.SIGNAL))
            self._present_extensions(m, signals)
        verb = Signal(Verb)
        with m.Switch(wqe.opcode):
            for opcode, its_verb in _VERBS.items():
                with m.Case(opcode):
                    m.d.comb += verb.eq(its_verb)
        m.d.comb += [
            self.requests.valid.eq(route.nic),
            self.requests.p.nic.eq(wqe.nic),
            request.verb.eq(verb),
            request.qp.eq(wqe.qp),
            request.tag.entry.eq(entry),
            request.length.eq(wqe.length),
            request.local_address.eq(Mux(wqe.opcode == Opcode.RECV, wqe.target, wqe.source)),
            request.remote_address.eq(wqe.target),
            request.rkey.eq(wqe.rkey),
            request.immediate.eq(value),
        ]
        m.d.comb += [
            self.reductions.valid.eq(route.nmc),
            reduction.op.eq(wqe.op),
            reduction.dtype.eq(wqe.dtype),
            reduction.tag.entry.eq(entry),
            reduction.length.eq(wqe.length),
            reduction.a.eq(wqe.source),
            reduction.b.eq(wqe.operand),
            reduction.s.eq(wqe.target),
        ]
        m.d.comb += [
            self.sets.valid.eq(route.set),
            self.sets.p.entry.eq(entry),
            self.sets.p.address.eq(self._flag_word(wqe.target, signals)),
            self.sets.p.value.eq(value),
        ]
        m.d.comb += [
            self.reads.valid.eq(route.wait | self._fetching | self._counting),
            read.entry.eq(entry),
            read.is_fetch.eq(self._fetching),
            read.compare.eq(Mux(signals, Compare.EQ, wqe.compare)),  # both have been checked to fit
            read.more_flags.eq(Mux(signals, wqe.count - 1, 0)),
            read.argument.eq(Mux(self._fetching, self._command.word, value)),
            read.address.eq(
                Mux(self._fetching, self._argument, self._flag_word(wqe.source, signals))
            ),
        ]
        if self._extended:
            with m.If(self._counting):
                m.d.comb += [
                    read.is_count.eq(1),
                    read.more_flags.eq(0),
                    read.address.eq(wqe[SIZING_FIELDS["count_address"]]),
                ]
        m.d.comb += [
            self.nops.valid.eq(route.nop),
            self.nops.p.entry.eq(entry),
            self.nops.p.kind.eq(EventKind.COMPLETED),
            self.finished.payload.eq(self._command.word),  # a window
        ]
        return Cat(fires(getattr(self, unit)) for unit in _UNITS).any()

    def _present_extensions(self, m: Module, signals: Signal) -> None:
        """Drives the fields that only an extended request or reduction has."""
        wqe, request, reduction = self._wqe, self.requests.p.request, self.reductions.payload
        has_count = Signal()
        m.d.comb += [
            request.signals.eq(signals),
            request.flag_address.eq(self._flag_word(wqe.operand, signals)),
            request.flag_rkey.eq(wqe.value),
            has_count.eq((wqe.op != ReduceOp.COPY) & wqe.count.any()),
            reduction.count.eq(Mux(has_count, wqe.count, 0)),  # both have been checked to fit
            reduction.place.eq(Mux(has_count, wqe.place, 0)),
            reduction.stride.eq(wqe.value),
        ]

    def _flag_word(self, flag: Value, signals: Value) -> Value:
        """`flag`, or its second word if it is a launch flag and the launch is even."""
        return flag | Mux(signals & ~self.launch.number[0], FLAG_BYTES, 0)
