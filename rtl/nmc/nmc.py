"""The near-memory compute block. docs/nmc.md is its manual."""

from typing import Any

from amaranth import Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from rtl.common._checks import Checks
from rtl.common.axi_reader import AxiReader
from rtl.common.axi_writer import AxiWriter
from rtl.common.buses import AxiRead, AxiWrite
from rtl.common.streams import Fifo, Stage, chain, fires
from rtl.nmc._contract import check_many_operands, check_ports
from rtl.nmc._tiler import Pass, Tiler, reads_layout
from rtl.nmc.lane import Operation
from rtl.nmc.reducer import Reducer
from rtl.spec.config import NmcConfig
from rtl.spec.work import ExtendedReduction, Outcome, Reduction, Status, Tag
from rtl.spec.wqe import ReduceOp

__all__ = ["Nmc"]

_WRITE_BUFFER_BEATS = 64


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
    be one of the operands exactly. No output is combinational from an input.

    If it is `extended`, `work` is an `ExtendedReduction` of up to `config.operands` operands.

    At most one of these is high in a cycle: `busy`, the lanes took operands; `blocked`, a beat
    waits for the write port; `starved`, a reduction waits for read data.
    """

    def __init__(self, config: NmcConfig, *, extended: bool = False) -> None:
        self._config = config
        self._extended = extended
        self._accumulates = extended and config.operands > 2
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
        # Each operand of a tile is a command, and those of two reductions share a round trip.
        reads = max(depth, 2 * self._config.operands) if self._accumulates else depth
        m.submodules.reader_a = reader_a = AxiReader(
            width,
            buffer_beats=read_beats,
            command_depth=reads,
            user=Pass if self._accumulates else Operation,
        )
        m.submodules.reader_b = reader_b = AxiReader(
            width, buffer_beats=read_beats, command_depth=depth
        )
        m.submodules.reducer = reducer = Reducer(width, accumulates=self._accumulates)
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

        work = self._accept(m, targets.i)
        self._dispatch(m, self._plan(m, work), reader_a.command, reader_b.command)
        self._pair(m, reader_a.data, reader_b.data, reducer.i, read_errors.i)
        self._report(m, writer.done, read_errors.o)

        reading = Signal(range(depth + 1))
        m.d.sync += [
            reading.eq(reading + fires(work) - fires(read_errors.i)),
            self.busy.eq(reducer.busy),
            self.blocked.eq(reducer.blocked),
            self.starved.eq((reading != 0) & ~reducer.i.valid & ~reducer.busy),
        ]
        self._check(Checks(m, platform), m.submodules)
        return m

    def _check(self, checks: Checks, parts: Any) -> None:
        check_ports(checks, self, self._config)
        if self._extended:
            check_many_operands(checks, self.work, self._config)
        for name in ("queue", "targets", "read_errors"):
            entry = parts[name].i
            checks.guarantee(f"the NMC's FIFO '{name}' has room", entry.ready, when=entry.valid)
        outcome = parts.read_errors.o
        checks.guarantee(
            "a reduction's reads have ended when its writes have", outcome.valid, when=outcome.ready
        )
        for name, reader in (("A", parts.reader_a), ("B", parts.reader_b)):
            checks.cover(f"reader {name} can take no more commands", ~reader.command.ready)

    def _accept(self, m: Module, targets: Any) -> Any:
        """Queues the write of each reduction, and returns those that have anything to read.

        The count of outstanding reductions keeps both of their queues from filling.
        """
        depth = self._config.queue_depth
        outstanding = Signal(range(depth + 1))
        m.d.sync += outstanding.eq(outstanding + fires(self.work) - fires(self.done))

        work = Signal.like(self.work.p, reset_less=True)
        arrived = Signal()
        m.d.sync += arrived.eq(fires(self.work))
        with m.If(fires(self.work)):
            m.d.sync += work.eq(self.work.p)

        reads = stream.Signature(work.shape()).create()
        m.d.comb += [
            self.work.ready.eq(outstanding != depth),
            targets.valid.eq(arrived),
            targets.p.address.eq(work.s),
            targets.p.length.eq(work.length),
            targets.p.user.tag.eq(work.tag),
            targets.p.user.has_data.eq(work.length != 0),
            reads.valid.eq(arrived & targets.p.user.has_data),
            reads.p.eq(work),
        ]
        return reads

    def _plan(self, m: Module, work: Any) -> Any:
        """Queues the reads of each reduction, and returns them a pass at a time."""
        width, depth = self._config.width, self._config.queue_depth
        tiler = Tiler(width) if self._accumulates else None
        layout = reads_layout(width, user=Operation) if tiler is None else tiler.i.p.shape()
        m.submodules.queue = queue = Fifo(layout, depth=depth + 1)
        job = queue.i.p
        m.d.comb += [
            queue.i.valid.eq(work.valid),
            work.ready.eq(queue.i.ready),
            job.a.eq(work.p.a),
            job.b.eq(work.p.b),
            job.length.eq(work.p.length),
            job.lane.eq(work.p.s[: len(job.lane)]),
            job.reads_b.eq(work.p.op != ReduceOp.COPY),
            job.user.op.eq(work.p.op),  # the dropped bits are zero
            job.user.dtype.eq(work.p.dtype),  # and here too, except in a copy
        ]
        if tiler is None:
            return queue.o
        m.submodules.tiler = tiler
        m.d.comb += [
            job.count.eq(work.p.count),
            job.place.eq(work.p.place),
            job.stride.eq(work.p.stride),
        ]
        chain(m, queue.o, tiler.i)
        return tiler.o

    def _dispatch(self, m: Module, passes: Any, read_a: Any, read_b: Any) -> None:
        """Gives each pass's commands in one cycle."""
        reads = passes.p
        m.d.comb += [
            passes.ready.eq(read_a.ready & read_b.ready),
            read_a.valid.eq(fires(passes)),
            read_b.valid.eq(fires(passes) & reads.reads_b),
            read_a.p.user.eq(reads.user),
        ]
        for command, address in ((read_a, reads.a), (read_b, reads.b)):
            m.d.comb += [
                command.p.address.eq(address),
                command.p.length.eq(reads.length),
                command.p.lane.eq(reads.lane),
            ]

    def _pair(self, m: Module, a: Any, b: Any, pairs: Any, read_errors: Any) -> None:
        """Joins the operands, and notes at each reduction's end whether a read failed."""
        needs_b = Signal()
        ends = Signal()
        failed = Signal()
        if self._accumulates:
            m.d.comb += [
                needs_b.eq(a.p.user.reads_b),
                ends.eq(a.p.last & a.p.user.final),
                pairs.p.user.eq(a.p.user),
                pairs.p.ends_pass.eq(a.p.last),
            ]
            with m.If(fires(pairs)):
                m.d.sync += failed.eq(read_errors.p & ~ends)
        else:
            m.d.comb += [
                needs_b.eq(a.p.user.op != ReduceOp.COPY.value),
                ends.eq(a.p.last),
                pairs.p.operation.eq(a.p.user),
            ]
        m.d.comb += [
            pairs.valid.eq(a.valid & (b.valid | ~needs_b)),
            pairs.p.a.eq(a.p.data),
            pairs.p.b.eq(b.p.data),
            a.ready.eq(fires(pairs)),
            b.ready.eq(fires(pairs) & needs_b),
            read_errors.valid.eq(fires(pairs) & ends),
            read_errors.p.eq(failed | a.p.error | needs_b & b.p.error),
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
