"""The near-memory compute block. docs/nmc.md is its manual."""

from typing import Any

from amaranth import Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common.aligner import lane_bits
from rtl.common.axi_reader import AxiReader
from rtl.common.axi_writer import AxiWriter
from rtl.common.buses import AxiRead, AxiWrite
from rtl.common.streams import Fifo, Stage, chain, fires
from rtl.nmc.lane import Operation
from rtl.nmc.reducer import Reducer
from rtl.spec.config import NmcConfig
from rtl.spec.work import ExtendedReduction, Outcome, Reduction, Status, Tag
from rtl.spec.wqe import ReduceOp

__all__ = ["Nmc"]

_WRITE_BUFFER_BEATS = 64


class _Job(data.Struct):
    """A reduction, with its decisions made."""

    a: 64
    b: 64
    s: 64
    length: 32
    tag: Tag
    operation: Operation
    reads_a: 1
    reads_b: 1


class _WriteContext(data.Struct):
    """What the writer hands back with a finished reduction."""

    tag: Tag
    has_data: 1


def _operand_ports(config: NmcConfig) -> dict[str, wiring.Member]:
    """The NMC's memory ports, for S = A (op) B."""
    width = config.width
    return {"a": Out(AxiRead(width)), "b": Out(AxiRead(width)), "s": Out(AxiWrite(width))}


