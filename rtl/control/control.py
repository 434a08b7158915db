"""The control block. docs/engine.md is its manual."""

from typing import Any

from amaranth import Cat, Module, Mux, ResetInserter, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.common._health import Health
from rtl.common.buses import AxiRead, RegisterBus
from rtl.common.register_file import RegisterFile
from rtl.common.streams import Arbiter, chain
from rtl.control._control_checks import check_control, cover_control
from rtl.control._grid import GridPort
from rtl.control._streams import Streams
from rtl.engine.link import EngineLink
from rtl.spec._identity import CHIP_MAGIC, config_hash
from rtl.spec.config import CONTROL_WIDTH, ChipConfig
from rtl.spec.control_registers import (
    ABORT_WAIT_CYCLES,
    STREAM_REGISTERS,
    ControlRegisters,
    FaultReport,
    RunState,
    _fault_naming_cycles,
)
from rtl.spec.packet import PACKET_ENTRY_BYTES, STREAM_SHIFT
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

    Only an `extended` block has streams and reads launch counters, and it needs extended engines.
    Only one with a `grid` has that port, and can hand out tasks.
    """

    def __init__(self, config: ChipConfig, *, extended: bool = False, grid: bool = False) -> None:
        if grid and not extended:
            raise ValueError("only an extended control block can have a grid port")
        self._config = config
        self._has_grid = grid
        self._extended = extended
        self._file = RegisterFile(ControlRegisters)
        self._streams = Streams(config, extended=extended, grid=grid)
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
            | ({"grid": Out(GridPort())} if grid else {})
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        file, streams = self._file, self._streams
        m.submodules.register_file = file
        m.submodules.streams = streams
        wiring.connect(m, wiring.flipped(self.registers), file.bus)
        wiring.connect(m, streams.memory, wiring.flipped(self.read))
        if self._has_grid:
            wiring.connect(m, streams.grid, wiring.flipped(self.grid))
        m.d.comb += [
            streams.address.eq(file[ControlRegisters.RUN_ADDRESS]),
            streams.length.eq(file[ControlRegisters.RUN_BYTES]),
            streams.finished.eq(Cat(link.finished for link in self.engines)),
            file[ControlRegisters.LAUNCH_NUMBER].eq(streams.launch.number),
        ]
        for register, report in zip(STREAM_REGISTERS, streams.reports, strict=False):
            m.d.comb += file[register].eq(report)
        for number, link in enumerate(self.engines):
            chain(m, streams.subgraphs[number], link.subgraphs)
            if self._extended:
                m.d.comb += link.launch.eq(streams.launch)
                m.d.comb += streams.finished_streams[number].eq(link.finished_stream)
        self._identify(m)
        self._run(m)
        self._abort(m)
        checks = Checks(m, platform)
        check_control(checks, self)
        cover_control(checks, self)
        return m

    def _identify(self, m: Module) -> None:
        file, config = self._file, self._config
        m.d.comb += [
            file[ControlRegisters.IDENTITY].magic.eq(CHIP_MAGIC),
            file[ControlRegisters.IDENTITY].config_hash.eq(config_hash(config)),
            file[ControlRegisters.CLOCK_HZ].eq(config.clock_hz),
            file[ControlRegisters.ENGINES].eq(config.engines),
            file[ControlRegisters.NICS].eq(config.nics),
            file[ControlRegisters.STREAMS].eq(len(self._streams.reports)),
            file[ControlRegisters.HAS_GRID].eq(self._has_grid),
        ]

    def _run(self, m: Module) -> None:
        file, streams = self._file, self._streams
        state, cycles = file[ControlRegisters.STATE], file[ControlRegisters.CYCLES]
        draining, fault = file[ControlRegisters.DRAINING], file[ControlRegisters.FAULT]
        packet = file[ControlRegisters.PACKET]
        running = Signal()
        walking = Signal()  # a launch waits for an abort to finish
        run = Cat(file[ControlRegisters.RUN_ADDRESS] | file[ControlRegisters.RUN_BYTES])
        misaligned = Signal()
        m.d.comb += [
            running.eq(state == RunState.RUNNING),
            misaligned.eq(run[: (PACKET_ENTRY_BYTES - 1).bit_length()].any()),
            streams.clear.eq(running & ~walking | streams.forget),
            streams.start.eq(running & ~walking & ~draining & ~misaligned),
            streams.stop.eq(~walking | self.isolate),
        ]
        engine_fault = self._engine_faults(m)
        qp_fault, writing = self._nic_health(m)
        timed_out = self._watch(m, running)
        walked = Signal()
        m.d.sync += walked.eq(walking & (walked | streams.done))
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
        with m.If(streams.start):
            m.d.sync += walking.eq(1)
        with m.If(walking):
            m.d.sync += packet.eq(streams.reports[0].semaphore)
        for number, report in list(enumerate(streams.reports))[1:]:
            # This comes a cycle after the interrupt, and so before any read that follows it.
            with m.If((state == RunState.FAULTED) & (fault.stream == number)):
                m.d.sync += packet.eq(report.semaphore)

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
            with m.Elif(walking & (streams.fault.status != Status.SUCCESS)):
                m.d.sync += fault.eq(streams.fault)
                end(RunState.FAULTED)
            with m.Elif(~walking & misaligned):
                fail(Status.BAD_PACKET)
            with m.Elif(timed_out):
                fail(Status.TIMED_OUT)
            with m.Elif(walking & (streams.done | walked) & ~writing):
                end(RunState.DONE)
        with m.Elif(file.written(ControlRegisters.LAUNCH)):
            m.d.sync += self.interrupt.eq(state == RunState.FAULTED)
            with m.If(state != RunState.FAULTED):
                m.d.sync += [state.eq(RunState.RUNNING), cycles.eq(1), packet.eq(0)]

    def _engine_faults(self, m: Module) -> stream.Interface:
        """Gives a fault of some engine, again and again for as long as there is one."""
        faults = Arbiter(FaultReport, inputs=len(self.engines))
        # An abort withdraws the faults, perhaps just as one has been chosen.
        m.submodules.faults = ResetInserter(self._streams.forget)(faults)
        for number, (link, port) in enumerate(zip(self.engines, faults.i, strict=True)):
            m.d.comb += [
                port.valid.eq(link.fault.status != Status.SUCCESS),
                port.payload.eq(link.fault),
                port.p.has_engine.eq(1),
                port.p.engine.eq(number),
            ]
            if len(self._streams.reports) > 1:
                named, place = link.fault.has_subgraph & self._streams.several, link.fault.subgraph
                m.d.comb += [
                    port.p.has_stream.eq(named),
                    port.p.stream.eq(Mux(named, place[STREAM_SHIFT:], 0)),
                    port.p.subgraph.eq(place[:STREAM_SHIFT]),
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
            progress.eq(Cat(*signs, self._streams.progress).any()),
            idle_cycles.eq(idle_cycles + 1),
            timed_out.eq(running & limit.any() & (idle_cycles >= limit)),
        ]
        with m.If(progress | ~running):
            m.d.sync += idle_cycles.eq(0)
        return timed_out

    def _abort(self, m: Module) -> None:
        file, streams = self._file, self._streams
        abort, draining = streams.forget, file[ControlRegisters.DRAINING]
        drained = Cat(link.drained for link in self.engines)
        wait_left = Signal(range(ABORT_WAIT_CYCLES + 1))
        m.d.comb += [link.abort.eq(abort) for link in self.engines]
        m.d.comb += file.busy.eq(wait_left.any())

        with m.If(wait_left.any()):
            m.d.sync += wait_left.eq(wait_left - 1)
        with m.If(abort):
            with m.If(drained.all() & streams.idle):
                m.d.sync += abort.eq(0)
        with m.Elif(~drained.any()):
            m.d.sync += [draining.eq(0), wait_left.eq(0)]
        with m.If(file.written(ControlRegisters.ABORT)):
            m.d.sync += [abort.eq(1), draining.eq(1), wait_left.eq(ABORT_WAIT_CYCLES)]
