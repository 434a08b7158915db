"""The control block, with models of its engines and of the grid."""

import dataclasses
import functools

from rtl.control.control import Control
from rtl.engine.link import Launch, Subgraph
from rtl.spec.config import SLICE
from rtl.spec.control_registers import RunState
from rtl.spec.layout import pack, unpack
from rtl.spec.packet import (
    COUNTED_PACKET_MAGIC,
    PACKET_ENTRY_BYTES,
    PACKET_MAGIC,
    STREAM_PACKET_MAGIC,
    STREAM_SHIFT,
    EntryKind,
    PacketHeader,
    SubgraphDescriptor,
)
from rtl.spec.task import GridTask, TaskDone
from sim.host import control
from sim.host.bus import Block
from sim.testbench.bench import Bench, Driven
from sim.testbench.memory import Memory, Tier
from sim.testbench.registers import RegisterPort
from sim.testbench.streams import ChannelSink
from tests.blocks import run_block

CONFIG = dataclasses.replace(
    SLICE, engines=3, nics_per_chiplet=3, nic=dataclasses.replace(SLICE.nic, work_requests=300)
)
RUN = 0x3_FFFF_FE30  # so that runs cross a page, and a multiple of 4 GiB
STREAM_STRIDE = 0x10_0050
COUNTER = 0x8000_0000_0000_1008


def header(subgraphs, magic=PACKET_MAGIC, spare=0):
    bits = pack(PacketHeader, magic=magic, subgraphs=subgraphs, spare=spare)
    return bits.to_bytes(PACKET_ENTRY_BYTES, "little")


def descriptor(**fields):
    bits = pack(SubgraphDescriptor, **{"window": 1} | fields)
    return bits.to_bytes(PACKET_ENTRY_BYTES, "little")


def packet(*descriptors):
    return header(len(descriptors)) + b"".join(descriptors)


def counted_packet(*descriptors, counter=COUNTER):
    return header(len(descriptors), COUNTED_PACKET_MAGIC, counter) + b"".join(descriptors)


def mixed_packet(*entries, spare=0):
    return header(len(entries), STREAM_PACKET_MAGIC, spare) + b"".join(entries)


def entry(kind, **fields):
    return descriptor(**{"spare": kind, "window": 0} | fields)


def wait(stream, count):
    return entry(EntryKind.AWAIT, engine=stream, count=count)


def task(number, argument=0):
    return entry(EntryKind.TASK, count=number, address=argument)


def stream_of(subgraph):
    return subgraph["packet"] >> STREAM_SHIFT


class Grid:
    """Holds `room` tasks, and ends any one of them in each cycle with probability `pace`."""

    def __init__(self, rig, stall):
        self.pace, self.room = 0.1, CONFIG.streams
        self.failing = ()
        self.held, self.taken = [], []
        self.reports = []
        self._rig = rig
        dut = rig.bench.dut
        self._valid, self._done = Driven(dut.grid_done_valid), Driven(dut.grid_done_payload)
        ChannelSink(
            rig.bench,
            "grid_tasks_",
            ["payload"],
            self._take,
            has_room=lambda: len(self.held) < self.room,
            stall=stall,
        )
        rig.bench.each_cycle(self._step)

    def _take(self, bits):
        task = unpack(GridTask, bits) | {"began": self._rig.bench.cycle}
        assert all(other["stream"] != task["stream"] for other in self.held)
        self.held.append(task)
        self.taken.append(task)

    def _step(self):
        bench = self._rig.bench
        if self.held and not self.reports and bench.chance(self.pace):
            task = self.held.pop(bench.random.randrange(len(self.held)))
            task["ended"] = bench.cycle + 1
            self.reports.append((task["stream"], task["number"] in self.failing))
        self._valid.set(bool(self.reports))
        if self.reports:
            stream, failed = self.reports.pop(0)
            self._done.set(pack(TaskDone, stream=stream, failed=failed))


