"""A control block and one engine, between models of the host, memory and the NICs."""

import dataclasses
import functools
import heapq
import itertools

import numpy as np
from amaranth import Module
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from rtl.common.buses import AxiRead, RegisterBus
from rtl.control.control import Control
from rtl.engine.dispatcher import Issued
from rtl.engine.engine import MessageEngine
from rtl.engine.sequencer import Completed
from rtl.spec.config import CONTROL_WIDTH, FPGA, SLICE, EngineConfig, NmcConfig
from rtl.spec.control_registers import RunState
from rtl.spec.layout import unpack
from rtl.spec.packet import (
    COUNTED_PACKET_MAGIC,
    DESCRIPTOR_DTYPE,
    PACKET_HEADER_DTYPE,
    PACKET_MAGIC,
)
from rtl.spec.work import ExtendedRoutedRequest, Outcome, RoutedRequest, Status
from rtl.spec.wqe import WQE_DTYPE, Flow, Opcode
from sim.host import control, engine
from sim.host.bus import Block
from sim.testbench.bench import Bench
from sim.testbench.launcher import parameters
from sim.testbench.memory import Memory, Tier
from sim.testbench.registers import RegisterPort
from sim.testbench.streams import ChannelSink, StreamSource
from tests.blocks import run_block

CONFIGS = {
    "fpga": FPGA,
    # The NMC has tests of its own, and a wide one takes long to build.
    "slice": dataclasses.replace(
        SLICE, nics_per_chiplet=3, nmc=dataclasses.replace(FPGA.nmc, width=8, queue_depth=16)
    ),
    "one_slot": dataclasses.replace(
        FPGA,
        engine=EngineConfig(subgraph_slots=1),
        nmc=NmcConfig(width=8, read_buffer_beats=32, queue_depth=2),
    ),
}
UNEXTENDED = "one_slot"
"""The configuration whose engine has the ports of a block that stands alone."""
FLAGS = 0x1000  # in SRAM
SRAM_LATENCY, HBM_LATENCY = 76, 285
PACKETS = 0x7_0000_0000
WQES = 0x7_FFFF_FD40  # the first subgraph crosses a multiple of 4 GiB
BUFFERS = 0x9_0000_0000


class EngineUnderControl(wiring.Component):
    """While `direct` is high, the test drives the engine's link in the control block's place."""

    def __init__(self, name):
        self._control = Control(CONFIGS[name], extended=name != UNEXTENDED)
        self._engine = MessageEngine(CONFIGS[name], extended=name != UNEXTENDED)
        super().__init__(
            {
                **self._engine.signature.members,
                "direct": In(1),
                "control": In(RegisterBus()),
                "packets": Out(AxiRead(CONTROL_WIDTH)),
                "interrupt": Out(1),
            }
        )

    def elaborate(self, platform):
        m = Module()
        m.submodules.control, m.submodules.engine = self._control, self._engine
        with m.If(self.direct):
            wiring.connect(m, wiring.flipped(self.link), self._engine.link)
        with m.Else():
            wiring.connect(m, self._control.engines[0], self._engine.link)
        wiring.connect(m, self._control.registers, wiring.flipped(self.control))
        wiring.connect(m, self._control.read, wiring.flipped(self.packets))
        m.d.comb += self.interrupt.eq(self._control.interrupt)
        for name, member in self._engine.signature.members.items():
            inner, outer = getattr(self._engine, name), getattr(self, name)
            if member.is_port:
                m.d.comb += outer.eq(inner)
            elif name != "link":
                wiring.connect(m, inner, wiring.flipped(outer))
        return m


_design = functools.cache(EngineUnderControl)


def run_engine(test_module, config="fpga", **options):
    run_block(_design(config), "engine", test_module, parameters={"config": config}, **options)


def record(dtype, /, **fields):
    value = np.zeros((), dtype)
    for name, number in fields.items():
        value[name] = int(number)
    return value.tobytes()


def wqe(opcode, **fields):
    return {"opcode": opcode, **fields}


@dataclasses.dataclass
class Subgraph:
    wqes: list
    window: int = 16


class Nics:
    """Completes each request after `delay(request)` cycles, or holds it if that is None."""

    def __init__(self, bench, stall, layout):
        self._layout = data.Layout.cast(layout)
        self.delay = lambda request: 0
        self.requests = []
        self.held = []
        self.in_flight = set()
        self._bench = bench
        self._due = []
        self._order = itertools.count()
        self.port = ChannelSink(bench, "requests_", ["payload"], self._take, stall=stall)
        bench.each_cycle(self._step)
        self._completions = StreamSource(bench, "completions", Outcome, stall=stall)

    def _take(self, bits):
        routed = unpack(self._layout, bits)
        request = unpack(self._layout["request"].shape, routed["request"]) | {"nic": routed["nic"]}
        request["cycle"] = self._bench.cycle
        assert request["tag"] not in self.in_flight
        self.in_flight.add(request["tag"])
        self.requests.append(request)
        if (delay := self.delay(request)) is None:
            self.held.append(request)
        else:
            heapq.heappush(self._due, (self._bench.cycle + delay, next(self._order), request))

    def _step(self):
        while self._due and self._due[0][0] <= self._bench.cycle:
            self._complete(heapq.heappop(self._due)[-1], Status.SUCCESS)

    def _complete(self, request, status):
        self.in_flight.remove(request["tag"])
        self._completions.send(tag=request["tag"], status=status)

    def release(self, request, status=Status.SUCCESS):
        self.held.remove(request)
        self._complete(request, status)

    def release_all(self, status=Status.SUCCESS):
        self.delay = lambda request: 0
        for request in list(self.held):
            self.release(request, status)


