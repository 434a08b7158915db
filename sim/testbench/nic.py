"""Drives a NIC that is simulated alone, without a message engine."""

from collections.abc import Sequence
from typing import Any

from rtl.spec.config import NicConfig
from rtl.spec.work import Completion, ExtendedWorkRequest, Verb, WorkRequest
from sim.host import nic as host
from sim.host.bus import Block
from sim.testbench.bench import Bench
from sim.testbench.ethernet import FrameSink, FrameSource
from sim.testbench.memory import Memory, Tier
from sim.testbench.registers import RegisterPort
from sim.testbench.streams import StreamSink, StreamSource

__all__ = ["NicDriver"]

_ENTRY_BITS = 16


class NicDriver:
    """A model on every port of a `Nic`: host, memory, doorbell, completions and MAC.

    Make it before `bench.start()`. Frames leave through `tx` and arrive through `rx`, which a
    `Cable` can join. Every port stalls with probability `stall`. `prefix` starts the name of each
    port, for a design that holds several NICs. `extended` must be as the NIC was built.
    """

    def __init__(
        self,
        bench: Bench,
        config: NicConfig,
        *,
        mac: str = "02:00:00:00:00:01",
        ipv4: str = "192.0.2.1",
        qpn_base: int = host.DEFAULT_QPN_BASE,
        gbit_per_s: float = 800,
        tiers: Sequence[Tier] = (),
        stall: float = 0,
        prefix: str = "",
        extended: bool = False,
    ) -> None:
        self.bench = bench
        self.config = config
        self.mac = mac
        self.ipv4 = ipv4
        self.qpn_base = qpn_base
        self.gbit_per_s = gbit_per_s
        self.registers = Block(RegisterPort(bench, f"{prefix}registers"))
        self.memory = Memory(bench, tiers, stall=stall)
        self.read_port = self.memory.attach_read(f"{prefix}read")
        self.write_port = self.memory.attach_write(f"{prefix}write")
        request = ExtendedWorkRequest if extended else WorkRequest
        self.doorbell = StreamSource(bench, f"{prefix}doorbell", request, stall=stall)
        self.completions = StreamSink(bench, f"{prefix}completions", Completion, stall=stall)
        self.tx = FrameSink(bench, f"{prefix}tx", gbit_per_s=gbit_per_s, stall=stall)
        self.rx = FrameSource(bench, f"{prefix}rx", stall=stall)
        self._posted = 0
        self._polled = 0

    async def configure(self, **settings: Any) -> None:
        """Sets up the port. `settings` are further arguments of `sim.host.nic.configure_port`."""
        writes = host.configure_port(
            self.config,
            clock_hz=self.bench.clock_hz,
            mac=self.mac,
            ipv4=self.ipv4,
            qpn_base=self.qpn_base,
            link_gbit_per_s=self.gbit_per_s,
            **settings,
        )
        await self.registers.apply(writes)

    async def register_region(self, rkey: int, address: int, length: int) -> None:
        await self.registers.apply(host.register_region(rkey, address, length))

    async def connect(self, qp: int, **settings: Any) -> None:
        """`settings` are the arguments of `sim.host.nic.connect_qp`."""
        await self.registers.apply(host.connect_qp(qp, **settings))

    def post(self, verb: Verb, qp: int, address: int = 0, length: int = 0, **fields: int) -> int:
        """Rings the doorbell, and returns the `tag.entry` that the completion will have.

        `fields` may give `remote_address`, `rkey` and `immediate`. For an extended NIC they may
        also give `signals`, `flag_address` and `flag_rkey`.
        """
        entry = self._posted % (1 << _ENTRY_BITS)
        self._posted += 1
        self.doorbell.send(
            verb=verb, qp=qp, tag={"entry": entry}, local_address=address, length=length, **fields
        )
        return entry

    async def posted(self) -> None:
        """Waits until the NIC has taken every request."""
        await self.bench.until(lambda: self.doorbell.idle)

    async def poll(self, count: int = 1, *, timeout: int = 100_000) -> list[Any]:
        """Waits for the next `count` completions, for at most `timeout` cycles."""
        start = self._polled
        self._polled += count
        received = await self.completions.expect(start + count, timeout=timeout)
        return received[start : start + count]

    async def counters(self) -> dict[str, int]:
        return await host.read_counters(self.registers)

    async def read_qp(self, qp: int) -> host.QpReport:
        return await host.read_qp(self.registers, qp)
