"""The control block's streams, and what they share: memory, the engines and the grid."""

from typing import Any

from amaranth import Cat, Module, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.common._clock_gate import ClockGate
from rtl.common.buses import AxiRead
from rtl.common.streams import chain, fires
from rtl.control._grid import GridPort, TaskDesk
from rtl.control._launch_counter import LaunchCounter
from rtl.control._turns import SharedReadPort, Turns
from rtl.control.run_reader import RunReader, _SideReader
from rtl.control.walker import Walker, _stream_count
from rtl.engine.link import Launch, Subgraph
from rtl.spec.config import CONTROL_WIDTH, ChipConfig
from rtl.spec.control_registers import FaultReport, StreamReport, StreamState
from rtl.spec.work import Status


class Streams(wiring.Component):
    """On `start`, runs `length` bytes at `address` as stream 0, and the streams that it starts.

    Each has a reader and a walker of its own, so it waits only for what its packets name. `stop`,
    `forget` and `clear` go to every `Walker`. `done` is high once all that started have ended, and
    `several` once a second has started. `fault` lasts for at least a cycle.

    `idle` says that nothing is outstanding at memory or at the grid, and nothing is on offer.
    """

    def __init__(self, config: ChipConfig, *, extended: bool, grid: bool) -> None:
        count = _stream_count(config, extended=extended)
        self._readers = [RunReader(), *(_SideReader() for _ in range(1, count))]
        self._walkers = [
            Walker(config, extended=extended, number=number, grid=grid) for number in range(count)
        ]
        self._counter = LaunchCounter()
        self._has_grid = grid
        super().__init__(
            {
                "start": In(1),
                "address": In(64),
                "length": In(32),
                "stop": In(1),
                "forget": In(1),
                "clear": In(1),
                "memory": Out(AxiRead(CONTROL_WIDTH)),
                "subgraphs": Out(stream.Signature(Subgraph)).array(config.engines),
                "finished": In(config.engines),
                "finished_streams": In(range(max(count, 2))).array(config.engines),
                "launch": Out(Launch),
                "reports": Out(StreamReport).array(count),
                "several": Out(1),
                "progress": Out(1),
                "done": Out(1),
                "fault": Out(FaultReport),
                "idle": Out(1),
            }
            | ({"grid": Out(GridPort())} if grid else {})
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        readers, walkers = self._readers, self._walkers
        # Most runs have one stream. The others take 2 cycles to come to rest, once they are idle.
        gate = ClockGate(platform, "side_streams", linger=4)
        for number, units in enumerate(zip(readers, walkers, strict=True)):
            for name, unit in zip(("reader", "walker"), units, strict=True):
                m.submodules[f"{name}{number}"] = gate.unwatched(unit) if number else unit
            self._connect(m, number)
        self._read(m)
        self._offer(m, gate)
        with m.If(self._counter.failed):
            m.d.comb += self.fault.status.eq(Status.MEMORY_ERROR)
        task_progress = self._hand_out_tasks(m) if self._has_grid else 0
        for number, walker in reversed(list(enumerate(walkers))):
            with m.If(walker.fault.status != Status.SUCCESS):
                m.d.comb += self.fault.eq(walker.fault)
                self._name_stream(m, number)

        busy = [
            ~reader.idle | walker.offered.any() | walker.computing
            for reader, walker in zip(readers, walkers, strict=True)
        ]
        at_rest = (StreamState.NOT_STARTED, StreamState.ENDED)
        m.d.comb += [
            self.several.eq(self._started()[1:].any()),
            self.progress.eq(Cat(walker.entries.ready for walker in walkers).any() | task_progress),
            self.done.eq(Cat(w.done | w.report.state.matches(*at_rest) for w in walkers).all()),
            self.idle.eq(~Cat(busy).any() & self._counter.idle),
        ]
        if len(walkers) > 1:
            walking = (walker.start | walker.walking for walker in walkers[1:])
            gate.build(m, wake=Cat(self.clear, *busy[1:], *walking).any())
        self._check(Checks(m, platform))
        return m

    def _started(self) -> Value:
        return Cat(report.state != StreamState.NOT_STARTED for report in self.reports)

    def _connect(self, m: Module, number: int) -> None:
        reader, walker, first = self._readers[number], self._walkers[number], self._walkers[0]
        entry = first.entries.p.contents.descriptor
        start, address, length = (
            (first.starts[number], entry.address, entry.count)
            if number
            else (self.start, self.address, self.length)
        )
        chain(m, reader.entries, walker.entries)
        m.d.comb += [
            reader.start.eq(start),
            reader.address.eq(address),
            reader.length.eq(length),
            reader.cancel.eq(self.stop),
            walker.start.eq(start),
            walker.length.eq(length),
            walker.stop.eq(self.stop),
            walker.forget.eq(self.forget),
            walker.clear.eq(self.clear),
            walker.pending.eq(self.launch.pending),
            walker.started.eq(self._started()),
            walker.finished.eq(self.finished & Cat(s == number for s in self.finished_streams)),
            self.reports[number].eq(walker.report),
        ]
        for semaphore, other in zip(walker.semaphores, self._walkers, strict=True):
            m.d.comb += semaphore.eq(other.packet)  # whose top bits are zero

    def _read(self, m: Module) -> None:
        """The counter is read while the engines take their subgraphs and fetch their first WQEs."""
        counter, first = self._counter, self._walkers[0]
        m.submodules.launch_counter = counter
        wiring.connect(m, self._readers[0].memory, counter.run)
        m.d.comb += [
            counter.start.eq(self.start),
            counter.read.eq(first.counted),
            counter.address.eq(first.counter_address),
            self.launch.eq(counter.launch),
        ]
        memory: Any = counter.memory
        if others := [reader.memory for reader in self._readers[1:]]:
            bursts = sum(reader._most_bursts() for reader in self._readers)
            m.submodules.read_port = port = SharedReadPort(len(self._readers), bursts=bursts)
            for source, sink in zip((memory, *others), port.i, strict=True):
                wiring.connect(m, source, sink)
            memory = port.o
        wiring.connect(m, memory, wiring.flipped(self.memory))

    def _offer(self, m: Module, gate: ClockGate) -> None:
        """Each engine chooses for itself, so one that is slow holds up only its own offers."""
        for engine, subgraphs in enumerate(self.subgraphs):
            turns = Turns(Subgraph, inputs=len(self._walkers))
            m.submodules[f"offers{engine}"] = gate.unwatched(turns) if turns.i[1:] else turns
            chain(m, turns.o, subgraphs)
            for walker, offers in zip(self._walkers, turns.i, strict=True):
                m.d.comb += [
                    offers.valid.eq(walker.offered[engine]),
                    offers.p.eq(walker.subgraph),
                    walker.taken[engine].eq(fires(offers)),
                ]

    def _hand_out_tasks(self, m: Module) -> Signal:
        """Gives the desk's `progress`."""
        m.submodules.desk = desk = TaskDesk(len(self._walkers))
        wiring.connect(m, desk.grid, wiring.flipped(self.grid))
        m.d.comb += desk.cancel.eq(self.forget)
        for number, walker in enumerate(self._walkers):
            chain(m, walker.task, desk.tasks[number])
            m.d.comb += walker.task_ended.eq(desk.ended[number])
            # The run stops in the next cycle, before the task's packet can end.
            with m.If(desk.ended[number] & desk.failed):
                m.d.comb += self.fault.status.eq(Status.TASK_FAILED)
                self._name_stream(m, number)
        return desk.progress

    def _name_stream(self, m: Module, number: int) -> None:
        m.d.comb += [self.fault.has_stream.eq(self.several), self.fault.stream.eq(number)]

    def _check(self, checks: Checks) -> None:
        walking = Cat(walker.walking for walker in self._walkers)
        checks.expect(
            "a run starts only when the last has left nothing behind",
            self.idle & ~walking.any(),
            when=self.start,
        )
        for number, stream_number in enumerate(self.finished_streams):
            if len(self._walkers) < 1 << len(stream_number):
                checks.expect(
                    "a finished subgraph belongs to a stream that the chip has",
                    stream_number < len(self._walkers),
                    when=self.finished[number],
                )
        if len(walking) > 1:
            checks.cover("all streams run at once", walking.all())
            checks.cover("stream 0 ends before another", self._walkers[0].done & walking[1:].any())
            checks.cover("stream 0 ends last", self._walkers[0].done & self.done & self.several)
