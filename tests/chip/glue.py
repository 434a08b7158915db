"""A chip with models in place of its engines and NICs, which leaves what joins them."""

import dataclasses

from rtl.common.buses import RegisterRequest, RegisterResponse
from rtl.export._assertions import placeholder
from rtl.spec.config import FPGA
from rtl.spec.layout import pack, unpack
from rtl.spec.registers import engine_base, nic_base
from rtl.spec.work import Completion, ExtendedRoutedRequest, ExtendedWorkRequest, Outcome, Tag
from sim.native.shell import Shell
from sim.testbench.bench import Bench, Driven
from sim.testbench.memory import Memory, Tier
from sim.testbench.registers import AxiLitePort
from sim.testbench.streams import ChannelSink, StreamSource

CONFIG = dataclasses.replace(
    FPGA,
    engines=3,
    chiplets=2,
    nics_per_chiplet=2,
    nic=dataclasses.replace(FPGA.nic, work_requests=48),
)
TAG_AT = ExtendedWorkRequest["tag"].offset


class Glue(Shell):
    """The native harness's shell, but with its checks."""

    def add_check(self, m, check):
        m.submodules += placeholder(check)


class Registers:
    """Answers each access after a few cycles, with random bits. Its outputs are junk otherwise."""

    def __init__(self, bench, prefix, base):
        self.base = base
        self.accesses = []
        self.refuses = False
        self._bench, self._cycles_left = bench, 0
        self._asks, self._request = (bench.dut[f"{prefix}request{end}"] for end in ("_valid", ""))
        self._valid = Driven(bench.dut[f"{prefix}response_valid"])
        self._response = Driven(bench.dut[f"{prefix}response"], 2**33 - 1)
        bench.each_cycle(self._step)

    def _step(self):
        if self._asks.value:
            answer = self._bench.random.getrandbits(32)
            self.accesses.append(
                unpack(RegisterRequest, int(self._request.value)) | {"answer": answer}
            )
            self._cycles_left = self._bench.random.randint(1, 4)
        self._valid.set(self._cycles_left == 1)
        self._response.set(2**33 - 1)
        if self._cycles_left == 1:
            answer = self.accesses[-1]["answer"]
            self._response.set(pack(RegisterResponse, data=answer, error=self.refuses))
        self._cycles_left = max(self._cycles_left - 1, 0)


class Engine:
    """Posts the requests of `waiting` as its credits allow, and drains at once in an abort."""

    def __init__(self, bench, number, stall):
        prefix = f"engine{number}_"
        self.registers = Registers(bench, prefix + "registers_", engine_base(number))
        self.waiting, self.posted, self.outcomes, self.subgraphs = [], [], [], []
        self._bench, self._number = bench, number
        self._requests = StreamSource(bench, prefix + "requests", stall=stall)
        ChannelSink(bench, prefix + "completions_", ["payload"], self._hear, stall=stall)
        ChannelSink(bench, prefix + "link_subgraphs_", ["payload"], self.subgraphs.append)
        for name in ("finished", "finished_stream", "progress", "fault"):
            Driven(bench.dut[f"{prefix}link_{name}"])
        self._abort = bench.dut[prefix + "link_abort"]
        self._drained = Driven(bench.dut[prefix + "link_drained"])
        bench.each_cycle(self._step)

    def post(self, nic):
        """A request of random bits. The network must replace those of its tag's `engine`."""
        self.waiting.append((nic, self._bench.random.getrandbits(ExtendedWorkRequest.size)))

    def _hear(self, bits):
        self.outcomes.append(unpack(Outcome, bits))

    def _step(self):
        self._drained.set(int(self._abort.value))
        if self.waiting and len(self.posted) - len(self.outcomes) < CONFIG.engine_credits:
            nic, request = self.waiting.pop(0)
            self._requests.send(pack(ExtendedRoutedRequest, request=request, nic=nic))
            ours = pack(Tag, engine=0xFF) << TAG_AT
            self.posted.append((nic, request & ~ours | pack(Tag, engine=self._number) << TAG_AT))


class Nic:
    """Completes each request with a random status, unless it `holds` them."""

    def __init__(self, bench, number, stall):
        prefix = f"nic{number}_"
        self.registers = Registers(bench, prefix + "registers_", nic_base(number))
        self.requests, self.cycles, self.outcomes = [], [], []
        self.holds, self.stall = False, stall
        self.status, self.qp, self.writing = (
            Driven(bench.dut[f"{prefix}health_{name}"]) for name in ("status", "qp", "writing")
        )
        self._bench = bench
        self._valid, self._request = (
            bench.dut[f"{prefix}doorbell_{name}"] for name in ("valid", "payload")
        )
        self._ready = Driven(bench.dut[prefix + "doorbell_ready"])
        self._completions = StreamSource(bench, prefix + "completions", stall=stall)
        bench.each_cycle(self._step)

    def _step(self):
        bench = self._bench
        if self._ready.value and self._valid.value:
            self.requests.append(int(self._request.value))
            self.cycles.append(bench.cycle)
        self._ready.set(not bench.chance(self.stall))
        if len(self.outcomes) < len(self.requests) and not self.holds:
            tag = unpack(ExtendedWorkRequest, self.requests[len(self.outcomes)])["tag"]
            self.outcomes.append({"tag": tag, "status": bench.random.getrandbits(8)})
            self._completions.send(pack(Completion, **self.outcomes[-1], qp=0xFFFF, verb=7))


class Rig:
    def __init__(self, dut, stall=0.0):
        self.bench, self._stall = Bench(dut), stall
        self._make_models()

    def _make_models(self):
        bench, stall = self.bench, self._stall
        self.host = AxiLitePort(bench, stall=stall)
        self.memory = Memory(bench, [Tier(latency=5)])
        self.memory.attach_read("control")
        self.engines = [Engine(bench, number, stall) for number in range(CONFIG.engines)]
        self.nics = [Nic(bench, number, stall) for number in range(CONFIG.nics)]
        self.blocks = [block.registers for block in self.engines + self.nics]
        for name in ("tasks_ready", "done_valid", "done_payload"):
            Driven(bench.dut[f"grid_{name}"])

    async def start(self):
        await self.bench.start()
        return self

    async def reset(self, cycles):
        await self.bench.reset(cycles)
        self._make_models()

    def post_at_random(self, count):
        for engine in self.engines * count:
            engine.post(self.bench.random.randrange(CONFIG.nics))

    async def deliver_all(self):
        """Each pair of an engine and a NIC must see the same transfers, in the same order."""
        await self.bench.until(
            lambda: all(not e.waiting and len(e.outcomes) == len(e.posted) for e in self.engines),
            timeout=5000,
        )
        assert sum(len(nic.requests) for nic in self.nics) == sum(
            len(engine.posted) for engine in self.engines
        )
        for engine in self.engines:
            for number, nic in enumerate(self.nics):
                posted = [request for to, request in engine.posted if to == number]
                assert [request for request in nic.requests if request in posted] == posted
                sent = [nic.outcomes[nic.requests.index(request)] for request in posted]
                assert [outcome for outcome in engine.outcomes if outcome in sent] == sent
