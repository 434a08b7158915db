"""The control block. docs/engine.md is its manual."""

from typing import Any

from amaranth import Cat, Module, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._health import Health
from rtl.common.buses import AxiRead, RegisterBus
from rtl.common.register_file import RegisterFile
from rtl.common.streams import Arbiter, chain, fires
from rtl.control._launch_counter import LaunchCounter
from rtl.control.run_reader import RunReader
from rtl.control.walker import Walker
from rtl.engine.link import EngineLink
from rtl.spec.config import CONTROL_WIDTH, ChipConfig
from rtl.spec.control_registers import (
    ABORT_WAIT_CYCLES,
    ControlRegisters,
    FaultReport,
    RunState,
    _fault_naming_cycles,
)
from rtl.spec.packet import PACKET_ENTRY_BYTES
from rtl.spec.work import Status

__all__ = ["Control"]


def _same_cause(one: Any, other: Any) -> Value:
    same_qp = one.has_qp & (one.nic == other.nic) & (one.qp == other.qp)
    return same_qp & (one.status == other.status)


class Control(wiring.Component):
    """Runs work packets on the engines, and raises `interrupt` at the end or at the first fault.

    The interrupt stays high until the host writes ACKNOWLEDGE, LAUNCH or ABORT.

    A QP that fails is a fault too, even if no WQE is in flight on it. A flag may have landed
    although the data before it did not, so from then until an ABORT, `isolate` is high, and no
    work request may reach a NIC: it could pass the stale data on to another chip.

    Only an `extended` block runs packets that name a launch counter, and it needs extended engines.
    """

    def __init__(self, config: ChipConfig, *, extended: bool = False) -> None:
        self._extended = extended
        self._file = RegisterFile(ControlRegisters)
        self._reader = RunReader()
        self._counter = LaunchCounter()
        self._walker = Walker(config, extended=extended)
        self._naming_cycles = _fault_naming_cycles(config.nic)
        super().__init__(
            {
                "registers": In(RegisterBus()),
                "engines": Out(EngineLink(extended=extended)).array(config.engines),
                "read": Out(AxiRead(CONTROL_WIDTH)),
                "interrupt": Out(1),
                "nics": In(Health()).array(config.nics),
                "isolate": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        file, reader, walker = self._file, self._reader, self._walker
        m.submodules.register_file = file
        m.submodules.reader = reader
        m.submodules.walker = walker
        wiring.connect(m, wiring.flipped(self.registers), file.bus)
        chain(m, reader.entries, walker.entries)
        m.d.comb += [
            reader.address.eq(file[ControlRegisters.RUN_ADDRESS]),
            reader.length.eq(file[ControlRegisters.RUN_BYTES]),
            reader.start.eq(walker.start),
            reader.cancel.eq(walker.stop),
            walker.length.eq(file[ControlRegisters.RUN_BYTES]),
            walker.taken.eq(Cat(fires(link.subgraphs) for link in self.engines)),
            walker.finished.eq(Cat(link.finished for link in self.engines)),
        ]
        for link, offered in zip(self.engines, walker.offered, strict=True):
            m.d.comb += [link.subgraphs.valid.eq(offered), link.subgraphs.p.eq(walker.subgraph)]
        self._number_launches(m)
        self._run(m)
        self._abort(m)
        return m

    def _number_launches(self, m: Module) -> None:
        """The counter is read while the engines take their subgraphs and fetch their first WQEs."""
        counter, walker = self._counter, self._walker
        m.submodules.launch_counter = counter
        wiring.connect(m, self._reader.memory, counter.run)
        wiring.connect(m, counter.memory, wiring.flipped(self.read))
        m.d.comb += [
            counter.start.eq(walker.start),
            counter.read.eq(walker.counted),
            counter.address.eq(walker.entries.p.contents.header.spare),
            walker.pending.eq(counter.launch.pending),
            self._file[ControlRegisters.LAUNCH_NUMBER].eq(counter.launch.number),
        ]
        if self._extended:
            m.d.comb += [link.launch.eq(counter.launch) for link in self.engines]

    def _run(self, m: Module) -> None:
        file, walker = self._file, self._walker
        state, cycles = file[ControlRegisters.STATE], file[ControlRegisters.CYCLES]
        draining, fault = file[ControlRegisters.DRAINING], file[ControlRegisters.FAULT]
        running = Signal()
        walking = Signal()  # a launch waits for an abort to finish
        run = Cat(file[ControlRegisters.RUN_ADDRESS] | file[ControlRegisters.RUN_BYTES])
        misaligned = Signal()
        m.d.comb += [
            running.eq(state == RunState.RUNNING),
            misaligned.eq(run[: (PACKET_ENTRY_BYTES - 1).bit_length()].any()),
            walker.start.eq(running & ~walking & ~draining & ~misaligned),
            walker.stop.eq(~walking | self.isolate),
        ]
        engine_fault = self._engine_faults(m)
        qp_fault, writing = self._nic_health(m)
        timed_out = self._watch(m, running)
        walked = Signal()
        m.d.sync += walked.eq(walking & (walked | walker.done))
        m.d.comb += [nic.ending.eq(walked) for nic in self.nics]
        naming_left = Signal(range(self._naming_cycles + 1), reset_less=True)

        def end(how: RunState) -> None:
            m.d.sync += [state.eq(how), walking.eq(0), self.interrupt.eq(1)]

        def fail(status: Status) -> None:
            m.d.sync += [fault.eq(0), fault.status.eq(status)]
            end(RunState.FAULTED)

        with m.If(file.written(ControlRegisters.ACKNOWLEDGE)):
            m.d.sync += self.interrupt.eq(0)
        with m.If((state == RunState.FAULTED) & (qp_fault.status != Status.SUCCESS)):
            m.d.sync += self.isolate.eq(1)  # engines carry on after another's fault
        with m.If(walker.start):
            m.d.sync += walking.eq(1)
        with m.If(walking):
            m.d.sync += file[ControlRegisters.PACKET].eq(walker.packet)

        with m.If(file.written(ControlRegisters.ABORT)):
            m.d.sync += [state.eq(RunState.IDLE), walking.eq(0), self.interrupt.eq(0), fault.eq(0)]
            m.d.sync += self.isolate.eq(0)
        with m.Elif(running):
            m.d.sync += cycles.eq(cycles + 1)
            with m.If(self.isolate):
                # `fault` has the cause. An engine that reports the same one also names its WQE.
                m.d.sync += naming_left.eq(naming_left - 1)
                with m.If(engine_fault.valid & _same_cause(engine_fault.payload, fault)):
                    m.d.sync += fault.eq(engine_fault.payload)
                    end(RunState.FAULTED)
                with m.Elif(naming_left == 0):
                    end(RunState.FAULTED)
            with m.Elif(walking & engine_fault.valid):
                m.d.sync += fault.eq(engine_fault.payload)
                end(RunState.FAULTED)
            with m.Elif(walking & (qp_fault.status != Status.SUCCESS)):
                m.d.sync += [fault.eq(qp_fault), self.isolate.eq(1)]
                m.d.sync += naming_left.eq(self._naming_cycles)
            with m.Elif(walking & (walker.fault.status != Status.SUCCESS)):
                m.d.sync += fault.eq(walker.fault)
                end(RunState.FAULTED)
            with m.Elif(walking & self._counter.failed):
                fail(Status.MEMORY_ERROR)
            with m.Elif(~walking & misaligned):
                fail(Status.BAD_PACKET)
            with m.Elif(timed_out):
                fail(Status.TIMED_OUT)
            with m.Elif((walker.done | walking & walked) & ~writing):
                end(RunState.DONE)
        with m.Elif(file.written(ControlRegisters.LAUNCH)):
            m.d.sync += self.interrupt.eq(state == RunState.FAULTED)
            with m.If(state != RunState.FAULTED):
                m.d.sync += [state.eq(RunState.RUNNING), cycles.eq(1)]
                m.d.sync += file[ControlRegisters.PACKET].eq(0)

    def _engine_faults(self, m: Module) -> stream.Interface:
        """Gives a fault of some engine, again and again for as long as there is one."""
        m.submodules.faults = faults = Arbiter(FaultReport, inputs=len(self.engines))
        for number, (link, port) in enumerate(zip(self.engines, faults.i, strict=True)):
            m.d.comb += [
                port.valid.eq(link.fault.status != Status.SUCCESS),
                port.payload.eq(link.fault),
                port.p.has_engine.eq(1),
                port.p.engine.eq(number),
            ]
        m.d.comb += faults.o.ready.eq(1)
        return faults.o

    def _nic_health(self, m: Module) -> tuple[Any, Signal]:
        """Gives the fault of a NIC with a failed QP, and whether any NIC's write may yet fail."""
        fault = Signal(FaultReport)
        writing = Signal()
        m.d.sync += [
            writing.eq(Cat(nic.writing for nic in self.nics).any()),
            fault.status.eq(Status.SUCCESS),
            fault.has_qp.eq(1),
        ]
        for number, nic in enumerate(self.nics):
            with m.If(nic.status != Status.SUCCESS):
                m.d.sync += [fault.status.eq(nic.status), fault.nic.eq(number), fault.qp.eq(nic.qp)]
        return fault, writing

    def _watch(self, m: Module, running: Signal) -> Signal:
        """Gives whether the run has made no progress for too long."""
        limit = self._file[ControlRegisters.WATCHDOG]
        idle_cycles = Signal(32)
        progress = Signal()
        timed_out = Signal()
        signs = [link.progress | link.finished for link in self.engines]
        m.d.sync += [
            progress.eq(Cat(*signs, self._walker.entries.ready).any()),
            idle_cycles.eq(idle_cycles + 1),
            timed_out.eq(running & limit.any() & (idle_cycles >= limit)),
        ]
        with m.If(progress | ~running):
            m.d.sync += idle_cycles.eq(0)
        return timed_out

    def _abort(self, m: Module) -> None:
        file, walker = self._file, self._walker
        abort, draining = walker.forget, file[ControlRegisters.DRAINING]
        drained = Cat(link.drained for link in self.engines)
        wait_left = Signal(range(ABORT_WAIT_CYCLES + 1))
        m.d.comb += [link.abort.eq(abort) for link in self.engines]
        m.d.comb += file.busy.eq(wait_left.any())

        with m.If(wait_left.any()):
            m.d.sync += wait_left.eq(wait_left - 1)
        with m.If(abort):
            reading = ~self._reader.idle | ~self._counter.idle
            with m.If(drained.all() & ~reading & ~walker.offered.any()):
                m.d.sync += abort.eq(0)
        with m.Elif(~drained.any()):
            m.d.sync += [draining.eq(0), wait_left.eq(0)]
        with m.If(file.written(ControlRegisters.ABORT)):
            m.d.sync += [abort.eq(1), draining.eq(1), wait_left.eq(ABORT_WAIT_CYCLES)]