class Engine:
    """Holds `room` subgraphs, and finishes one in each cycle with probability `pace`."""

    def __init__(self, rig, number, stall):
        self.pace = 0.2
        self.room = 4
        self.can_drain = True
        self.held = []
        self._rig, self._number = rig, number
        dut, prefix = rig.bench.dut, f"engines{number}_"
        self.fault, self.progress, self._finished, self._drained = (
            Driven(dut[prefix + name]) for name in ("fault", "progress", "finished", "drained")
        )
        self._finished_stream = Driven(dut[prefix + "finished_stream"])
        self._abort = dut[prefix + "abort"]
        ChannelSink(
            rig.bench,
            prefix + "subgraphs_",
            ["payload"],
            self._take,
            has_room=lambda: len(self.held) < self.room,
            stall=stall,
        )
        rig.bench.each_cycle(self._step)

    def _take(self, bits):
        subgraph = unpack(Subgraph, bits) | {"engine": self._number}
        running = [other for engine in self._rig.engines for other in engine.held]
        peers = [other for other in running if stream_of(other) == stream_of(subgraph)]
        assert all(other["packet"] == subgraph["packet"] for other in peers)
        self.held.append(subgraph | {"began": self._rig.bench.cycle})
        self._rig.timed.append(self.held[-1])
        self._rig.started.append(subgraph)

    def _step(self):
        if self._abort.value:
            self.held.clear()
            self.fault.set(0)
        self._drained.set(bool(self._abort.value) and self.can_drain)
        self._finished.set(bool(self.held) and self._rig.bench.chance(self.pace))
        if self._finished.value:
            subgraph = self.held.pop()
            subgraph["ended"] = self._rig.bench.cycle + 1
            self._finished_stream.set(stream_of(subgraph))


class Nic:
    """A NIC's side of its `Health` port."""

    def __init__(self, dut, number):
        self.status, self.qp, self.writing = (
            Driven(dut[f"nics{number}_{name}"]) for name in ("status", "qp", "writing")
        )
        self.ending = dut[f"nics{number}_ending"]

    def fail(self, status, qp):
        self.status.set(status)
        self.qp.set(qp)


class Rig:
    def __init__(self, dut, stall=0.0, latency=20):
        self.bench = Bench(dut)
        self.interrupt = dut.interrupt
        self._make_models = functools.partial(self._models, stall, latency)
        self._make_models()

    def _models(self, stall, latency):
        self.memory = Memory(self.bench, [Tier(latency=latency)], stall=stall)
        self.port = self.memory.attach_read("read")
        self.block = Block(RegisterPort(self.bench))
        self.engines = [Engine(self, number, stall) for number in range(CONFIG.engines)]
        self.grid = Grid(self, stall) if hasattr(self.bench.dut, "grid_cancel") else None
        self.started = []
        self.timed = []  # the same subgraphs, with the cycles in which they began and ended
        self.nics = [Nic(self.bench.dut, number) for number in range(CONFIG.nics)]

    async def start(self):
        await self.bench.start()
        return self

    async def reset(self, cycles):
        """Resets the block, and with it all that is around it."""
        await self.bench.reset(cycles)
        self._make_models()

    async def launch(self, run, watchdog=2000):
        for log in (self.started, self.timed, self.grid.taken if self.grid else []):
            log.clear()
        self.memory.write(RUN, run)
        await self.block.apply(control.prepare(RUN, len(run), watchdog) + control.launch())

    async def result(self):
        await self.bench.until(lambda: self.interrupt.value)
        return await control.read_result(self.block)

    async def run(self, run):
        await self.launch(run)
        return await self.result()

    async def refusal_of(self, run):
        """Gives the run's fault, and aborts it."""
        fault = (await self.run(run)).fault
        await self.block.apply(control.abort())
        return fault

    def start_of(self, stream, run):
        """Stores a stream's packets, and gives the entry that starts it."""
        address = RUN + stream * STREAM_STRIDE
        self.memory.write(address, run)
        return entry(EntryKind.START, engine=stream, address=address, count=len(run))

    def set_counter(self, odd, even):
        self.memory.write(COUNTER, (odd | even << 32).to_bytes(8, "little"))

    def shown_launch(self):
        """What every engine is told."""
        (bits,) = {int(self.bench.dut[f"engines{n}_launch"].value) for n in range(CONFIG.engines)}
        return unpack(Launch, bits)

    async def abort_and_run_again(self):
        await self.block.apply(control.abort())
        assert not self.interrupt.value and not self.grid.held
        for engine in self.engines:
            engine.pace = 0.5
        result = await self.run(packet(*(descriptor(engine=n, count=n) for n in (2, 0, 1))))
        assert (result.state, result.fault, result.draining) == (RunState.DONE, None, False)
        assert [subgraph["count"] for subgraph in self.started] == [2, 0, 1]
        assert not any(self.shown_launch().values())


@functools.cache
def _design():
    return Control(CONFIG, extended=True, grid=True)


def run_on_control(test_module, **options):
    run_block(_design(), "control", test_module, **options)