class Nmc(wiring.Component):
    """Computes S = A (op) B in memory, `config.width` bytes a cycle, for each `work`.

    `work.ready` is high while fewer than `config.queue_depth` reductions are outstanding. Each is
    reported on `done`, in order, after its last write response, with MEMORY_ERROR if any of its
    accesses failed. Reductions overlap, so one must not read what an outstanding one writes. S may
    be A or B exactly. No output is combinational from an input.

    At most one of these is high in a cycle: `busy`, a beat was reduced; `blocked`, a beat waits
    for the write port; `starved`, a reduction waits for read data.
    """

    def __init__(self, config: NmcConfig, *, extended: bool = False) -> None:
        self._config = config
        super().__init__(
            {
                "work": In(stream.Signature(ExtendedReduction if extended else Reduction)),
                "done": Out(stream.Signature(Outcome)),
                **_operand_ports(config),
                "busy": Out(1),
                "starved": Out(1),
                "blocked": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        width, depth = self._config.width, self._config.queue_depth
        read_beats = self._config.read_buffer_beats
        m.submodules.reader_a = reader_a = AxiReader(
            width, buffer_beats=read_beats, command_depth=depth, user=Operation
        )
        m.submodules.reader_b = reader_b = AxiReader(
            width, buffer_beats=read_beats, command_depth=depth
        )
        m.submodules.reducer = reducer = Reducer(width)
        # Both readers deliver in the lanes of S, so the results need no third aligner.
        m.submodules.writer = writer = AxiWriter(
            width,
            buffer_beats=_WRITE_BUFFER_BEATS,
            burst_depth=2 * depth + 2 * read_beats // _WRITE_BUFFER_BEATS,
            user=_WriteContext,
            realign=False,
        )
        # A queue's last place is its output register, which it may be a cycle late to use.
        m.submodules.targets = targets = Fifo(writer.command.p.shape(), depth=depth + 1)
        m.submodules.read_errors = read_errors = Fifo(1, depth=depth + 1)
        wiring.connect(m, reader_a.axi, wiring.flipped(self.a))
        wiring.connect(m, reader_b.axi, wiring.flipped(self.b))
        wiring.connect(m, writer.axi, wiring.flipped(self.s))
        chain(m, targets.o, writer.command)
        chain(m, reducer.o, writer.data)

        self._dispatch(m, self._accept(m), reader_a.command, reader_b.command, targets.i)
        self._pair(m, reader_a.data, reader_b.data, reducer.i, read_errors.i)
        self._report(m, writer.done, read_errors.o)

        reading = Signal(range(depth + 1))
        m.d.sync += [
            reading.eq(reading + fires(reader_a.command) - fires(read_errors.i)),
            self.busy.eq(fires(reducer.i)),
            self.blocked.eq(reducer.i.valid & ~reducer.i.ready & reducer.o.valid),
            self.starved.eq((reading != 0) & ~reducer.i.valid),
        ]
        return m

    def _accept(self, m: Module) -> Any:
        """Queues work. The count of outstanding reductions keeps every later queue from filling."""
        depth = self._config.queue_depth
        m.submodules.intake = intake = Stage(Reduction)
        m.submodules.queue = queue = Fifo(_Job, depth=depth + 1)
        outstanding = Signal(range(depth + 1))
        m.d.sync += outstanding.eq(outstanding + fires(self.work) - fires(self.done))

        work, job = intake.o.p, queue.i.p
        m.d.comb += [
            self.work.ready.eq((outstanding != depth) & intake.i.ready),
            intake.i.valid.eq(self.work.valid & (outstanding != depth)),
            intake.i.p.eq(self.work.p),
            queue.i.valid.eq(intake.o.valid),
            intake.o.ready.eq(queue.i.ready),
            job.a.eq(work.a),
            job.b.eq(work.b),
            job.s.eq(work.s),
            job.length.eq(work.length),
            job.tag.eq(work.tag),
            job.operation.op.eq(work.op),  # the dropped bits are zero
            job.operation.dtype.eq(work.dtype),  # and here too, except in a copy
            job.reads_a.eq(work.length != 0),
            job.reads_b.eq((work.length != 0) & (work.op != ReduceOp.COPY)),
        ]
        return queue.o

    def _dispatch(self, m: Module, jobs: Any, read_a: Any, read_b: Any, write: Any) -> None:
        """Gives each job's three commands in one cycle."""
        job = jobs.p
        m.d.comb += [
            jobs.ready.eq(read_a.ready & read_b.ready & write.ready),
            read_a.valid.eq(fires(jobs) & job.reads_a),
            read_b.valid.eq(fires(jobs) & job.reads_b),
            write.valid.eq(fires(jobs)),
            read_a.p.user.eq(job.operation),
            write.p.user.tag.eq(job.tag),
            write.p.user.has_data.eq(job.reads_a),
        ]
        for command, address in ((read_a, job.a), (read_b, job.b), (write, job.s)):
            m.d.comb += [
                command.p.address.eq(address),
                command.p.length.eq(job.length),
                command.p.lane.eq(job.s[: lane_bits(self._config.width)]),
            ]

    def _pair(self, m: Module, a: Any, b: Any, pairs: Any, read_errors: Any) -> None:
        """Joins the operands, and notes at each reduction's end whether a read failed."""
        needs_b = Signal()
        m.d.comb += [
            needs_b.eq(a.p.user.op != ReduceOp.COPY.value),
            pairs.valid.eq(a.valid & (b.valid | ~needs_b)),
            pairs.p.a.eq(a.p.data),
            pairs.p.b.eq(b.p.data),
            pairs.p.operation.eq(a.p.user),
            a.ready.eq(fires(pairs)),
            b.ready.eq(fires(pairs) & needs_b),
            read_errors.valid.eq(fires(pairs) & a.p.last),
            read_errors.p.eq(a.p.error | needs_b & b.p.error),
        ]

    def _report(self, m: Module, written: Any, read_errors: Any) -> None:
        """A reduction's reads end long before its writes, so their status is always waiting."""
        m.submodules.report = report = Stage(Outcome)
        chain(m, report.o, self.done)
        context = written.p.user
        failed = written.p.error | context.has_data & read_errors.p
        m.d.comb += [
            report.i.valid.eq(written.valid),
            written.ready.eq(report.i.ready),
            read_errors.ready.eq(fires(written) & context.has_data),
            report.i.p.tag.eq(context.tag),
            report.i.p.status.eq(Mux(failed, Status.MEMORY_ERROR, Status.SUCCESS)),
        ]
