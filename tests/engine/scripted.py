"""An engine whose link the test drives, and whose core runs a list of loads and stores."""

import struct

from rtl.engine.link import Subgraph
from rtl.spec.control_registers import FaultReport
from rtl.spec.firmware import (
    REGION_BYTES,
    SLOT_BYTES,
    CoreRegisters,
    EventKind,
    Fetch,
    Region,
    SlotCommands,
)
from rtl.spec.layout import pack, unpack
from rtl.spec.wqe import WQE_DTYPE
from sim.host import engine
from sim.testbench.bench import Driven
from sim.testbench.streams import StreamSource
from tests.engine import programs as rv
from tests.engine.rig import WQES, Rig, record

SPIN = rv.jal(0, 0)
ADDRESS, WORD, RESULTS, _DONE = 1, 2, 3, 4  # the core's registers
BLOCK = WQES & -1024  # the start of one that a fetch may fill
QUICK = 4  # a memory latency


def core_register(register, word=0):
    return Region.REGISTERS * REGION_BYTES + register.offset + 4 * word


def slot_command(slot, register):
    return Region.COMMANDS * REGION_BYTES + slot * SLOT_BYTES + register.offset


def store(address, word):
    return [*rv.constant(ADDRESS, address), *rv.constant(WORD, word), rv.store(2, WORD, ADDRESS, 0)]


def load(address):
    """Adds the word to the script's results."""
    keep = rv.store(2, WORD, RESULTS, 0), rv.addi(RESULTS, RESULTS, 4)
    return [*rv.constant(ADDRESS, address), rv.load(2, WORD, ADDRESS, 0), *keep]


def command(slot, register, word):
    address = slot_command(slot, register)
    words = range(len(register.addresses))
    return [code for n in words for code in store(address + 4 * n, word >> 32 * n & 0xFFFF_FFFF)]


def next_event():
    return load(core_register(CoreRegisters.NEXT_EVENT))


SLEEP = next_event()[:3]
"""Takes an event, and does not keep it."""


def fetch(slot, address, index, count):
    where = command(slot, SlotCommands.ARGUMENT, address)
    return where + command(slot, SlotCommands.FETCH, pack(Fetch, index=index, count=count))


def post(slot, index):
    return command(slot, SlotCommands.POST, index)


def event(kind, slot=0, index=0, status=0):
    return status << 24 | kind << 16 | slot << 9 | index % 256


class ScriptedRig(Rig):
    """It leaves its scripts in the code RAM, so its tests need a simulator to themselves."""

    def __init__(self, dut, **options):
        super().__init__(dut, latency=QUICK, **options)
        dut.direct.value = 1
        self.subgraphs = StreamSource(self.bench, "link_subgraphs", Subgraph)
        self.link_launch = Driven(dut.link_launch)
        self._abort = Driven(dut.link_abort)

    async def load(self, words):
        code = struct.pack(f"<{len(words)}I", *words)
        await self.engine.apply(engine.load_firmware(self.config, code))

    async def script(self, *steps):
        """Runs the steps to their end, and gives the words that they loaded."""
        words = [word for step in steps for word in step]
        start = [rv.lui(_DONE, rv.DATA >> 12), rv.store(2, 0, _DONE, 0), rv.addi(RESULTS, _DONE, 4)]
        await self.load([*start, *words, rv.store(2, RESULTS, _DONE, 0), SPIN])
        for _ in range(50):
            await self.bench.cycles(len(words) + 10)
            if end := int.from_bytes(await engine.read_ram(self.engine, rv.DATA, 4), "little"):
                results = await engine.read_ram(self.engine, rv.DATA + 4, end - rv.DATA - 4)
                return [word for (word,) in struct.iter_unpack("<I", results)]
        raise AssertionError(f"the script did not end: {self.fault}")

    async def admit(self, slot, address, wqes, **subgraph):
        """Gives the engine a subgraph, and fetches its WQEs to the start of the slot's ring."""
        self.store_wqes(address, wqes)
        self.subgraphs.send(**{"window": 64, **subgraph})
        accept = command(slot, SlotCommands.ACCEPT, 1)
        steps = next_event(), accept, fetch(slot, address, 0, len(wqes)), next_event()
        assert await self.script(*steps) == [
            event(EventKind.OFFERED),
            event(EventKind.FETCHED, slot),
        ]

    def store_wqes(self, address, wqes):
        self.memory.write(address, b"".join(record(WQE_DTYPE, **fields) for fields in wqes))

    async def abort(self):
        """It also runs the script again."""
        self._abort.set(1)
        await self.bench.until(lambda: self.dut.link_drained.value, timeout=1000)
        self._abort.set(0)
        await self.bench.until(lambda: not self.dut.link_drained.value, timeout=10)

    @property
    def fault(self):
        """The fields of the engine's report that are not zero."""
        fields = unpack(FaultReport, int(self.dut.link_fault.value))
        return {name: value for name, value in fields.items() if value}