class Rig:
    """`issued` and `completed` give the cycle of each (packet, subgraph, index) of the last run."""

    def __init__(self, dut, stall=0.0, latency=(SRAM_LATENCY, HBM_LATENCY), bench=None):
        self.dut = dut
        self.config = CONFIGS[parameters()["config"]]
        extended = parameters()["config"] != UNEXTENDED
        self.bench = bench = bench or Bench(dut)
        dut.direct.value = 0
        self.random = bench.random
        sram, hbm = (latency, latency) if isinstance(latency, int) else latency
        tiers = [Tier(range(1 << 32), sram), Tier(latency=hbm)]
        self.memory = Memory(bench, tiers, stall=stall, jitter=int(40 * stall))
        self.memory.attach_read("packets")
        self.reads = self.memory.attach_read("read")
        self.flag_writes = self.memory.attach_write("write")
        self.memory.attach_read("a")
        self.memory.attach_read("b")
        self.memory.attach_write("s")
        self.memory.write(FLAGS, bytes(4096))
        self.nics = Nics(bench, stall, ExtendedRoutedRequest if extended else RoutedRequest)
        self.control = Block(RegisterPort(bench, "control"))
        self.engine = Block(RegisterPort(bench, "registers"))
        self.issued, self.completed = {}, {}
        self._packets = []
        self._in_flight = {}
        bench.each_cycle(self._trace)

    async def start(self):
        await self.bench.start()
        return self

    async def reset(self, cycles, **options):
        """Resets the design wherever it stands, and gives a new rig around it."""
        await self.bench.reset(cycles)
        return Rig(self.dut, bench=self.bench, **options)

    def _trace(self):
        if (bits := int(self.dut.completed.value)) & 1:
            entry = unpack(Completed, bits)["entry"]
            assert entry not in self.nics.in_flight
            self.completed[self._in_flight.pop(entry)] = self.bench.cycle
        if (bits := int(self.dut.issued.value)) & 1:
            issued = unpack(Issued, bits)
            name = issued["packet"], issued["subgraph"], issued["index"]
            assert name not in self.issued and issued["entry"] not in self._in_flight
            self._in_flight[issued["entry"]] = name
            self.issued[name] = self.bench.cycle

    async def launch(self, *packets, watchdog=20_000, counter=None):
        """Each packet is a list of subgraphs. `counter` is the address of the launch counter."""
        run, address = b"", WQES
        for packet in packets:
            header = {"magic": PACKET_MAGIC}
            if counter and not run:
                header = {"magic": COUNTED_PACKET_MAGIC, "spare": counter}
            run += record(PACKET_HEADER_DTYPE, subgraphs=len(packet), **header)
            for subgraph in packet:
                code = b"".join(record(WQE_DTYPE, **fields) for fields in subgraph.wqes)
                self.memory.write(address, code)
                count = len(subgraph.wqes)
                run += record(
                    DESCRIPTOR_DTYPE, address=address, count=count, window=subgraph.window
                )
                address += len(code)
        self.memory.write(PACKETS, run)
        self._packets = packets
        self.issued, self.completed, self.nics.requests = {}, {}, []
        await self.control.apply(control.prepare(PACKETS, len(run), watchdog) + control.launch())
        self.launched = self.bench.cycle

    async def result(self):
        await self.bench.until(lambda: self.dut.interrupt.value)
        return await control.read_result(self.control)

    async def finish(self):
        """Waits for a successful end, and checks that every rule of ordering was kept."""
        result = await self.result()
        assert (result.state, result.fault) == (RunState.DONE, None), await self.waiting()
        self._check_order()
        return result

    async def run(self, *packets, counter=None):
        await self.launch(*packets, counter=counter)
        return await self.finish()

    async def settle(self, cycles=400):
        """Waits for the first WQE, and then until none has issued or completed for a while."""
        await self.bench.until(lambda: self.issued)
        counts = None
        while counts != (counts := (len(self.issued), len(self.completed))):
            await self.bench.cycles(cycles)

    async def waiting(self):
        return await engine.read_waiting(self.engine, self.config)

    async def recover(self):
        self.nics.release_all(Status.FLUSHED)
        await self.control.apply(control.abort())
        assert not (await control.read_result(self.control)).draining
        assert not self._in_flight

    def set_flag(self, address, value):
        self.memory.write(address, value.to_bytes(4, "little"))

    def flag(self, address):
        return int.from_bytes(self.memory.read(address, 4), "little")

    def _check_order(self):
        total = previous_end = 0
        for p, packet in enumerate(self._packets):
            end = previous_end
            for s, subgraph in enumerate(packet):
                indices = range(len(subgraph.wqes))
                issued = [self.issued[p, s, index] for index in indices]
                completed = [self.completed[p, s, index] for index in indices]
                assert issued == sorted(issued) and all(at > previous_end for at in issued)
                for index in indices:
                    for earlier in _prerequisites(subgraph, index):
                        assert completed[earlier] < issued[index], (p, s, index, earlier)
                total += len(indices)
                end = max([end, *completed])
            previous_end = end
        assert len(self.issued) == len(self.completed) == total


def _prerequisites(subgraph, index):
    """The WQEs that must complete before this one issues."""
    flow = subgraph.wqes[index].get("flow", 0)
    for earlier, other in enumerate(subgraph.wqes[:index]):
        if (
            index - earlier in (subgraph.window, subgraph.wqes[index].get("wqe_sync"))
            or flow & Flow.SYNC
            or (flow & Flow.RX_SYNC and other["opcode"] == Opcode.RECV)
            or other.get("flow", 0) & Flow.FENCE
            or other["opcode"] == Opcode.WAIT
        ):
            yield earlier
