"""The NIC's units, and the wires between them.

doorbell -> pool -> sender -> memory read -> header builder -> serializer -> egress -> tx
              |                                    ^ replies                   ^ PFC, ARP
completions <-+- completer <- responses -+         |                           |
              |                          parser <- receive buffer <- ingress <- rx
              +- finisher <- memory write <- responder <- requests
"""

from typing import Any, TypeVar

from amaranth import Cat, Module, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out, connect, flipped

from rtl.common._bus_checks import check_frames
from rtl.common._checks import Checks
from rtl.common._health import Health
from rtl.common.axi_reader import AxiReader
from rtl.common.axi_writer import AxiWriter
from rtl.common.buses import AxiRead, AxiWrite, Frames, RegisterBus
from rtl.common.streams import Arbiter, Fifo, Stage, chain, fires
from rtl.nic._clocks import NicClocks
from rtl.nic._conditions import stalls, within_frame
from rtl.nic._loopback import Loopback
from rtl.nic._monitor import report_health
from rtl.nic.completer import Completer
from rtl.nic.control import Control
from rtl.nic.egress import Egress
from rtl.nic.finisher import Finisher
from rtl.nic.header_builder import HeaderBuilder
from rtl.nic.ingress import Ingress
from rtl.nic.parser import Parser
from rtl.nic.pfc import Pfc
from rtl.nic.pool import Doorbell, Pool
from rtl.nic.receive_buffer import ReceiveBuffer
from rtl.nic.records import Connection, Failure, Records, Region, Reply, Sent, counts
from rtl.nic.responder import Responder
from rtl.nic.sender import Sender
from rtl.nic.serializer import Serializer
from rtl.nic.table import ReadyQueue, Table
from rtl.nic.timers import Timebase
from rtl.spec.config import NicConfig
from rtl.spec.work import Completion

__all__ = ["Nic"]

_Unit = TypeVar("_Unit")


class Nic(wiring.Component):
    """A RoCEv2 NIC. docs/nic.md has its contract.

    Every work request gets exactly one completion. No output is combinational from an input.
    If it is `extended`, its doorbell takes an `ExtendedWorkRequest`, so a WRITE may signal.
    With `pause_input`, a FIFO in front of it can raise `rx_pause` to have it pause the link.
    """

    def __init__(
        self, config: NicConfig, *, clock_hz: int, extended: bool = False, pause_input: bool = False
    ) -> None:
        if clock_hz < 1_000_000:
            raise ValueError(f"clock_hz must be at least 1,000,000, not {clock_hz}")
        self._records = Records(config, extended=extended)
        self._clock_hz = clock_hz
        super().__init__(
            {
                "registers": In(RegisterBus()),
                "doorbell": In(stream.Signature(self._records.posted)),
                "completions": Out(stream.Signature(Completion)),
                "read": Out(AxiRead(config.width)),
                "write": Out(AxiWrite(config.width)),
                "tx": Out(Frames(config.width)),
                "rx": In(Frames(config.width, back_pressure=False)),
                "health": Out(Health()),
            }
            | ({"rx_pause": In(1)} if pause_input else {})
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        checks = Checks(m, platform)
        units = _Units(m, platform, checks, self._records, self._clock_hz)
        connect(m, flipped(self.registers), units.control.bus)
        connect(m, flipped(self.doorbell), units.doorbell.i)
        connect(m, flipped(self.completions), units.completions.o)
        connect(m, flipped(self.read), units.reader.axi)
        connect(m, flipped(self.write), units.writer.axi)
        connect(m, flipped(self.tx), units.loopback.tx)
        connect(m, flipped(self.rx), units.loopback.rx)
        m.d.comb += units.pfc.congested.eq(getattr(self, "rx_pause", 0))
        report_health(m, checks, self.health, units)
        self._check_work(checks)
        self._check_link(checks)
        return m

    def _check_work(self, checks: Checks) -> None:
        checks.guarantee_stable("the stream of completions", self.completions)
        outstanding = checks.count(
            "outstanding",
            (2 * self._records.entries + self._records.in_flight).bit_length(),
            up=fires(self.doorbell),
            down=fires(self.completions),
        )
        checks.guarantee(
            "there are no more completions than requests",
            outstanding != 0,
            when=self.completions.valid,
        )
        checks.cover("a completion waits to be taken", stalls(self.completions))

    def _check_link(self, checks: Checks) -> None:
        """Nothing is expected of `rx`: whatever comes there can do no more than lose a packet."""
        tx = self.tx
        check_frames(checks, "tx", tx)
        in_frame = within_frame(checks, tx.tvalid & tx.tready, tx.tlast)
        checks.guarantee("tx: a frame has no gap", tx.tvalid, when=in_frame)
        checks.cover(
            "the NIC receives while tx is blocked", self.rx.tvalid & tx.tvalid & ~tx.tready
        )


class _Units:
    """Adds the units to a module, and joins them."""

    def __init__(
        self, m: Module, platform: object, checks: Checks, records: Records, clock_hz: int
    ) -> None:
        self._m = m
        self._checks = checks
        self._clocks = NicClocks(m, platform)
        self.records = records
        config = records.config
        length_bits = config.mtu.bit_length()
        self.reader = AxiReader(
            config.width,
            buffer_beats=config.tx_buffer_bytes // config.width,
            command_depth=records.in_flight,
            length_bits=length_bits,
        )
        self.writer = AxiWriter(
            config.width, burst_depth=records.in_flight, length_bits=length_bits
        )
        self.doorbell = Doorbell(records)
        self.pool = Pool(records, readers=3, releasers=2)
        self.sender = Sender(records, read_command=self.reader.command.p.shape())
        self.completer = Completer(records)
        self.responder = Responder(records, write_command=self.writer.command.p.shape())
        self.finisher = Finisher(records, write_done=self.writer.done.p.shape())
        self.builder = HeaderBuilder(records)
        self.serializer = Serializer(records)
        self.egress = Egress(records)
        self.ingress = Ingress(records)
        self.loopback = Loopback(config.width)
        self.receive_buffer = ReceiveBuffer(records)
        self.parser = Parser(records)
        self.pfc = Pfc()
        self.timebase = Timebase(clock_hz)
        self.completions = Arbiter(Completion, inputs=3)
        self.control = self._make_control()
        for name, unit in vars(self).items():
            if hasattr(unit, "signature"):
                self._clocks.add(name, unit)

        run = self._join_tables()
        self._join_queues()
        self._join_transmit_path()
        self._join_receive_path()
        self._join_port()
        self._clocks.build(self, run)

    def _add(self, name: str, unit: _Unit) -> _Unit:
        self._clocks.add(name, unit)
        return unit

    def _make_control(self) -> Control:
        m = self._m
        own = Signal(counts("tx_memory_cycles"))
        link_is_idle = ~self.egress.tx.tvalid & ~self.pfc.paused
        packet = self.builder.packet
        waits = packet.valid & packet.p.has_payload & ~self.builder.loaded.valid
        m.d.comb += own.tx_memory_cycles.eq(link_is_idle & waits)
        sources = [own, *(unit.counts for unit in vars(self).values() if hasattr(unit, "counts"))]
        events = {name: field.shape for source in sources for name, field in source.shape()}
        control = Control(self.records, events=data.StructLayout(events))
        m.d.comb += control.events.eq(Cat(sources))
        return control

    def _queue(self, name: str, source: Any, sink: Any, *, depth: int) -> None:
        """A FIFO, and a register that keeps its RAM off the sink's paths."""
        shape = sink.p.shape()
        fifo = self._add(name, Fifo(shape, depth=depth))
        head = self._add(f"{name}_head", Stage(shape))
        chain(self._m, source, fifo, head, sink)
        self._checks.cover(f"the {name} queue is full", stalls(source))

    def _join_tables(self) -> Signal:
        """Gives a signal that is high once every table has been cleared after reset."""
        m, records = self._m, self.records
        qps, regions = records.config.qps, records.config.regions
        doorbell, sender, completer = self.doorbell, self.sender, self.completer
        responder, finisher, builder = self.responder, self.finisher, self.builder
        control = self.control
        tables = {
            "tail": Table(records.tail, records.queues, initial=lambda row, n: row.entry.eq(n)),
            "cursor": Table(records.cursor, qps),
            "progress": Table(
                records.progress, qps, initial=lambda row, n: row.unacked.entry.eq(n)
            ),
            "sent": Table(Sent, qps),
            "reception": Table(records.reception, qps, initial=lambda row, n: row.head.eq(qps + n)),
            "reply": Table(Reply, qps),
            "nak": Table(Reply, qps),
            "failure": Table(Failure, qps),
            "connection": Table(Connection, qps),
            "region": Table(Region, regions),
        }
        # A unit reads table `x` through its port `x`, and writes it through `new_x`. Control comes
        # last, as it is the only writer that can wait.
        for name, table in tables.items():
            self._clocks.add(f"{name}_table", table)
            for unit in (doorbell, sender, completer, responder, finisher, builder, control):
                ports = (port for port in (name, f"new_{name}") if hasattr(unit, port))
                table.attach(*(getattr(unit, port) for port in ports))
                if unit is not control and (write := getattr(unit, f"new_{name}", None)):
                    self._checks.guarantee(f"no write to the {name} table is lost", ~stalls(write))
        tables["tail"].attach(control.send_tail, control.receive_tail)

        run = Signal()
        m.d.sync += run.eq(~Cat(table.clearing for table in tables.values()).any())
        m.d.comb += [doorbell.run.eq(run), control.run.eq(run)]
        return run

    def _join_queues(self) -> None:
        m, pool, qps = self._m, self.pool, self.records.config.qps
        doorbell, sender, completer = self.doorbell, self.sender, self.completer
        connect(m, doorbell.store, pool.store)
        connect(m, pool.vacant, doorbell.vacant)
        # The sender relies on never waiting for the pool, so it has the first port.
        for unit, port in zip((sender, self.responder, completer), pool.fetch, strict=True):
            connect(m, unit.fetch, port)
        for unit, port in zip((self.responder, completer), pool.release, strict=True):
            connect(m, unit.release, port)

        sending = self._add("sending", ReadyQueue(qps, inputs=3))
        for waker, port in zip(
            (sender.again, doorbell.wake, completer.wake), sending.i, strict=True
        ):
            connect(m, waker, port)
        connect(m, sending.o, sender.ready)
        replying = self._add("replying", ReadyQueue(qps, inputs=1))
        connect(m, self.finisher.wake, replying.i[0])
        connect(m, replying.o, self.builder.replying)
        naking = self._add("naking", ReadyQueue(qps, inputs=1))
        connect(m, self.finisher.wake_nak, naking.i[0])
        connect(m, naking.o, self.builder.naking)

        sources = (completer.completion, self.finisher.completion, doorbell.refusal)
        for source, port in zip(sources, self.completions.i, strict=True):
            connect(m, source, port)
        connect(m, self.control.requester_command, completer.command)
        connect(m, self.control.responder_command, self.responder.command)
        m.d.comb += [
            self.control.drained.eq(self.finisher.drained),
            completer.now.eq(self.timebase.now),
            completer.retry_forever.eq(self.control.retry_forever),
        ]

    def _join_transmit_path(self) -> None:
        m, records, builder = self._m, self.records, self.builder
        connect(m, self.sender.read, self.reader.command)
        self._queue("outgoing", self.sender.packet, builder.packet, depth=records.in_flight)
        connect(m, builder.job, self.serializer.job)
        connect(m, self.serializer.o, self.egress.packets)

        # A frame starts only when all its payload is in this buffer, so memory can leave no gap.
        fetched = self.reader.data
        payload = stream.Signature(records.beat).create()
        loaded = self._add("loaded", Fifo(1, depth=records.in_flight))
        two_packets = 2 * records.config.mtu // records.config.width
        self._queue("payload", payload, self.serializer.payload, depth=two_packets)
        connect(m, loaded.o, builder.loaded)
        m.d.comb += [
            fetched.ready.eq(payload.ready & loaded.i.ready),
            payload.valid.eq(fetched.valid & loaded.i.ready),
            payload.p.data.eq(fetched.p.data),
            payload.p.last.eq(fetched.p.last),
            loaded.i.valid.eq(fires(fetched) & fetched.p.last),
            loaded.i.p.eq(fetched.p.error),
        ]
        self._checks.cover("the loaded queue is full", fetched.valid & ~loaded.i.ready)

    def _join_receive_path(self) -> None:
        m, records, parser, responder = self._m, self.records, self.parser, self.responder
        connect(m, self.ingress.o, self.receive_buffer.i)
        connect(m, self.receive_buffer.o, parser.i)
        requests = self._add("requests", Stage(records.incoming))
        chain(m, parser.request, requests, responder.packet)
        self._queue("responses", parser.response, self.completer.response, depth=16)
        extracts = self._add("extracts", Stage(records.extract))
        chain(m, responder.extract, extracts, parser.extract)
        connect(m, responder.write, self.writer.command)
        connect(m, parser.payload, self.writer.data)
        self._queue("effects", responder.effects, self.finisher.effects, depth=records.in_flight)
        connect(m, self.writer.done, self.finisher.done)

    def _join_port(self) -> None:
        m, pfc, egress, ingress = self._m, self.pfc, self.egress, self.ingress
        port, settings = self.control.port, self.control.pfc
        connect(m, egress.tx, self.loopback.sent)
        connect(m, self.loopback.received, ingress.rx)
        connect(m, ingress.pause, pfc.heard)
        connect(m, ingress.arp, egress.arp)
        connect(m, pfc.request, egress.pause)
        m.d.comb += [unit.port.eq(port) for unit in (ingress, self.parser, self.builder, egress)]
        m.d.comb += [
            self.loopback.wanted.eq(self.control.loopback),
            self.control.arp_sender.eq(ingress.arp.p),
            pfc.settings.eq(settings),
            pfc.buffered_bytes.eq(self.receive_buffer.buffered_bytes),
            ingress.priority.eq(settings.control.priority),
            egress.priority.eq(settings.control.priority),
            egress.paused.eq(pfc.paused),
            # Either pause holds ACKs back: ours at the peer, and theirs by holding our packets.
            self.timebase.hold.eq(pfc.paused | pfc.pausing),
        ]
